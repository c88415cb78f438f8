"""Backends that speak OpenAI's Responses API."""

from collections.abc import Sequence

import httpx2

from pinfold.backends.base import ReadEvent, Upstream, only_fields
from pinfold.backends.server import Headers
from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump, load
from pinfold.wire.chat.reply import Assembler, Reply, checked_chunk, figure
from pinfold.wire.outgoing import Encoded, Outgoing
from pinfold.wire.responses import upstream, upstream_reply

_COUNTED = ("model", "input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "text")


class ResponsesUpstream(Upstream):
    api, title, path = "responses", "Responses", "/v1/responses"

    def encode(self, outgoing: Outgoing) -> Encoded:
        return upstream.encode(outgoing)._replace(is_own_question=outgoing.original is None)

    async def whole(self, response: httpx2.Response) -> Reply:
        """A side call to ChatGPT's backend has to stream, and that backend may give no content type."""
        if not (await response.aread()).startswith((b"event:", b"data:", b":")):
            return await super().whole(response)
        assembler = Assembler()
        async for chunk in self.chunks(response):
            assembler.add(chunk)
        if not assembler.finished:
            raise ApiError(502, "upstream_disconnected", "The backend's stream ended without a finish reason.")
        return assembler.reply()

    def _read_whole(self, raw: bytes) -> Reply:
        return Reply.read(dump(upstream_reply.completion(load(raw))))

    def _event_reader(self) -> ReadEvent:
        reader = upstream_reply.ChunkReader()
        return lambda data: list(map(checked_chunk, reader.feed(load(data))))

    def signatures(self, messages: Sequence[Json]) -> list[str]:
        return upstream.signatures(messages)

    async def count(self, encoded: Encoded, headers: Headers) -> int | None:
        body = only_fields(encoded, _COUNTED)
        return figure(await self.backend.probe(f"{self.path}/input_tokens", headers, body), "input_tokens")
