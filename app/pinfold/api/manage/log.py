"""Management routes that read the log, erase from it, or ask for an edit to be undone."""

from datetime import datetime
from functools import partial
from typing import Annotated

import msgspec
from fastapi import Path, Query, Response
from pydantic import BaseModel, Field
from sqlalchemy import Connection

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.manage import schemas
from pinfold.api.manage.base import (
    During,
    as_segment,
    erased,
    find_conversation,
    find_turn,
    management_router,
    not_found,
    path_id,
)
from pinfold.api.manage.schemas import After, Limit, Page
from pinfold.api.proxy.replying import json_response
from pinfold.audit import originals
from pinfold.core.errors import ApiError
from pinfold.core.json import dump, load
from pinfold.core.message import clean, parse_ref
from pinfold.core.pin import MAX_NAME_CHARACTERS
from pinfold.core.snapshot import Snapshot
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.lineage.likeness import abandoned_openings
from pinfold.gateway.request import Caller
from pinfold.store import conversations, erasure, events, records
from pinfold.store.memories import Memories, Stored
from pinfold.store.scope import Scope, ScopeKeys

# ----------------------------------------------------------------------------------------------------------------------
# Management routes that read the log.

Number = Annotated[int | None, Query(ge=0, le=10**6)]
Word = Annotated[str | None, Query(max_length=64, pattern=r"^[\w.*]*$")]  # as {0,64}, it would compile to 7 MB
AfterNumber = Annotated[int, Query(ge=0, le=2**62, description="The id of the last entry of the page before.")]

router = management_router("log")


@router.get("/conversations")
async def list_conversations(
    gateway: TheGateway,
    caller: Admin,
    period: During,
    user: Annotated[str | None, Query(max_length=256)] = None,
    project: Annotated[str | None, Query(max_length=256)] = None,
    limit: Limit = 100,
    after: After = None,
) -> Page[schemas.Conversation]:
    """Conversations, newest first. With `since` or `until`, those that had a turn in that time."""

    def read(connection: Connection) -> Page[schemas.Conversation]:
        database = gateway.database
        before = find_conversation(connection, database, caller, as_segment(after)).created_at if after else None
        user_key = Scope(caller.tenant, user=user).keys(database).user
        rows = conversations.page(connection, caller.tenant, user_key, before, limit + 1, *period, project)
        return schemas.page(rows, limit, schemas.Conversation.of)

    return await gateway.database.read(read)


@router.get("/conversations/{conversation}/turns")
async def list_turns(
    conversation: str, gateway: TheGateway, caller: Admin, limit: Limit = 100, after: Word = None
) -> Page[schemas.Turn]:
    """A conversation's turns, oldest first."""

    def read(connection: Connection) -> Page[schemas.Turn]:
        key = find_conversation(connection, gateway.database, caller, conversation).key
        return schemas.page(conversations.turn_page(connection, key, after or "", limit + 1), limit, schemas.Turn.of)

    return await gateway.database.read(read)


@router.get("/conversations/{conversation}/events")
async def list_conversation_events(
    conversation: str,
    gateway: TheGateway,
    caller: Admin,
    period: During,
    type: Word = None,
    turn: Word = None,
    limit: Limit = 100,
    after: AfterNumber = 0,
) -> Page[schemas.Event]:
    """A conversation's events, oldest first."""

    def read(connection: Connection) -> Page[schemas.Event]:
        key = find_conversation(connection, gateway.database, caller, conversation).key
        rows = events.page(
            connection,
            caller.tenant,
            conversation=key,
            turn=turn,
            type=type,
            after=after,
            limit=limit + 1,
            **period._asdict(),
        )
        return schemas.page(rows, limit, schemas.Event.of)

    return await gateway.database.read(read)


@router.get("/events")
async def list_events(
    gateway: TheGateway, caller: Admin, period: During, type: Word = None, limit: Limit = 100, after: AfterNumber = 0
) -> Page[schemas.Event]:
    """The tenant's whole log, in order. A `type` such as `edit.*` matches a family."""
    rows = await gateway.database.read(
        lambda c: events.page(c, caller.tenant, type=type, after=after, limit=limit + 1, **period._asdict())
    )
    return schemas.page(rows, limit, schemas.Event.of)


def _originals(
    connection: Connection, gateway: GatewayCore, caller: Caller, conversation: str
) -> list[originals.StoredMessage]:
    if vault := find_conversation(connection, gateway.database, caller, conversation).vault:
        return originals.originals(connection, vault)
    raise erased()


