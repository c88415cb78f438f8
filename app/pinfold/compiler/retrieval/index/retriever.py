"""Keeps the index of every live branch, for recall and for the search tools."""

from collections.abc import Sequence

from pinfold.compiler.analysis.facts import is_typed
from pinfold.compiler.retrieval.index.bm25 import Index, Scores
from pinfold.compiler.retrieval.index.segment import Segment
from pinfold.compiler.retrieval.index.vectors import Embedder, Vector, Vectors
from pinfold.compiler.retrieval.query.dates import day_given, may_give_date
from pinfold.core.caches import Cache, Caches
from pinfold.core.message import Message
from pinfold.core.refs import Runs

_SIZES = (1024, 256, 64, 16, 4, 1)
"""The sizes of segments, in messages. Each is joined from those of the next size, so a message is read only once."""


class Retriever:
    """A cache of segments, known by the messages that they index. Branches share those of their common past."""

    def __init__(self, caches: Caches | None = None, embedder: Embedder | None = None) -> None:
        caches = caches or Caches()
        self._segments: Cache[int, Segment] = caches.new()
        self.vectors: Vectors | None = None
        if embedder:  # vectors are slow to make, so other entries must not push them out
            room = caches.budget // 8
            self.vectors = Vectors(embedder, room)
            caches.include(self.vectors.forget, room)

    def index(self, transcript: Sequence[Message], among: Runs) -> Index:
        """An index that searches the messages `among`. It reads any that are new, so call it off the event loop."""
        segments, start = [], 0
        for level, size in enumerate(_SIZES):
            while start + size <= len(transcript):
                segments.append(self._segment(transcript[start : start + size], level, keep=True))
                start += size
        return Index(segments, lambda number: transcript[number].body, among)

    def similarity(self, transcript: Sequence[Message], index: Index, meaning: Vector | None) -> Scores | None:
        """How near each chunk is to a query's vector. None where there is no vector, and so only words count."""
        return self.vectors.similarity(transcript, index, meaning) if self.vectors and meaning is not None else None

    def _segment(self, messages: Sequence[Message], level: int, *, keep: bool) -> Segment:
        """Without `keep` the segment is wanted as a part of a larger one, which takes its place in the cache."""
        key = hash(tuple([message.raw for message in messages]))
        segment = self._segments.get(key) if keep else self._segments.pop(key)
        if segment is not None:
            return segment
        if len(messages) == 1:
            message = messages[0]
            day = day_given(message.text) if may_give_date(message) else 0
            segment = Segment.of([message.body], typed=is_typed(message), day=day)
        else:
            size = _SIZES[level + 1]
            parts = (messages[start : start + size] for start in range(0, len(messages), size))
            segment = Segment.joined([self._segment(part, level + 1, keep=False) for part in parts])
        return self._segments.put(key, segment, segment.bytes) if keep else segment
