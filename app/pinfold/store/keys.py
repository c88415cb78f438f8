"""API keys, and the tokens that stand in for them.

Only digests are stored; a key is random enough that a plain hash cannot be searched.
"""

import hashlib
import secrets
from collections.abc import Sequence
from typing import Any, Literal

from sqlalchemy import Connection, Row, bindparam, delete, insert, select, update

from pinfold.core.events import Event
from pinfold.store import events, ids
from pinfold.store.statement import CompiledStatement
from pinfold.store.tables import keys, tokens

Role = Literal["client", "admin"]
Purpose = Literal["link", "sign-in", "run"]
PREFIX = "pf-"
TOKEN_SECONDS: dict[Purpose, int] = {"link": 12 * 3600, "sign-in": 12 * 3600, "run": 30 * 86_400}

_BY_DIGEST = CompiledStatement(select(keys).where(keys.c.digest == bindparam("digest"), keys.c.revoked_at.is_(None)))
_ANY = CompiledStatement(select(keys.c.id).limit(1))
_BY_TOKEN = CompiledStatement(select(tokens).where(tokens.c.digest == bindparam("digest")))


def digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def new_key() -> str:
    return PREFIX + secrets.token_hex(24)


def create(connection: Connection, tenant: str, role: Role, user: str | None = None) -> tuple[str, str]:
    """Makes a key. Returns its id and the key itself, which cannot be had again."""
    identity, key = ids.new_id("key"), new_key()
    row = {"id": identity, "digest": digest(key), "tenant": tenant, "role": role, "created_at": ids.now()}
    connection.execute(insert(keys), {**row, "user": user.encode() if user else None})
    events.append(connection, Event("key.created", "cli", f"a new {role} key", data={"key": identity}), tenant)
    return identity, key


def revoke(connection: Connection, identity: str) -> bool:
    """Revokes a key, given its id or the key itself."""
    if row := find(connection, identity):
        identity = row.id
    active = update(keys).where(keys.c.id == identity, keys.c.revoked_at.is_(None))
    tenant = connection.scalar(active.values(revoked_at=ids.now()).returning(keys.c.tenant))
    if tenant:
        events.append(connection, Event("key.revoked", "cli", "revoked by an operator", data={"key": identity}), tenant)
    return bool(tenant)


def find(connection: Connection, key: str) -> Row[Any] | None:
    return by_digest(connection, digest(key))


def by_digest(connection: Connection, key_digest: bytes) -> Row[Any] | None:
    return next(iter(_BY_DIGEST(connection, {"digest": key_digest})), None)


def required(connection: Connection) -> bool:
    """Whether requests need a key. Revoked keys count, so that revoking the last does not open the gateway."""
    return bool(_ANY(connection))


def every(connection: Connection) -> Sequence[Row[Any]]:
    return connection.execute(select(keys).order_by(keys.c.id)).all()


def issue_token(connection: Connection, purpose: Purpose, key_digest: bytes) -> str:
    token, now = new_key(), ids.now()
    connection.execute(delete(tokens).where(tokens.c.expires_at <= now))
    row = {"digest": digest(token), "purpose": purpose, "key_digest": key_digest}
    connection.execute(insert(tokens), {**row, "expires_at": now + TOKEN_SECONDS[purpose] * 10**6})
    return token


def key_behind(connection: Connection, purpose: Purpose, token: str) -> bytes | None:
    """The digest of the key that a token stands in for. That key may have been revoked since."""
    for row in _BY_TOKEN(connection, {"digest": digest(token)}):
        if row.purpose == purpose and row.expires_at > ids.now():
            return bytes(row.key_digest)
    return None


def end_token(connection: Connection, token: str) -> bool:
    return bool(connection.execute(delete(tokens).where(tokens.c.digest == digest(token))).rowcount)