@router.get("/conversations/{conversation}/search")
async def search_conversation(
    conversation: str,
    q: Annotated[str, Query(min_length=1, max_length=1000)],
    gateway: TheGateway,
    caller: Admin,
    limit: Limit = 20,
    after: AfterNumber = 0,
) -> Page[schemas.Hit]:
    """The originals that hold the exact text or, if none does, those that best match its words."""

    def read(connection: Connection) -> Page[schemas.Hit]:
        stored = _originals(connection, gateway, caller, conversation)
        matches = originals.search(stored, clean(q), min(after, len(stored)) + limit + 1)
        return schemas.page(list(enumerate(matches, 1))[after:], limit, _hit)

    return await gateway.database.read(read)


def _hit(entry: tuple[int, originals.OriginalMatch]) -> schemas.Hit:
    place, (ref, original, lines) = entry
    shown = [schemas.Line(number=line.number, text=line.text) for line in lines]
    return schemas.Hit(id=str(place), ref=ref, turn=original.turn, role=original.message.role, lines=shown)


@router.get("/conversations/{conversation}/messages/{ref}", response_model=schemas.Original)
async def get_message(conversation: str, ref: str, gateway: TheGateway, caller: Admin) -> Response:
    """One message: `m12`, or `m12:40-60` for some lines. It is the newest branch's; `m12@TURN` is that turn's."""
    name, _, turn = ref.partition("@")
    parsed = parse_ref(name)
    if not parsed:
        raise ApiError(400, "invalid_ref", "A ref looks like m12, m12:40-60 or m12@TURN.", param="ref")

    def read(connection: Connection) -> originals.StoredMessage | None:
        if not turn:
            return originals.newest(_originals(connection, gateway, caller, conversation)).get(parsed.number)
        if (
            find_turn(connection, caller, turn).conversation
            != find_conversation(connection, gateway.database, caller, conversation).key
        ):
            raise not_found("turn in this conversation")
        transcript = _snapshot(connection, gateway, caller, turn, ("reply", "sent", "failed")).transcript
        found = transcript[parsed.number : parsed.number + 1]
        return originals.StoredMessage(parsed.number, turn, originals.parse(found[0])) if found else None

    if not (original := await gateway.database.read(read)):
        raise not_found("message")
    message = original.message
    body = {"ref": ref, "turn": original.turn, "role": message.role, "text": parsed.cut(message.body)}
    return json_response(dump({**body, "message": load(message.raw)}))


@router.get("/conversations/{conversation}")
async def get_conversation(conversation: str, gateway: TheGateway, caller: Admin) -> schemas.Conversation:
    """One conversation."""
    database = gateway.database
    return schemas.Conversation.of(await database.read(lambda c: find_conversation(c, database, caller, conversation)))


@router.get("/turns/{turn}")
async def get_turn(turn: str, gateway: TheGateway, caller: Admin) -> schemas.Turn:
    """A turn's status, sizes and cost."""
    return schemas.Turn.of(await gateway.database.read(lambda connection: find_turn(connection, caller, turn)))


def _snapshot(
    connection: Connection,
    gateway: GatewayCore,
    caller: Caller,
    turn: str,
    kinds: tuple[records.Kind, ...],
    number: int | None = None,
) -> Snapshot:
    if not find_turn(connection, caller, turn).vault:
        raise erased()
    if place := records.find(connection, turn, kinds, number):
        return gateway.services.records.load(connection, place).snapshot
    raise not_found("round or side call")


@router.get("/turns/{turn}/received")
async def get_received(turn: str, gateway: TheGateway, caller: Admin) -> Response:
    """The client's body, byte for byte."""
    snapshot = await gateway.database.read(lambda c: _snapshot(c, gateway, caller, turn, ("sent", "reply", "failed")))
    return json_response(b"".join(snapshot.received))


@router.get("/turns/{turn}/sent")
async def get_sent(
    turn: str, gateway: TheGateway, caller: Admin, round: Number = None, side: Number = None, as_chat: bool = False
) -> Response:
    """The exact bytes of a round (by default the last) or of a side call. Both count from 0.

    With `as_chat`, a Messages or Responses body is given in the chat form that it was written from.
    """
    kind: records.Kind = "sent" if side is None else "side_sent"
    number = round if side is None else side
    snapshot = await gateway.database.read(lambda c: _snapshot(c, gateway, caller, turn, (kind,), number))
    return json_response(b"".join(snapshot.prompt if as_chat and snapshot.prompt else snapshot.sent))


@router.get("/turns/{turn}/reply")
async def get_reply(
    turn: str, gateway: TheGateway, caller: Admin, round: Number = None, side: Number = None
) -> Response:
    """What the client got, as a chat completion. With `round` or `side`, what the backend answered to that call."""
    kinds: tuple[records.Kind, ...] = ("reply", "failed") if side is None else ("side_reply",)
    number = round if side is None else side
    snapshot = await gateway.database.read(lambda c: _snapshot(c, gateway, caller, turn, kinds, number))
    if body := (snapshot.answer if number is None else ()) or snapshot.reply or snapshot.answer:
        return json_response(body[0])
    raise not_found("reply")


