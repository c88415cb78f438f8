"""Anthropic's Messages API, as a client's format."""

from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from pinfold.api.auth import client
from pinfold.api.proxy.client_format import TypedEventFormat
from pinfold.api.proxy.identity import messages_user_id
from pinfold.api.proxy.replying import json_response
from pinfold.api.reading import read_body, turn_request
from pinfold.core.json import dump
from pinfold.core.threads import compute, is_heavy
from pinfold.gateway.request import TurnRequest
from pinfold.gateway.turn.loop import Turn
from pinfold.wire.body import split
from pinfold.wire.chat.reply import Reply
from pinfold.wire.messages import reply
from pinfold.wire.messages.request import MessagesParser, compaction_trigger, model_of, originals
from pinfold.wire.messages.stream import MessageStream
from pinfold.wire.messages.upstream import MESSAGES_API
from pinfold.wire.outgoing import untranslated

router = APIRouter(include_in_schema=False)


class MessagesFormat(TypedEventFormat):
    api = MESSAGES_API
    error_body = staticmethod(reply.error_body)

    async def parse(self, raw: bytes, *, counting: bool = False) -> TurnRequest:
        settings = self.gateway.settings
        parser = MessagesParser(self.gateway.services.parser.translations, settings.max_messages)
        body = await compute(is_heavy(scanned=len(raw)), split, raw, "messages", settings.max_messages)
        target = await self.target(model_of(body))
        heavy = is_heavy(scanned=len(raw), messages=len(body.items)) or is_heavy(decoded=parser.unseen_bytes(body))
        translation = await compute(heavy, parser.translate, body, target, counting=counting)
        self._raw, self._fields = raw, translation.fields
        chat = await self.gateway.parse_body(translation.chat)
        received, original = originals(body, translation)
        ask = turn_request(self.request, self.caller, chat, wire=self.api.name, received=received)
        return replace(
            ask,
            user=ask.user or messages_user_id(translation.fields),
            budget=min(filter(None, [ask.budget, compaction_trigger(translation.fields)]), default=None),
            changes=untranslated(translation.dropped),
            original=original if target.api is self.api else None,
        )

    def _writer(self, turn: Turn) -> reply.MessageWriter:
        stops, estimate = self._fields.get("stop_sequences") or [], int(turn.headers["tokens-sent"])
        return reply.MessageWriter(turn.id, self._fields["model"], self._raw, stops, estimate)

    def whole(self, turn: Turn, answer: Reply) -> bytes:
        return dump(self._writer(turn).whole(answer.completion))

    def _new_stream(self, turn: Turn) -> MessageStream:
        return MessageStream(self._writer(turn))


@router.post(MESSAGES_API.counting_path)
async def count_tokens(request: Request) -> Response:
    """The size of the request as it stands, before any fold. It stores nothing and generates nothing."""
    client_format = MessagesFormat(request, await client(request))
    ask = await client_format.with_headers(await client_format.parse(await read_body(request), counting=True))
    return json_response(dump({"input_tokens": await client_format.gateway.count_tokens(ask)}))
