"""Who is calling, and whether they may."""

from ipaddress import ip_address
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, Request
from sqlalchemy import Connection

from pinfold.core.errors import ApiError
from pinfold.gateway.gateway import Gateway
from pinfold.gateway.request import Caller
from pinfold.store import keys


def gateway_of(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def bearer(request: Request) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def presented_key(request: Request) -> str:
    """Each SDK has its own header for a key, and Anthropic's may fill two. A gateway key wins."""
    given = [bearer(request), *(request.headers.get(name, "").strip() for name in ("x-api-key", "api-key"))]
    return next((key for key in given if key.startswith(keys.PREFIX)), "")


async def caller_with(gateway: Gateway, key: str) -> Caller:
    """Until the first key is made, anyone who can connect is the one tenant's admin."""

    def read(connection: Connection) -> Caller | None:
        if row := key.startswith(keys.PREFIX) and keys.find(connection, key):
            return Caller(row.tenant, row.role, row.user and row.user.decode(), keyed=True)
        return None if keys.required(connection) else Caller()

    if caller := await gateway.database.look_up(read):
        return caller
    raise ApiError(
        401, "invalid_api_key", "A valid pinfold key is needed, as `Authorization: Bearer KEY` or `X-Api-Key`."
    )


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
    caller = await caller_with(gateway_of(request), presented_key(request))
    if not caller.keyed and request.headers.get("origin", "").startswith(("http", "null")):
        check_origin(request)
        check_host(request)
    return caller


async def admin(request: Request) -> Caller:
    check_origin(request)
    return as_admin(request, await caller_with(gateway_of(request), bearer(request)))


def as_admin(request: Request, caller: Caller) -> Caller:
    if not caller.keyed:
        check_host(request)
    if caller.role != "admin":
        raise ApiError(403, "admin_key_needed", "A client key can only generate. This needs an admin key.")
    return caller


async def _gateway(request: Request) -> Gateway:
    return gateway_of(request)


async def _checked_caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


Admin = Annotated[Caller, Depends(_checked_caller)]
"""The caller, on a management route."""
TheGateway = Annotated[Gateway, Depends(_gateway)]