# ----------------------------------------------------------------------------------------------------------------------
# Management routes that erase text.

erasure_router = management_router("erasure")

_BATCH = 5  # conversations to a transaction


@erasure_router.delete("/conversations/{conversation}")
async def erase_conversation(conversation: str, gateway: TheGateway, caller: Admin) -> schemas.Conversation:
    """Erases a conversation's text, own pins and the memories written in it. Events remain; replay answers 410.

    Without an id, a retry of its opening began another conversation. That is erased too, unless it went on.
    """

    def write(connection: Connection) -> schemas.Conversation:
        key = find_conversation(connection, gateway.database, caller, conversation).key
        scope = ScopeKeys(caller.tenant, conversation=key)
        for copy in abandoned_openings(connection, gateway.services, caller.tenant, key):
            erasure.erase_conversation(
                connection, scope._replace(conversation=copy), "api", "it held an erased one's opening"
            )
        erasure.erase_conversation(connection, scope, "api", "erased by an operator")
        return schemas.Conversation.of(find_conversation(connection, gateway.database, caller, key))

    result = await gateway.database.write(write)
    await gateway.after_erasure()
    return result


@erasure_router.delete("/users/{user}")
async def erase_user(user: str, gateway: TheGateway, caller: Admin) -> schemas.ErasedUser:
    """Erases a user's conversations, memories and pins, and revokes the keys bound to them."""
    scope, database, erased = Scope(caller.tenant, user=path_id(user)), gateway.database, 0
    erase_some = partial(erasure.erase_conversations_of, scope=scope.keys(database), actor="api", limit=_BATCH)
    try:
        # A few at a time and through the turns' own queue, since one long transaction would hold every turn up.
        while count := await database.append(erase_some):
            erased += count
        erased = await database.write(lambda c: erasure.erase_user(c, database, scope, "api", erased))
    finally:
        await gateway.after_erasure()
    return schemas.ErasedUser(conversations=erased)


# ----------------------------------------------------------------------------------------------------------------------
# Management routes: undo.

undo_router = management_router("undo")


@undo_router.post("/events/{event}/undo")
async def undo_edit(event: Annotated[int, Path(ge=0, le=2**62)], gateway: TheGateway, caller: Admin) -> schemas.Event:
    """Undoes an edit that a model made under `editor`, with the others of its batch, from the next request on."""

    def write(connection: Connection) -> schemas.Event:
        edit = events.find_event(connection, caller.tenant, event)
        if not edit:
            raise not_found("event")
        if not (edit.type.startswith("edit.") and "batch" in edit.data):
            cause = "Only an edit that a model made with editContext can be undone. Its event has `data.batch`."
            raise ApiError(409, "not_undoable", cause)
        if edit.name is None:
            raise erased()
        return schemas.Event.of(events.request(connection, edit))

    return await gateway.database.write(write)


# ----------------------------------------------------------------------------------------------------------------------
# Management routes for memories.

memories_router = management_router("memories")


class Episode(BaseModel):
    time: str
    event: str


class Relation(BaseModel):
    source: str
    relation: str
    target: str


class Memory(BaseModel):
    id: str
    user: str
    conversation: str = Field(description="Where it was last written.")
    updated_at: datetime
    key: str
    summary: str = ""
    content: str = ""
    entities: list[str] = []
    episodes: list[Episode] = []
    relations: list[Relation] = []

    @classmethod
    def of(cls, stored: Stored) -> "Memory":
        facts = stored._asdict() | {"updated_at": schemas.moment(stored.updated_at)}
        return cls.model_validate(facts | msgspec.to_builtins(stored.memory))


@memories_router.get("/memories")
async def list_memories(
    gateway: TheGateway,
    caller: Admin,
    user: Annotated[str | None, Query(max_length=MAX_NAME_CHARACTERS)] = None,
    limit: Limit = 100,
    after: After = None,
) -> Page[Memory]:
    """What the model keeps about named users: all of it, or one user's. In order of id."""
    if after and not (after.isascii() and after.isprintable()):
        raise not_found("memory")

    def read(connection: Connection) -> Page[Memory]:
        found = Memories(connection, gateway.database, Scope(caller.tenant, user=user)).page(after or "", limit + 1)
        return schemas.page(found, limit, Memory.of)

    return await gateway.database.read(read)


@memories_router.delete("/memories/{memory}")
async def delete_memory(memory: str, gateway: TheGateway, caller: Admin) -> Memory:
    """Deletes a memory. Conversations that wrote or read it keep its text in their logs until they are erased."""

    def write(connection: Connection) -> Memory:
        memories = Memories(connection, gateway.database, Scope(caller.tenant))
        if not (stored := memories.get(memory)):
            raise not_found("memory")
        memories.erase(memory, "api")
        return Memory.of(stored)

    return await gateway.database.write(write)
