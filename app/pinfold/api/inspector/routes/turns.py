"""One turn: received beside sent, an original message, the exact bytes, and undoing a model's edit."""

import asyncio
from itertools import islice
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Request, Response
from sqlalchemy import Connection

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.inspector.blocks import read_blocks
from pinfold.api.inspector.display import sides
from pinfold.api.inspector.display.outline import Outline
from pinfold.api.inspector.display.words import Highlighter
from pinfold.api.inspector.pages import Route, Text, check_tenant, go_to, page, read_form
from pinfold.api.manage import log
from pinfold.api.manage.audit import examine_evidence
from pinfold.api.manage.base import erased, find_conversation, find_turn, not_found
from pinfold.api.manage.log import Number
from pinfold.audit import originals
from pinfold.audit.attribution import Diff
from pinfold.audit.commits import LoggedCommit, Reader, commits
from pinfold.core.message import Message, parse_ref
from pinfold.store import records
from pinfold.store.evidence import AuditEvidence

router = APIRouter(route_class=Route)


@router.get("/turns/{turn}")
async def show_turn(
    request: Request, turn: str, gateway: TheGateway, caller: Admin, round: Number = None, q: Text = ""
) -> Response:
    database = gateway.database
    row = await database.read(lambda connection: find_turn(connection, caller, turn))
    conversation = await database.read(lambda c: find_conversation(c, database, caller, row.conversation))
    found, own = await examine_evidence(
        request, row.conversation, lambda found: (found, _commits_of(found, turn) if row.vault else [])
    )
    number = max(row.rounds - 1, 0) if round is None else round
    asked = next((commit for commit in own if commit.is_round and commit.row.number == number), None)
    if round is not None and own and not asked:
        raise not_found("round")
    answered = next((c for c in own if c.row.kind in ("reply", "failed") and c.row.number == number), None)
    events, reader = [event for event in found.events if event.turn == turn], Reader()
    blocks = await database.read(lambda connection: read_blocks(connection, gateway, caller.tenant, events))
    return await page(
        request,
        "turn",
        outline=Outline(conversation, found.turns, found.events),
        turn=row,
        round=number,
        events=events,
        blocks=blocks,
        diff=Diff(asked, reader) if asked else None,
        replies=sides.replies(answered) if answered else None,
        lit=await asyncio.to_thread(_highlighter, q, asked, reader),
        q=q,
        sides=sides,
    )


def _highlighter(query: str, asked: LoggedCommit | None, reader: Reader) -> Highlighter:
    if not asked:
        return Highlighter(query)
    pins = [pin.text for pin in (*asked.snapshot.registry, *asked.snapshot.pins)]
    return Highlighter(query, pins, [*pins, *(reader.message(raw).body for raw in asked.snapshot.transcript)])


def _commits_of(found: AuditEvidence, turn: str) -> list[LoggedCommit]:
    """Stops rebuilding the conversation once it has them all."""
    count = len({event.seq for event in found.events if event.turn == turn})
    own = list(islice((commit for commit in commits(found) if commit.turn == turn), count or None))
    if damage := next((commit.damage for commit in own if commit.damage), None):
        raise damage
    return own


@router.get("/turns/{turn}/messages/{ref}")
async def show_message(request: Request, turn: str, ref: str, gateway: TheGateway, caller: Admin) -> Response:
    """A message of the turn's branch by its ref, with the ref's lines marked."""
    if not (parsed := parse_ref(ref)):
        raise not_found("message")

    def read(connection: Connection) -> Message:
        if not find_turn(connection, caller, turn).vault:
            raise erased()
        place = records.find(connection, turn, ("sent", "reply", "failed"))
        transcript = gateway.services.records.load(connection, place).snapshot.transcript if place else ()
        if parsed.number >= len(transcript):
            raise not_found("message")
        return originals.parse(transcript[parsed.number])

    return await page(request, "message", turn=turn, ref=parsed, message=await gateway.database.read(read))


@router.get("/turns/{turn}/{body}.json")
async def download(
    turn: str,
    body: Literal["received", "sent", "reply"],
    gateway: TheGateway,
    caller: Admin,
    round: Number = None,
    side: Number = None,
) -> Response:
    """The management routes' bytes. The cookie opens only the inspector, so they are offered here too."""
    if body == "received":
        response = await log.get_received(turn, gateway, caller)
    else:
        response = await (log.get_sent if body == "sent" else log.get_reply)(turn, gateway, caller, round, side)
    part = f"-side-{side}" if side is not None else f"-round-{round}" if round is not None else ""
    response.headers["content-disposition"] = f'attachment; filename="{turn}{part}-{body}.json"'
    return response


@router.post("/events/{event}/undo")
async def undo_edit(
    request: Request, event: Annotated[int, Path(ge=0, le=2**62)], gateway: TheGateway, caller: Admin
) -> Response:
    form = await read_form(request)
    check_tenant(form, caller)
    await log.undo_edit(event, gateway, caller)
    return go_to(form.get("back"))
