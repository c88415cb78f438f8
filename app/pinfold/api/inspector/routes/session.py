"""The forms that sign in and out."""

from fastapi import APIRouter, Request, Response

from pinfold.api.auth import TheGateway, admin_with
from pinfold.api.inspector import sign_in
from pinfold.api.inspector.pages import OpenRoute, go_to, page, read_form
from pinfold.core.errors import ApiError
from pinfold.store import keys

router = APIRouter(route_class=OpenRoute)


@router.get("/sign-in")
async def sign_in_again() -> Response:
    """Any page asks for a key when it needs one."""
    return go_to("/ui/")


@router.post("/sign-in")
async def take_key(request: Request, gateway: TheGateway) -> Response:
    form = await read_form(request)
    key = form.get("key", "").strip()
    try:
        await admin_with(gateway, key)
    except ApiError as error:
        return await page(request, "sign_in", error.status, problem=error.message, back=form.get("back", "/ui/"))
    response = go_to(form.get("back"))
    await sign_in.begin(request, response, keys.digest(key))
    return response


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    response = go_to("/ui/")
    await sign_in.end(request, response)
    return response
