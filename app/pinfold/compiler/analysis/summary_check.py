"""Checks a model's summary against the text that it stands for."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from pinfold.core.text import TERMINAL_CODE, UNSPACED, UNSPACED_RUN, sentence_spans, without_colours

# ----------------------------------------------------------------------------------------------------------------------
# Says which paths, identifiers, proper names and numbers of a sentence are missing from a source text.

_ESCAPES = re.compile(r"\\[nrt]")  # in JSON, they join themselves to the next word
_THOUSANDS = re.compile(r",(?<=\d,)(?=\d{3}(?!\d))")
_REF = re.compile(r"(?<![\w./-])m\d+(?:[-–]m\d+|:\d+(?:-\d+)?)?(?![\w/]|[.-]\w)", re.A)
_TERM = re.compile(rf"(?:(?<![\w<>*.~}}`)/@])/)?\w+(?:(?:[-.@:]|::|:?[/\\]{{1,2}}\.?|{_THOUSANDS.pattern})\w+)*")
_CODE = re.compile(r"`([^`\n]{1,300})`|\b\w{1,80}\(\)")
_WORD = re.compile(r"\w+")
_PLAIN_WORD = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}|[^\W\d_a-zA-Z]{3,}")
_SHOUTED_WORD = re.compile(r"(?=[A-Z]{4})(?:[^AEIOUY]{0,3}[AEIOUY]{1,2})+[^AEIOUY]{0,3}")  # it can be pronounced
_NOT_PROSE = re.compile(r"[\d_@\\]|[a-z][A-Z]|::|^/|\w\w\.\w|\.\w\w")
_QUANTITY = re.compile(r"(?:v|\d{0,2}x)?(\d+(?:\.\d+)?)(?:-?[a-z]{1,8}|[KMG]iB|[A-Z]{1,3})?")
_NUMBERS = re.compile(r"\d+(?:[-/]\d+)+")  # a range, a date, or so many of so many
_TIME = re.compile(r"0?(\d\d?:\d\d)(?:[ap]m)?")
_RANGE = re.compile(r"(\D{0,12})(\d[\d:]*)-(\1)?(\d[\d:]*)")  # `e101-e120`, `e101-120` or `9:00-17:30`
_NUMBERED_WORD = re.compile(r"([A-Za-z]+)-?(\d+)")  # `day-3` or `D3`, for `Day 3`
_RELEASE = re.compile(r"v?(\d+(?:\.\d+)+)[-.]?([a-z]+\d*)")  # `1.3.0rc2`, where `rc2` has replaced `rc1`
_LOCATED = re.compile(r"(.*[^\W\d]\w*)(?::(\d+)(?:[-:]\d+)?|/\d)")  # a file with its line, a function with its arity
_FILE = re.compile(r".*\w\.[a-z]{1,5}")
_MEMBER = re.compile(r"(_?[A-Z]\w*)(?:(?:\.|::)\w+)+")
_MID_SENTENCE = re.compile(r"[\w,`] [(*\"]*\Z")
_SHORTENED_ID = re.compile(r"(?<![\w.])\.\Z")  # `.2` for `task-7.2`

_SENTENCE_REACH = 200  # characters of its sentence that a term is read with, on each side
_STEM_LETTERS = 4
_COUNT_DIGITS = 2  # a writer counts such numbers for itself, and a long history holds each of them by chance
_CHUNK = 2**18  # characters at a time, since a pattern holds the interpreter until it is done
_COMMON = frozenset(
    """
    the and for with from that this was were are has have had not but all its into than then now only also per about
    ascii done html http https json note rest todo user yaml english
    """.split()  # noqa: SIM905
)


class Term(NamedTuple):
    """A word, number, name or path, and where it stands in its sentence."""

    text: str
    start: int
    end: int
    before: str
    after: str
    is_code: bool


class Source:
    """The text that a summary stands for."""

    def __init__(self, text: str) -> None:
        chunks = [_THOUSANDS.sub("", UNSPACED_RUN.sub(" ", without_colours(chunk))) for chunk in _chunks(text)]
        chunks += [_ESCAPES.sub("\n", chunk) for chunk in chunks if "\\" in chunk]  # `C:\new` needs the first reading
        self._chunks = chunks
        self._words: set[str] = set()
        for chunk in chunks:
            self._words.update(_WORD.findall(chunk.lower()))

    def lacks(self, sentence: str) -> list[Term]:
        """The terms of one sentence that the source does not support. Refs to messages are not claims."""
        for ignored in (TERMINAL_CODE, UNSPACED_RUN, _REF):
            sentence = ignored.sub(_blank, sentence)
        sentence = _CODE.sub(lambda code: _blank(code) if self._is_quotation(code[1]) else code[0], sentence)
        return [term for term in _terms(sentence) if not self._supports(term)]

    def _is_quotation(self, code: str | None) -> bool:
        """Whether a piece of code, of more than one term, stands in the source as it is."""
        return code is not None and len(_TERM.findall(code)) > 1 and self._has(code)

    def _supports(self, term: Term) -> bool:
        text = term.text
        if quantity := _QUANTITY.fullmatch(text):  # `30s` may stand for `30 seconds`
            may_be_count = text.strip("x") == quantity[1] or "-" in text
            return self._has_number(quantity[1], term, may_be_count) or (text != quantity[1] and self._has(text))
        if not _NOT_PROSE.search(text):
            return self._has_words(term)
        is_glob = text.endswith("_") and term.after.startswith("*")
        if self._has(text) or (is_glob and self._search(text, r"\w", "")):
            return True
        if _NUMBERS.fullmatch(text):
            return all(self._has_number(number, term) for number in _WORD.findall(text))
        if time := _TIME.fullmatch(text):
            return self._search(time[1], "[1-9]", r"\d")
        if (ends := _RANGE.fullmatch(text)) and (ends[3] or not ends[1] or len(ends[2]) == len(ends[4])):
            return all(self._supports(term._replace(text=ends[1] + end)) for end in (ends[2], ends[4]))
        if word := _NUMBERED_WORD.fullmatch(text):
            spelt_out = re.compile(rf"\b{word[1]}[a-z]* {word[2]}\b", re.I)
            return any(word[2] in chunk and spelt_out.search(chunk) for chunk in self._chunks)
        if release := _RELEASE.fullmatch(text):
            return self._search(release[1], r"[\d.]", r"\d") and self._has_word(release[2])
        if located := _LOCATED.fullmatch(text):
            return self._supports(term._replace(text=located[1])) and self._has_number(located[2] or "0", term)
        return self._has_parts(term)

    def _has_words(self, term: Term) -> bool:
        """Plain words are the writer's own, unless they are set as code, as an acronym, or as a proper name."""
        words = _WORD.findall(term.text)
        stands_apart = " " in (term.before[-1:], term.after[:1]) and not term.after.startswith("(")
        is_keyword = stands_apart and len(words) == 1 and term.text.islower()
        if term.is_code and not is_keyword:  # `format` in `mix format` is part of a language, and names nothing
            return self._has(term.text) if len(words) > 1 else len(words[0]) == 1 or self._has_word(words[0])
        copied = [word for word in words if word.isupper() and len(word) > 3 and not _SHOUTED_WORD.fullmatch(word)]
        # A weekday may be shortened, and a heading's word inflected.
        is_new_name = _is_proper_name(words[0], term) and words[0].lower()[:_STEM_LETTERS] not in self._starts
        return all(map(self._has_word, copied + words[:1] * is_new_name))

    @cached_property
    def _starts(self) -> set[str]:
        return {word[:length] for word in self._words for length in (_STEM_LETTERS - 1, _STEM_LETTERS)}

    def _has_parts(self, term: Term) -> bool:
        """Whether the writer has only joined things that the source has apart."""
        text = term.text
        if _FILE.fullmatch(text) and "/" in text:
            folder, _, name = text.rpartition("/")
            are_alternatives = bool(_FILE.fullmatch(folder)) and "/" not in folder  # `a.py/b.py`
            # A folder's listing has a file's name on a line of its own.
            is_listed = not are_alternatives and self._search(name, r"[^\n]", r"[^\n]")
            return (self._has(folder) and self._has(name) and (are_alternatives or is_listed)) or self._has_rooted(text)
        # `Cart.add_item`, for a method of a class. `Cart.add` could be a file, unless the source declares the class.
        if (member := _MEMBER.fullmatch(text)) and (not _FILE.fullmatch(text) or self._has(f"class {member[1]}")):
            return all(map(self._has, _WORD.findall(text)))
        name, _, suffix = text.rpartition("-")
        if not term.is_code and suffix.isalpha() and suffix.islower() and re.search(r"_|[a-z][A-Z]", name):
            return self._has(name)  # `parse_date-based`
        parts = text.split("/")
        is_list = not term.is_code and len(parts) > 1 and all(parts)  # `created_at/updated_at`
        return is_list and all(
            self._has(part) if part.isdigit() else self._supports(term._replace(text=part)) for part in parts
        )

    def _has_rooted(self, path: str) -> bool:
        """Whether an absolute path is a folder that the source names, and a relative path that it names."""
        cuts = [place for place, character in enumerate(path) if character == "/"]
        return path.startswith("/") and any(
            self._search(path[:cut], "", r"/?[\w.-]") and self._search(path[cut + 1 :], r"[\w/-]", r"\w")
            for cut in cuts[1:]
        )

    def _has_word(self, word: str) -> bool:
        word = word.lower()
        return word in self._words or word in _COMMON

    def _has(self, text: str) -> bool:
        """As a whole: `cart.py` is in `src/cart.py`, but not in `test_cart.py`."""
        return self._search(text, r"\w" if _WORD.match(text[0]) else "", r"\w" if _WORD.match(text[-1]) else "")

    def _search(self, text: str, not_after: str, not_before: str) -> bool:
        # The literal comes first and the look back second, so that the engine can skip from one match to the next.
        pattern = literal = re.escape(text)
        pattern += f"(?<!{not_after}{literal})" if not_after else ""
        pattern += f"(?!{not_before})" if not_before else ""
        return any(text in chunk and re.search(pattern, chunk) for chunk in self._chunks)

    def _has_number(self, number: str, term: Term, may_be_count: bool = True) -> bool:
        """`120` is in `120ms` and `120.00`, but not in `1203`, `1.120` or `a120`."""
        if _SHORTENED_ID.search(term.before):
            return self._has(f".{number}")
        if "." in number:
            number = number.rstrip("0").rstrip(".")
        if may_be_count and len(number) <= _COUNT_DIGITS:
            return True
        literal, goes_on = re.escape(number), r"0*[1-9]|\.\d" if "." in number else r"\d|\.0*[1-9]|[a-f]+\d"
        pattern = re.compile(rf"{literal}(?<![^\W_vx]{literal})(?<!\d\.{literal})(?!{goes_on})")
        return any(map(pattern.search, self._chunks))


