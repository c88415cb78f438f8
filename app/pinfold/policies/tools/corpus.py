"""What a branch's model may search, and the index over it."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple
from weakref import WeakSet

from pinfold.compiler.retrieval.search import CHUNK_CHARACTERS, Index, Line, Phrase, best_lines, chunks
from pinfold.core.context import Context
from pinfold.policies.context import PolicyContext
from pinfold.policies.tools.arguments import TextPosition

LOOK_UPS = frozenset({"searchContext", "readChunk", "readMultiChunks", "readNote", "readMemory"})
DOCUMENT_CHARACTERS = 50_000
"""A longer message has an index of its own, so that it is built once."""
_SHARD = 128  # messages. Only the newest shard is indexed again as the branch grows
_LINES = 4
CACHE_BYTES = 2**27
_SHARD_BYTES = 200_000  # what even an empty index holds
_GROWTH = 4  # the message, its chunks and the index


class Chunk(NamedTuple):
    place: TextPosition
    text: str


class Match(NamedTuple):
    place: TextPosition
    lines: tuple[Line, ...]


def searchable(context: Context, client_tools: Collection[str]) -> list[int]:
    """Every message but the model's own look-ups, which would only find themselves and copies."""
    numbers, looking = [], False
    for number, message in enumerate(context.transcript):
        if message.role != "tool":
            # By name as well, since a trim leaves the hidden rounds before it unmarked.
            names = {call.name for call in message.calls if number in context.hidden or call.name not in client_tools}
            looking = not names.isdisjoint(LOOK_UPS)
        if not looking and not context.is_own(number):
            numbers.append(number)
    return numbers


def _chunks(number: int, body: str) -> Iterator[Chunk]:
    for ref, text in chunks(number, body):
        start = 0
        while start < len(text):  # more than once only for a line that is longer than a chunk
            end = start + CHUNK_CHARACTERS
            if end < len(text):
                end = text.rfind(" ", start + CHUNK_CHARACTERS // 2, end) + 1 or end
            yield Chunk(TextPosition(ref, start), text[start:end])
            start = end


def _content(context: Context, numbers: Sequence[int]) -> list[tuple[int, bytes]]:
    return [(number, context.transcript[number].raw) for number in numbers]


class _Shard:
    def __init__(self, context: Context, numbers: Sequence[int]) -> None:
        self.content = _content(context, numbers)
        self.bytes = _SHARD_BYTES + _GROWTH * sum(len(raw) for _, raw in self.content)
        self.chunks = [chunk for number in numbers for chunk in _chunks(number, context.transcript[number].body)]
        self.index = Index({position: chunk.text for position, chunk in enumerate(self.chunks)})

    def weights(self, rarity: dict[Phrase, float]) -> dict[Phrase, float]:
        """Cancels this shard's own idea of how rare a term is, so that scores compare across shards."""
        return {
            phrase: weight / sum(_rarity(self.index.frequency((term,)), len(self.chunks)) for term in phrase)
            for phrase, weight in rarity.items()
        }


def _rarity(frequency: int, size: int) -> float:
    return math.log(1 + (size - frequency + 0.5) / (frequency + 0.5))


class _Slot:
    """A place in a conversation's scratch. Its branches share it, so a shard is known by the bytes that it holds."""

    shard: _Shard | None = None
    used = 0.0

    def shard_of(self, context: Context, numbers: Sequence[int]) -> _Shard:
        shard = self.shard
        if not shard or shard.content != _content(context, numbers):
            shard = _Shard(context, numbers)
        with _lock:
            self.shard, self.used = shard, time.monotonic()
            _slots.add(self)
        return shard


# Weak, so that emptying a scratch is still all that erasure has to do.
_slots: WeakSet[_Slot] = WeakSet()
_lock = threading.Lock()


def _trim() -> None:
    """Bounds the indexes of all conversations together, sparing the one used last."""
    with _lock:
        total = 0
        for slot in sorted(_slots, key=lambda slot: -slot.used):
            size = slot.shard.bytes if slot.shard else 0
            if total and total + size > CACHE_BYTES:
                slot.shard = None
                _slots.discard(slot)
            total += size


class Corpus:
    """Slow to make the first time."""

    def __init__(self, work: PolicyContext, numbers: Sequence[int]) -> None:
        context = work.context
        groups: dict[int, list[int]] = defaultdict(list)
        for number in numbers:
            alone = len(context.transcript[number].body) > DOCUMENT_CHARACTERS
            groups[-1 - number if alone else number // _SHARD].append(number)
        self._shards: list[_Shard] = []
        for slot, group in groups.items():
            self._shards.append(work.indexes.setdefault(slot, _Slot()).shard_of(context, group))
        _trim()
        self.size = sum(len(shard.chunks) for shard in self._shards)

    def search(self, query: str, limit: int) -> list[Match]:
        """Best first, and newest first among equals."""
        phrases = dict.fromkeys(phrase for shard in self._shards for phrase in shard.index.phrases(query))
        rarity = {
            phrase: _rarity(sum(shard.index.frequency(phrase) for shard in self._shards), self.size)
            for phrase in phrases
        }
        ranked = [
            (score, shard.chunks[shard.index.chunks[at][0].number])
            for shard in self._shards
            for at, score in shard.index.rank(shard.weights(rarity), limit)
        ]
        ranked.sort(key=lambda pair: (-pair[0], -pair[1].place.ref.number))
        words = {phrase[0]: rarity[phrase] for phrase in sorted(rarity, key=lambda p: -rarity[p]) if len(phrase) == 1}
        return [Match(place, best_lines(place.ref, text, words, _LINES)) for _, (place, text) in ranked[:limit]]
