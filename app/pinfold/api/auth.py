"""Who is calling, and whether they may. Managing always needs a key; generating, once the first is stored."""

from ipaddress import ip_address
from typing import Annotated
from urllib.parse import urlencode, urlsplit

from fastapi import Depends, Request
from msgspec.structs import replace
from sqlalchemy import Connection

from pinfold.core.errors import ApiError
from pinfold.gateway.admin_key import admin_key
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.request import Caller
from pinfold.store import keys

KNOWN_CALLER = "pinfold.caller"
"""Holds the caller in the scope of a request from this very process, which has the database and so needs no key."""


def gateway_of(request: Request) -> GatewayCore:
    gateway: GatewayCore = request.app.state.gateway
    return gateway


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def bearer(request: Request) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _owners_digest(gateway: GatewayCore) -> bytes:
    return keys.digest(admin_key(gateway.settings))


def presented_key(request: Request) -> str:
    """Each SDK has its own header for a key, and Anthropic's may fill two. A gateway key wins."""
    given = [bearer(request), *(request.headers.get(name, "").strip() for name in ("x-api-key", "api-key"))]
    owners = _owners_digest(gateway_of(request))
    return next((key for key in filter(None, given) if key.startswith(keys.PREFIX) or keys.digest(key) == owners), "")


def holder(connection: Connection, gateway: GatewayCore, key_digest: bytes | None) -> Caller | None:
    """Whose key has this digest: the gateway's owner's, or a tenant's."""
    if not key_digest:
        return None
    if key_digest == _owners_digest(gateway):  # the time to compare digests tells nothing of a key
        return Caller(keyed=True)
    row = keys.by_digest(connection, key_digest)
    return Caller(row.tenant, row.role, row.user and row.user.decode(), keyed=True) if row else None


def _caller_with(connection: Connection, gateway: GatewayCore, key: str) -> Caller | None:
    if not key:
        return None
    if caller := holder(connection, gateway, keys.digest(key)):
        return caller
    issuer = holder(connection, gateway, keys.key_behind(connection, "run", key))
    return replace(issuer, role="client") if issuer else None


async def sign_in_link(gateway: GatewayCore, origin: str, page: str = "/ui/") -> str:
    """A link that signs the owner in, once. It works on any gateway with this database and admin key."""
    token = await gateway.database.write(lambda c: keys.issue_token(c, "link", _owners_digest(gateway)))
    return f"{origin}{page}?{urlencode({'sign-in': token})}"


def _host_allowed(request: Request, authority: str) -> bool:
    try:
        host = urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return False
    allowed = [name.lower() for name in gateway_of(request).settings.allowed_hosts]
    return is_loopback(host) or host in allowed or authority.lower() in allowed or "*" in allowed


def check_origin(request: Request) -> None:
    """Browsers name the page behind a request, and no page but our own has any business here."""
    origin = request.headers.get("origin")
    if origin is not None and origin.partition("://")[2] != request.headers.get("host"):
        raise ApiError(403, "foreign_origin", "Requests from other web pages are refused.")


def check_host(request: Request) -> None:
    """Without keys, a page could reach us under its own name by pointing that name at this machine."""
    if not _host_allowed(request, request.headers.get("host", "")):
        raise ApiError(403, "foreign_host", "This host name is not in the setting `allowed_hosts`.")


async def client(request: Request) -> Caller:
    if isinstance(known := request.scope.get(KNOWN_CALLER), Caller):
        return known
    gateway, key = gateway_of(request), presented_key(request)

    def read(connection: Connection) -> Caller | None:
        return _caller_with(connection, gateway, key) or (None if keys.required(connection) else Caller(role="client"))

    if not (caller := await gateway.database.read(read, is_quick=True)):
        raise ApiError(
            401, "invalid_api_key", "A valid pinfold key is needed, as `Authorization: Bearer KEY` or `X-Api-Key`."
        )
    if not caller.keyed and request.headers.get("origin", "").startswith(("http", "null")):
        check_origin(request)
        check_host(request)
    return caller


async def admin(request: Request) -> Caller:
    check_origin(request)
    return await admin_with(gateway_of(request), bearer(request))


async def admin_with(gateway: GatewayCore, key: str) -> Caller:
    caller = await gateway.database.read(lambda connection: _caller_with(connection, gateway, key), is_quick=True)
    if not caller:
        cause = "That admin key is unknown or revoked." if key else "This needs the admin key, as a bearer token."
        raise ApiError(401, "invalid_api_key", f"{cause} On the gateway's machine, `pinfold key admin` prints it.")
    if caller.role != "admin":
        raise ApiError(403, "admin_key_needed", "A client key can only generate. This needs an admin key.")
    return caller


async def _gateway(request: Request) -> GatewayCore:
    return gateway_of(request)


async def _checked_caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


Admin = Annotated[Caller, Depends(_checked_caller)]
"""The caller, on a management route."""
TheGateway = Annotated[GatewayCore, Depends(_gateway)]
