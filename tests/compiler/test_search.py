from hypothesis import given
from hypothesis import strategies as st

from pinfold.compiler.retrieval.index import Index
from pinfold.compiler.retrieval.search import find, ranked, search
from pinfold.core.message import Ref
from tests.support.rig import build_log

TEXTS = [
    "",
    "We talked about running shoes.",
    f"{build_log(1, 200)}\nKeyError in load_user at café\n{build_log(2, 200)}",
    "The user will load the van.",
    "明天去北京开会",
    "京都の北にある寺",
]
INDEX = Index.of(TEXTS)


def test_a_hit_names_its_chunk_and_its_matching_line():
    hit = search(TEXTS, "keyerror cafe")[0]
    assert hit.lines == ((201, "KeyError in load_user at café"),)
    assert hit.ref.number == 2
    assert hit.ref.first <= 201 <= hit.ref.last


def test_words_match_in_other_forms_and_in_unspaced_scripts():
    assert [hit.ref for hit in ranked(INDEX, "run shoe")] == [Ref(1)]
    assert [hit.ref for hit in ranked(INDEX, "北京")] == [Ref(4), Ref(5)]


def test_an_identifier_ranks_above_its_scattered_words():
    assert search(["load the user", "call load_user", "user to load"], "load_user")[0].ref == Ref(1)


def test_no_match_is_an_empty_list():
    assert ranked(INDEX, "zebra") == ranked(INDEX, "") == search([], "zebra") == []


@given(st.text() | st.text('"*:()[]{}^~\\+-/ aANDOR\ud83d\x00'))
def test_any_query_is_only_text(query):
    assert ranked(INDEX, f"{query} shoes", limit=99)
    assert find({1: f"x{query}"}, query).total == bool(query)


@given(st.lists(st.sampled_from(["a", "b ", "\n", "\r", "\n\n", "word " * 150, "x" * 900]), max_size=30).map("".join))
def test_chunks_stand_where_their_refs_say_and_leave_out_nothing(text):
    index = Index.of([text])
    passages = [index.passage(chunk) for chunk in range(index.size)]
    assert all(passage.ref.cut(text)[passage.offset :].startswith(passage.text) for passage in passages)
    assert "".join(passage.text for passage in passages).replace("\n", "") == text.replace("\n", "")


def test_exact_search_counts_every_line_however_few_it_lists():
    texts = {n: "\n".join(f"SET a.b {k} a.b" if k % 2 else "SET axb" for k in range(100)) for n in range(3)}
    found = find(texts, "A.B", limit=2, offset=50)
    assert found.total == 150
    assert [hit.ref for hit in found.hits] == [Ref(1, 2, 2), Ref(1, 4, 4)]


def test_a_long_line_is_cut_around_its_match():
    texts = {1: "x " * 9000 + "needle" + " y" * 9000}
    for hit in (search([texts[1]], "needle")[0], find(texts, "needle").hits[0]):
        assert "needle" in hit.lines[0].text
        assert len(hit.lines[0].text) < 500
