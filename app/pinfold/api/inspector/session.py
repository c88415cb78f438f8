"""Signing in and out, on a gateway that has keys."""

from fastapi import APIRouter, Request, Response

from pinfold.api.auth import TheGateway
from pinfold.api.inspector import cookie
from pinfold.api.inspector.pages import OpenRoute, go_to, page, read_form
from pinfold.store import keys

router = APIRouter(route_class=OpenRoute)


@router.get("/sign-in")
async def sign_in_again() -> Response:
    """Any page asks for a key when it needs one."""
    return go_to("/ui/")


@router.post("/sign-in")
async def sign_in(request: Request, gateway: TheGateway) -> Response:
    form = await read_form(request)
    key = await gateway.database.look_up(lambda connection: keys.find(connection, form.get("key", "").strip()))
    if not key or key.role != "admin":
        problem = "That is a client key. It can only generate." if key else "That key is unknown or revoked."
        return await page(request, "sign_in", 403 if key else 401, problem=problem, back=form.get("back", "/ui/"))
    response = go_to(form.get("back"))
    # Behind a proxy that ends TLS, only the browser's Origin still says https.
    secure = request.headers.get("origin", request.url.scheme).startswith("https")
    value = cookie.issue(gateway.database.secret, key)
    response.set_cookie(cookie.NAME, value, cookie.SECONDS, path="/ui", secure=secure, httponly=True, samesite="strict")
    return response


@router.post("/sign-out")
async def sign_out() -> Response:
    response = go_to("/ui/")
    response.delete_cookie(cookie.NAME, path="/ui", httponly=True, samesite="strict")
    return response
