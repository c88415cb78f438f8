"""The Responses API, as a client's format."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from typing import ClassVar, NamedTuple

from fastapi import APIRouter, Request, Response

from pinfold.api.auth import client, gateway_of
from pinfold.api.proxy.client_format import ClientFormat
from pinfold.api.proxy.identity import user_id
from pinfold.api.proxy.replying import json_response
from pinfold.api.reading import text_headers, turn_request
from pinfold.core.errors import ApiError
from pinfold.core.events import Event
from pinfold.core.json import Json, dump, load
from pinfold.core.threads import compute
from pinfold.gateway.gateway import PastTurn
from pinfold.gateway.request import Caller, TurnRequest
from pinfold.gateway.turn.loop import Turn
from pinfold.wire import sse
from pinfold.wire.body import Fragments, split
from pinfold.wire.chat.reply import Reply
from pinfold.wire.responses.ids import turn_of_response
from pinfold.wire.responses.reply import ResponseWriter
from pinfold.wire.responses.request import Past, ResponsesRequest
from pinfold.wire.responses.stream import Stream
from pinfold.wire.responses.tools import without_credentials

router = APIRouter(include_in_schema=False)

_HEAVY_BYTES = 300_000  # of JSON to translate on the event loop


class ResponsesFormat(ClientFormat):
    path = "/v1/responses"
    # Unless told otherwise, Codex adds all past reasoning to the reported usage, and compacts a history that fits.
    headers: ClassVar = {"x-reasoning-included": "true"}
    _asked: ResponsesRequest

    async def parse(self, raw: bytes) -> TurnRequest:
        settings = self.gateway.settings
        asked, received = await compute(len(raw) > _HEAVY_BYTES, _read, raw, settings.max_messages)
        self._asked, log = asked, _Log(self.request, self.caller, asked.body)
        previous = await log.previous(asked.previous) if asked.previous else None
        past = await asyncio.to_thread(previous.continued) if previous else await log.referenced_history(asked)
        outputs = await log.outputs(asked.referenced_turns(past.covers if past else 0))
        heavy = len(raw) > _HEAVY_BYTES or past is not None
        body, dropped = await compute(heavy, asked.to_chat, past, outputs, drop_hosted=settings.hosted_tools == "drop")
        chat = await self.gateway.parse(body)
        ask = turn_request(self.request, self.caller, chat, wire="responses", received=received)
        return replace(
            ask,
            conversation=ask.conversation or (previous.turn.conversation if previous else None),
            budget=min(filter(None, [ask.budget, asked.budget]), default=None),
            notices=[_dropped(dropped)] if dropped else [],
        )

    def whole(self, turn: Turn, answer: Reply) -> bytes:
        return dump(ResponseWriter(self._asked, turn.id, turn.created_at).whole(answer.completion))

    async def frames(self, turn: Turn, chunks: AsyncIterator[Json]) -> AsyncGenerator[bytes, None]:
        stream = Stream(ResponseWriter(self._asked, turn.id, turn.created_at))
        yield sse.typed_frames(stream.start())
        try:
            async for chunk in chunks:
                if events := stream.feed(chunk):
                    yield sse.typed_frames(events)
        except ApiError as error:
            yield sse.typed_frames(stream.fail(error))
        else:
            yield sse.typed_frames(stream.finish())


@router.get("/v1/responses/{id}")
async def retrieve_response(id: str, request: Request, stream: bool = False) -> Response:
    log = _Log(request, await client(request), {})
    if stream:
        raise ApiError(400, "unsupported", "A stored response cannot be streamed again.", param="stream")
    if found := await log.find(turn_of_response(id)):
        return json_response(dump(found.response))
    raise ApiError(404, "response_not_found", _not_found(id))


def _read(raw: bytes, max_items: int) -> tuple[ResponsesRequest, Fragments]:
    received = split(raw, "input", max_items)
    try:
        body = load(raw)
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"The body is invalid: {error}.") from None
    if cleaned := without_credentials(body):
        body, received = cleaned, split(dump(cleaned), "input", max_items)
    return ResponsesRequest(body), received.fragments()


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
        body = await compute(len(turn.received) > _HEAVY_BYTES, load, turn.received)
        if body.get("messages") or body.get("store") is False:  # the first is a turn of the chat route
            return None
        request = ResponsesRequest(body)
        return _Stored(turn, request, ResponseWriter(request, id, turn.created_at).whole(turn.answer))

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
