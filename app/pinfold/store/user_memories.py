"""One user's memories, as the proxy's tools reach them from within a conversation."""

from sqlalchemy import Connection

from pinfold.store.database import Database
from pinfold.store.memories import Memories, Memory


class UserMemories:
    """Caches nothing, so a deletion holds on every replica at once."""

    def __init__(self, database: Database, tenant: str, user: str, vault: int) -> None:
        self._database, self._tenant, self._user, self._vault = database, tenant, user, vault

    def _rows(self, connection: Connection) -> Memories:
        return Memories(connection, self._database, self._tenant, self._user)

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
