"""A browser's sign-in. Its cookie is a token in the database, so it works and ends on all replicas at once."""

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from sqlalchemy import Connection

from pinfold.api.auth import admin_with, bearer, gateway_of, holder
from pinfold.core.errors import ApiError
from pinfold.gateway.request import Caller
from pinfold.store import keys

COOKIE = "pinfold_session"


async def signed_in(request: Request) -> Caller:
    return await _by_cookie(request) or await admin_with(gateway_of(request), bearer(request))


async def _by_cookie(request: Request) -> Caller | None:
    gateway, token = gateway_of(request), request.cookies.get(COOKIE)
    if not token:
        return None
    return await gateway.database.read(
        lambda c: holder(c, gateway, keys.key_behind(c, "sign-in", token)), is_quick=True
    )


async def begin(request: Request, response: Response, key_digest: bytes) -> None:
    """Replaces the browser's earlier sign-in, which it could otherwise no longer end."""

    def write(connection: Connection) -> str:
        keys.end_token(connection, request.cookies.get(COOKIE, ""))
        return keys.issue_token(connection, "sign-in", key_digest)

    token, seconds = await gateway_of(request).database.write(write), keys.TOKEN_SECONDS["sign-in"]
    # Behind a proxy that ends TLS, only the browser's Origin still says https.
    secure = request.headers.get("origin", request.url.scheme).startswith("https")
    response.set_cookie(COOKIE, token, seconds, path="/ui", secure=secure, httponly=True, samesite="strict")


async def end(request: Request, response: Response) -> None:
    if token := request.cookies.get(COOKIE):
        await gateway_of(request).database.write(lambda connection: keys.end_token(connection, token))
    response.delete_cookie(COOKIE, path="/ui", httponly=True, samesite="strict")


def place(request: Request) -> str:
    """The page that a link leads to."""
    return str(request.scope["raw_path"].decode("latin-1"))


async def follow_link(request: Request) -> Response | None:
    """Signs in with the token of a printed link, if there is one. It works once, as it stays in logs and histories."""
    gateway, token = gateway_of(request), request.query_params.get("sign-in")
    if not token or request.method != "GET":
        return None

    def read(connection: Connection) -> bytes | None:
        key_digest = keys.key_behind(connection, "link", token)
        return key_digest if holder(connection, gateway, key_digest) else None

    response, key_digest = RedirectResponse(place(request), 303), await gateway.database.read(read, is_quick=True)
    is_first_use = bool(key_digest) and await gateway.database.write(lambda c: keys.end_token(c, token))
    if key_digest and is_first_use:
        await begin(request, response, key_digest)
    elif not await _by_cookie(request):
        raise ApiError(401, "link_expired", "That link has been used, has expired, or is for another gateway.")
    return response
