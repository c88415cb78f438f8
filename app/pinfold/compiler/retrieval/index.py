"""The BM25 index of a branch's messages."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pinfold.compiler.retrieval.query import CHANGES, tells_of_self
from pinfold.compiler.retrieval.terms import terms
from pinfold.core.context import FoundPassage
from pinfold.core.message import Ref, Runs
from pinfold.core.text import sentence_ends

# ----------------------------------------------------------------------------------------------------------------------
# The inverted index of a run of messages: two flat arrays, which hold no text.
#
# A search library's index would do the same job, but could not be shared by branches or counted within `cache_mb`.

CHUNK_CHARACTERS = 1600

# A posting is one 64-bit number: a term's hash, a chunk, and how often the chunk has the term. Sorting groups by term.
_COUNT_BITS, _CHUNK_BITS = 4, 24
_MOST_COUNT = 2**_COUNT_BITS - 1
_BELOW_TERM = np.uint64(2 ** (_COUNT_BITS + _CHUNK_BITS) - 1)
_OBJECT_BYTES = 700  # the objects around the arrays, and a cache's entry

NUMBER, START, END, LINE, LENGTH, VOICE, DAY, CHANGE, REPEATS = _COLUMNS = range(9)
"""The columns of `Segment.chunks`: the message, the span of its body, the first line, how many terms, who speaks, the
day that the message gives as its own (0 for none), whether it announces a change, and whether its message is
repetitive."""

_REPETITIVE = 4  # terms for each distinct word. Prose of a few pages has under three


class Voice(IntEnum):
    OTHER = 0
    USER = 1
    USER_OF_SELF = 2
    """A user who tells something of their own life."""


Postings = NDArray[np.uint64]
Ints = NDArray[np.intp]


def spans(text: str, characters: int = CHUNK_CHARACTERS) -> Iterator[tuple[int, int]]:
    """Where each chunk starts and ends. The line break between two chunks belongs to neither."""
    start = 0
    while start < len(text):
        end = _chunk_end(text, start, characters)
        yield start, end
        start = end + text.startswith("\n", end)


def _chunk_end(text: str, start: int, characters: int) -> int:
    """Prefers the end of a paragraph, then of a line, then of a sentence or a word."""
    limit, half = start + characters, start + characters // 2
    if limit >= len(text):
        return len(text)
    if (paragraph := text.rfind("\n\n", half, limit)) >= 0:
        return paragraph + 1
    if (line := text.rfind("\n", start + 1, limit + 1)) >= 0:
        return line
    if stop := max(sentence_ends(text, half, limit - 1), default=0):
        return stop + text.startswith(" ", stop)
    for gap in " ,":
        if (found := text.rfind(gap, half, limit)) >= 0:
            return found + len(gap)
    return limit


def _voice(chunk: str, typed: bool) -> Voice:
    if not typed:
        return Voice.OTHER
    return Voice.USER_OF_SELF if tells_of_self(chunk) else Voice.USER


def term_keys(wanted: Sequence[str]) -> Postings:
    """The lowest posting that each term could have."""
    return np.array([hash(term) for term in wanted], np.int64).view(np.uint64) & ~_BELOW_TERM


@dataclass(frozen=True, slots=True)
class Segment:
    postings: Postings
    chunks: NDArray[np.int32]
    """A row for each chunk, in order. Messages are numbered from the segment's first."""
    messages: int

    @classmethod
    def of(cls, texts: Sequence[str], *, typed: bool = False, day: int = 0) -> "Segment":
        """`typed` says that a user typed the texts."""
        hashes, places, rows = array("q"), array("I"), list[list[int]]()
        for number, text in enumerate(texts):
            line, first, words = 1, len(rows), set[str]()
            for start, end in spans(text):
                piece = text[start:end]
                counts = Counter(terms(piece))
                words.update(counts)
                chunk = len(rows) << _COUNT_BITS
                hashes.extend(map(hash, counts))
                places.extend([chunk | (count if count < _MOST_COUNT else _MOST_COUNT) for count in counts.values()])
                changes = bool(CHANGES.search(piece))
                rows.append([number, start, end, line, counts.total(), _voice(piece, typed), day, changes, 0])
                line += text.count("\n", start, end + 1) if text.startswith("\n", end) else text.count("\n", start, end)
            if sum(row[LENGTH] for row in rows[first:]) > _REPETITIVE * sum(map(str.isalpha, words)):
                for row in rows[first:]:
                    row[REPEATS] = 1
        postings = np.frombuffer(hashes, np.uint64) & ~_BELOW_TERM
        postings |= np.frombuffer(places, np.uint32)
        postings.sort()
        return cls(postings, np.array(rows, np.int32).reshape(-1, len(_COLUMNS)), len(texts))

    @classmethod
    def joined(cls, parts: Sequence["Segment"]) -> "Segment":
        """One segment for consecutive ones. No text is read again."""
        postings = np.concatenate([part.postings for part in parts])
        done = chunks = 0
        for part in parts:
            postings[done : done + len(part.postings)] += np.uint64(chunks << _COUNT_BITS)
            done, chunks = done + len(part.postings), chunks + len(part.chunks)
        postings.sort()
        return cls(postings, chunk_table(parts), sum(part.messages for part in parts))

    @property
    def bytes(self) -> int:
        return self.postings.nbytes + self.chunks.nbytes + _OBJECT_BYTES

    def holding(self, keys: Postings) -> tuple[Ints, Ints, Ints]:
        """For each posting of these terms: which of them it is for, its chunk, and how often the chunk has the term."""
        starts = self.postings.searchsorted(keys)
        sizes = self.postings.searchsorted(keys | _BELOW_TERM, "right") - starts
        which = np.arange(len(keys)).repeat(sizes)
        positions = np.arange(len(which)) + (starts + sizes - sizes.cumsum())[which]
        found = (self.postings[positions] & _BELOW_TERM).astype(np.intp)
        return which, found >> _COUNT_BITS, found & _MOST_COUNT