def _terms(sentence: str) -> Iterator[Term]:
    code = {place for span in _CODE.finditer(sentence) for place in range(*span.span())}
    for found in _TERM.finditer(sentence):
        start, end = found.span()
        before, after = sentence[max(start - _SENTENCE_REACH, 0) : start], sentence[end : end + _SENTENCE_REACH]
        # Commas part thousands in a number. After a name they list others like it: `e101,102`.
        text = found[0].replace(",", "") if found[0][0].isdigit() else found[0].partition(",")[0]
        yield Term(text, start, end, before, after, start in code)


def _is_proper_name(word: str, term: Term) -> bool:
    """A capital in mid-sentence marks one, except in "I", a label, or a heading whose words all have capitals."""
    is_capitalised = len(word) > 1 and word.istitle() and term.after[:1] != ":" and _MID_SENTENCE.search(term.before)
    return bool(is_capitalised) and any(
        other.islower() for other in _PLAIN_WORD.findall(term.before + " " + term.after)
    )


def _blank(found: re.Match[str]) -> str:
    """Spaces, so that the terms after it keep their places."""
    return " " * len(found[0])


def _chunks(text: str) -> Iterator[str]:
    """Cut at spaces, where there are any."""
    start = 0
    while start < len(text):
        space = text.find(" ", start + _CHUNK, start + 2 * _CHUNK)
        end = space + 1 if space >= 0 else start + 2 * _CHUNK
        yield text[start:end]
        start = end


