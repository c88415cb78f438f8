"""The pins console: the lists, one pin's page, the form that saves a pin, and the calls that are held."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection, Row

from pinfold.api.auth import Admin, TheGateway, admin_with
from pinfold.api.inspector import pin_form, sign_in
from pinfold.api.inspector.blocks import guard_problems, read_blocks, rule_reader
from pinfold.api.inspector.pages import Count, OpenRoute, Route, Text, check_tenant, go_to, page, read_form
from pinfold.api.inspector.pin_form import Invalid, fields_of
from pinfold.api.manage import pins, schemas
from pinfold.api.manage import pins as api
from pinfold.audit.originals import recent_offers
from pinfold.core.errors import ApiError, Unavailable
from pinfold.core.pin import PinSpec, Source
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.holds import Holds
from pinfold.gateway.request import Caller
from pinfold.gateway.turn.loop import as_api_error
from pinfold.store import events, ids, keys
from pinfold.store.pins import Registry

# ----------------------------------------------------------------------------------------------------------------------
# The tenant's pins: their lists, one pin's page, and its release.

_PAGE = 100
_VERSIONS_PAGE = 20
_BLOCKS_PAGE = 20

router = APIRouter(route_class=Route)


@router.get("/pins")
async def list_pins(
    request: Request,
    gateway: TheGateway,
    caller: Admin,
    found: bool = False,
    ended: bool = False,
    after: Count = 0,
    saved: Text = "",
) -> Response:
    """Pins found in conversations soon outnumber the registry's, so each have a list of their own."""
    sources: tuple[Source, ...] = ("marked", "detected") if found else ("registry",)

    def read(connection: Connection) -> Sequence[Row[Any]]:
        registry = Registry(connection, gateway.database, caller.tenant)
        return registry.ended(after, _PAGE + 1) if ended else registry.page(None, None, after, _PAGE + 1, sources)

    rows = await gateway.database.read(read)
    listed = list(map(schemas.Pin.of, rows[:_PAGE]))
    just_saved = await gateway.database.read(lambda c: Registry(c, gateway.database, caller.tenant).get(saved))
    return await page(
        request,
        "pins/list",
        pins=listed,
        guard_problems=await guard_problems(gateway, caller.tenant) if not (found or ended) else {},
        read_rule=await rule_reader(gateway, caller.tenant) if any(pin.typed or found for pin in listed) else None,
        saved=schemas.Pin.of(just_saved) if just_saved else None,
        tab="ended" if ended else "found" if found else "registry",
        following=rows[_PAGE - 1].created_at if len(rows) > _PAGE else None,
    )


@router.get("/pins/{pin}")
async def show_pin(
    request: Request, pin: str, gateway: TheGateway, caller: Admin, version: Count = 0, before: Count = 0
) -> Response:
    """Its history goes back from `version`, and its blocked calls from `before`, an event's id."""

    def read(connection: Connection) -> dict[str, Any]:
        registry = Registry(connection, gateway.database, caller.tenant)
        row = api.find_pin(registry, pin)
        newest = min(version or row.version, row.version)
        versions = registry.versions(pin, range(max(newest - _VERSIONS_PAGE + 1, 1), newest + 1))
        blocked = events.blocked_by(connection, caller.tenant, pin, before, _BLOCKS_PAGE + 1)
        return {
            "row": row,
            "versions": list(map(schemas.PinVersion.of, reversed(versions))),
            "blocks": read_blocks(connection, gateway, caller.tenant, blocked[:_BLOCKS_PAGE]),
            "older_blocks": blocked[_BLOCKS_PAGE - 1].id if len(blocked) > _BLOCKS_PAGE else None,
        }

    values = await gateway.database.read(read)
    row, draft, size = values["row"], {}, None
    if row.source == "registry":
        spec = PinSpec.stored(row.data)
        draft = fields_of(spec) | ({"version": str(row.version)} if row.status == "active" else {})
        size = await pins.measure(gateway, caller.tenant, spec, pin)
        values["guard_problems"] = await guard_problems(gateway, caller.tenant) if spec.guard else {}
        values["read_rule"] = await rule_reader(gateway, caller.tenant) if spec.typed else None
    else:
        values["read_rule"] = await rule_reader(gateway, caller.tenant, row.scope)
    return await page(request, "pins/page", pin=schemas.Pin.of(row), draft=draft, size=size, **values)


