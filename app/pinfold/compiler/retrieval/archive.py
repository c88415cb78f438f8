"""A search index over the messages that a view no longer shows whole."""

import math
import threading
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from cachetools import TTLCache

from pinfold.compiler.retrieval.search import Index, Phrase
from pinfold.core.caches import erasable
from pinfold.core.context import Context
from pinfold.core.refs import Ref

_SHARD = 1024  # messages. Only the newest shard is indexed again after a fold
_CACHE_BYTES = 2**26
_SHARD_BYTES = 200_000  # what even an empty index holds

_shards: TTLCache[int, Index] = TTLCache(_CACHE_BYTES, 1800, getsizeof=lambda index: _size(index))
_lock = threading.Lock()


def _size(index: Index) -> int:
    return min(_SHARD_BYTES + 2 * sum(len(text) for _, text in index.chunks), _CACHE_BYTES)


def forget() -> None:
    """Drops the cached indexes, which hold conversations' text."""
    with _lock:
        _shards.clear()


erasable(forget)


def _shard(context: Context, numbers: Sequence[int]) -> Index:
    key = hash(tuple((number, context.transcript[number].raw) for number in numbers))
    with _lock:
        index = _shards.get(key)
    if index is None:
        index = Index({number: context.transcript[number].body for number in numbers})
        with _lock:
            _shards[key] = index
    return index


class Passage(NamedTuple):
    ref: Ref
    text: str
    score: float


def _idf(frequency: int, chunks: int) -> float:
    return math.log(1 + (chunks - frequency + 0.5) / (frequency + 0.5))


class Archive:
    def __init__(self, context: Context, numbers: Sequence[int]) -> None:
        self.numbers = frozenset(numbers)
        groups = groupby(sorted(numbers), lambda number: number // _SHARD)
        self.shards = [_shard(context, list(group)) for _, group in groups]
        self.size = sum(len(shard.chunks) for shard in self.shards)

    def frequency(self, phrase: Phrase) -> int:
        return sum(shard.frequency(phrase) for shard in self.shards)

    def rarity(self, phrase: Phrase) -> float:
        """1 for what one chunk holds, near 0 for what all do, and 0 for what none does."""
        frequency = self.frequency(phrase)
        return _idf(frequency, self.size) / _idf(1, self.size) if frequency else 0

    def rank(self, weights: Mapping[Phrase, float], limit: int) -> list[Passage]:
        """Best first. A term scores its weight in a chunk of average length that holds it once, in any shard."""
        found = []
        for shard in self.shards:
            size = len(shard.chunks)
            local = {
                phrase: weight / sum(_idf(shard.frequency((term,)), size) for term in phrase)
                for phrase, weight in weights.items()
                if weight
            }
            found += [Passage(*shard.chunks[at], score) for at, score in shard.rank(local, limit)]
        return sorted(found, key=lambda passage: (-passage.score, -passage.ref.number))[:limit]
