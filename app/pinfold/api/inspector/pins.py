"""The tenant's pins, and the forms that add and release one."""

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from pinfold.api import pins as api
from pinfold.api.auth import Admin, TheGateway
from pinfold.api.inspector.pages import Route, go_to, page, read_form
from pinfold.api.schemas import After
from pinfold.core.registry import PinSpec
from pinfold.wire.errors import ApiError

_FIELDS = ("kind", "text", "user", "conversation")

router = APIRouter(route_class=Route)


@router.get("/pins")
async def list_pins(request: Request, gateway: TheGateway, caller: Admin, after: After = None) -> Response:
    pins = await api.list_pins(gateway, caller, after=after)
    return await page(request, "pins", pins=pins, draft={}, problem=None)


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
    return await page(request, "pins", 400, pins=await api.list_pins(gateway, caller), draft=form, problem=problem)


@router.post("/pins/{pin}/release")
async def release_pin(request: Request, pin: str, gateway: TheGateway, caller: Admin) -> Response:
    form = await read_form(request)
    await api.release_pin(pin, gateway, caller)
    return go_to(form.get("back"))
