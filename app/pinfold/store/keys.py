"""API keys. Only their digests are stored; a key is random enough that a plain hash cannot be searched."""

import hashlib
import secrets
from collections.abc import Sequence
from typing import Any, Literal

from sqlalchemy import Connection, Row, bindparam, insert, select, update

from pinfold.core.events import Event
from pinfold.store import events, ids
from pinfold.store.statement import Statement
from pinfold.store.tables import keys

Role = Literal["client", "admin"]
PREFIX = "pf-"

_BY_DIGEST = Statement(select(keys).where(keys.c.digest == bindparam("digest"), keys.c.revoked_at.is_(None)))
_ANY = Statement(select(keys.c.id).limit(1))


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def create(connection: Connection, tenant: str, role: Role, user: str | None = None) -> tuple[str, str]:
    """The key's id, and the key, which cannot be had again."""
    identity, key = ids.new_id("key"), PREFIX + secrets.token_hex(24)
    row = {"id": identity, "digest": _digest(key), "tenant": tenant, "role": role, "created_at": ids.now()}
    connection.execute(insert(keys), {**row, "user": user.encode() if user else None})
    events.append(connection, Event("key.created", "cli", f"a new {role} key", data={"key": identity}), tenant)
    return identity, key


def revoke(connection: Connection, identity: str) -> bool:
    """Takes the key's id, or the key itself."""
    if row := find(connection, identity):
        identity = row.id
    active = update(keys).where(keys.c.id == identity, keys.c.revoked_at.is_(None))
    tenant = connection.scalar(active.values(revoked_at=ids.now()).returning(keys.c.tenant))
    if tenant:
        events.append(connection, Event("key.revoked", "cli", "revoked by an operator", data={"key": identity}), tenant)
    return bool(tenant)


def find(connection: Connection, key: str) -> Row[Any] | None:
    return next(iter(_BY_DIGEST(connection, {"digest": _digest(key)})), None)


def required(connection: Connection) -> bool:
    """Revoked keys count, so that revoking the last one does not open the gateway."""
    return bool(_ANY(connection))


def every(connection: Connection) -> Sequence[Row[Any]]:
    return connection.execute(select(keys).order_by(keys.c.id)).all()
