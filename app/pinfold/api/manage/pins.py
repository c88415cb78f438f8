"""Management routes for pins, and for the calls that their guards hold."""

import asyncio
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, Any, NamedTuple, TypeVar

from fastapi import Query
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError
from sqlalchemy import Connection, Row

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.manage import schemas
from pinfold.api.manage.base import management_router, not_found
from pinfold.api.manage.schemas import After, Limit, Page, PinSize
from pinfold.backends.tokens import counter
from pinfold.compiler.render import pin_block
from pinfold.core.errors import ApiError
from pinfold.core.message import Call
from pinfold.core.pin import PLACEMENTS, STORED, Pin, PinSpec
from pinfold.core.snapshot import USUAL_SCALE
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.holds import HoldInfo, Holds
from pinfold.gateway.request import Caller
from pinfold.protect.effects import Workplace
from pinfold.protect.guards import violations
from pinfold.protect.typed_rules import TypedRules, reading_of
from pinfold.store import conversations, pins
from pinfold.store.pins import Registry, TooManyPins
from pinfold.store.scope import Scope

# ----------------------------------------------------------------------------------------------------------------------
# How much of the window a registry pin takes. One that does not fit fails every request that it applies to.

_FULL_SHARE = 0.9  # the rest is too little for a question and its reply
_LARGE_SHARE = 0.5
_BACKEND_PATIENCE = 2  # seconds


class _Room(NamedTuple):
    window: int
    scale: float = USUAL_SCALE


async def measure(gateway: GatewayCore, tenant: str, spec: PinSpec, replaces: str | None = None) -> PinSize:
    """Sizes a pin against the window. `replaces` is the pin that `spec` would be a new version of."""

    def read(connection: Connection) -> tuple[dict[Scope, list[Pin]], list[_Room]]:
        registry = pins.Registry(connection, gateway.database, tenant, files=gateway.services.file_keys)
        namesake = registry.named(spec)
        replaced = {replaces, namesake.id if namesake else None}
        beside = registry.alongside(spec).items()
        others = {scope: [pin for pin in found if pin.id not in replaced] for scope, found in beside}
        return others, [_Room(*row) for row in registry.recent_windows(spec)]

    others, rooms = await gateway.database.read(read)
    room = min(rooms, default=None) or await _reported_room(gateway)
    scale = room.scale if room else USUAL_SCALE
    draft = Pin("", spec.kind, "registry", spec.text, placement=spec.placement)
    own = await asyncio.to_thread(lambda: counter()(spec.text))
    sizes = await asyncio.to_thread(lambda: {scope: _block_tokens([*found, draft]) for scope, found in others.items()})
    fullest = max(sizes, key=sizes.__getitem__)  # of equals the first, which is the pin's own scope
    where = "" if fullest == next(iter(sizes)) else _named(fullest)
    budget = gateway.settings.profiles[gateway.settings.profile].budget
    window = min(filter(None, [room and room.window, budget]), default=None)
    return _judged(round(own * scale), round(sizes[fullest] * scale), window, where)


def _named(scope: Scope) -> str:
    names = {"project": scope.project, "user": scope.user, "conversation": scope.conversation}
    return " for " + " and ".join(f"the {kind} “{name}”" for kind, name in names.items() if name)


def _block_tokens(together: Sequence[Pin]) -> int:
    return sum(counter()(pin_block(together, placement)) for placement in PLACEMENTS)


async def _reported_room(gateway: GatewayCore) -> _Room | None:
    """The window that the settings or the backend give, for a tenant that has had no turn yet."""
    if configured := [backend.window for backend in gateway.settings.all_backends() if backend.window]:
        return _Room(min(configured))
    with suppress(ApiError, TimeoutError):
        async with asyncio.timeout(_BACKEND_PATIENCE):
            model = await gateway.services.models.find("", {})
            return _Room(await model.window({}))
    return None


def _judged(tokens: int, together: int, window: int | None, where: str) -> PinSize:
    if not window or together <= window * _LARGE_SHARE:
        return PinSize(tokens=tokens, together=together, window=window, fits=True if window else None, warning=None)
    fits = together <= window * _FULL_SHARE
    refused = "Those requests" if where else "Every request that it applies to"
    effect = "Little is left for the conversation." if fits else f"{refused} would be refused."
    warning = (
        f"This pin takes about {tokens:,} tokens, and {together:,} with all else that is pinned beside it{where}. "
        f"The window has {window:,}. {effect}"
    )
    return PinSize(tokens=tokens, together=together, window=window, fits=fits, warning=warning)


# ----------------------------------------------------------------------------------------------------------------------
# Management routes for pins.

T = TypeVar("T")
Filter = Annotated[str | None, Query(max_length=256)]

_NEGLIGIBLE_CHARACTERS = 1000
PROGRAM = "a pinfold.Gateway in process"
"""How the owner of a program's pins is named, where a configured pin has its file."""

router = management_router("pins")


async def in_transaction(gateway: GatewayCore, caller: Caller, job: Callable[[Registry], T]) -> T:
    database, files = gateway.database, gateway.services.file_keys
    try:
        return await database.write(lambda connection: job(Registry(connection, database, caller.tenant, files=files)))
    except TooManyPins as error:
        raise ApiError(400, "too_many_pins", str(error)) from None


