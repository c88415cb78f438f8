"""Management routes that work an answer out anew: the audit, a diff, and a dry run."""

import asyncio
import json
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar

from fastapi import Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import Connection, Row

from pinfold.api.auth import Admin, TheGateway, gateway_of
from pinfold.api.manage import schemas
from pinfold.api.manage.base import erased, find_conversation, find_turn, management_router, not_found
from pinfold.api.manage.log import AfterNumber, Number
from pinfold.api.proxy.replying import json_response
from pinfold.api.reading import read_body, turn_request, upstream_headers
from pinfold.audit import report, trail
from pinfold.audit.attribution import Diff, TracedText, diff_of
from pinfold.core.errors import ApiError
from pinfold.core.json import dump, load
from pinfold.core.message import clean, name_runs
from pinfold.core.threads import while_wanted
from pinfold.gateway.request import Caller
from pinfold.store import evidence, records
from pinfold.store.database import Job

# ----------------------------------------------------------------------------------------------------------------------
# Management routes that recompute from stored bytes: a conversation's audit, and a turn's diff and export.

E = TypeVar("E")
T = TypeVar("T")

router = management_router("audit")


class _FromAttributes(BaseModel):
    model_config = ConfigDict(from_attributes=True)


class Finding(_FromAttributes):
    code: str
    message: str
    turn: str | None = Field(description="The first turn that it was found in.")
    turns: int = Field(description="How many turns it was found in.")
    pin: str | None
    event: int | None


class Check(_FromAttributes):
    ok: bool | None = Field(description="null if nothing was found, but some prompts are erased or cannot be read.")
    findings: list[Finding] = Field(description="The first 100.")


class Absence(_FromAttributes):
    pin: str
    reason: trail.AbsenceKind
    turns: list[str]


class Audit(_FromAttributes):
    turns: int
    erased: bool
    presence: Check
    attribution: Check
    replay: Check
    absences: list[Absence] = Field(
        description="Users' rules that later prompts lacked while they were not pinned. This breaks no check."
    )


class DiffRow(BaseModel):
    id: int = Field(description="Its place in the list, for `after`.")
    change: str
    ref: str | None = Field(description="The message; for a block, the messages that it stands for or quotes.")
    role: str | None = Field(description="null for a block of text that the gateway added.")
    received: int | None = Field(description="Its index in the request's messages.")
    sent: int | None = Field(description="The index of the sent message that holds it.")
    characters_received: int
    characters_sent: int
    text: str | None = Field(description="What was sent, where that is not the message's own text.")
    event: int | None = Field(description="The id of the event that accounts for the change.")


class DiffField(BaseModel):
    name: str
    event: int | None


class TurnDiff(BaseModel):
    data: list[DiffRow]
    has_more: bool
    fields: list[DiffField] = Field(description="The request's other fields that differ.")


class Exported(BaseModel):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]


async def examine(request: Request, read: Job[E], work: Callable[[E], T]) -> T:
    """Reads a conversation's log and works through it. Few run at once, and each ends when its visitor leaves."""
    gateway = gateway_of(request)

    async def run() -> T:
        async with gateway.services.audits:
            return await while_wanted(work, await gateway.database.read(read))

    async def departure() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(run()), asyncio.create_task(departure())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ApiError(499, "client_disconnected", "The connection closed before the answer was ready.")
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


async def examine_evidence(request: Request, key: str, work: Callable[[evidence.AuditEvidence], T]) -> T:
    def read(connection: Connection) -> evidence.AuditEvidence:
        with evidence.one_moment(connection):
            return evidence.of_conversation(connection, key)

    return await examine(request, read, work)


async def run_audit(request: Request, caller: Caller, key: str) -> report.AuditReport:
    return await examine(request, lambda c: report.gather(c, caller.tenant, key), lambda found: report.audit(*found))


@router.get("/conversations/{conversation}/audit")
async def audit_conversation(request: Request, conversation: str, gateway: TheGateway, caller: Admin) -> Audit:
    """Rechecks presence, attribution and replay for every turn. The result is never cached."""
    row = await gateway.database.read(lambda c: find_conversation(c, gateway.database, caller, conversation))
    return Audit.model_validate(await run_audit(request, caller, row.key))


