"""Signing in and out, on a gateway that has keys."""

from typing import Any

from fastapi import APIRouter, Request, Response
from sqlalchemy import Row

from pinfold.api.auth import TheGateway, gateway_of
from pinfold.api.inspector import cookie
from pinfold.api.inspector.pages import OpenRoute, go_to, page, read_form
from pinfold.core.errors import ApiError
from pinfold.gateway.gateway import Gateway
from pinfold.store import keys

router = APIRouter(route_class=OpenRoute)


async def admin_key(gateway: Gateway, typed: str) -> Row[Any]:
    key = await gateway.database.look_up(lambda connection: keys.find(connection, typed.strip()))
    if not key:
        raise ApiError(401, "invalid_api_key", "That key is unknown or revoked.")
    if key.role != "admin":
        raise ApiError(403, "admin_key_needed", "That is a client key. It can only generate.")
    return key


def remember(request: Request, response: Response, key: Row[Any]) -> None:
    # Behind a proxy that ends TLS, only the browser's Origin still says https.
    secure = request.headers.get("origin", request.url.scheme).startswith("https")
    value = cookie.issue(gateway_of(request).database.secret, key)
    response.set_cookie(cookie.NAME, value, cookie.SECONDS, path="/ui", secure=secure, httponly=True, samesite="strict")


@router.get("/sign-in")
async def sign_in_again() -> Response:
    """Any page asks for a key when it needs one."""
    return go_to("/ui/")


@router.post("/sign-in")
async def sign_in(request: Request, gateway: TheGateway) -> Response:
    form = await read_form(request)
    try:
        key = await admin_key(gateway, form.get("key", ""))
    except ApiError as error:
        return await page(request, "sign_in", error.status, problem=error.message, back=form.get("back", "/ui/"))
    response = go_to(form.get("back"))
    remember(request, response, key)
    return response


@router.post("/sign-out")
async def sign_out() -> Response:
    response = go_to("/ui/")
    response.delete_cookie(cookie.NAME, path="/ui", httponly=True, samesite="strict")
    return response