def chunk_table(parts: Sequence[Segment]) -> NDArray[np.int32]:
    """The chunks of consecutive segments, with messages numbered from the first one's."""
    table = np.concatenate([part.chunks for part in parts])
    firsts = np.cumsum([0, *(part.messages for part in parts[:-1])], dtype=np.int32)
    table[:, NUMBER] += firsts.repeat([len(part.chunks) for part in parts])
    return table


# ----------------------------------------------------------------------------------------------------------------------
# BM25 over the chunks of a branch's messages.

Scores = NDArray[np.float64]
"""One for each chunk of an index."""

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75  # BM25's k1 and b


class Index:
    """Searches some of a branch's messages. Scores depend on those alone, and not on how segments divide them."""

    def __init__(self, segments: Sequence[Segment], body: Callable[[int], str], among: Runs) -> None:
        self._segments = segments or [Segment.of([])]
        self._body = body
        self._chunks = chunk_table(self._segments)
        self.numbers = self._chunks[:, NUMBER]
        """The message of each chunk."""
        self.voices = self._chunks[:, VOICE]
        self.announces_change = self._chunks[:, CHANGE]
        self.searched = self.within(among)
        self.size = int(self.searched.sum())

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Index":
        """An index for one use, over texts that are no branch."""
        return cls([Segment.of(texts)], texts.__getitem__, ((0, len(texts)),))

    def within(self, runs: Runs) -> NDArray[np.bool_]:
        """Whether each chunk belongs to one of these messages."""
        inside = np.zeros(len(self.numbers), np.bool_)
        for start, end in self.numbers.searchsorted(np.array(runs).reshape(-1, 2) + np.array([0, 1])).tolist():
            inside[start:end] = True
        return inside

    def days(self) -> Ints:
        """For each chunk, the last day that the conversation had given by then, as an ordinal, or else 0."""
        given = self._chunks[:, DAY]
        return np.asarray(given[np.maximum.accumulate(np.arange(len(given)) * (given != 0))].clip(min=0), np.intp)

    def dated(self) -> tuple[int, ...]:
        """The searched messages that give their own date."""
        return tuple(dict.fromkeys(self.numbers[(self._chunks[:, DAY] != 0) & self.searched].tolist()))

    def repetitive(self) -> list[int]:
        """The searched messages that use few words many times, as logs and small print do."""
        return list(dict.fromkeys(self.numbers[(self._chunks[:, REPEATS] != 0) & self.searched].tolist()))

    def is_repetitive(self, number: int) -> bool:
        return number in self._repetitive

    @cached_property
    def _repetitive(self) -> frozenset[int]:
        return frozenset(self.repetitive())

    def match(self, terms: Sequence[str]) -> "Matches":
        """Looks these distinct terms up."""
        keys, found, first = term_keys(terms), [], 0
        for segment in self._segments:
            which, chunks, counts = segment.holding(keys)
            found.append((which, chunks + first, counts))
            first += len(segment.chunks)
        which, chunks, counts = map(np.concatenate, zip(*found, strict=True))
        kept = self.searched[chunks]
        which, chunks, counts = which[kept], chunks[kept], counts[kept]
        return Matches(self, terms, which, chunks, counts * (_SATURATION + 1) / (counts + self._damping[chunks]))

    @cached_property
    def _damping(self) -> Scores:
        lengths = self._chunks[:, LENGTH]
        average = max(int(lengths[self.searched].sum()), 1) / max(self.size, 1)
        return _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * lengths / average)

    def span(self, chunk: int) -> tuple[int, int, int]:
        """A chunk's message, and where in its body the chunk starts and ends."""
        number, start, end, *_ = self._chunks[chunk].tolist()
        return number, start, end

    def text(self, chunk: int) -> str:
        number, start, end = self.span(chunk)
        return self._body(number)[start:end]

    def passage(self, chunk: int) -> FoundPassage:
        number, start, end, line, *_ = self._chunks[chunk].tolist()
        body = self._body(number)
        text = body[start:end]
        if len(text) == len(body):
            return FoundPassage(Ref(number), text)
        offset = start - body.rfind("\n", 0, start) - 1
        return FoundPassage(Ref(number, line, line + text.count("\n")), text, offset)


