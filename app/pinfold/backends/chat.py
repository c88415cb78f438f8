"""Backends that speak Chat Completions."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

import httpx

from pinfold.backends.base import Upstream
from pinfold.backends.server import Backend, Headers, raise_refusal
from pinfold.core.json import Json
from pinfold.wire import sse
from pinfold.wire.body import Payload
from pinfold.wire.chat.reply import Reply, malformed, read_chunk


class ChatUpstream(Upstream):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._url = backend.address("/v1/chat/completions")

    def encode(self, chat: Payload) -> Payload:
        return chat

    async def complete(self, body: bytes, headers: Headers) -> Reply:
        async with self.backend.open("POST", self._url, body, headers) as response:
            await raise_refusal(response)
            return Reply.read(await response.aread())

    @asynccontextmanager
    async def stream(self, body: bytes, headers: Headers) -> AsyncIterator[AsyncIterator[Json]]:
        async with self.backend.open("POST", self._url, body, headers) as response:
            await raise_refusal(response)
            async with aclosing(_chunks(response)) as chunks:
                yield chunks


async def _chunks(response: httpx.Response) -> AsyncGenerator[Json, None]:
    """Raises an error that arrives in the stream, under status 200."""
    decoder = sse.Decoder()
    async for received in response.aiter_bytes():
        try:
            events = decoder.feed(received)
        except ValueError as error:
            raise malformed(error) from None
        for data in events:
            if data != sse.DONE:
                yield read_chunk(data)
    for data in decoder.close():
        if data != sse.DONE:
            yield read_chunk(data)
