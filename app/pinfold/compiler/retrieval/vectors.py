"""The vectors of messages, for recall by meaning. They are made in the background, and no turn depends on them."""

import asyncio
import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Protocol

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from pinfold.compiler.retrieval.dates import without_stamp
from pinfold.compiler.retrieval.index import Index, Scores, spans
from pinfold.core.errors import EmbeddingFailed
from pinfold.core.message import Message

log = logging.getLogger(__name__)

Vector = NDArray[np.int8]
"""Of unit length, in 127ths. A message has a row for each of its chunks."""

_SCALE = 127
_CHARACTERS = 1000  # of a chunk: about what a small model reads
_MOST_CHUNKS = 128  # of one message, so that a huge log does not hold up the rest
_BATCH = 8  # texts
_SHORT = 1000  # characters. Short messages from users go first: they are quick, and hold most of what is asked for
_WAIT_SECONDS = 2
_RETRY_SECONDS = 60
_ENTRY_BYTES = 400  # the objects around an array, and a cache's entry
_WAITING_SHARE = 0.25  # of the cache, for the text that has yet to be embedded
_FEWEST_CHUNKS = 8  # with fewer, what is usual for a conversation cannot be told


class Embedder(Protocol):
    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """A row for each text. Raises EmbeddingFailed."""


class Vectors:
    """Call `similarity` from a thread, and the rest from the event loop."""

    def __init__(self, embedder: Embedder, cache_bytes: int) -> None:
        self._embedder = embedder
        self._most_waiting = int(cache_bytes * _WAITING_SHARE)
        self._known: LRUCache[int, Vector] = LRUCache(
            cache_bytes - self._most_waiting, getsizeof=lambda rows: rows.nbytes + _ENTRY_BYTES
        )
        self._lock = threading.Lock()
        self._first: dict[int, str] = {}
        self._later: dict[int, str] = {}
        self._waiting_bytes = 0
        self._worker: asyncio.Task[None] | None = None
        self._failed_at: float | None = None

    @property
    def bytes(self) -> int:
        return int(self._known.currsize) + self._waiting_bytes

    @property
    def is_idle(self) -> bool:
        return self._worker is None or self._worker.done()

    def add(self, transcript: Sequence[Message]) -> None:
        """Starts on the messages that have no vectors yet, as far as the queue has room."""
        if self._failed_at is not None and time.monotonic() < self._failed_at + _RETRY_SECONDS:
            return
        room = self._known.maxsize / 2  # a branch that outgrew the cache would be embedded again on every turn
        for message in reversed(transcript):
            key = hash(message.raw)
            room -= min(len(message.raw), _MOST_CHUNKS * _CHARACTERS) + 2 * _ENTRY_BYTES
            if room < 0 or self._waiting_bytes > self._most_waiting:
                break
            if key not in self._known and key not in self._first and key not in self._later and message.body:
                queue = self._first if message.role == "user" and len(message.body) <= _SHORT else self._later
                queue[key] = message.body
                self._waiting_bytes += len(message.body)
        if (self._first or self._later) and self.is_idle:
            self._worker = asyncio.create_task(self._turn())

    async def catch_up(self) -> None:
        """Gives the background work a moment to finish."""
        if self._worker and self._failed_at is None:
            await asyncio.wait([self._worker], timeout=_WAIT_SECONDS)

    async def of_query(self, text: str) -> Vector | None:
        """None if the embedder is not ready, or is slow."""
        if not self._known or self._failed_at is not None:
            return None
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                return np.asarray((await self._embed([text]))[0])
        except TimeoutError:
            self._fail(EmbeddingFailed(f"the embedder took more than {_WAIT_SECONDS} seconds over a request"))
        except Exception as error:
            self._fail(error)
        return None

    def similarity(self, transcript: Sequence[Message], index: Index, query: Vector) -> Scores:
        """How near each chunk is to the query: 0 for the conversation's median chunk, or one without a vector, up to 1.

        Models differ in the cosine that they give to unrelated texts, and measuring from the median cancels that.
        """
        with self._lock:
            known = [(number, self._known.get(hash(message.raw))) for number, message in enumerate(transcript)]
        found = {number: rows for number, rows in known if rows is not None and rows.shape[1] == len(query)}
        scores = np.zeros(len(index.numbers))
        sizes = np.array([len(rows) for rows in found.values()], np.intp)
        if sizes.sum() >= _FEWEST_CHUNKS:
            cosines = np.concatenate(list(found.values()), dtype=np.float32) @ query.astype(np.float32) / _SCALE**2
            starts = index.numbers.searchsorted(list(found))
            chunks = np.arange(len(cosines)) + (starts + sizes - sizes.cumsum()).repeat(sizes)
            usual = float(np.median(cosines))
            scores[chunks] = np.clip((cosines - usual) / max(1 - usual, 0.01), 0, 1)
        return scores * index.searched

    def forget(self) -> None:
        """Drops every vector, and all work in hand."""
        if self._worker:
            self._worker.cancel()
        self._worker = None
        self._drop_waiting()
        with self._lock:
            self._known.clear()

    async def _turn(self) -> None:
        try:
            while queue := self._first or self._later:
                key = next(iter(queue))
                body = queue[key]
                texts = [body[start:end] for start, end in islice(spans(body), _MOST_CHUNKS)]
                rows = [await self._embed(texts[start : start + _BATCH]) for start in range(0, len(texts), _BATCH)]
                with self._lock, suppress(ValueError):  # they are larger than the whole cache
                    self._known[key] = np.concatenate(rows)
                self._waiting_bytes -= len(queue.pop(key, ""))
                self._failed_at = None
        except Exception as error:
            self._fail(error)
            self._drop_waiting()

    async def _embed(self, texts: Sequence[str]) -> Vector:
        vectors = await self._embedder.embed([without_stamp(text)[:_CHARACTERS].strip() or "." for text in texts])
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.asarray(np.round(_SCALE * vectors / np.maximum(lengths, 1e-9)), np.int8)

    def _fail(self, error: Exception) -> None:
        if self._failed_at is None:
            cause = str(error) if isinstance(error, EmbeddingFailed) else type(error).__name__
            log.warning("Recall goes by words alone until the embedder works: %s.", cause)
        self._failed_at = time.monotonic()

    def _drop_waiting(self) -> None:
        self._first.clear()
        self._later.clear()
        self._waiting_bytes = 0
