"""Where notes and memories are kept: in the branch, or for a named user."""

from typing import Protocol

import msgspec

from pinfold.core.errors import ToolError
from pinfold.policies.context import PolicyContext
from pinfold.store.memories import Memory
from pinfold.store.user_memories import UserMemories

MOST_ENTRIES = 500
_FULL = f"There are {MOST_ENTRIES} already, which is the limit. Update or delete one."


class MemoryStore(Protocol):
    async def get(self, key: str) -> Memory | None: ...

    async def newest(self, limit: int = MOST_ENTRIES) -> list[Memory]: ...

    async def put(self, piece: Memory, *, append: bool) -> None: ...

    async def remove(self, key: str) -> None: ...


class _BranchStore:
    def __init__(self, work: PolicyContext, prefix: str) -> None:
        self._state, self._prefix = work.state, prefix

    def _names(self) -> list[str]:
        return [name for name in reversed(self._state) if name.startswith(self._prefix)]

    async def get(self, key: str) -> Memory | None:
        written = self._state.get(self._prefix + key)
        return msgspec.json.decode(written, type=Memory) if written else None

    async def newest(self, limit: int = MOST_ENTRIES) -> list[Memory]:
        return [msgspec.json.decode(self._state[name], type=Memory) for name in self._names()[:limit]]

    async def put(self, piece: Memory, *, append: bool) -> None:
        old = await self.get(piece.key)
        if not old and len(self._names()) >= MOST_ENTRIES:
            raise ToolError(_FULL)
        await self.remove(piece.key)  # so that it becomes the newest
        memory = old.extended(piece) if old and append else piece
        self._state[self._prefix + piece.key] = msgspec.json.encode(memory).decode()

    async def remove(self, key: str) -> None:
        self._state.pop(self._prefix + key, None)


class _UserStore:
    def __init__(self, work: PolicyContext, memories: UserMemories) -> None:
        self._work, self._memories = work, memories

    async def get(self, key: str) -> Memory | None:
        return await self._memories.get(key)

    async def newest(self, limit: int = MOST_ENTRIES) -> list[Memory]:
        return await self._memories.newest(limit)

    async def put(self, piece: Memory, *, append: bool) -> None:
        number = len(self._work.context.transcript)
        if not await self._memories.put(piece, number, append=append, limit=MOST_ENTRIES):
            raise ToolError(_FULL)

    async def remove(self, key: str) -> None:
        await self._memories.remove(key)


def store_for(work: PolicyContext, kind: str) -> MemoryStore:
    """`kind` is "note" or "memory". There is no shared place for the memories of unnamed users."""
    if kind == "memory" and work.memories:
        return _UserStore(work, work.memories)
    return _BranchStore(work, f"{kind}:")
