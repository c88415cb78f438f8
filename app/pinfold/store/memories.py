"""A named user's memories."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, delete, func, select

from pinfold.core.events import Event
from pinfold.core.memory import Memory
from pinfold.store import events, ids
from pinfold.store.database import Database, insert_new
from pinfold.store.scope import Scope
from pinfold.store.tables import memories, vaults

# ----------------------------------------------------------------------------------------------------------------------
# A named user's memories.
#
# A memory has a row for each piece that was appended to it, so that erasing a conversation takes exactly what was
# written there, and so that two conversations can append at once.

_ID_CHARACTERS = 20
_ID = func.substr(memories.c.id, 1, _ID_CHARACTERS).label("memory")


class Stored(NamedTuple):
    id: str
    user: str
    conversation: str
    """Where it was last written."""
    updated_at: int
    memory: Memory


class Memories:
    """The memories of a scope: one user's if it names one, else the whole tenant's."""

    def __init__(self, connection: Connection, database: Database, scope: Scope) -> None:
        self._connection, self._database, self._keys = connection, database, scope.keys(database)
        self._scope = [memories.c.tenant == scope.tenant]
        if scope.user is not None:
            self._scope.append(memories.c.user_key == self._keys.user)

    def id_of(self, key: str) -> str:
        assert self._keys.user
        return f"mem_{ids.spell(ids.digest(self._database.secret, 'memory', self._keys.user, key, size=10))}"

    def get(self, id: str) -> Stored | None:
        return next(iter(self._load([id])), None) if id.isascii() and id.isprintable() else None

    def newest(self, limit: int) -> list[Stored]:
        return self._first(limit, func.max(memories.c.updated_at).desc())

    def page(self, after: str, limit: int) -> list[Stored]:
        return self._first(limit, _ID, after < _ID)

    def count(self) -> int:
        return int(self._connection.scalar(select(func.count(_ID.distinct())).where(*self._scope)) or 0)

    def add(self, piece: Memory, vault: int, number: int) -> None:
        """Appends a piece. `number` is the message that asked for it, so that a retried turn does not append twice."""
        data = msgspec.json.encode(piece)
        suffix = ids.spell(ids.digest(self._database.secret, f"{vault} {number}", data, size=10))
        row = {"tenant": self._keys.tenant, "user_key": self._keys.user, "vault": vault, "updated_at": ids.now()}
        self._connection.execute(
            insert_new(self._connection, memories), {**row, "id": self.id_of(piece.key) + suffix, "data": data}
        )

    def remove(self, id: str) -> None:
        self._connection.execute(delete(memories).where(*self._scope, _ID.in_([id])))

    def erase(self, id: str, actor: str) -> None:
        self.remove(id)
        event = Event("memory.deleted", actor, "deleted by an operator", data={"memory": id})
        events.append(self._connection, event, self._keys.tenant)

    def _first(self, limit: int, order: ColumnElement[Any], *where: ColumnElement[bool]) -> list[Stored]:
        query = select(_ID).where(*self._scope, *where).group_by(_ID).order_by(order).limit(limit)
        return self._load(self._connection.scalars(query).all())

    def _load(self, wanted: Sequence[str]) -> list[Stored]:
        query = select(_ID, memories.c.updated_at, memories.c.data, vaults.c.name, vaults.c.user).join(vaults)
        rows: dict[str, list[Any]] = defaultdict(list)
        for row in self._connection.execute(query.where(*self._scope, _ID.in_(wanted)).order_by(memories.c.updated_at)):
            rows[row.memory].append(row)
        return [_stored(rows[id][-1], (row.data for row in rows[id])) for id in wanted if id in rows]


def _stored(last: Any, pieces: Iterable[bytes]) -> Stored:
    memory = reduce(Memory.extended, (msgspec.json.decode(piece, type=Memory) for piece in pieces))
    return Stored(last.memory, last.user.decode(), last.name.decode(), last.updated_at, memory)


# ----------------------------------------------------------------------------------------------------------------------
# One user's memories, as the proxy's tools reach them from within a conversation.


class UserMemories:
    """One user's memories. Nothing is cached, so a deletion holds on every replica at once."""

    def __init__(self, database: Database, scope: Scope, vault: int) -> None:
        self._database, self._scope, self._vault = database, scope, vault

    def _rows(self, connection: Connection) -> Memories:
        return Memories(connection, self._database, self._scope)

    async def get(self, key: str) -> Memory | None:
        def read(connection: Connection) -> Memory | None:
            rows = self._rows(connection)
            stored = rows.get(rows.id_of(key))
            return stored.memory if stored else None

        return await self._database.read(read)

    async def newest(self, limit: int) -> list[Memory]:
        found = await self._database.read(lambda connection: self._rows(connection).newest(limit))
        return [stored.memory for stored in found]

    async def put(self, piece: Memory, number: int, *, append: bool, limit: int) -> bool:
        """Stores what message `number` wrote. Returns False if it is a new memory and the user has `limit` already."""

        def write(connection: Connection) -> bool:
            rows = self._rows(connection)
            id = rows.id_of(piece.key)
            if not rows.get(id) and rows.count() >= limit:
                return False
            if not append:
                rows.remove(id)
            rows.add(piece, self._vault, number)
            return True

        return await self._database.write(write)

    async def remove(self, key: str) -> None:
        def write(connection: Connection) -> None:
            rows = self._rows(connection)
            rows.remove(rows.id_of(key))

        await self._database.write(write)
