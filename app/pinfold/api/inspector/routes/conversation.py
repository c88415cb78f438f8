"""The pages of one conversation: its summary, and the trace of a text through it."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection, Row

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.inspector.blocks import guard_problems, rule_reader
from pinfold.api.inspector.display.outline import Outline, losses, pin_lines
from pinfold.api.inspector.display.words import Highlighter
from pinfold.api.inspector.pages import Count, Route, Text, go_to, page
from pinfold.api.inspector.routes import conversation_list
from pinfold.api.inspector.routes.conversation_list import stamp_of
from pinfold.api.manage import schemas
from pinfold.api.manage.audit import examine_evidence, run_audit
from pinfold.api.manage.base import erased, find_conversation
from pinfold.audit import originals, trail
from pinfold.audit.report import AuditReport
from pinfold.audit.trail import Needle, grouped, read_reply
from pinfold.core.errors import ApiError
from pinfold.core.message import Message, clean
from pinfold.gateway.costs import report as costs
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.request import Caller
from pinfold.store import conversations, evidence, records
from pinfold.store.pins import Registry
from pinfold.store.reports import ReportFilter

# ----------------------------------------------------------------------------------------------------------------------
# One conversation: its audit, cost, chart, pins and turns.

_TURNS_PAGE = 25
_AT_ONCE = 25_000  # messages over all turns; a larger audit follows its page instead of holding it up

router = APIRouter(route_class=Route)


async def find(gateway: GatewayCore, caller: Caller, conversation: str) -> Row[Any]:
    return await gateway.database.read(lambda c: find_conversation(c, gateway.database, caller, conversation))


@router.get("/conversations/{conversation}")
async def show_conversation(
    request: Request,
    conversation: str,
    gateway: TheGateway,
    caller: Admin,
    branch: Count = 0,
    before: Count = 0,
    oldest: Count = 0,
    audited: bool = False,
) -> Response:
    """The table of turns ends `before` a turn's number. `oldest` keeps its last row in place while new turns come."""
    database, row = gateway.database, await find(gateway, caller, conversation)
    stamp = await stamp_of(gateway, caller, row.key)

    def read_outline(connection: Connection) -> Outline:
        with evidence.one_moment(connection):
            return Outline(row, conversations.turn_page(connection, row.key), evidence.events_of(connection, row.key))

    outline, report, answers = await database.read(read_outline), None, {}
    if audited or not row.vault or sum(turn.messages for turn in outline.turns) <= _AT_ONCE:
        report = await run_audit(request, caller, row.key)
        outline = await database.read(read_outline)  # so that it has every turn that the audit names
        answers = await examine_evidence(request, row.key, _answers)
    pins = await database.read(lambda connection: _pins(Registry(connection, database, caller.tenant), row, report))
    lines = await asyncio.to_thread(pin_lines, pins, report)
    earlier = [turn for turn in reversed(outline.path(branch)) if not before or outline.numbers[turn.id] < before]
    listed = [turn for turn in earlier if outline.numbers[turn.id] >= oldest] if oldest else earlier[:_TURNS_PAGE]
    return await page(
        request,
        "conversation/page",
        outline=outline,
        opening=await conversation_list.opening_of(gateway, caller.tenant, row.key),
        bill=(
            await costs.report(gateway.services, ReportFilter(caller.tenant, conversations=[row.key]), "conversation")
        ).total,
        report=report,
        losses=losses(report) if report else [],
        pins=lines,
        guard_problems=await guard_problems(gateway, caller.tenant, row.key),
        read_rule=await rule_reader(gateway, caller.tenant, row.key),
        pin_states={state for line in lines for state in line.states.values()},
        answers=answers,
        calls=Counter(call.name for answer in answers.values() for call in answer.calls),
        listed=listed,
        has_older=len(listed) < len(earlier),
        branch=branch,
        before=before,
        stamp=stamp,
    )


