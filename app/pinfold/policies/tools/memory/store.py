"""Where notes and memories are kept: in the branch, or for a named user."""

from typing import Protocol

import msgspec
from sqlalchemy import Connection

from pinfold.policies.base import ToolError
from pinfold.policies.context import PolicyContext
from pinfold.store.memories import Memories, Memory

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
    """Caches nothing, so a deletion holds on every replica at once."""

    def __init__(self, work: PolicyContext, user: str) -> None:
        self._work, self._user = work, user

    def _memories(self, connection: Connection) -> Memories:
        return Memories(connection, self._work.database, self._work.tenant, self._user)

    async def get(self, key: str) -> Memory | None:
        def read(connection: Connection) -> Memory | None:
            memories = self._memories(connection)
            stored = memories.get(memories.id_of(key))
            return stored.memory if stored else None

        return await self._work.database.read(read)

    async def newest(self, limit: int = MOST_ENTRIES) -> list[Memory]:
        found = await self._work.database.read(lambda connection: self._memories(connection).newest(limit))
        return [stored.memory for stored in found]

    async def put(self, piece: Memory, *, append: bool) -> None:
        def write(connection: Connection) -> None:
            memories = self._memories(connection)
            id = memories.id_of(piece.key)
            if not memories.get(id) and memories.count() >= MOST_ENTRIES:
                raise ToolError(_FULL)
            if not append:
                memories.remove(id)
            memories.add(piece, self._work.vault.id, len(self._work.context.transcript))

        await self._work.database.write(write)

    async def remove(self, key: str) -> None:
        def write(connection: Connection) -> None:
            memories = self._memories(connection)
            memories.remove(memories.id_of(key))

        await self._work.database.write(write)


def store_for(work: PolicyContext, kind: str) -> MemoryStore:
    """`kind` is "note" or "memory". There is no shared place for the memories of unnamed users."""
    if kind == "memory" and work.vault.user:
        return _UserStore(work, work.vault.user)
    return _BranchStore(work, f"{kind}:")