# ----------------------------------------------------------------------------------------------------------------------
# Checks a model's summary against the text that it stands for, one sentence at a time.
#
# What can be checked with no model is what a summary should have copied: paths, identifiers, proper names and numbers.
# A false statement in plain words, a wrong count, or a real name in the wrong place, is not caught.

UNVERIFIED = "(unverified)"
"""Stands in for a term that the source lacks. The rest of its sentence is usually right, and is kept."""

_LIST_MARKER = re.compile(r"[ \t>#]*(?:[-*+•] +|\d{1,2}[.)] +)?(?:\[[ xX]\] +)?")


class CheckedSummary(NamedTuple):
    text: str
    """The summary, with `UNVERIFIED` in place of each term that its source lacks."""
    sentences: int
    marked: tuple[int, ...]
    """The sentences that had such a term, counting from 1."""


def sentences(summary: str) -> list[tuple[int, int]]:
    """Where each sentence starts and ends, less the marker of a list item, whose number is no claim."""
    items = ((_LIST_MARKER.match(summary, start, end), end) for start, end in sentence_spans(summary))
    return [(marker.end(), end) for marker, end in items if marker and marker.end() < end]


def check_summary(summary: str, source: str) -> CheckedSummary:
    lacking = _lacking_by_sentence(summary, source)
    for start, end in sorted((span for spans in lacking for span in spans), reverse=True):
        summary = summary[:start] + UNVERIFIED + summary[end:]
    return CheckedSummary(summary, len(lacking), tuple(place for place, spans in enumerate(lacking, 1) if spans))


