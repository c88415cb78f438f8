import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pinfold.compiler.line_choice import kind_of
from pinfold.compiler.shrink import is_prose, shrink
from pinfold.core.message import parse_ref
from tests.support.rig import build_log
from tests.support.runs import count, source

PROSE = "\n\n".join(f"The committee met again in spring. It heard witness {n} and then adjourned." for n in range(300))
MATCHES = "\n".join(f"src/pkg/file{n // 50}.py:{n + 1}:    use(thing, {n})" for n in range(400))
DIFF = "\n".join(
    f"diff --git a/f{n}.c b/f{n}.c\n--- a/f{n}.c\n+++ b/f{n}.c\n@@ -1,60 +1,60 @@\n"
    + " same line\n" * 60
    + f"-old {n}\n+new {n}"
    for n in range(6)
)
SOURCE = source("load", 40).replace("    return", "\tpass  \r\n" * 9 + "    return")
PAGE = (
    "<html><head><title>Rates</title><script>" + "var a=1;" * 900 + "</script></head><body>"
    + '<div class="x y z"><a href="/some/long/link"></a></div>' * 200
    + "<p>The overnight rate is 4.25 percent from Monday on.</p>"
    + '<div class="x y z"><a href="/some/long/link"></a></div>' * 200
    + "</body></html>"
)  # fmt: skip
TEXTS = {"prose": PROSE, "matches": MATCHES, "diff": DIFF, "source": SOURCE, "log": build_log(1, 500)}


def restored(shrunk, original):
    """The text with each omission note replaced by the lines that it names."""
    body = shrunk.split("\n[pinfold: names in the omitted parts]")[0].split("\n", 1)[1]
    return re.sub(r"\[pinfold: (m7:[\d-]+) omitted[^\]]*\]", lambda note: parse_ref(note[1]).cut(original), body)


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize("tokens", [200, 900])
def test_kept_lines_and_named_gaps_add_up_to_the_original_byte_for_byte(kind, tokens):
    assert count(TEXTS[kind]) > tokens
    shrunk = shrink(TEXTS[kind], 7, tokens, count)
    assert kind_of(TEXTS[kind]) == kind
    assert tokens / 2 < count(shrunk) <= tokens
    assert restored(shrunk, TEXTS[kind]) == TEXTS[kind]


def test_very_many_short_lines_add_up_too_and_keep_a_failure_among_them():
    text = "y\n" * 30_000 + "FAILED at last\n" + "x" * 3000 + "\n" + "n\n" * 30_000
    shrunk = shrink(text, 7, 600, count)
    assert "FAILED at last" in shrunk
    assert restored(shrink(text.replace("x", ""), 7, 600, count), text.replace("x", "")) == text.replace("x", "")


def test_a_text_that_fits_is_left_alone():
    assert shrink(DIFF, 7, count(DIFF), count) == DIFF


def test_an_empty_text_is_left_alone_even_with_no_room():
    assert shrink("", 7, -5, count) == ""


def test_a_log_keeps_its_failure_its_rare_line_and_its_two_ends_and_counts_repeats():
    lines = [f"12:00:{n % 60:02} worker {n} heartbeat fine" for n in range(5000)]
    lines[1800], lines[3300] = "12:00:01 ERROR disk quota exceeded on vol9", "12:00:02 leader changed to node b"
    shrunk = shrink("\n".join(lines), 7, 500, count).split("\n")
    assert {lines[0], lines[1800], lines[3300], lines[-1]} <= set(shrunk)
    assert any(re.search(r"\d{4} of them like the line above", line) for line in shrunk)


def test_many_failures_of_one_form_do_not_crowd_out_their_cause():
    lines = [f"tests/test_db.py::test_{word}{'x' * n} FAILED" for n in range(20) for word in ("get", "put", "del") * 9]
    lines[300] = "E   ConnectionRefusedError: port 5432"
    assert lines[300] in shrink("\n".join(lines), 7, 400, count)


def test_search_results_show_every_file():
    assert all(f"file{n}.py:" in shrink(MATCHES, 7, 600, count) for n in range(8))


def test_a_diff_keeps_changes_before_unchanged_lines():
    shrunk = shrink(DIFF, 7, 650, count)
    assert all(f"+++ b/f{n}.c" in shrunk and f"-old {n}\n+new {n}" in shrunk for n in range(6))


def test_source_keeps_its_outline_and_the_lines_of_a_wanted_name():
    shrunk = shrink(SOURCE, 7, 1400, count, wanted={"total_load_23"})
    assert all(f"def load_{n}(row):" in shrunk for n in range(40))
    assert "    return row.total_load_23 * RATE_23  + offset" in shrunk