class Matches:
    """Where the terms of a query occur."""

    def __init__(self, index: Index, terms: Sequence[str], which: Ints, chunks: Ints, strengths: Scores) -> None:
        self._terms, self._which, self._chunks, self._strengths = terms, which, chunks, strengths
        self._length = len(index.numbers)
        counts = np.bincount(which, minlength=len(terms))
        self.frequency: dict[str, int] = dict(zip(terms, counts.tolist(), strict=True))
        """How many chunks hold each term."""
        rarity = np.log((index.size + 1) / (counts + 0.5)) / np.log((index.size + 2) / 1.5)
        self.rarity: dict[str, float] = dict(zip(terms, np.where(counts, rarity, 0).tolist(), strict=True))
        """Nearly 1 for a term that one chunk holds, nearly 0 for one that all do, and 0 for one that none does."""

    def scores(self, weights: Mapping[str, float]) -> Scores:
        """A term scores its weight in a chunk of average length that holds it once."""
        each = np.array([weights.get(term, 0.0) for term in self._terms])
        return np.bincount(self._chunks, each[self._which] * self._strengths, self._length).astype(np.float64)

    def held_by(self, chunks: NDArray[np.bool_]) -> frozenset[str]:
        """The terms that any of these chunks holds."""
        return frozenset(self._terms[which] for which in self._which[chunks[self._chunks]].tolist())

    def holding_all(self, terms: Sequence[str]) -> Ints:
        """The chunks that hold every one of these terms, oldest first."""
        wanted = frozenset(terms)
        among = np.array([term in wanted for term in self._terms], np.bool_)
        return np.flatnonzero(np.bincount(self._chunks[among[self._which]]) == len(wanted))


def best(scores: Scores, limit: int) -> list[int]:
    """The chunks that score, best first, and newest first among equals."""
    chunks = np.flatnonzero(scores > 0)
    if len(chunks) > limit > 0:
        chunks = chunks[scores[chunks] >= np.partition(scores[chunks], -limit)[-limit]]
    return list(chunks[np.lexsort((-chunks, -scores[chunks]))][:limit].tolist())
