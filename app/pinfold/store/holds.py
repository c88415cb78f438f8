"""The calls that wait for a person. A hold's row is erased with its conversation, and its events stay."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Row, insert, select, update

from pinfold.core.events import Event
from pinfold.core.hold import HeldReply, Hold, Status
from pinfold.store import events, ids
from pinfold.store.conversations import Vault
from pinfold.store.database import Database
from pinfold.store.tables import holds, vaults

_OPEN = ("waiting", "approved")
_HOLDS = select(holds, vaults.c.name, vaults.c.conversation).join(vaults, vaults.c.id == holds.c.vault)


def _as_hold(row: Row[Any]) -> Hold:
    status: Status = "expired" if row.status in _OPEN and row.expires_at <= ids.now() else row.status
    held = msgspec.json.decode(row.data, type=HeldReply)
    return Hold(row.id, status, held, row.name.decode(), row.created_at, row.expires_at)


def _where(connection: Connection, *conditions: ColumnElement[bool], limit: int | None = None) -> list[Hold]:
    return list(map(_as_hold, connection.execute(_HOLDS.where(*conditions).order_by(holds.c.id).limit(limit))))


def _move(connection: Connection, hold: str, was: Sequence[Status], status: Status) -> bool:
    """Changes a hold that has not expired. Of several replicas that try at once, one succeeds."""
    still = update(holds).where(holds.c.id == hold, holds.c.status.in_(was), holds.c.expires_at > ids.now())
    return bool(connection.execute(still.values(status=status)).rowcount)


def find(connection: Connection, tenant: str, hold: str) -> Hold | None:
    is_id = hold.isascii() and hold.isprintable()
    return next(iter(_where(connection, holds.c.tenant == tenant, holds.c.id == hold)), None) if is_id else None


def page(
    connection: Connection, tenant: str, conversation: str | None, *, ended: bool, after: str, limit: int | None
) -> list[Hold]:
    """A tenant's holds that wait for a decision, oldest first. With `ended`, all the others too."""
    conditions = [holds.c.tenant == tenant, holds.c.id > after]
    if conversation:
        conditions.append(vaults.c.conversation == conversation)
    if not ended:
        conditions += [holds.c.status == "waiting", holds.c.expires_at > ids.now()]
    return _where(connection, *conditions, limit=limit)


def decide(connection: Connection, tenant: str, hold: str, *, approved: bool) -> bool:
    """Records an admin's decision. An approval can be taken back until the call is released."""
    status: Status = "approved" if approved else "denied"
    if not _move(connection, hold, ["waiting"] if approved else ["waiting", "approved"], status):
        return False
    row = connection.execute(_HOLDS.where(holds.c.id == hold)).one()
    event = Event(f"hold.{status}", "operator", f"{status} by an admin", data={"hold": hold})
    events.append(connection, event, tenant, row.conversation)
    return True


@dataclass(frozen=True)
class ConversationHolds:
    """One conversation's holds, as the engine uses them."""

    database: Database
    tenant: str
    vault: Vault
    hours: float
    on_new: Callable[[Hold], None]

    async def get(self, names: Sequence[str]) -> list[Hold]:
        return await self.database.read(lambda c: _where(c, holds.c.vault == self.vault.id, holds.c.id.in_(names)))

    async def of_calls(self, calls: bytes) -> Hold | None:
        same = holds.c.vault == self.vault.id, holds.c.calls == self._key(calls), holds.c.expires_at > ids.now()
        return next(reversed(await self.database.read(lambda connection: _where(connection, *same))), None)

    async def put(self, calls: bytes, held: HeldReply) -> Hold:
        data, now = msgspec.json.encode(held), ids.now()
        earlier = await self.of_calls(calls)
        if earlier and (earlier.status, earlier.held.excused) == ("waiting", held.excused):
            waiting = update(holds).where(holds.c.id == earlier.id, holds.c.status == "waiting").values(data=data)
            if await self.database.write(lambda connection: connection.execute(waiting).rowcount):
                return msgspec.structs.replace(earlier, held=held)
        hold = Hold(ids.new_id("hold"), "waiting", held, self.vault.name, now, now + int(self.hours * 3600e6))
        row = {"id": hold.id, "tenant": self.tenant, "vault": self.vault.id, "status": hold.status, "data": data}
        row |= {"calls": self._key(calls), "created_at": now, "expires_at": hold.expires_at}

        def write(connection: Connection) -> bool:
            """A conversation that has just been erased takes no hold. The turn's next commit says so."""
            own = select(vaults.c.id).where(vaults.c.id == self.vault.id).with_for_update(read=True)
            return bool(connection.scalar(own) and connection.execute(insert(holds), row))

        if await self.database.write(write):
            self.on_new(hold)
        return hold

    async def end(self, hold: Hold, status: Status) -> bool:
        return await self.database.write(lambda connection: _move(connection, hold.id, [hold.status], status))

    def _key(self, calls: bytes) -> bytes:
        return ids.digest(self.vault.salt, calls)
