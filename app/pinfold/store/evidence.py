"""Everything that an audit reads, as it stood at one moment."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, or_, select

from pinfold.store import conversations
from pinfold.store.conversations import Vault
from pinfold.store.records import Damaged, Record, walk
from pinfold.store.tables import events, pin_versions, pins

Rows = Sequence[Row[Any]]


class AuditEvidence(NamedTuple):
    vault: Vault | None
    turns: Rows
    events: Rows
    records: Iterator[tuple[Row[Any], Record, Record | Damaged]]
    """Already fetched, but rebuilt only as it is read, and so only once."""


class PinEvidence(NamedTuple):
    pins: Rows
    versions: Rows
    events: Rows
    erasures: Rows
    """The erasures that could account for a pin that has events and no row."""


@contextmanager
def one_moment(connection: Connection) -> Iterator[None]:
    """A read-only transaction. Without it, a turn that commits between two queries would look half deleted."""
    sqlite = connection.dialect.name == "sqlite"
    connection.exec_driver_sql("BEGIN" if sqlite else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    try:
        yield
    finally:
        if not connection.invalidated:
            connection.connection.rollback()


def events_of(connection: Connection, key: str) -> Rows:
    """A conversation's events. Unlike `events.page` it takes no lock, which would block every writer."""
    return connection.execute(select(events).where(events.c.conversation == key).order_by(events.c.id)).all()


def of_conversation(connection: Connection, key: str) -> AuditEvidence:
    vault = conversations.find_vault(connection, key)
    records = walk(connection, vault.id) if vault else iter(())
    first = list(islice(records, 1))  # runs the query
    return AuditEvidence(
        vault, conversations.turn_page(connection, key), events_of(connection, key), chain(first, records)
    )


def of_pins(connection: Connection, tenant: str, key: str) -> PinEvidence:
    """The pins that the tables or the events say could ever have applied to a conversation."""
    pin = events.c.data["pin"].as_string()
    unbound = events.c.tenant == tenant, events.c.turn.is_(None)
    near = or_(events.c.conversation.is_(None), events.c.conversation == key)
    logged = select(pin).where(*unbound, near).correlate(None)
    listed = select(pins.c.id).where(pins.c.tenant == tenant, pins.c.scope.in_(["", key])).correlate(None)
    known = logged.union(listed)
    rows = connection.execute(select(pins).where(pins.c.id.in_(known)).order_by(pins.c.created_at)).all()
    versions = connection.execute(select(pin_versions).where(pin_versions.c.pin.in_(known))).all()
    changes = connection.execute(select(events).where(*unbound, pin.in_(known)).order_by(events.c.id)).all()
    erasures: Sequence[Any] = []
    if {event.data["pin"] for event in changes} - {row.id for row in rows}:
        erased = select(events.c.id, events.c.type, events.c.conversation)
        erased = erased.where(*unbound, events.c.type.in_(["conversation.erased", "user.erased"]))
        erasures = connection.execute(erased).all()
    return PinEvidence(rows, versions, changes, erasures)