def find_pin(registry: Registry, pin: str, *, to_change: bool = False) -> Row[Any]:
    row = registry.get(pin, lock=to_change)
    if not row:
        raise not_found("pin")
    if to_change and row.file_key:
        cause = f"This pin comes from {row.file or 'the settings'}. Change or remove it there."
        raise ApiError(409, "pin_configured", cause)
    return row


def add_version(registry: Registry, row: Row[Any], spec: PinSpec) -> None:
    """Adds a version to a pin that `find_pin` has locked for a change."""
    if row.source != "registry" or row.status != "active":
        cause = "It is released." if row.source == "registry" else "It is a user's own words; it can only be released."
        raise ApiError(409, "pin_unchangeable", f"This pin cannot be changed. {cause}")
    if (namesake := registry.named(spec)) and namesake.id != row.id:
        raise ApiError(409, "pin_name_taken", f"Pin {namesake.id} already has this name, in the same scope.")
    registry.change(row, spec)


async def _saved(gateway: GatewayCore, caller: Caller, row: Row[Any]) -> schemas.SavedPin:
    """The answer to saving a pin. Short pins are not measured, as a program may update one on every turn."""
    spec, warning = PinSpec.stored(row.data), None
    if len(spec.text) > _NEGLIGIBLE_CHARACTERS:
        warning = (await measure(gateway, caller.tenant, spec, row.id)).warning
    return schemas.SavedPin(**dict(schemas.Pin.of(row)), warning=warning)


@router.post("/pins", status_code=201)
async def create_pin(spec: PinSpec, gateway: TheGateway, caller: Admin) -> schemas.SavedPin:
    """Adds a registry pin, or a new version of the one with this `name`. Its conversation need not exist yet."""

    def write(registry: Registry) -> Row[Any]:
        if spec.name:
            registry.lock()
        if not (namesake := registry.named(spec)):
            return find_pin(registry, registry.create(spec))
        add_version(registry, find_pin(registry, namesake.id, to_change=True), spec)
        return find_pin(registry, namesake.id)

    return await _saved(gateway, caller, await in_transaction(gateway, caller, write))


@router.post("/pins/size")
async def measure_pin(spec: PinSpec, gateway: TheGateway, caller: Admin, replaces: Filter = None) -> schemas.PinSize:
    """Sizes a pin against the window, and saves nothing. `replaces` names the pin that it would be a version of."""
    return await measure(gateway, caller.tenant, spec, replaces)


@router.post("/check")
async def check_call(asked: schemas.CallToCheck, gateway: TheGateway, caller: Admin) -> schemas.Verdict:
    """Says what the guards in force would do with a call. Nothing is run or logged."""

    def read(connection: Connection) -> tuple[Pin, ...]:
        scope = Scope(caller.tenant, asked.project, asked.user, asked.conversation)
        if key := scope.keys(gateway.database).conversation:
            scope = scope.completed_by(conversations.find_vault(connection, key))
        return pins.in_force(connection, scope.keys(gateway.database), gateway.services.file_keys).registry

    return await asyncio.to_thread(_verdict, asked, await gateway.database.read(read))


def _verdict(asked: schemas.CallToCheck, saved: Sequence[Pin]) -> schemas.Verdict:
    arguments = asked.arguments if asked.tool else {"command": asked.command}
    call = Call("", asked.tool or "shell", arguments if isinstance(arguments, str) else json.dumps(arguments))
    drafts = [
        Pin("", spec.kind, "registry", spec.text, guard=spec.guard.compiled()) for spec in asked.pins if spec.guard
    ]
    guards, place = [pin for pin in (*saved, *drafts) if pin.guard], Workplace(folder=asked.folder)
    rules = [*(pin for pin in saved if pin.typed), *(Pin("", "policy", "detected", text) for text in asked.rules)]
    typed = TypedRules(rules, (), binds_tools=True)
    for found in (*violations(call, guards, place), *typed.violations(call, place)):
        facts = {"certain": found.certain, "pin": found.pin.id or None, "text": found.pin.text}
        return schemas.Verdict.model_validate({"verdict": found.action, "reason": found.cause, **facts})
    reasons = ["it breaks no guard" if guards or typed else "no guard applies"]
    reasons += [
        f'"{text[:80]}" is only shown to the model' for text in asked.rules if not reading_of(text, [call.name])
    ]
    return schemas.Verdict(verdict="allow", reason="; ".join(reasons))


@router.get("/pins")
async def list_pins(
    gateway: TheGateway,
    caller: Admin,
    conversation: Filter = None,
    user: Filter = None,
    project: Filter = None,
    limit: Limit = 100,
    after: After = None,
) -> Page[schemas.Pin]:
    """Active pins of every source, oldest first: all of them, or those for a conversation, user or project."""

    def read(connection: Connection) -> Page[schemas.Pin]:
        database = gateway.database
        registry = Registry(connection, database, caller.tenant)
        scope = Scope(caller.tenant, project, user, conversation)
        if key := scope.keys(database).conversation:
            scope = scope.completed_by(conversations.find_vault(connection, key))
        start = find_pin(registry, after).created_at if after else 0
        rows = registry.page(scope.user, conversation, start, limit + 1, project=scope.project)
        return schemas.page(rows, limit, schemas.Pin.of)

    return await gateway.database.read(read)


