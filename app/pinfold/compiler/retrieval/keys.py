"""Finds the lines that hold a request's exact keys: ids, numbers, paths and quoted phrases."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice, zip_longest

import numpy as np

from pinfold.compiler.retrieval.excerpts import part
from pinfold.compiler.retrieval.index import Index, Matches, Scores
from pinfold.compiler.retrieval.segment import Ints
from pinfold.compiler.retrieval.terms import UNSPACED, terms
from pinfold.core.context import Context
from pinfold.core.evidence import Passage
from pinfold.core.refs import Ref

_MOST_KEYS = 48
_RARE = 12  # chunks. A key in no more has all its mentions recalled, up to `_ALL`
_ALL, _NEWEST, _BEST = 20, 3, 2  # mentions. A commoner key has its newest, and those that match the request best
_MOST_READ = 200  # chunks, for each key
_DATA_LINES, _DATA_LINE = 8, 48  # so many lines of more than so many characters, alike in form, are pasted data
_ORDER = 400  # characters. In a request of no more, any rare word may be a key
_SHORT_MESSAGE = 150  # tokens
_AROUND = 300  # characters on each side of a key
_BEFORE, _AFTER = 2, 5  # lines

_LETTER = rf"[^\W{UNSPACED}]"
_QUOTED = re.compile(r"[\"“«「『`]([^\"“”«»「」『』`\n]{2,120})[\"”»」』`]|(?<!\w)['‘]([^'‘’\n]{3,120})['’](?!\w)")
_WORD = re.compile(rf"{_LETTER}+(?:[-./\\:@+]{{1,3}}{_LETTER}+)*")
_PLAIN_WORD = re.compile(r"\b[^\W\d_]{3,}\b")
_CODE = re.compile(r"\d|_|[a-z][A-Z]|^[A-Z]{5,}$|\w\w[.@]\w\w|\w\w\.[a-z]$|/.*/|-.*-")
_EVERYDAY_NUMBER = re.compile(r"(?:\d\d?(?:[-.:/]\d\d?)?|(?:19|20)\d\d|\d{1,2}0{2,3})(?:[a-z]{1,2}|(?:-[a-z]+)+)?")
_NUMBERED = re.compile(rf"(?<!\w)(?:{_LETTER}{{3,20}} #?|#)\d{{1,4}}(?![-.:/]?\w)")
_VARYING = re.compile(r"\w*\d\w*")
_FORM = re.compile(r"[^\W0]+")
_FORM_MARKS = 6
_DEFINES = re.compile(r"[\"']?\s?(?:[:=\t|]|->)")


def keys_in(text: str) -> list[str]:
    """A request's keys, in lower case. A small number is one only with the word before it, as in "room 12"."""
    text = _without_data(text)
    quoted = [double or single for double, single in _QUOTED.findall(text)]
    codes = [word for word in _WORD.findall(text) if len(word) > 2 and _CODE.search(word)]
    codes = [code for code in codes if not _EVERYDAY_NUMBER.fullmatch(code)]
    file_names = [name for code in codes if "." in (name := code.rpartition("/")[2])]
    numbered = [phrase for phrase in _NUMBERED.findall(text) if phrase.split()[-1].lstrip("#") not in codes]
    found = (key.strip(" .,?!").lower() for key in (*codes, *quoted, *file_names, *numbered))
    return [key for key in dict.fromkeys(found) if terms(key)][:_MOST_KEYS]


def _without_data(text: str) -> str:
    """The keys in rows of pasted data ask for nothing."""
    lines = text.split("\n")
    forms = [_form(line) if len(line) > _DATA_LINE else None for line in lines]
    rows = {form for form in forms if form is not None and forms.count(form) >= _DATA_LINES}
    return "\n".join(line for line, form in zip(lines, forms, strict=True) if form not in rows)


def _form(line: str) -> str:
    """The first marks of a line, without its words. Rows of one log or table have the same, and prose has few."""
    marks = _FORM.sub("w", _VARYING.sub("0", line[:120].strip()))
    return marks[:_FORM_MARKS] if marks[:_FORM_MARKS].strip("w ,.'") else line


