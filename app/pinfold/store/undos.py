"""Operators' requests to undo a model's edits. They are events, so every replica sees them and none can be lost."""

from typing import Any

from sqlalchemy import Connection, Row, select

from pinfold.core.events import Event
from pinfold.store import events
from pinfold.store.tables import events as table
from pinfold.store.tables import vaults

TYPE = "undo.requested"

_NAMED = select(table, vaults.c.name).outerjoin(vaults, vaults.c.conversation == table.c.conversation)


def find_event(connection: Connection, tenant: str, event: int) -> Row[Any] | None:
    """Its `name` is None once the conversation is erased."""
    return connection.execute(_NAMED.where(table.c.id == event, table.c.tenant == tenant)).first()


def requested(connection: Connection, conversation: str) -> dict[str, Row[Any]]:
    """By the batch of edits that each names."""
    query = _NAMED.where(table.c.conversation == conversation, table.c.type == TYPE)
    return {row.data["batch"]: row for row in connection.execute(query)}


def request(connection: Connection, edit: Row[Any]) -> Row[Any]:
    """Asking again changes nothing."""
    batch = edit.data["batch"]
    if batch not in requested(connection, edit.conversation):
        facts = {"batch": batch, "event": edit.id}
        event = Event(TYPE, "api", "an operator asked to undo a model's edit", tuple(edit.refs), data=facts)
        events.append(connection, event, edit.tenant, edit.conversation)
    return requested(connection, edit.conversation)[batch]
