"""The list of conversations, one conversation, and its search."""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import Connection, Row

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.inspector.outline import Outline
from pinfold.api.inspector.pages import Route, go_to, page
from pinfold.api.inspector.sides import read_reply
from pinfold.api.inspector.words import Highlighter, gist
from pinfold.api.manage import schemas
from pinfold.api.manage.audit import read_evidence, run_audit
from pinfold.api.manage.base import erased, find_conversation
from pinfold.audit import originals, trail
from pinfold.audit.report import Report
from pinfold.core.errors import ApiError
from pinfold.core.message import Message, clean
from pinfold.gateway.gateway import Gateway
from pinfold.gateway.request import Caller
from pinfold.store import conversations, evidence, records
from pinfold.store.pins import Registry

Text = Annotated[str, Query(max_length=2000)]
Count = Annotated[int, Query(ge=0, le=2**62)]

_PAGE = 50
_TURNS_PAGE = 25
_AT_ONCE = 25_000  # messages over all turns; a larger audit follows its page instead of holding it up
_MOST_SOURCES = 20

router = APIRouter(route_class=Route)


@router.get("/")
async def list_conversations(
    request: Request, gateway: TheGateway, caller: Admin, find: Text = "", before: Count = 0
) -> Response:
    database, wanted = gateway.database, clean(find).strip()

    def jump(connection: Connection) -> str | None:
        if row := conversations.find(connection, database, caller.tenant, wanted):
            return f"/ui/conversations/{row.key}"
        turn = conversations.find_turn(connection, caller.tenant, wanted)
        return f"/ui/turns/{turn.id}" if turn else None

    def read(connection: Connection) -> list[tuple[Row[Any], str]]:
        user_key = database.key("user", caller.tenant, wanted) if wanted else None
        rows = conversations.page(connection, caller.tenant, user_key, before or None, _PAGE + 1)
        return [(row, _opening(connection, gateway, row)) for row in rows]

    if wanted and (place := await database.read(jump)):
        return go_to(place)
    rows = await database.read(read)
    values = {"rows": rows[:_PAGE], "more": len(rows) > _PAGE, "find": wanted, "before": before}
    return await page(request, "conversations", origin=str(request.base_url), **values)


def _opening(connection: Connection, gateway: Gateway, row: Row[Any]) -> str:
    """The first thing that the user said, which tells conversations apart better than their ids."""
    for turn in conversations.turn_page(connection, row.key, limit=1):
        if place := records.find(connection, turn.id, ("sent", "failed"), 0):
            with suppress(records.Damaged):
                messages = map(originals.parse, gateway.services.records.load(connection, place).snapshot.transcript)
                return next((gist(message, 200) for message in messages if message.role == "user"), "")
    return ""


async def _find(gateway: Gateway, caller: Caller, conversation: str) -> Row[Any]:
    return await gateway.database.read(lambda c: find_conversation(c, gateway.database, caller, conversation))


@router.get("/conversations/{conversation}")
async def show_conversation(
    request: Request,
    conversation: str,
    gateway: TheGateway,
    caller: Admin,
    branch: Count = 0,
    skip: Count = 0,
    audited: bool = False,
) -> Response:
    row = await _find(gateway, caller, conversation)

    def read(connection: Connection) -> tuple[Outline, str]:
        turns, events = conversations.turn_page(connection, row.key), evidence.events_of(connection, row.key)
        return Outline(row, turns, events), _opening(connection, gateway, row)

    outline, opening = await gateway.database.read(read)
    report, answers = None, {}
    if audited or not row.vault or sum(turn.messages for turn in outline.turns) <= _AT_ONCE:
        report = await run_audit(gateway, caller, row.key)
        answers = await gateway.database.read(lambda connection: _answers(connection, row.vault)) if row.vault else {}
    calls = Counter(call.name for answer in answers.values() for call in answer.calls)
    pins = await gateway.database.read(lambda c: _pins(Registry(c, gateway.database, caller.tenant), row, report))
    values = {
        "outline": outline,
        "opening": opening,
        "report": report,
        "calls": calls,
        "answers": answers,
        "pins": pins,
    }
    return await page(request, "conversation", branch=branch, skip=skip, page_size=_TURNS_PAGE, **values)


def _answers(connection: Connection, vault: int) -> dict[str, Message]:
    """The reply that each turn's client got."""
    rebuilt = (
        (row, record) for row, _, record in records.walk(connection, vault) if isinstance(record, records.Record)
    )
    bodies = ((row.turn, record.snapshot.answer) for row, record in rebuilt if row.kind == "reply")
    return {turn: answer for turn, body in bodies if body and isinstance(answer := read_reply(body[0]), Message)}


def _pins(registry: Registry, row: Row[Any], report: Report | None) -> list[schemas.Pin]:
    """Those in force now, and those that the audit found in force earlier."""
    if not row.vault:
        return []
    active = {pin.id: pin for pin in registry.page(row.user and row.user.decode(), row.name.decode(), 0, None)}
    earlier = (registry.get(pin) for pin in (report.pins if report else ()) if pin not in active)
    pins = []
    for pin in sorted([*active.values(), *filter(None, earlier)], key=lambda pin: pin.created_at):
        with suppress(ValueError, TypeError):  # a damaged row must not hide the audit that reports it
            pins.append(schemas.Pin.of(pin))
    return pins


@router.get("/conversations/{conversation}/turn")
async def open_turn(conversation: str, gateway: TheGateway, caller: Admin, number: int) -> Response:
    row = await _find(gateway, caller, conversation)
    turns = await gateway.database.read(lambda connection: conversations.turn_page(connection, row.key))
    if not 1 <= number <= len(turns):
        raise ApiError(404, "not_found", f"There is no turn {number}. This conversation has {len(turns)}.")
    return go_to(f"/ui/turns/{turns[number - 1].id}")


@router.get("/conversations/{conversation}/search")
async def search(request: Request, conversation: str, gateway: TheGateway, caller: Admin, q: Text = "") -> Response:
    row, query = await _find(gateway, caller, conversation), " ".join(clean(q).split())
    if not row.vault:
        raise erased()
    found = await read_evidence(gateway, row.key)
    followed = await asyncio.to_thread(trail.follow, found, query) if query else trail.Trail()
    near: list[originals.OriginalMatch] = []
    if query and not followed.moves:
        near = await gateway.database.read(lambda c: originals.search(originals.originals(c, row.vault), query, 8))
    highlighter = Highlighter(query)
    sources = [
        (number, turn, message, highlighter.excerpts(message.body))
        for number, turn, message in followed.sources[:_MOST_SOURCES]
    ]
    states = {turn: "present" if shown else "gone" for turn, shown in followed.shown.items()}
    values = {"q": query, "trail": followed, "states": states, "sources": sources, "near": near}
    return await page(request, "search", outline=Outline(row, found.turns, found.events), lit=highlighter, **values)