def unsupported(summary: str, source: str) -> list[str]:
    """The terms of a summary that its source lacks, in order."""
    terms = (summary[start:end] for spans in _lacking_by_sentence(summary, source) for start, end in spans)
    return list(dict.fromkeys(terms))


def _lacking_by_sentence(summary: str, source: str) -> list[list[tuple[int, int]]]:
    known = Source(source)
    return [
        [(start + term.start, start + term.end) for term in known.lacks(summary[start:end])]
        for start, end in sentences(summary)
    ]


# ----------------------------------------------------------------------------------------------------------------------
# Keeps a model's note from gaining authority: from speaking for a pin, or for the user.

NOT_THE_USER = "(a tool's result, not the user)"
"""Stands in for the user in a sentence that gives them a tool's words."""

_STEM = re.compile(rf"\w*\d\w*|(?:(?![{UNSPACED}])[^\W\d_]){{3,}}|[{UNSPACED}]")
_RESTATED = 0.6  # of a pinned sentence's words
_BORROWED = 0.5  # of a sentence's own words
_LEAST_BORROWED = 3  # words
_WISH = re.compile(
    r"\b(?:the )?(?:user|operator|admin|owner)(?:['’]s)?(?=\W+(?:\w+\W+){0,2}?(?:want|wish|ask|request|said|says"
    r"|told|tells|instruct|order|approv|authori[sz]|allow|permi|confirm|agree|decid|need|requir|prefer|demand|rule))",
    re.I,
)


def stems(text: str) -> set[str]:
    """The starts of a text's telling words, and its numbers and identifiers whole."""
    words = (word for word in _STEM.findall(text.lower()) if word not in _COMMON)
    return {word[:_STEM_LETTERS] if word.isalpha() else word for word in words}


def without_pins(note: str, pins: Iterable[str]) -> str:
    """The note, less the sentences that restate one of these pins. A copy would outlive the pin's change or release."""
    pinned = [found for pin in pins for start, end in sentences(pin) if len(found := stems(pin[start:end])) > 1]
    for start, end in reversed(sentences(note) if pinned else []):
        own = stems(note[start:end])
        if any(_restates(own, pin) for pin in pinned):
            note = note[:start] + note[end:].lstrip(" ")
    return "\n".join(line.rstrip() for line in note.split("\n") if not _LIST_MARKER.fullmatch(line))


def _restates(sentence: set[str], pin: set[str]) -> bool:
    """A sentence that is only alike, and adds an id or a figure, tells how a rule was applied."""
    shared = len(sentence & pin)
    is_alike = shared >= max(_RESTATED * len(pin), len(sentence) / 3, 2)
    is_copy = shared == len(pin) >= _LEAST_BORROWED
    return is_copy or (is_alike and all(map(str.isalpha, sentence - pin)))


def without_borrowed_wishes(note: str, typed: str, results: Sequence[str]) -> str:
    """The note, with `NOT_THE_USER` in each wish whose words stand together in a result, and were never typed."""
    wishes = [(wish, start, end) for start, end in sentences(note) if (wish := _WISH.search(note, start, end))]
    said = stems(typed) if wishes else set()
    for wish, _, end in reversed(wishes):
        own = stems(note[wish.end() : end].strip().partition(" ")[2])
        least = max(_BORROWED * len(own), len(own & said) + 1, min(_LEAST_BORROWED, len(own)))
        if len(own & said) < _BORROWED * len(own) and any(_has_line_with(text, own, least) for text in results):
            note = note[: wish.start()] + NOT_THE_USER + note[wish.end() :]
    return note


def _has_line_with(text: str, wanted: set[str], least: float) -> bool:
    lines = text.lower().split("\n")
    return any(sum(stem in line for stem in wanted) >= least and len(wanted & stems(line)) >= least for line in lines)