def _answers(found: evidence.AuditEvidence) -> dict[str, Message]:
    """The reply that each turn's client got."""
    rebuilt = ((row, record) for row, _, record in found.records if isinstance(record, records.Record))
    bodies = ((row.turn, record.snapshot.answer) for row, record in rebuilt if row.kind == "reply")
    return {turn: answer for turn, body in bodies if body and isinstance(answer := read_reply(body[0]), Message)}


def _pins(
    registry: Registry, row: Row[Any], report: AuditReport | None
) -> list[tuple[schemas.Pin, Sequence[schemas.PinVersion]]]:
    """The pins in force now and those that the audit found earlier, with the versions that matter here."""
    if not row.vault:
        return []
    user, project = (name and name.decode() for name in (row.user, row.project))
    active = {pin.id: pin for pin in registry.page(user, row.name.decode(), 0, None, project=project)}
    seen = report.seen.keys() if report else set()
    audited = {pin for pin, _ in seen}.union(report.rules if report else ())
    earlier = filter(None, map(registry.get, audited - active.keys()))
    pins: list[tuple[schemas.Pin, Sequence[schemas.PinVersion]]] = []
    for pin in sorted([*active.values(), *earlier], key=lambda pin: pin.created_at):
        numbers = [number for name, number in seen if name == pin.id and number != pin.version]
        versions = [*(registry.versions(pin.id, numbers) if numbers else ()), pin]
        with suppress(ValueError, TypeError):  # a damaged row must not hide the audit that reports it
            pins.append((schemas.Pin.of(pin), list(map(schemas.PinVersion.of, versions))))
    return pins


@router.get("/conversations/{conversation}/turn")
async def open_turn(conversation: str, gateway: TheGateway, caller: Admin, number: int) -> Response:
    row = await find(gateway, caller, conversation)
    turns = await gateway.database.read(lambda connection: conversations.turn_page(connection, row.key))
    if not 1 <= number <= len(turns):
        raise ApiError(404, "not_found", f"There is no turn {number}. This conversation has {len(turns)}.")
    return go_to(f"/ui/turns/{turns[number - 1].id}")


# ----------------------------------------------------------------------------------------------------------------------
# Traces a text through one conversation's prompts.

_MOST_SOURCES = 20
_MOST_NEAR = 8


@router.get("/conversations/{conversation}/search")
async def trace(
    request: Request, conversation: str, gateway: TheGateway, caller: Admin, q: Text = "", words: Text = ""
) -> Response:
    """`q` is an exact text. `words` come from the list's search, and stand for the passage that it found."""
    row, query = await find(gateway, caller, conversation), " ".join(clean(q or words).split())
    if not row.vault:
        raise erased()
    others: list[str] = []
    if words and not q:
        query, *others = await gateway.database.read(lambda connection: _found_by(connection, row.vault, query))
    found, followed = await examine_evidence(
        request, row.key, lambda found: (found, trail.follow(found, query) if query else trail.Trail())
    )
    near: list[originals.OriginalMatch] = []
    if query and not (followed.moves or followed.sources or followed.replies):
        stored = await gateway.database.read(lambda connection: originals.originals(connection, row.vault))
        near = await asyncio.to_thread(originals.search, stored, query, _MOST_NEAR)
    return await page(
        request,
        "trace",
        outline=Outline(row, found.turns, found.events),
        q=query,
        words=words,
        others=others,
        lit=Highlighter(query),
        trail=followed,
        states=dict.fromkeys(followed.present, "present") | dict.fromkeys(followed.absent, "gone"),
        absences=grouped(followed.absent),
        sources=followed.sources[:_MOST_SOURCES],
        near=near,
    )


def _found_by(connection: Connection, vault: int, words: str) -> list[str]:
    """The words themselves if they stand together, or nowhere. Else the passages that hold them, best first."""
    texts = list(dict.fromkeys(conversation_list.stored_texts(connection, vault)))
    return [words] if any(map(Needle(words).is_in, texts)) else conversation_list.passages(texts, words) or [words]
