"""A gateway's large caches, which share one budget, and the list of all that an erasure must empty.

One budget, instead of a share for each cache, lets a single long conversation use all of the room.
"""

import threading
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import Any, Generic, TypeVar

from msgspec import Struct

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
Clear = Callable[[], None]

_KEPT_SHARE = 15 / 16  # of the budget after an eviction, which sorts every entry and so must be rare
_memoized: list[Clear] = []


def erasable(clear: Clear) -> Clear:
    """Has a function's own cache of text emptied at every erasure. It is outside the budget."""
    _memoized.append(clear)
    return clear


class _Entry(Struct, Generic[K, V]):
    key: K
    value: V
    size: int
    used: int
    cache: "Cache[K, V]"


class Caches:
    """Makes caches. When together they pass `budget` bytes, the entries that were used longest ago go."""

    def __init__(self, budget: int = 2**28) -> None:
        self.budget = budget
        self.bytes = 0
        self._caches: list[Cache[Any, Any]] = []
        self._others: list[Clear] = []
        self._clock = 0
        self._lock = threading.Lock()

    def new(self) -> "Cache[Any, Any]":
        cache = Cache[Any, Any](self)
        self._caches.append(cache)
        return cache

    def include(self, clear: Clear, size: int = 0) -> None:
        """Adds a cache that has its own rule for what to keep, and sets `size` bytes of the budget aside for it."""
        self._others.append(clear)
        self.budget -= size

    def forget(self) -> None:
        with self._lock:
            for cache in self._caches:
                cache._entries.clear()
            self.bytes = 0
        for clear in (*self._others, *_memoized):
            clear()

    def _evict(self) -> None:
        entries = [entry for cache in self._caches for entry in cache._entries.values()]
        for entry in sorted(entries, key=attrgetter("used")):
            if self.bytes <= self.budget * _KEPT_SHARE:
                return
            del entry.cache._entries[entry.key]
            self.bytes -= entry.size


class Cache(Generic[K, V]):
    """One kind of cached value. Any thread may use it, and a look-up takes no lock."""

    def __init__(self, owner: Caches) -> None:
        self._owner = owner
        self._entries: dict[K, _Entry[K, V]] = {}

    def get(self, key: K) -> V | None:
        if entry := self._entries.get(key):
            entry.used = self._owner._clock
            return entry.value
        return None

    def get_all(self, keys: Iterable[K]) -> list[V | None]:
        """Looks up a whole history. Do so before adding what is missing, or each addition may evict a later key."""
        entries, now = list(map(self._entries.get, keys)), self._owner._clock
        for entry in filter(None, entries):
            entry.used = now
        return [entry.value if entry else None for entry in entries]

    def missing(self, keys: Iterable[K]) -> list[K]:
        entries = self._entries
        return [key for key in keys if key not in entries]

    def put(self, key: K, value: V, size: int) -> V:
        """Keeps a value, unless it is larger than the whole budget. `size` is all the memory that it holds."""
        owner = self._owner
        if size <= owner.budget:
            with owner._lock:
                self._remove(key)
                self._entries[key] = _Entry(key, value, size, owner._clock, self)
                owner._clock += 1
                owner.bytes += size
                if owner.bytes > owner.budget:
                    owner._evict()
        return value

    def pop(self, key: K) -> V | None:
        with self._owner._lock:
            return self._remove(key)

    def _remove(self, key: K) -> V | None:
        if entry := self._entries.pop(key, None):
            self._owner.bytes -= entry.size
            return entry.value
        return None