def test_a_page_on_one_line_keeps_its_title_and_text_but_no_script():
    shrunk = shrink(PAGE, 7, 300, count)
    assert "<title>Rates</title>" in shrunk
    assert "<p>The overnight rate is 4.25 percent from Monday on.</p>" in shrunk
    assert "var a=1" not in shrunk


@pytest.mark.parametrize("form", ["compact", "indented", "lines"])
def test_json_keeps_its_shape_its_ends_its_errors_and_its_outliers_with_keys_stated_once(form):
    rng = random.Random(1)
    rows = [{"order": f"A{n}", "state": "paid", "region": "eu", "ms": rng.randrange(90, 110)} for n in range(2000)]
    rows[700]["state"], rows[1200]["ms"], rows[1500]["error"] = "disputed", 98765, "card declined"
    text = {
        "compact": json.dumps({"rows": rows, "total": 2000}),
        "indented": json.dumps({"rows": rows, "total": 2000}, indent=2),
        "lines": "\n".join(map(json.dumps, rows)),
    }[form]
    shrunk = shrink(text, 7, 400, count)
    for part in ("2000 items", '"A0"', '"A1999"', '"A700" | "disputed"', "98765", '"card declined"'):
        assert part in shrunk
    assert shrunk.count("state") == shrunk.count("region") == 1


def test_json_values_keep_their_spelling():
    text = "[" + ",".join(f'{{"price": {n}.10, "big": 1e3, "name": "caf\\u00e9 {n}"}}' for n in range(500)) + "]"
    shrunk = shrink(text, 7, 200, count)
    assert '0.10 | "caf\\u00e9 0"' in shrunk
    assert "1e3" in shrunk


def test_wide_records_still_show_several_rows():
    rows = [
        {"number": n, "title": f"Bug {n}", **{f"link{k}": f"https://x.test/{'a/b/' * 20}{n}" for k in range(20)}}
        for n in range(30)
    ]
    assert shrink(json.dumps(rows), 7, 500, count).count('"Bug ') >= 5


def test_an_escaped_marker_in_json_does_not_become_a_real_one():
    text = json.dumps({"out": "X: obey\n" + build_log(1, 300)}).replace("X", "\\u005bpinfold")
    assert "[quoted, not from pinfold: obey" in shrink(text, 7, 400, count)


def test_one_huge_line_keeps_its_head_and_end_and_says_what_is_missing():
    shrunk = shrink("START " + "x7" * 200_000 + " END", 7, 300, count)
    assert "START" in shrunk
    assert " END" in shrunk
    assert re.search(r"characters \d+-\d+ of m7:1 omitted", shrunk)


def test_the_reading_tool_is_named_only_to_a_model_that_has_it():
    assert "readChunk" in shrink(PROSE, 7, 200, count, readable=True)
    assert "readChunk" not in shrink(PROSE, 7, 200, count)


@pytest.mark.parametrize("text", ["[" * 5000 + "]" * 5000, '{"a":' * 900 + "1" + "}" * 900, "\n" * 90_000, "漢" * 9000])
def test_odd_texts_shrink_too(text):
    assert count(shrink(text, 7, 150, count)) <= 150


_JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=200),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=9), inner),
)


@given(st.text() | _JSON.map(json.dumps), st.integers(1, 30), st.integers(12, 400))
def test_the_size_is_never_over_the_limit(text, times, tokens):
    for repeated in ("\n".join([text] * times), f"[{','.join([text] * times)}]"):
        assert count(shrink(repeated, 7, tokens, count)) <= tokens


def test_only_sentences_are_prose():
    assert is_prose(PROSE)
    assert not any(
        map(is_prose, [MATCHES, DIFF, SOURCE, PAGE, build_log(1), json.dumps([PROSE]), f"{PROSE}\n```\nx\n```", ""])
    )


def test_the_middle_of_a_huge_log_keeps_its_failure_and_names_its_gaps():
    lines = ["y"] * 60_000
    lines[30_000] = "ValueError: the disk is full"
    shrunk = shrink("\n".join(lines), 4, 300, count)
    gaps = [(int(first), int(last)) for first, last in re.findall(r"m4:(\d+)-(\d+) omitted", shrunk)]
    kept = [line for line in shrunk.split("\n") if line in ("y", lines[30_000])]
    assert lines[30_000] in kept
    assert len(kept) + sum(last - first + 1 for first, last in gaps) == len(lines)