class RulesInForce(BaseModel):
    """What a gateway applies to a project's requests, before any user or conversation adds to it."""

    files: list[str] = Field(description="The config files that it takes pins from.")
    profile: str
    applies: bool = Field(description="False if the profile sends no pin and checks no call.")
    rules: int
    guards: list[str] = Field(description="The tools, commands and paths that they guard.")


@router.get("/rules")
async def get_rules(gateway: TheGateway, caller: Admin, project: Filter = None) -> RulesInForce:
    """What this gateway applies in a project. Unlike `/pins`, it leaves out the files that it does not read."""
    return await rules_in_force(gateway, caller.tenant, project)


async def rules_in_force(gateway: GatewayCore, tenant: str, project: str | None) -> RulesInForce:
    settings, keys = gateway.settings, Scope(tenant, project).keys(gateway.database)
    rules = (await gateway.database.read(lambda c: pins.in_force(c, keys, gateway.services.file_keys))).registry
    paths = (file.path for file in settings.pin_files if file.path and os.path.isfile(file.path))
    return RulesInForce(
        files=[os.fsencode(path).decode(errors="backslashreplace") for path in paths],
        profile=settings.profile,
        applies=settings.profiles[settings.profile].mode == "apply",
        rules=len(rules),
        guards=list(dict.fromkeys(pin.guard.subject for pin in rules if pin.guard)),
    )


@router.get("/pins/{pin}")
async def get_pin(pin: str, gateway: TheGateway, caller: Admin) -> schemas.PinWithVersions:
    """One pin, with its versions."""

    def read(connection: Connection) -> schemas.PinWithVersions:
        registry = Registry(connection, gateway.database, caller.tenant)
        current = schemas.Pin.of(find_pin(registry, pin))
        return schemas.PinWithVersions(
            **dict(current), versions=list(map(schemas.PinVersion.of, registry.versions(pin)))
        )

    return await gateway.database.read(read)


@router.put("/pins/{pin}")
async def update_pin(pin: str, change: schemas.PinChange, gateway: TheGateway, caller: Admin) -> schemas.SavedPin:
    """Makes a new version with the given fields changed."""

    def write(registry: Registry) -> Row[Any]:
        registry.lock()
        row = find_pin(registry, pin, to_change=True)
        current = {name: value for name, value in json.loads(row.data).items() if name in PinSpec.model_fields}
        try:
            spec = PinSpec.model_validate(current | change.model_dump(exclude_unset=True), context=STORED)
        except ValidationError as error:
            raise RequestValidationError(error.errors()) from None
        add_version(registry, row, spec)
        return find_pin(registry, pin)

    return await _saved(gateway, caller, await in_transaction(gateway, caller, write))


@router.delete("/pins/{pin}")
async def release_pin(pin: str, gateway: TheGateway, caller: Admin) -> schemas.Pin:
    """Releases a pin of any source. It stays released when the client resends its history."""

    def write(registry: Registry) -> schemas.Pin:
        is_programs = (find_pin(registry, pin).file or "").startswith(PROGRAM)  # one that was killed released none
        if (row := find_pin(registry, pin, to_change=not is_programs)).status != "released":
            registry.release(row)
        return schemas.Pin.of(find_pin(registry, pin))

    return await in_transaction(gateway, caller, write)


# ----------------------------------------------------------------------------------------------------------------------
# Management routes for holds.

holds_router = management_router("holds")


@holds_router.get("/holds")
async def list_holds(
    gateway: TheGateway,
    caller: Admin,
    conversation: Filter = None,
    ended: bool = False,
    after: After = None,
    limit: Limit = 100,
) -> Page[HoldInfo]:
    """The calls that wait for a decision, oldest first. With `ended`, the other holds too."""
    holds = Holds(gateway.services, caller.tenant)
    found = await holds.page(conversation, ended=ended, after=after or "", limit=limit + 1)
    return schemas.page(found, limit, lambda hold: hold)


@holds_router.get("/holds/{hold}")
async def get_hold(hold: str, gateway: TheGateway, caller: Admin) -> HoldInfo:
    """One hold, in any status."""
    return await Holds(gateway.services, caller.tenant).get(hold)


@holds_router.post("/holds/{hold}/approve")
async def approve_hold(hold: str, gateway: TheGateway, caller: Admin) -> HoldInfo:
    """Lets the call through once: at the user's next message, or when the model makes it again."""
    return await Holds(gateway.services, caller.tenant).approve(hold)


@holds_router.post("/holds/{hold}/deny")
async def deny_hold(hold: str, gateway: TheGateway, caller: Admin) -> HoldInfo:
    """Blocks the call in its conversation, until the hold would have expired. The model is told."""
    return await Holds(gateway.services, caller.tenant).deny(hold)
