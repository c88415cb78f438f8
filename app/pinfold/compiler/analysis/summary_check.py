"""Checks a model's summary against the text that it stands for."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from pinfold.core.text import TERMINAL_CODE, UNSPACED_RUN, sentence_spans, without_colours

# ----------------------------------------------------------------------------------------------------------------------
# Says which paths, identifiers, proper names and numbers of a sentence are missing from a source text.

_ESCAPES = re.compile(r"\\[nrt]")  # in JSON, they join themselves to the next word
_THOUSANDS = re.compile(r",(?<=\d,)(?=\d{3}(?!\d))")
_REF = re.compile(r"(?<![\w./-])m\d+(?:[-–]m\d+|:\d+(?:-\d+)?)?(?![\w/]|[.-]\w)", re.A)
_TERM = re.compile(rf"(?:(?<![\w<>*.~}}`)/])/)?\w+(?:(?:[-.@:]|::|:?[/\\]{{1,2}}\.?|{_THOUSANDS.pattern})\w+)*")
_CODE = re.compile(r"`([^`\n]{1,300})`|\b\w{1,80}\(\)")
_WORD = re.compile(r"\w+")
_PLAIN_WORD = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}|[^\W\d_a-zA-Z]{3,}")
_SHOUTED_WORD = re.compile(r"(?=[A-Z]{6})(?:[^AEIOUY]{0,3}[AEIOUY]{1,2})+[^AEIOUY]{0,3}")  # it can be pronounced
_NOT_PROSE = re.compile(r"[\d_@\\]|[a-z][A-Z]|::|^/|\w\w\.\w|\.\w\w")
_QUANTITY = re.compile(r"v?(\d+(?:\.\d+)?)(?:-?[a-z]{1,8}|[KMG]i?B?)?")
_NUMBER_PAIR = re.compile(r"\d+[-/]\d+")  # a range, or so many of so many
_LOCATED = re.compile(r"(.*[^\W\d]\w*)(?::(\d+)(?:[-:]\d+)?|/\d)")  # a file with its line, a function with its arity
_FILE = re.compile(r".*\w\.[a-z]{1,5}")
_MEMBER = re.compile(r"[A-Z]\w*(?:(?:\.|::)\w+)+")
_LINE_START = re.compile(r"(?:\n|\\n) *\Z")
_ABOUT_LINES = re.compile(r"(?:\blines?|\bat)\W{0,3}(?:\d+\W+(?:and |to )?)*\Z", re.I)
_MID_SENTENCE = re.compile(r"[\w,`] [(*\"]*\Z")
_SHORT_UNIT = re.compile(r" ?(%|[a-zA-Z]{1,2}\b)")
_SHORTENED_ID = re.compile(r"(?<![\w.])\.\Z")  # `.2` for `task-7.2`

_SENTENCE_REACH = 200  # characters of its sentence that a term is read with, on each side
_STEM_LETTERS = 4
_NEAR_CHARACTERS = 25  # on each side of a number in the source
_TELLING_DIGITS = 4  # a number this long does not stand in the source by chance
_MOST_PLACES = 2000  # of one number in the source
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
            return self._has_number(quantity[1], term) or (text != quantity[1] and self._has(text))
        if not _NOT_PROSE.search(text):
            return self._has_words(term)
        is_glob = text.endswith("_") and term.after.startswith("*")
        if self._has(text) or (is_glob and self._search(text, r"\w", "")):
            return True
        if _NUMBER_PAIR.fullmatch(text):
            return all(self._has_number(number, term) for number in _WORD.findall(text))
        if located := _LOCATED.fullmatch(text):
            return self._supports(term._replace(text=located[1])) and (not located[2] or self._has(located[2]))
        return self._has_parts(term)

    def _has_words(self, term: Term) -> bool:
        """Plain words are the writer's own, unless they are set as code, as an acronym, or as a proper name."""
        words = _WORD.findall(term.text)
        stands_apart = " " in (term.before[-1:], term.after[:1]) and not term.after.startswith("(")
        is_keyword = stands_apart and len(words) == 1 and term.text.islower()
        if term.is_code and not is_keyword:  # `format` in `mix format` is part of a language, and names nothing
            return self._has(term.text) if len(words) > 1 else self._has_word(words[0])
        copied = [word for word in words if word.isupper() and len(word) > 3 and not _SHOUTED_WORD.fullmatch(word)]
        if _is_proper_name(words[0], term):
            copied.append(words[0])
        return all(map(self._has_word, copied))

    def _has_parts(self, term: Term) -> bool:
        """Whether the writer has only joined things that the source has apart."""
        text = term.text
        if _FILE.fullmatch(text) and "/" in text:
            folder, _, name = text.rpartition("/")
            are_alternatives = bool(_FILE.fullmatch(folder)) and "/" not in folder  # `a.py/b.py`
            return self._has(folder) and self._has(name) if are_alternatives else self._has_rooted(text)
        if _MEMBER.fullmatch(text) and not _FILE.fullmatch(text):  # `Cart.add_item`, for a method of a class
            return all(map(self._has, _WORD.findall(text)))
        name, _, suffix = text.rpartition("-")
        if not term.is_code and suffix.isalpha() and suffix.islower() and re.search(r"_|[a-z][A-Z]", name):
            return self._has(name)  # `parse_date-based`
        parts = text.split("/")
        is_list = not term.is_code and len(parts) > 1 and all(parts)  # `created_at/updated_at`
        return is_list and all(self._supports(term._replace(text=part)) for part in parts)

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

    def _has_number(self, number: str, term: Term) -> bool:
        """A long history holds every small number somewhere, so it must stand near a word that it stands near here."""
        if _SHORTENED_ID.search(term.before):
            return self._has(f".{number}")
        if (unit := _SHORT_UNIT.match(term.after)) and (self._has(number + unit[1]) or self._has(number + unit[0])):
            return True
        near = _stems(term.before)[-1:] + _stems(term.text + term.after)[:1]
        is_telling = len(number) >= _TELLING_DIGITS or "." in number
        anywhere = not near or is_telling or bool(_ABOUT_LINES.search(term.before))
        for found in islice(self._places(number), _MOST_PLACES):
            left = found.string[max(found.start() - _NEAR_CHARACTERS, 0) : found.start()]
            right = found.string[found.end() : found.end() + _NEAR_CHARACTERS]
            numbers_a_line = _LINE_START.search(left) and right.startswith(("\t", "→", ":", "\n"))
            if anywhere or (not numbers_a_line and any(stem in (left + right).lower() for stem in near)):
                return True
        return False

    def _places(self, number: str) -> Iterator[re.Match[str]]:
        """`12` is in `12ms` and `12.00`, but not in `123`, `1.12` or `a12`. The newest come first, roughly."""
        literal = re.escape(number)
        pattern = re.compile(rf"{literal}(?<![^\W_v]{literal})(?<!\d[.:]{literal})(?!\d|\.0*[1-9]|:\d|[a-f]+\d)")
        return (found for chunk in reversed(self._chunks) for found in pattern.finditer(chunk))


def _terms(sentence: str) -> Iterator[Term]:
    code = {place for span in _CODE.finditer(sentence) for place in range(*span.span())}
    for found in _TERM.finditer(sentence):
        start, end = found.span()
        before, after = sentence[max(start - _SENTENCE_REACH, 0) : start], sentence[end : end + _SENTENCE_REACH]
        yield Term(found[0].replace(",", ""), start, end, before, after, start in code)


def _is_proper_name(word: str, term: Term) -> bool:
    """A capital in mid-sentence marks one, except in "I" and in a heading whose words all have capitals."""
    is_capitalised = len(word) > 1 and word.istitle() and bool(_MID_SENTENCE.search(term.before))
    return is_capitalised and any(other.islower() for other in _PLAIN_WORD.findall(term.before + " " + term.after))


def _blank(found: re.Match[str]) -> str:
    """Spaces, so that the terms after it keep their places."""
    return " " * len(found[0])


def _stems(text: str) -> list[str]:
    words = (word.lower() for word in _PLAIN_WORD.findall(text))
    return [word[:_STEM_LETTERS] for word in words if word not in _COMMON]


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
# A false statement in plain words, or a real name in the wrong place, is not caught.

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
