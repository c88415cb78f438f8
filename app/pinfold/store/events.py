"""The append-only log of events, its digest chain, and the undo requests that are stored in it."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, func, insert, select

from pinfold.core.events import Event
from pinfold.store import ids
from pinfold.store.database import settled_event_id
from pinfold.store.statement import CompiledStatement, during
from pinfold.store.tables import TROUBLE, conversations, events, vaults
from pinfold.store.tables import events as table

# ----------------------------------------------------------------------------------------------------------------------
# The append-only log of events, and its digest chain.

# Stored digests cover these, in this order, so the list can never change.
_SEALED = (
    *("tenant", "conversation", "turn", "seq", "created_at"),
    *("type", "actor", "reason", "refs", "tokens_before", "tokens_after", "data"),
)
_CANONICAL = msgspec.json.Encoder(order="sorted")
_INSERT = CompiledStatement(insert(events).inline())


def seal(row: Mapping[Any, Any]) -> bytes:
    """An event's digest: of its own fields, and of the digest before it."""
    return ids.digest(row["previous"], _CANONICAL.encode([row[name] for name in _SEALED]))


def chain(
    drafts: Sequence[Event],
    tenant: str,
    conversation: str | None,
    *,
    turn: str | None = None,
    seq: int | None = None,
    previous: bytes = b"",
) -> list[dict[str, Any]]:
    rows = []
    for draft in drafts:
        row = msgspec.structs.asdict(draft)
        row.update(
            tenant=tenant, conversation=conversation, turn=turn, seq=seq, created_at=ids.now(), previous=previous
        )
        previous = row["digest"] = seal(row)
        rows.append(row)
    return rows


def write(connection: Connection, rows: Sequence[Mapping[str, Any]]) -> None:
    for row in rows:
        _INSERT(connection, row)


def append(connection: Connection, event: Event, tenant: str, conversation: str | None = None) -> None:
    """Logs an event that belongs to no turn."""
    write(connection, chain([event], tenant, conversation))


def page(
    connection: Connection,
    tenant: str,
    *,
    conversation: str | None = None,
    turn: str | None = None,
    type: str | None = None,
    since: int | None = None,
    until: int | None = None,
    after: int = 0,
    limit: int | None = None,
) -> Sequence[Row[Any]]:
    """Events in order, each with its conversation's `name`. A `type` such as `edit.*` matches a family."""
    query = select(events, vaults.c.name).outerjoin(vaults, vaults.c.conversation == events.c.conversation)
    query = query.where(events.c.id > after, events.c.id <= settled_event_id(connection))
    # A conversation's key is its tenant's alone, and leaving the tenant out keeps the planner on the right index.
    query = query.where(events.c.conversation == conversation if conversation else events.c.tenant == tenant)
    if turn:
        query = query.where(events.c.turn == turn)
    query = query.where(*during(events.c.created_at, since, until))
    if type:
        family = events.c.type.startswith(type[:-1], autoescape=True)
        query = query.where(family if type.endswith("*") else events.c.type == type)
    return connection.execute(query.order_by(events.c.id).limit(limit)).all()


def stamp(connection: Connection, tenant: str, conversation: str = "") -> str:
    """A value that changes when a tenant's log grows, or else a conversation's log or the tenant's pins."""
    newest = select(func.max(events.c.id)).where(events.c.tenant == tenant)
    if not conversation:
        return str(connection.scalar(newest))
    own = select(conversations.c.key).where(conversations.c.key == conversation, conversations.c.tenant == tenant)
    count = select(func.count()).where(events.c.conversation == own.scalar_subquery())
    return f"{connection.scalar(count)}-{connection.scalar(newest.where(events.c.turn.is_(None)))}"


def blocked_by(connection: Connection, tenant: str, pin: str, before: int, limit: int) -> Sequence[Row[Any]]:
    """A guard's `guard.blocked` events, newest first, each with its conversation's `name`."""
    query = select(events, vaults.c.name).outerjoin(vaults, vaults.c.conversation == events.c.conversation)
    query = query.where(TROUBLE, events.c.tenant == tenant, events.c.type == "guard.blocked")
    query = query.where(events.c.data["pin"].as_string() == pin)
    if before:
        query = query.where(events.c.id < before)
    return connection.execute(query.order_by(events.c.id.desc()).limit(limit)).all()


# ----------------------------------------------------------------------------------------------------------------------
# Operators' requests to undo a model's edits. They are events, so every replica sees them and none can be lost.

TYPE = "undo.requested"

_NAMED = select(table, vaults.c.name).outerjoin(vaults, vaults.c.conversation == table.c.conversation)


def find_event(connection: Connection, tenant: str, event: int) -> Row[Any] | None:
    """An event with its conversation's `name`, which is None once that is erased."""
    return connection.execute(_NAMED.where(table.c.id == event, table.c.tenant == tenant)).first()


def requested(connection: Connection, conversation: str) -> dict[str, Row[Any]]:
    """A conversation's requests for an undo, by the batch of edits that each names."""
    query = _NAMED.where(table.c.conversation == conversation, table.c.type == TYPE)
    return {row.data["batch"]: row for row in connection.execute(query)}


def request(connection: Connection, edit: Row[Any]) -> Row[Any]:
    """Logs a request to undo an edit's batch, unless there is one already."""
    batch = edit.data["batch"]
    if batch not in requested(connection, edit.conversation):
        facts = {"batch": batch, "event": edit.id}
        event = Event(TYPE, "api", "an operator asked to undo a model's edit", tuple(edit.refs), data=facts)
        append(connection, event, edit.tenant, edit.conversation)
    return requested(connection, edit.conversation)[batch]
