"""Reading plain text: where sentences end, which scripts have no spaces, and what a terminal would show."""

import re
from collections.abc import Iterator

Span = tuple[int, int]

UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
"""For a character class: Thai, Lao, Burmese, Khmer, kana and Han, and Hangul, which joins particles to its words."""
UNSPACED_RUN = re.compile(f"[{UNSPACED}]+")

TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+(?:\x07|\x1b\\)|[()][A-Z0-9])|.\x08")
"""A colour or a cursor move, a title or a link, a character set, or the overstrike that manual pages use for bold."""

_BREAK = re.compile(
    r"`[^`\n]{1,300}+`"  # a stop inside code ends nothing
    r"|(?P<stop>[.!?…](?<![.!?…]{2})[.!?…]*+[)*_\"'”’]*+(?!\S)|[。！？]++)|(?P<line>\n)"
)
_ABBREVIATION = re.compile(
    r"(?:\b(?:e\.?g|i\.?e|vs|cf|approx|incl|excl|esp|dr|mrs?|ms|prof|st|sra?|mme|z\. ?b|d\.h|bzw|ggf|ca|nr|ej|bijv"
    r"|u\.s|т\.[едкп]|напр)(?<!\d ms)|(?:^|\s)(?-i:[A-Z]|[zp])|\s|^[ \t]*\d\d?)\.\Z",
    re.I | re.M,
)
_SHORT_FORM = re.compile(r"\b(?:etc|usw|[ap]\.m|inc|ltd|co|corp|max|min|no|dept|fig|sec)\.\Z|\.\.\Z", re.I)
_GOES_ON = re.compile(r"\s+[a-z\d$€£(]")
_LONGEST_ABBREVIATION = 9


def without_colours(text: str) -> str:
    """The text as a terminal shows it."""
    return TERMINAL_CODE.sub("", text) if "\x1b" in text or "\b" in text else text


def sentence_ends(text: str, start: int = 0, end: int | None = None, *, wrapped: bool = False) -> Iterator[int]:
    """The offset after each sentence's stop or line break. In `wrapped` text, a sentence runs on over line breaks."""
    for found in _BREAK.finditer(text, start, len(text) if end is None else end):
        if _is_full_stop(text, found.end()) if found["stop"] else found["line"] and not wrapped:
            yield found.end()


def _is_full_stop(text: str, end: int) -> bool:
    window = max(0, end - _LONGEST_ABBREVIATION)
    if text[end : end + 1].strip() and text[end - 1] == ".":  # the search was cut short inside a word
        return False
    if _ABBREVIATION.search(text, window, end):
        return False
    return not (_SHORT_FORM.search(text, window, end) and _GOES_ON.match(text, end))


def sentence_spans(text: str, start: int = 0, end: int | None = None, *, wrapped: bool = False) -> Iterator[Span]:
    """Where each sentence stands, without the space around it. A heading, or a list item with no stop, is one too."""
    end = len(text) if end is None else end
    for stop in (*sentence_ends(text, start, end, wrapped=wrapped), end):
        if sentence := text[start:stop].strip():
            first = text.index(sentence[0], start)
            yield first, first + len(sentence)
        start = stop


def sentences(text: str) -> list[str]:
    return [text[start:end] for start, end in sentence_spans(text)]
