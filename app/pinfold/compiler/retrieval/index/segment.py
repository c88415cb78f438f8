"""The inverted index of a run of messages: two flat arrays, which hold no text.

A search library's index would do the same job, but could not be shared by branches or counted within `cache_mb`, and
tantivy's takes 15 MB to write.
"""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from pinfold.compiler.retrieval.query.intent import tells_of_self
from pinfold.compiler.retrieval.query.terms import terms

CHUNK_CHARACTERS = 1600

# A posting is one 64-bit number: a term's hash, a chunk, and how often the chunk has the term. Sorting groups by term.
_COUNT_BITS, _CHUNK_BITS = 4, 24
_MOST_COUNT = 2**_COUNT_BITS - 1
_BELOW_TERM = np.uint64(2 ** (_COUNT_BITS + _CHUNK_BITS) - 1)
_OBJECT_BYTES = 700  # the objects around the arrays, and a cache's entry

NUMBER, START, END, LINE, LENGTH, VOICE, DAY = _COLUMNS = range(7)
"""The columns of `Segment.chunks`: the message, the span of its body, the first line, how many terms, who speaks, and
the day that the message gives as its own (0 for none)."""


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
    for gap in (". ", "。", " ", ","):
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
        hashes, places, rows = array("q"), array("I"), list[tuple[int, ...]]()
        for number, text in enumerate(texts):
            line = 1
            for start, end in spans(text):
                counts = Counter(terms(text[start:end]))
                chunk = len(rows) << _COUNT_BITS
                hashes.extend(map(hash, counts))
                places.extend([chunk | (count if count < _MOST_COUNT else _MOST_COUNT) for count in counts.values()])
                rows.append((number, start, end, line, counts.total(), _voice(text[start:end], typed), day))
                line += text.count("\n", start, end + 1) if text.startswith("\n", end) else text.count("\n", start, end)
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
