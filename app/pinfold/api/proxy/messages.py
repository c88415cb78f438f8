"""Anthropic's Messages API, as a client's format."""

from collections.abc import AsyncGenerator, AsyncIterator

from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from pinfold.api.auth import client
from pinfold.api.proxy.client_format import ClientFormat
from pinfold.api.proxy.identity import messages_user_id
from pinfold.api.proxy.replying import json_response
from pinfold.api.reading import read_body, turn_request
from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump
from pinfold.core.threads import compute
from pinfold.gateway.request import TurnRequest
from pinfold.gateway.turn.loop import Turn
from pinfold.wire import sse
from pinfold.wire.body import split
from pinfold.wire.chat.reply import Reply
from pinfold.wire.messages import reply
from pinfold.wire.messages.request import MessagesParser, compaction_trigger, model_of, originals
from pinfold.wire.messages.stream import Stream
from pinfold.wire.outgoing import untranslated

router = APIRouter(include_in_schema=False)

_HEAVY_BYTES = 1_500_000  # of a body to split on the event loop
_HEAVY_NEW_BYTES = 300_000  # of JSON to translate there


class MessagesFormat(ClientFormat):
    api, path = "messages", "/v1/messages"
    error_body = staticmethod(reply.error_body)

    async def parse(self, raw: bytes, *, counting: bool = False) -> TurnRequest:
        settings = self.gateway.settings
        parser = MessagesParser(self.gateway.services.parser.translations, settings.max_messages)
        body = await compute(len(raw) > _HEAVY_BYTES, split, raw, "messages", settings.max_messages)
        target = await self.target(model_of(body))
        heavy = len(raw) > _HEAVY_NEW_BYTES and parser.unseen_bytes(body) > _HEAVY_NEW_BYTES
        translation = await compute(heavy, parser.translate, body, target, counting=counting)
        self._raw, self._fields = raw, translation.fields
        chat = await self.gateway.parse_body(translation.chat)
        received, original = originals(body, translation)
        ask = turn_request(self.request, self.caller, chat, wire="messages", received=received)
        return replace(
            ask,
            user=ask.user or messages_user_id(translation.fields),
            budget=min(filter(None, [ask.budget, compaction_trigger(translation.fields)]), default=None),
            changes=untranslated(translation.dropped),
            original=original if target.api == self.api else None,
        )

    def _writer(self, turn: Turn) -> reply.MessageWriter:
        stops, estimate = self._fields.get("stop_sequences") or [], int(turn.headers["tokens-sent"])
        return reply.MessageWriter(turn.id, self._fields["model"], self._raw, stops, estimate)

    def whole(self, turn: Turn, answer: Reply) -> bytes:
        return dump(self._writer(turn).whole(answer.completion))

    def keep_alive(self) -> bytes:
        return sse.typed_frames([{"type": "ping"}])

    async def frames(self, turn: Turn, chunks: AsyncIterator[Json]) -> AsyncGenerator[bytes, None]:
        stream = Stream(self._writer(turn))
        try:
            async for chunk in chunks:
                if events := stream.feed(chunk):
                    yield sse.typed_frames(events)
        except ApiError as error:
            yield sse.typed_frames(stream.fail(error))
        else:
            yield sse.typed_frames(stream.finish())


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: Request) -> Response:
    """The size of the request as it stands, before any fold. It stores nothing and generates nothing."""
    client_format = MessagesFormat(request, await client(request))
    ask = await client_format.with_headers(await client_format.parse(await read_body(request), counting=True))
    return json_response(dump({"input_tokens": await client_format.gateway.count_tokens(ask)}))
