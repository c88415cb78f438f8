"""The sign-in cookie. It names a key and is signed, so any replica can check it, and it is void once the key is."""

import hmac
from typing import Any

from sqlalchemy import Connection, Row, select

from pinfold.gateway.request import Caller
from pinfold.store import ids
from pinfold.store.tables import keys

NAME = "pinfold_session"
SECONDS = 12 * 3600


def _signed(secret: bytes, key: Row[Any], expires: str) -> str:
    signature = hmac.new(secret, f"session.{key.id}.{expires}.".encode() + key.digest, "sha256")
    return f"{key.id}.{expires}.{signature.hexdigest()}"


def issue(secret: bytes, key: Row[Any]) -> str:
    return _signed(secret, key, str(ids.now() // 10**6 + SECONDS))


def caller_of(connection: Connection, secret: bytes, cookie: str) -> Caller | None:
    if not (cookie.isascii() and cookie.isprintable() and cookie.count(".") == 2):
        return None
    identity, expires, _ = cookie.split(".")
    key = connection.execute(select(keys).where(keys.c.id == identity, keys.c.revoked_at.is_(None))).first()
    if key and hmac.compare_digest(cookie, _signed(secret, key, expires)) and int(expires) * 10**6 > ids.now():
        return Caller(key.tenant, key.role, key.user and key.user.decode(), keyed=True)
    return None