@router.post("/pins/{pin}/release")
async def release_pin(request: Request, pin: str, gateway: TheGateway, caller: Admin) -> Response:
    form = await read_form(request)
    check_tenant(form, caller)
    await api.release_pin(pin, gateway, caller)
    return go_to(form.get("back"))


# ----------------------------------------------------------------------------------------------------------------------
# The calls that wait for a decision.

_HOLDS_PAGE = 20


@router.get("/holds")
async def list_holds(
    request: Request, gateway: TheGateway, caller: Admin, after: Text = "", decided: Text = ""
) -> Response:
    holds = Holds(gateway.services, caller.tenant)
    waiting = await holds.page(after=after, limit=_HOLDS_PAGE + 1)
    return await page(
        request,
        "holds",
        holds=waiting[:_HOLDS_PAGE],
        decided=await holds.get(decided) if decided else None,
        following=waiting[_HOLDS_PAGE - 1].id if len(waiting) > _HOLDS_PAGE else None,
    )


@router.post("/holds/{hold}/{decision}")
async def decide_hold(
    request: Request, hold: str, decision: Literal["approve", "deny"], gateway: TheGateway, caller: Admin
) -> Response:
    check_tenant(await read_form(request), caller)
    holds = Holds(gateway.services, caller.tenant)
    decided = await (holds.approve(hold) if decision == "approve" else holds.deny(hold))
    return go_to(f"/ui/holds?decided={decided.id}")


# ----------------------------------------------------------------------------------------------------------------------
# Takes the pin form. Whatever stops it from being saved, the form comes back filled in.

_MAX_FORM_BYTES = 4 * 2**20  # far more than a pin may have, so that a text which is too long can be handed back
_MENDED_BY_A_KEY = ("invalid_api_key", "admin_key_needed", "other_tenant")

# These routes check the key themselves, once they have what was typed.
saving_router = APIRouter(route_class=OpenRoute)


@saving_router.post("/pins")
async def add_pin(request: Request, gateway: TheGateway) -> Response:
    return await _take(request, gateway, None)


@saving_router.post("/pins/{pin}")
async def change_pin(request: Request, gateway: TheGateway, pin: str) -> Response:
    return await _take(request, gateway, pin)


async def _take(request: Request, gateway: GatewayCore, pin: str | None) -> Response:
    """The form's `intent` is `save`, `force` (despite a warning or a taken name), or a check: `size` or `try`."""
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


async def _act(gateway: GatewayCore, caller: Caller, form: dict[str, str], pin: str | None) -> dict[str, Any]:
    """Returns what to show with the form, or the id of the pin that was `saved`."""
    database, intent, current = gateway.database, form.get("intent", "save"), None
    if intent == "try":
        offers = await database.read(lambda c: recent_offers(c, gateway.services.records, caller.tenant))
        return {"trial": await asyncio.to_thread(pin_form.try_call, form, offers)}
    if pin:
        row = await database.read(lambda connection: api.find_pin(Registry(connection, database, caller.tenant), pin))
        current = PinSpec.stored(row.data)
    if intent == "size":  # of the text as far as it is typed, whatever the state of the other fields
        form = {
            name: value
            for name, value in form.items()
            if name not in ("tool", "allow", "command", "path", "on_breach", "expires_at")
        }
    spec = await asyncio.to_thread(pin_form.spec_of, form, current)
    new = _new_id(gateway, caller, form, spec)
    registry_on = partial(Registry, database=database, tenant=caller.tenant, files=gateway.services.file_keys)
    taken = None if pin else await database.read(lambda connection: registry_on(connection).named(spec))
    if intent != "force":
        size = await pins.measure(gateway, caller.tenant, spec, pin or new)
        if intent == "size":
            return {"size": size}
        if taken and not taken.file_key and (old := PinSpec.stored(taken.data)) != spec:
            return {"size": size, "unconfirmed": True, "problem": pin_form.replacement(old, spec), "replaces": True}
        if size.warning:
            return {"size": size, "unconfirmed": True}

    def write(registry: Registry) -> str:
        registry.lock()
        if pin:
            return _change(registry, pin, spec, form)
        if namesake := registry.named(spec):
            return _change(registry, namesake.id, spec, {"version": str(taken.version if taken else 0)})
        return new if registry.get(new) else registry.create(spec, new)

    return {"saved": await api.in_transaction(gateway, caller, write)}


def _new_id(gateway: GatewayCore, caller: Caller, form: dict[str, str], spec: PinSpec) -> str:
    """A pin's id, made from the form and its contents, so that sending it twice adds one pin."""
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
