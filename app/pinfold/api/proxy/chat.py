"""Chat Completions, as a client's format."""

from collections.abc import AsyncGenerator, AsyncIterator

from pinfold.api.proxy.client_format import ClientFormat
from pinfold.api.reading import turn_request
from pinfold.core.errors import ApiError
from pinfold.core.json import Json
from pinfold.gateway.request import TurnRequest
from pinfold.gateway.turn.loop import Turn
from pinfold.wire import sse
from pinfold.wire.chat.reply import Reply
from pinfold.wire.opaque import is_event_chunk


class ChatFormat(ClientFormat):
    api, path = "chat", "/v1/chat/completions"

    async def parse(self, raw: bytes) -> TurnRequest:
        return turn_request(self.request, self.caller, await self.gateway.parse(raw))

    def whole(self, turn: Turn, answer: Reply) -> bytes:
        return answer.raw

    async def frames(self, turn: Turn, chunks: AsyncIterator[Json]) -> AsyncGenerator[bytes, None]:
        try:
            async for chunk in chunks:
                if not is_event_chunk(chunk):
                    yield sse.frame(chunk)
        except ApiError as error:
            yield sse.frame(error.body())
        yield sse.frame(sse.DONE)