class KeyFinder:
    """Looks up the keys of one request or step, whose text is `asking`. `matches` must have all their terms."""

    def __init__(self, context: Context, index: Index, matches: Matches, asking: str) -> None:
        self._context, self._index, self._matches, self._asking = context, index, matches, asking
        self._echoes = {_VARYING.sub("0", line.strip()) for line in asking.split("\n")}

    def find(self, keys: Sequence[str], scores: Scores) -> list[Passage]:
        """Every key's newest mention, then every key's second, so that no key takes another's room.

        `scores` say how well each chunk matches the rest of the request.
        """
        words = dict.fromkeys(_PLAIN_WORD.findall(self._asking.lower())) if len(self._asking) <= _ORDER else {}
        found = [self.mentions(key, scores) for key in keys] + [self._entries(w) for w in words if w not in keys]
        return [passage for passage in chain.from_iterable(zip_longest(*found)) if passage]

    def mentions(self, key: str, scores: Scores | None = None) -> list[Passage]:
        """Where a key stands, newest first."""
        chunks = self._matches.holding_all(terms(key))
        is_rare = len(chunks) <= _RARE
        found = list(islice(self._lines(key, self._newest_first(chunks)), _ALL if is_rare else _NEWEST))
        if found and not is_rare and scores is not None:
            best_first = chunks[np.argsort(-scores[chunks], kind="stable")[:_MOST_READ]]
            found += islice(self._lines(key, best_first.tolist()), _BEST)
        return _linked(found)

    def _entries(self, word: str) -> list[Passage]:
        """Where a plain word is the key of a row, as in `walrus = 7`, newest first."""
        stems = terms(word)
        if not all(0 < self._matches.frequency.get(stem, 0) <= _RARE for stem in stems):
            return []
        chunks = self._newest_first(self._matches.holding_all(stems))
        given = [chunk for chunk in chunks if self._context.transcript[self._number(chunk)].role != "assistant"]
        return _linked(list(islice(self._lines(word, given, defining=True), _NEWEST)))

    def _number(self, chunk: int) -> int:
        return int(self._index.numbers[chunk])

    def _newest_first(self, chunks: Ints) -> list[int]:
        """By their messages' true order, in which one that the client has changed keeps its old place."""
        newest = chunks[::-1][:_MOST_READ].tolist()
        return sorted(newest, key=lambda chunk: -self._context.rank(self._number(chunk)))

    def _lines(self, key: str, chunks: Sequence[int], *, defining: bool = False) -> Iterator[Passage]:
        for chunk in map(self._index.passage, chunks):
            if key not in chunk.text.lower():
                continue
            lines = chunk.text.split("\n")
            for at in reversed(range(len(lines))):
                column = _column(lines[at].lower(), key)
                if column is None or _VARYING.sub("0", lines[at].strip()) in self._echoes:
                    continue  # an earlier request of the same form holds no answer
                if not defining or (_DEFINES.match(lines[at], column + len(key)) and _is_row(lines, at)):
                    yield self._surroundings(chunk, lines, at, column)

    def _surroundings(self, chunk: Passage, lines: list[str], at: int, column: int) -> Passage:
        """As much as makes sense of a line. A row stands alone, since its neighbours are other keys' old values."""
        message = self._context.transcript[chunk.ref.number]
        start = sum(len(line) + 1 for line in lines[:at])
        end = start + len(lines[at])
        if _is_row(lines, at):
            return part(chunk, start, end)
        if message.tokens <= _SHORT_MESSAGE:
            return Passage(Ref(chunk.ref.number), message.body)
        if len(lines[at]) > 3 * _AROUND:
            key = start + column
            return part(chunk, max(start, key - _AROUND), min(end, key + 2 * _AROUND))
        before, after = lines[max(at - _BEFORE, 0) : at][::-1], lines[at + 1 : at + 1 + _AFTER]
        return part(chunk, start - _fitting(before), end + _fitting(after))


def _linked(found: list[Passage]) -> list[Passage]:
    """Points each of a key's older mentions at the first, which is the newest."""
    distinct = list(dict.fromkeys(found))
    return distinct[:1] + [passage._replace(newest=distinct[0]) for passage in distinct[1:]]


def _column(line: str, key: str) -> int | None:
    """Where a key stands in a line, other than as a part of a longer word or number."""
    at = line.find(key)
    while at >= 0:
        around = line[max(at - 1, 0) : at] + line[at + len(key) : at + len(key) + 1]
        if not key.isascii() or not any(mark.isascii() and (mark.isalnum() or mark == "_") for mark in around):
            return at
        at = line.find(key, at + 1)
    return None


def _is_row(lines: Sequence[str], at: int) -> bool:
    neighbours = [*lines[max(at - 2, 0) : at], *lines[at + 1 : at + 3]]
    return sum(_form(line) == _form(lines[at]) for line in neighbours) >= 2


def _fitting(lines: Sequence[str]) -> int:
    """The characters of as many of these lines, from the first, as fit beside a key."""
    return max((size for size in accumulate(len(line) + 1 for line in lines) if size <= _AROUND), default=0)
