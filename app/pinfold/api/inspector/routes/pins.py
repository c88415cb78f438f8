"""The tenant's pins: their lists, one pin's page, and its release."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection, Row

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.inspector.blocks import guard_problems, read_blocks
from pinfold.api.inspector.pages import Count, Route, Text, check_tenant, go_to, page, read_form
from pinfold.api.inspector.pin_form import fields_of
from pinfold.api.manage import pin_size, schemas
from pinfold.api.manage import pins as api
from pinfold.core.pin import Source
from pinfold.core.registry import PinSpec
from pinfold.store import events
from pinfold.store.pins import Registry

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
    just_saved = await gateway.database.read(lambda c: Registry(c, gateway.database, caller.tenant).get(saved))
    return await page(
        request,
        "pins/list",
        pins=list(map(schemas.Pin.of, rows[:_PAGE])),
        guard_problems=await guard_problems(gateway, caller.tenant) if not (found or ended) else {},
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
        size = await pin_size.measure(gateway, caller.tenant, spec, pin)
        values["guard_problems"] = await guard_problems(gateway, caller.tenant) if spec.guard else {}
    return await page(request, "pins/page", pin=schemas.Pin.of(row), draft=draft, size=size, **values)


@router.post("/pins/{pin}/release")
async def release_pin(request: Request, pin: str, gateway: TheGateway, caller: Admin) -> Response:
    form = await read_form(request)
    check_tenant(form, caller)
    await api.release_pin(pin, gateway, caller)
    return go_to(form.get("back"))
