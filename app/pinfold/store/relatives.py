"""The look-ups behind finding a parent. Every key is a digest that already includes the tenant."""

from collections.abc import Sequence
from functools import cache
from itertools import islice
from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection, Row, Select, Text, bindparam, exists, literal, or_, select

from pinfold.store.conversations import VAULT_COLUMNS
from pinfold.store.statement import CompiledStatement
from pinfold.store.tables import conversations, pins, turns, vaults

KeyName = Literal["history_key", "reply_key", "call_mark", "text_mark", "frame_key"]

_ENOUGH = 32  # rows; a popular opening matches without end, and a few settle that it is ambiguous
_BATCH = 500
_FACTS = (
    "id",
    "parent",
    "follows",
    "status",
    "model",
    "scale",
    "window",
    "asked",
    "answered",
    "history_key",
    "exact_key",
    "frame_key",
    "call_mark",
    "purpose",
    "run",
    "messages",
    "tokens_received",
)


class SearchArea(NamedTuple):
    """Where a request may look: its conversation if it names one, else its user's conversations and unowned ones."""

    vault: int | None
    user_key: str | None
    run: str | None = None
    """The key of the `pinfold run` that the request came through."""


def _turns() -> Select[Any]:
    facts = (turns.c[fact] for fact in _FACTS)
    return select(*facts, *VAULT_COLUMNS, vaults.c.user_key).join(vaults, vaults.c.id == turns.c.vault)


@cache
def _query(name: KeyName, exact: bool, in_vault: bool) -> CompiledStatement:
    query = _turns().where(turns.c[name] == bindparam("key")).limit(_ENOUGH)
    if exact:
        query = query.where(turns.c.exact_key == bindparam("exact"))
    if name == "frame_key":
        query = query.where(turns.c.conversation == vaults.c.conversation).order_by(turns.c.id.desc())
    else:
        query = query.where(turns.c.owner.in_([literal(""), bindparam("user_key", type_=Text)]))
    if in_vault:
        return CompiledStatement(query.where(vaults.c.id == bindparam("vault")))
    # A conversation may have got its user after the turn.
    return CompiledStatement(query.where(or_(vaults.c.user_key.is_(None), vaults.c.user_key == bindparam("user_key"))))


def matching(
    connection: Connection, scope: SearchArea, name: KeyName, key: bytes, exact: bytes | None = None
) -> list[Row[Any]]:
    """Turns with this key, newest first."""
    query = _query(name, exact is not None, scope.vault is not None)
    rows = query(connection, {"key": key, "exact": exact, **scope._asdict()})
    return sorted(rows, key=lambda row: row.id, reverse=True)


def main_thread(connection: Connection, vault: int) -> Sequence[Row[Any]]:
    """A conversation's newest turns on its main thread that were sent, newest first."""
    key = select(vaults.c.conversation).where(vaults.c.id == vault).scalar_subquery()
    query = _turns().where(turns.c.conversation == key, turns.c.vault == vault, turns.c.purpose.is_(None))
    return connection.execute(query.where(turns.c.asked.is_not(None)).order_by(turns.c.id.desc()).limit(_ENOUGH)).all()


def active_vaults(connection: Connection, tenant: str, user_key: str | None, since: int) -> list[int]:
    """The conversations within a user's reach that had one of the latest turns, the most recent first."""
    query = select(turns.c.vault).join(vaults, vaults.c.id == turns.c.vault)
    query = query.join(conversations, conversations.c.key == turns.c.conversation)
    query = query.where(turns.c.created_at > since, conversations.c.tenant == tenant)
    query = query.where(or_(vaults.c.user_key.is_(None), vaults.c.user_key == user_key))
    return list(dict.fromkeys(connection.scalars(query.order_by(turns.c.created_at.desc()).limit(_BATCH))))


def abandoned(connection: Connection, conversation: str, openings: Sequence[bytes], frame_key: bytes) -> list[str]:
    """The other unnamed conversations of this one's user that got no further than one of these histories.

    There are none if any of them went on: then the opening is a common one, and they may be anybody's.
    """
    own, later = vaults.alias(), turns.alias()
    user_key = select(own.c.user_key).where(own.c.conversation == conversation).scalar_subquery()
    went_on = exists().where(later.c.conversation == turns.c.conversation, later.c.history_key.not_in(openings))
    is_pinned = exists().where(pins.c.scope == turns.c.conversation, pins.c.source == "registry")
    query = select(turns.c.conversation, or_(went_on, is_pinned)).join(vaults, vaults.c.id == turns.c.vault)
    query = query.where(turns.c.history_key.in_(openings), turns.c.frame_key == frame_key, ~vaults.c.named)
    query = query.where(turns.c.conversation != conversation, vaults.c.user_key.is_not_distinct_from(user_key))
    rows = connection.execute(query.limit(_BATCH)).all()
    return [] if any(in_use for _, in_use in rows) else sorted({key for key, _ in rows})


def known(connection: Connection, name: KeyName, keys: Sequence[bytes]) -> set[bytes]:
    """Which of many keys any turn has."""
    found: set[bytes] = set()
    rest = iter(keys)
    while batch := set(islice(rest, _BATCH)):
        # DISTINCT would read every turn of a popular key. This reads a page of them, and then leaves that key out.
        while batch:
            page = connection.scalars(select(turns.c[name]).where(turns.c[name].in_(batch)).limit(_BATCH)).all()
            found.update(page)
            batch = batch - found if len(page) == _BATCH else set()
    return found


def pinned_conversations(
    connection: Connection,
    tenant: str,
    user_key: str | None,
    reply_keys: Sequence[bytes],
    history_keys: Sequence[bytes],
    alike: Sequence[str],
) -> set[str]:
    """The conversations within a user's reach that have an active registry pin, and a turn with one of these keys.

    Those that are `alike` need no such turn. It starts from the pins, which are few, since thousands of turns
    can share a popular opening.
    """
    shares_a_turn = exists().where(
        turns.c.conversation == pins.c.scope,
        or_(turns.c.reply_key.in_(reply_keys), turns.c.history_key.in_(history_keys)),
    )
    query = select(pins.c.scope).join(vaults, vaults.c.conversation == pins.c.scope)
    query = query.where(pins.c.tenant == tenant, pins.c.source == "registry", pins.c.status == "active")
    query = query.where(or_(vaults.c.user_key.is_(None), vaults.c.user_key == user_key))
    query = query.where(or_(pins.c.scope.in_(alike), shares_a_turn))
    return set(connection.scalars(query))
