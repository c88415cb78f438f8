"""Conversations and their turns."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Select, bindparam, exists, func, select, update

from pinfold.store import ids
from pinfold.store.database import Database, insert_new
from pinfold.store.scope import Scope
from pinfold.store.statement import CompiledStatement, during
from pinfold.store.tables import conversations, turns, vaults


class Vault(NamedTuple):
    """A conversation that has not been erased."""

    id: int
    conversation: str
    """Its key."""
    name: str
    """Its id, as clients know it."""
    named: bool
    user: str | None
    salt: bytes
    project: str | None = None


VAULT_COLUMNS = (
    vaults.c.id.label("vault"),
    vaults.c.conversation,
    vaults.c.name,
    vaults.c.named,
    vaults.c.user,
    vaults.c.salt,
    vaults.c.project,
)
_VAULT = CompiledStatement(select(*VAULT_COLUMNS).where(vaults.c.conversation == bindparam("key")))


def vault_of(row: Any) -> Vault:
    user, project = (name and name.decode() for name in (row.user, row.project))
    return Vault(row.vault, row.conversation, row.name.decode(), bool(row.named), user, row.salt, project)


def find_vault(connection: Connection, key: str) -> Vault | None:
    return next(map(vault_of, _VAULT(connection, {"key": key})), None)


def ensure_vault(connection: Connection, database: Database, scope: Scope) -> Vault:
    """Starts a conversation, or joins the one that a simultaneous request started.

    It keeps the first user and the first project that are named.
    """
    tenant, project, user, name = scope
    chosen = name or ids.new_id("conv")
    _, _, user_key, key = scope._replace(conversation=chosen).keys(database)
    connection.execute(insert_new(connection, conversations), {"key": key, "tenant": tenant, "created_at": ids.now()})
    row = {"conversation": key, "name": chosen.encode(), "named": bool(name), "salt": secrets.token_bytes(16)}
    connection.execute(insert_new(connection, vaults), row)
    if user:
        unowned = update(vaults).where(vaults.c.conversation == key, vaults.c.user.is_(None))
        connection.execute(unowned.values(user=user.encode(), user_key=user_key))
    if project:
        unplaced = update(vaults).where(vaults.c.conversation == key, vaults.c.project.is_(None))
        connection.execute(unplaced.values(project=project.encode()))
    return vault_of(_VAULT(connection, {"key": key})[0])


def _summaries(tenant: str) -> Select[Any]:
    def over_turns(value: Any, label: str) -> Any:
        return select(value).where(turns.c.conversation == conversations.c.key).scalar_subquery().label(label)

    return (
        select(
            conversations,
            vaults.c.id.label("vault"),
            vaults.c.name,
            vaults.c.user,
            vaults.c.project,
            over_turns(func.count(), "turns"),
            over_turns(func.max(turns.c.created_at), "updated_at"),
            # A turn that sent nothing saved nothing.
            over_turns(func.sum(turns.c.tokens_received).filter(turns.c.tokens_sent.is_not(None)), "tokens_received"),
            over_turns(func.sum(turns.c.tokens_sent), "tokens_sent"),
        )
        .outerjoin(vaults, vaults.c.conversation == conversations.c.key)
        .where(conversations.c.tenant == tenant)
    )


def find(connection: Connection, database: Database, tenant: str, name: str) -> Row[Any] | None:
    """A conversation, by its id or by its key. Lists show only the key of an erased one."""
    key = Scope(tenant, conversation=name).keys(database).conversation
    keys = [key, name] if name.isascii() and name.isprintable() else [key]
    return connection.execute(_summaries(tenant).where(conversations.c.key.in_(keys))).first()


def page(
    connection: Connection,
    tenant: str,
    user_key: str | None,
    before: int | None,
    limit: int,
    since: int | None = None,
    until: int | None = None,
    project: str | None = None,
) -> Sequence[Row[Any]]:
    """A page of a tenant's conversations, newest first."""
    query = _summaries(tenant).order_by(conversations.c.created_at.desc()).limit(limit)
    if user_key:
        query = query.where(vaults.c.user_key == user_key)
    if project:
        query = query.where(vaults.c.project == project.encode())
    if in_period := during(turns.c.created_at, since, until):
        query = query.where(exists().where(turns.c.conversation == conversations.c.key, *in_period))
    if before is not None:
        query = query.where(conversations.c.created_at < before)
    return connection.execute(query).all()


def _turns() -> Select[Any]:
    return select(turns, vaults.c.name, vaults.c.user).outerjoin(vaults, vaults.c.id == turns.c.vault)


def turn_page(connection: Connection, key: str, after: str = "", limit: int | None = None) -> Sequence[Row[Any]]:
    """A page of a conversation's turns, oldest first."""
    query = _turns().where(turns.c.conversation == key, turns.c.id > after)
    return connection.execute(query.order_by(turns.c.id).limit(limit)).all()


def find_turn(connection: Connection, tenant: str, turn: str) -> Row[Any] | None:
    if not (turn.isascii() and turn.isprintable()):
        return None
    query = _turns().join(conversations, conversations.c.key == turns.c.conversation)
    return connection.execute(query.where(turns.c.id == turn, conversations.c.tenant == tenant)).first()
