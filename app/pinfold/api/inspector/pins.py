"""The tenant's pins, and the forms that add and release one."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError
from sqlalchemy import Connection, Row

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.inspector.conversations import Count
from pinfold.api.inspector.pages import Route, go_to, page, read_form
from pinfold.api.manage import pins as api
from pinfold.api.manage import schemas
from pinfold.core.errors import ApiError
from pinfold.core.pin import Source
from pinfold.core.registry import PinSpec
from pinfold.gateway.gateway import Gateway
from pinfold.gateway.request import Caller
from pinfold.store.pins import Registry

_FIELDS = ("kind", "text", "user", "conversation")
_PAGE = 100

router = APIRouter(route_class=Route)


async def _listed(gateway: Gateway, caller: Caller, found: bool = False, after: int = 0) -> dict[str, Any]:
    """Pins found in conversations soon outnumber the registry's, so each have a list of their own."""
    sources: tuple[Source, ...] = ("marked", "detected") if found else ("registry",)

    def read(connection: Connection) -> Sequence[Row[Any]]:
        return Registry(connection, gateway.database, caller.tenant).page(None, None, after, _PAGE + 1, sources)

    rows = await gateway.database.read(read)
    following = rows[_PAGE - 1].created_at if len(rows) > _PAGE else None
    return {"pins": list(map(schemas.Pin.of, rows[:_PAGE])), "found": found, "following": following}


@router.get("/pins")
async def list_pins(
    request: Request, gateway: TheGateway, caller: Admin, found: bool = False, after: Count = 0
) -> Response:
    return await page(request, "pins", draft={}, problem=None, **await _listed(gateway, caller, found, after))


@router.post("/pins")
async def add_pin(request: Request, gateway: TheGateway, caller: Admin) -> Response:
    form = await read_form(request)
    fields = {"text": "", **{name: form[name].strip() for name in _FIELDS if form.get(name, "").strip()}}
    try:
        await api.create_pin(PinSpec.model_validate(fields), gateway, caller)
    except ValidationError as error:
        fault = error.errors()[0]
        problem = f"The {fault['loc'][0]} is invalid: {fault['msg'].removeprefix('Value error, ')}."
    except ApiError as error:
        problem = error.message
    else:
        return go_to(form.get("back"))
    # The form comes back filled in, so that nothing typed is lost.
    return await page(request, "pins", 400, draft=form, problem=problem, **await _listed(gateway, caller))


@router.post("/pins/{pin}/release")
async def release_pin(request: Request, pin: str, gateway: TheGateway, caller: Admin) -> Response:
    form = await read_form(request)
    await api.release_pin(pin, gateway, caller)
    return go_to(form.get("back"))
