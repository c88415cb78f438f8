from hypothesis import given
from hypothesis import strategies as st

from pinfold.compiler.retrieval.search import Index, chunks, find, search
from pinfold.core.refs import Ref
from tests.support.rig import build_log

TEXTS = {
    1: "We talked about running shoes.",
    2: f"{build_log(1, 200)}\nKeyError in load_user at café\n{build_log(2, 200)}",
    3: "The user will load the van.",
    4: "明天去北京开会",
    5: "",
}
INDEX = Index(TEXTS)


def test_a_hit_names_its_chunk_and_its_matching_line():
    hit = search(TEXTS, "keyerror cafe")[0]
    assert hit.lines == ((201, "KeyError in load_user at café"),)
    assert hit.ref.number == 2
    assert hit.ref.first <= 201 <= hit.ref.last


def test_words_match_in_other_forms_and_in_unspaced_scripts():
    assert [hit.ref for hit in INDEX.search("run shoe")] == [Ref(1)]
    assert [hit.ref for hit in INDEX.search("北京")] == [Ref(4)]


def test_an_identifier_ranks_above_its_scattered_words():
    assert search({1: "load the user", 2: "call load_user", 3: "user to load"}, "load_user")[0].ref == Ref(2)


def test_no_match_is_an_empty_list():
    assert INDEX.search("zebra") == INDEX.search("") == search({}, "zebra") == []


@given(st.text() | st.text('"*:()[]{}^~\\+-/ aANDOR\ud83d\x00'))
def test_any_query_is_only_text(query):
    assert INDEX.search(f"{query} shoes", limit=99)
    assert find({1: f"x{query}"}, query).total == bool(query)


@given(st.text("ab \n\r", max_size=300), st.integers(2, 60))
def test_chunks_are_the_lines_that_their_refs_name_and_leave_out_nothing(text, size):
    parts = list(chunks(1, text, size))
    assert all(ref.cut(text) == part for ref, part in parts)
    assert "\n".join(part for _, part in parts) in (text, text.removesuffix("\n"))


def test_exact_search_counts_every_line_however_few_it_lists():
    texts = {n: "\n".join(f"SET a.b {k} a.b" if k % 2 else "SET axb" for k in range(100)) for n in range(3)}
    found = find(texts, "A.B", limit=2, offset=50)
    assert found.total == 150
    assert [hit.ref for hit in found.hits] == [Ref(1, 2, 2), Ref(1, 4, 4)]


def test_a_long_line_is_cut_around_its_match():
    texts = {1: "x " * 9000 + "needle" + " y" * 9000}
    for hit in (search(texts, "needle")[0], find(texts, "needle").hits[0]):
        assert "needle" in hit.lines[0].text
        assert len(hit.lines[0].text) < 500
