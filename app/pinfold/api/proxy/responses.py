"""The Responses API, as a client's format."""

import asyncio
import json
from typing import ClassVar, NamedTuple

from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from pinfold.api.auth import client, gateway_of
from pinfold.api.proxy.client_format import TypedEventFormat
from pinfold.api.proxy.identity import user_id
from pinfold.api.proxy.replying import json_response
from pinfold.api.reading import text_headers, turn_request
from pinfold.core.errors import ApiError
from pinfold.core.events import Event
from pinfold.core.json import Json, dump, load
from pinfold.core.threads import compute, is_heavy
from pinfold.gateway.gateway import PastTurn
from pinfold.gateway.request import Caller, TurnRequest
from pinfold.gateway.turn.loop import Turn
from pinfold.wire.body import Body, CompactionRefused, split
from pinfold.wire.chat.reply import Reply
from pinfold.wire.opaque import RESPONSES
from pinfold.wire.outgoing import untranslated, without_secrets
from pinfold.wire.responses.history import read_input, turn_of_response
from pinfold.wire.responses.reply import ResponseWriter
from pinfold.wire.responses.request import Past, ResponsesRequest
from pinfold.wire.responses.stream import NativeStream, ResponseStream, TranslatedStream
from pinfold.wire.responses.upstream import RESPONSES_API

router = APIRouter(include_in_schema=False)


class ResponsesFormat(TypedEventFormat):
    api = RESPONSES_API
    # Unless told otherwise, Codex adds all past reasoning to the reported usage, and compacts a history that fits.
    headers: ClassVar = {"x-reasoning-included": "true"}

    async def parse(self, raw: bytes) -> TurnRequest:
        settings = self.gateway.settings
        heavy = is_heavy(decoded=len(raw))
        received = await compute(heavy, split, raw, "input", settings.max_messages)
        fields = await compute(heavy, _fields, received)
        target, log = await self.target(fields.get("model")), _Log(self.request, self.caller, fields)
        asked, received = await compute(heavy, self._read, received, fields, target.api is self.api)
        self._asked, self._native = asked, target.api is self.api
        previous = await log.previous(asked.previous) if asked.previous else None
        past = await asyncio.to_thread(previous.continued) if previous else await log.referenced_history(asked)
        outputs = await log.outputs(asked.referenced_turns(past.covers if past else 0))
        translation = await compute(heavy or past is not None, asked.to_chat, past, outputs, target)
        if (count := len(translation.body.items)) > settings.max_messages:
            raise ApiError(
                400, "too_many_messages", f"The history has {count} messages; the limit is {settings.max_messages}."
            )
        chat = await self.gateway.parse_body(translation.body)
        stored = without_secrets(received.fragments(), asked.secrets)
        ask = turn_request(self.request, self.caller, chat, wire=self.api.name, received=stored)
        self._must_compact = ask.sender.client == "codex" and self.gateway.should_compact(ask)
        return replace(
            ask,
            conversation=ask.conversation or (previous.turn.conversation if previous else None),
            budget=min(filter(None, [ask.budget, asked.budget]), default=None),
            notices=[_dropped(translation.hosted)] if translation.hosted else [],
            changes=untranslated(translation.dropped),
            original=asked.original(received, translation) if self._native else None,
        )

    def _read(self, received: Body, fields: Json, native: bool) -> tuple[ResponsesRequest, Body]:
        parser = self.gateway.services.parser
        given = read_input(received.items, parser.translations, native=native) if received.items else None
        asked = ResponsesRequest(fields, given)
        if asked.stands_alone and not asked.secrets:
            return asked, received
        asked = ResponsesRequest(body := json.loads(received.raw))
        # Keys are taken out of the stored request by their bytes, so it is spelt as they are.
        return asked, split(dump(body), "input", parser.max_messages) if asked.secrets else received

    def _writer(self, turn: Turn) -> ResponseWriter:
        return ResponseWriter(self._asked, turn.id, turn.created_at, native=self._native, is_full=self._must_compact)

    def whole(self, turn: Turn, answer: Reply) -> bytes:
        return dump(self._writer(turn).whole(answer.completion))

    def _new_stream(self, turn: Turn) -> ResponseStream:
        return (NativeStream if self._native else TranslatedStream)(self._writer(turn))


@router.get("/v1/responses")
async def decline_websocket() -> Response:
    """Codex opens a WebSocket here first. On this status it falls back to HTTP at once; on others it retries."""
    raise ApiError(426, "websocket_unsupported", "pinfold serves Responses over HTTP only. POST the request instead.")


@router.post("/v1/responses/compact")
async def refuse_compaction(request: Request) -> Response:
    await client(request)
    raise CompactionRefused(request.url.path)


@router.get("/v1/responses/{id}")
async def retrieve_response(id: str, request: Request, stream: bool = False) -> Response:
    log = _Log(request, await client(request), {})
    if stream:
        raise ApiError(400, "unsupported", "A stored response cannot be streamed again.", param="stream")
    if found := await log.find(turn_of_response(id)):
        return json_response(dump(found.response))
    raise ApiError(404, "response_not_found", _not_found(id))


def _fields(received: Body) -> Json:
    """The top-level values, less a list of input items."""
    try:
        return {name: load(value) for name, value in received.fields.items() if value}
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"The body is invalid: {error}.") from None


def _dropped(paths: list[str]) -> Event:
    """Events outlive erasure, so this one says where the tools stood and not what they were."""
    reason = "the backend cannot run it, and `hosted_tools` is drop"
    return Event("request.hosted_tool_dropped", "gateway", reason, data={"count": len(paths), "first": paths[0]})


def _not_found(id: str) -> str:
    return f"There is no response {id[:100]!r}. One that failed, was erased or had `store: false` cannot be used."


class _Stored(NamedTuple):
    turn: PastTurn
    request: ResponsesRequest
    response: Json

    def continued(self) -> Past:
        return Past(json.loads(self.turn.request)["messages"], self.request.instructions, self.response["output"])


class _Log:
    """Earlier responses, rebuilt from the turns that the caller may see."""

    def __init__(self, request: Request, caller: Caller, body: Json) -> None:
        self._gateway, self._caller, self._user = gateway_of(request), caller, user_id(text_headers(request), body)

    async def find(self, id: str | None) -> _Stored | None:
        if not id or not (turn := await self._gateway.past_turn(self._caller, self._user, id)):
            return None
        body = await compute(is_heavy(decoded=len(turn.received)), load, turn.received)
        if body.get("messages") or body.get("store") is False:  # the first is a turn of the chat route
            return None
        request = ResponsesRequest(body)
        native = RESPONSES in turn.answer["choices"][0]["message"]
        return _Stored(turn, request, ResponseWriter(request, id, turn.created_at, native=native).whole(turn.answer))

    async def previous(self, id: str) -> _Stored:
        if found := await self.find(turn_of_response(id)):
            return found
        raise ApiError(400, "previous_response_not_found", _not_found(id), param="previous_response_id")

    async def referenced_history(self, asked: ResponsesRequest) -> Past | None:
        """A client that resends references to all its turns would cost a read for each. The newest has the others."""
        newest = await self.find(next(reversed(asked.referenced_turns()), None))
        if not newest or not asked.extends(newest.request):
            return None
        return (await asyncio.to_thread(newest.continued))._replace(output=[], covers=len(newest.request.items))

    async def outputs(self, turns: list[str]) -> dict[str, list[Json]]:
        """Stops at the first that is missing, since the request then fails."""
        outputs = {}
        for id in turns:
            if not (found := await self.find(id)):
                break
            outputs[id] = found.response["output"]
        return outputs
