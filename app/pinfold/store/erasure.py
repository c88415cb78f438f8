"""Erasure: the text goes, and the events stay."""

from sqlalchemy import Connection, delete, exists, select, update

from pinfold.core.events import Event
from pinfold.store import events, ids
from pinfold.store.database import Database
from pinfold.store.scope import Scope, ScopeKeys
from pinfold.store.tables import conversations, installation, keys, memories, pins, turns, vaults

_HOUR = 3600 * 10**6
_TRACES = (
    "vault",
    "owner",
    "model",
    "run",
    "history_key",
    "reply_key",
    "exact_key",
    "frame_key",
    "call_mark",
    "text_mark",
)


def erase_conversation(connection: Connection, scope: ScopeKeys, actor: str, reason: str) -> None:
    tenant, key = scope.tenant, scope.conversation
    assert key
    connection.execute(delete(vaults).where(vaults.c.conversation == key))
    connection.execute(update(turns).where(turns.c.conversation == key).values(dict.fromkeys(_TRACES)))
    connection.execute(delete(pins).where(pins.c.tenant == tenant, pins.c.scope == key, ~pins.c.configured))
    connection.execute(update(conversations).where(conversations.c.key == key).values(erased_at=ids.now()))
    events.append(connection, Event("conversation.erased", actor, reason), tenant, key)
    note_erasure(connection)


def erase_conversations_of(connection: Connection, scope: ScopeKeys, actor: str, limit: int | None) -> int:
    """Erases up to `limit` of a user's conversations. Returns how many."""
    assert scope.user  # without one, the query would match every conversation that has no user
    owned = connection.scalars(select(vaults.c.conversation).where(vaults.c.user_key == scope.user).limit(limit)).all()
    for key in owned:
        erase_conversation(connection, scope._replace(conversation=key), actor, "its user was erased")
    return len(owned)


def erase_user(connection: Connection, database: Database, scope: Scope, actor: str, erased: int = 0) -> int:
    """Erases a user's conversations, memories and pins, and revokes the keys bound to them.

    Returns how many conversations they had, with the `erased` that earlier transactions took.
    """
    assert scope.user
    stored = scope.keys(database)
    erased += erase_conversations_of(connection, stored, actor, limit=None)
    connection.execute(delete(memories).where(memories.c.user_key == stored.user))
    connection.execute(delete(pins).where(pins.c.user_key == stored.user, ~pins.c.configured))
    bound = update(keys).where(keys.c.tenant == scope.tenant, keys.c.user == scope.user.encode())
    connection.execute(bound.values(user=None, revoked_at=ids.now()))
    event = Event("user.erased", actor, "erased by an operator", data={"conversations": erased})
    events.append(connection, event, scope.tenant)
    note_erasure(connection)
    return erased


def idle_since(connection: Connection, moment: int, limit: int) -> list[ScopeKeys]:
    """The conversations that still have text and have had no turn since a moment.

    Each erasure empties every replica's caches. So a moment over a day ago is rounded down to the hour, which makes
    conversations fall due together, and at the same time for all replicas.
    """
    if ids.now() - moment >= 24 * _HOUR:
        moment -= moment % _HOUR
    recent = exists().where(turns.c.conversation == conversations.c.key, turns.c.created_at >= moment)
    query = select(conversations.c.tenant, conversations.c.key).join(
        vaults, vaults.c.conversation == conversations.c.key
    )
    rows = connection.execute(query.where(conversations.c.created_at < moment, ~recent).limit(limit))
    return [ScopeKeys(tenant, conversation=key) for tenant, key in rows]


def note_erasure(connection: Connection) -> None:
    connection.execute(update(installation).values(erasures=installation.c.erasures + 1))


def count(connection: Connection) -> int:
    return int(connection.execute(select(installation.c.erasures)).scalar_one())


def scrub(connection: Connection) -> None:
    """Empties SQLite's write-ahead log, which still holds the erased pages."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()
