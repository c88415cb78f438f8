"""Backends that speak Anthropic's Messages API."""

from collections.abc import Sequence

from pinfold.backends.base import ReadEvent, Upstream, only_fields
from pinfold.backends.server import Headers
from pinfold.core.json import Json, dump, load
from pinfold.wire.chat.reply import Reply, checked_chunk, figure
from pinfold.wire.messages import upstream, upstream_reply
from pinfold.wire.outgoing import Encoded, Outgoing

_COUNTED = ("model", "messages", "system", "tools", "tool_choice", "thinking", "output_config", "context_management")


class MessagesUpstream(Upstream):
    api, title, path = "messages", "Messages", "/v1/messages"

    def encode(self, outgoing: Outgoing) -> Encoded:
        return upstream.encode(outgoing)

    def _read_whole(self, raw: bytes) -> Reply:
        return Reply.read(dump(upstream_reply.completion(load(raw))))

    def _event_reader(self) -> ReadEvent:
        reader = upstream_reply.ChunkReader()
        return lambda data: list(map(checked_chunk, reader.feed(load(data))))

    def signatures(self, messages: Sequence[Json]) -> list[str]:
        return upstream.signatures(messages)

    def headers(self, encoded: Encoded, headers: Headers) -> Headers:
        asked = headers.get("anthropic-beta", "")
        added = [beta for beta in encoded.betas if beta not in asked]
        return {**headers, "anthropic-beta": ",".join(filter(None, [asked, *added]))} if added else headers

    async def count(self, encoded: Encoded, headers: Headers) -> int | None:
        body = only_fields(encoded, _COUNTED)
        counted = await self.backend.probe(f"{self.path}/count_tokens", self.headers(encoded, headers), body)
        return figure(counted, "input_tokens")
