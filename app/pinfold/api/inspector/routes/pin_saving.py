"""Takes the pin form. Whatever stops it from being saved, the form comes back filled in."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from pinfold.api.auth import TheGateway, admin_with
from pinfold.api.inspector import pin_form, sign_in
from pinfold.api.inspector.pages import OpenRoute, check_tenant, go_to, page, read_form
from pinfold.api.inspector.pin_form import Invalid
from pinfold.api.manage import pin_size
from pinfold.api.manage import pins as api
from pinfold.core.errors import ApiError
from pinfold.core.registry import PinSpec
from pinfold.gateway.gateway import Gateway
from pinfold.gateway.request import Caller
from pinfold.gateway.turn.loop import as_api_error
from pinfold.store import ids, keys
from pinfold.store.database import Unavailable
from pinfold.store.pins import Registry

_MAX_FORM_BYTES = 4 * 2**20  # far more than a pin may have, so that a text which is too long can be handed back
_MENDED_BY_A_KEY = ("invalid_api_key", "admin_key_needed", "other_tenant")

# These routes check the key themselves, once they have what was typed.
router = APIRouter(route_class=OpenRoute)


@router.post("/pins")
async def add_pin(request: Request, gateway: TheGateway) -> Response:
    return await _take(request, gateway, None)


@router.post("/pins/{pin}")
async def change_pin(request: Request, gateway: TheGateway, pin: str) -> Response:
    return await _take(request, gateway, pin)


async def _take(request: Request, gateway: Gateway, pin: str | None) -> Response:
    """The form's `intent` is `save`, `force` (despite a warning), or one of the checks, `size` and `try`."""
    form, key = await read_form(request, _MAX_FORM_BYTES), None
    shown: dict[str, Any] = {}
    try:
        typed = form.get("key", "").strip()
        caller = request.state.caller = await (admin_with(gateway, typed) if typed else sign_in.signed_in(request))
        key = typed
        check_tenant(form, caller)
        shown = await _act(gateway, caller, form, pin)
        status = 400 if shown.get("unconfirmed") else 200
    except Invalid as error:
        status, shown = 400, {"problem": error.message, "field": error.field}
    except (ApiError, Unavailable) as error:
        refusal = as_api_error(error)
        expired = refusal.status == 401 and not form.get("key")
        problem = "Your sign-in has expired. Nothing was saved." if expired else refusal.message
        status, shown = refusal.status, {"problem": problem, "asks_key": refusal.code in _MENDED_BY_A_KEY}
    if "saved" in shown:
        response = go_to(form.get("back") or f"/ui/pins?saved={shown['saved']}")
    else:
        response = await page(request, "pins/unsaved", status, pin=pin, draft=form, shown=shown)
    if key:
        await sign_in.begin(request, response, keys.digest(key))
    return response


async def _act(gateway: Gateway, caller: Caller, form: dict[str, str], pin: str | None) -> dict[str, Any]:
    """Returns what to show with the form, or the id of the pin that was `saved`."""
    database, intent, current = gateway.database, form.get("intent", "save"), None
    if intent == "try":
        return {"trial": await asyncio.to_thread(pin_form.try_call, form)}
    if pin:
        row = await database.read(lambda connection: api.find_pin(Registry(connection, database, caller.tenant), pin))
        current = PinSpec.stored(row.data)
    if intent == "size":  # of the text as far as it is typed, whatever the state of the other fields
        form = {name: value for name, value in form.items() if name not in ("tool", "allow", "expires_at")}
    spec = await asyncio.to_thread(pin_form.spec_of, form, current)
    new = _new_id(gateway, caller, form, spec)
    if intent != "force":
        size = await pin_size.measure(gateway, caller.tenant, spec, pin or new)
        if intent == "size" or size.warning:
            return {"size": size, "unconfirmed": intent != "size"}

    def write(registry: Registry) -> str:
        registry.lock()
        if pin:
            return _change(registry, pin, spec, form)
        if namesake := registry.named(spec):
            return _change(registry, namesake.id, spec, {})
        return new if registry.get(new) else registry.create(spec, new)

    return {"saved": await api.in_transaction(gateway, caller, write)}


def _new_id(gateway: Gateway, caller: Caller, form: dict[str, str], spec: PinSpec) -> str:
    """The same for the same form and contents, so that sending it twice adds one pin."""
    token = form.get("token") or ids.new_id("form")
    return (
        f"pin_{ids.spell(ids.digest(gateway.database.secret, caller.tenant, token, spec.model_dump_json(), size=10))}"
    )


def _change(registry: Registry, pin: str, spec: PinSpec, form: dict[str, str]) -> str:
    row = api.find_pin(registry, pin, to_change=True)
    if row.status == "active" and PinSpec.stored(row.data) == spec:
        return pin
    if form.get("version", str(row.version)) != str(row.version):
        form["version"] = str(row.version)  # the form goes back with this, so a second try succeeds
        cause = f"Version {row.version} was saved after you opened this form. Save again to replace it with yours."
        raise ApiError(409, "pin_changed", cause)
    api.add_version(registry, row, spec)
    return pin
