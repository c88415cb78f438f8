import random

import pytest

from pinfold.core.text import UNSPACED_RUN, sentence_spans, sentences, without_colours


@pytest.mark.parametrize(
    "expected",
    [
        ["Ask Dr. Lee, e.g. by mail.", "It took 12 ms.", "Is v1.2 in app.py?"],
        ["Run `make all. Now` first!", 'He said "stop."', "Then (at last.)", "No stop"],
        ["1. Pens, ink etc. are here.", "Wait... what?"],
        ["不要删除。", "好吗？"],
    ],
)
def test_sentences_end_at_their_stops_and_not_at_abbreviations(expected):
    assert sentences(" ".join(expected)) == expected


def test_a_line_break_ends_a_sentence_unless_the_text_is_wrapped():
    assert sentences("# Title\r\n- one\n- two") == ["# Title", "- one", "- two"]
    assert list(sentence_spans("Never push\nto main. Ok", wrapped=True)) == [(0, 19), (20, 22)]


def test_cutting_loses_nothing_but_space():
    chance = random.Random(1)
    for _ in range(300):
        text = "".join(chance.choices(["a", "Dr", ".", "?", " ", "\n", "`", "。", '"', "1"], k=30))
        assert "".join("".join(sentences(text)).split()) == "".join(text.split())


def test_colours_links_and_overstrikes_are_removed():
    assert without_colours("\x1b[1;31mred\x1b[0m \x1b]8;;file:///a\x07link b\bbold\x1b[?25l") == "red link bold"


def test_scripts_without_spaces():
    assert UNSPACED_RUN.findall("ไทย, 日本語です, 한국어, русский, plain") == ["ไทย", "日本語です", "한국어"]