@router.get("/turns/{turn}/diff")
async def diff_turn(
    request: Request,
    turn: str,
    gateway: TheGateway,
    caller: Admin,
    round: Number = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
    after: AfterNumber = 0,
) -> TurnDiff:
    """A row for each message and each added block, in the prompt's order. By default, of the last round."""
    row: Row[Any] = await gateway.database.read(lambda connection: find_turn(connection, caller, turn))
    if not row.vault:
        raise erased()

    def compare(found: evidence.AuditEvidence) -> TurnDiff:
        if not (diff := diff_of(found, turn, row.rounds - 1 if round is None else round)):
            raise not_found("round")
        pieces = list(enumerate(_every_piece(diff), 1))[after:]
        fields = [DiffField(name=clean(f.name), event=f.event.id if f.event else None) for f in diff.fields]
        return TurnDiff(data=[_row(*entry) for entry in pieces[:limit]], has_more=len(pieces) > limit, fields=fields)

    return await examine_evidence(request, row.conversation, compare)


@router.get("/turns/{turn}/export", response_model=Exported)
async def export_turn(turn: str, gateway: TheGateway, caller: Admin, reply: bool = True) -> Response:
    """The client's history in chat form, whatever its wire format, ending in the reply that it got."""

    def read(connection: Connection) -> bytes:
        if not find_turn(connection, caller, turn).vault:
            raise erased()
        if not (place := records.find(connection, turn, ("sent", "reply", "failed"))):
            raise not_found("request")
        snapshot = gateway.services.records.load(connection, place).snapshot
        request = load(b"".join(snapshot.request))
        choices = load(snapshot.answer[0]).get("choices", []) if reply and snapshot.answer else []
        answer = [{**choice["message"], "role": "assistant"} for choice in choices[:1]]
        return dump({"messages": request["messages"] + answer, "tools": request.get("tools") or []})

    return json_response(await gateway.database.read(read))


def _every_piece(diff: Diff) -> Iterator[TracedText]:
    for piece in diff.pieces:
        yield from diff.inside(piece)
        yield piece


def _row(place: int, piece: TracedText) -> DiffRow:
    item = piece.item
    runs = () if not item else item.covers or item.quotes if item.number is None else ((item.number, item.number),)
    return DiffRow(
        id=place,
        change=piece.change,
        ref=name_runs(runs) or None,
        role=piece.role,
        received=piece.received,
        sent=piece.sent,
        characters_received=len(piece.source.message.body) if piece.source and not piece.hidden else 0,
        characters_sent=len(piece.shown),
        text=None if piece.text is None else clean(piece.text),
        event=piece.event.id if piece.event else None,
    )


# ----------------------------------------------------------------------------------------------------------------------
# The dry run.

dry_run_router = management_router("dry run")

_MESSAGES = {"type": "array", "minItems": 1, "items": {"type": "object", "required": ["role"]}}
_CHAT_BODY = {"type": "object", "required": ["messages"], "properties": {"messages": _MESSAGES}}


@dry_run_router.post(
    "/compile",
    response_model=schemas.Compiled,
    openapi_extra={"requestBody": {"required": True, "content": {"application/json": {"schema": _CHAT_BODY}}}},
)
async def compile_request(request: Request, gateway: TheGateway, caller: Admin) -> Response:
    """What would be sent for a chat body, with the same `X-Pinfold-*` headers. It stores nothing and calls no model."""
    chat = await gateway.parse(await read_body(request))
    result = await gateway.dry_run(turn_request(request, caller, chat, headers=upstream_headers(request, caller)))
    sizes, edit_fields = result.sizes, schemas.PlannedEdit.model_fields
    pins = [
        {"id": pin.id, "source": pin.source, "kind": pin.kind, "text": pin.text, "version": pin.version}
        | {"ref": None if pin.number is None else f"m{pin.number}"}
        for pin in result.required.all
    ]
    edits = [{name: getattr(e, name) for name in edit_fields} for e in result.events if e.type.startswith("edit.")]
    tokens = {
        "received": sizes.scaled(chat.tokens),
        "sent": sizes.gauge.size if sizes.gauge else 0,
        "limit": sizes.limit if sizes.window else None,
        "window": sizes.window or None,
    }
    return json_response(
        dump(
            {"messages": json.loads(result.prompt.chat.raw)["messages"], "pins": pins, "edits": edits, "tokens": tokens}
        )
    )
