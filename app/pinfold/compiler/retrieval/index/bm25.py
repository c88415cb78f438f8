"""BM25 over the chunks of a branch's messages."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pinfold.compiler.retrieval.index.segment import DAY, LENGTH, NUMBER, VOICE, Ints, Segment, chunk_table, term_keys
from pinfold.core.evidence import Passage
from pinfold.core.refs import Ref, Runs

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

    def passage(self, chunk: int) -> Passage:
        number, start, end, line, *_ = self._chunks[chunk].tolist()
        body = self._body(number)
        text = body[start:end]
        if len(text) == len(body):
            return Passage(Ref(number), text)
        offset = start - body.rfind("\n", 0, start) - 1
        return Passage(Ref(number, line, line + text.count("\n")), text, offset)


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
