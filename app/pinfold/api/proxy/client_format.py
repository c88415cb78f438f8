"""What a client API must provide for the gateway to serve it, and how Chat Completions does so."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import ClassVar

from fastapi import Request
from msgspec.structs import replace

from pinfold.api.auth import gateway_of
from pinfold.api.reading import turn_request, upstream_headers
from pinfold.backends.models import Model
from pinfold.core.errors import ApiError
from pinfold.core.json import Json
from pinfold.core.message import clean
from pinfold.gateway.request import Caller, TurnRequest
from pinfold.gateway.turn.loop import Turn, as_api_error
from pinfold.wire import sse
from pinfold.wire.api import Api, EventWriter, Target
from pinfold.wire.chat.reply import Reply
from pinfold.wire.chat.upstream import CHAT_API
from pinfold.wire.opaque import is_event_chunk, numbered


class ClientFormat(ABC):
    """One client API; the turn itself knows only chat. An instance serves one request, and may keep what it parsed."""

    api: ClassVar[Api]
    """Errors on its route, and on the routes under that, take this format's shape."""
    headers: ClassVar[Mapping[str, str]] = {}
    """Sent with every reply of a turn."""

    def __init__(self, request: Request, caller: Caller) -> None:
        self.request, self.caller, self.gateway = request, caller, gateway_of(request)

    async def _served(self, model: object) -> Model:
        name = clean(model) if isinstance(model, str) else ""
        headers = upstream_headers(self.request, self.caller, self.api)
        return await self.gateway.services.models.find(name, headers, self.api.name)

    async def with_headers(self, ask: TurnRequest) -> TurnRequest:
        """The request with all the headers that its backend may have, which depends on the API that it speaks."""
        same_api = (await self._served(ask.chat.model)).api is self.api
        return replace(ask, headers=upstream_headers(self.request, self.caller, self.api, same_api=same_api))

    async def target(self, model: object) -> Target:
        """What to translate a request for this model into."""
        served = await self._served(model)
        keeps_breakpoints = served.api.reads_breakpoints or served.dialect.keeps_breakpoints
        return Target(served.api, keeps_breakpoints, self.gateway.settings.hosted_tools == "drop")

    @abstractmethod
    async def parse(self, raw: bytes) -> TurnRequest:
        """The client's body in chat form. Raises ApiError, naming the field, for what has none."""

    @abstractmethod
    def whole(self, turn: Turn, answer: Reply) -> bytes:
        """The body of a reply that is not streamed."""

    @abstractmethod
    def frames(self, turn: Turn, chunks: AsyncIterator[Json | None]) -> AsyncGenerator[bytes, None]:
        """Writes what `Turn.run` yields as this API's events. An error that it raises must become an event too."""

    def keep_alive(self) -> bytes:
        """What to send when a stream has been quiet for a while."""
        return sse.KEEP_ALIVE

    @staticmethod
    def error_body(error: ApiError) -> Json:
        return error.body()


class TypedEventFormat(ClientFormat):
    """A format whose streams name each event by its `type`."""

    _stream: EventWriter

    @abstractmethod
    def _new_stream(self, turn: Turn) -> EventWriter: ...

    async def frames(self, turn: Turn, chunks: AsyncIterator[Json | None]) -> AsyncGenerator[bytes, None]:
        stream = self._stream = self._new_stream(turn)
        if opening := stream.start():
            yield sse.typed_frames(opening)
        try:
            async for chunk in chunks:
                if chunk and (events := stream.feed(chunk)):
                    yield sse.typed_frames(events)
        except Exception as error:
            yield sse.typed_frames(stream.fail(as_api_error(error, turn.id)))
        else:
            *events, last = stream.finish()
            yield sse.typed_frames([*events, turn.marked(last)])

    def keep_alive(self) -> bytes:
        return sse.typed_frames(self._stream.still_running())


class ChatFormat(ClientFormat):
    api = CHAT_API

    async def parse(self, raw: bytes) -> TurnRequest:
        return turn_request(self.request, self.caller, await self.gateway.parse(raw))

    def whole(self, turn: Turn, answer: Reply) -> bytes:
        return answer.raw

    async def frames(self, turn: Turn, chunks: AsyncIterator[Json | None]) -> AsyncGenerator[bytes, None]:
        given: Counter[tuple[int, str]] = Counter()
        try:
            async for chunk in chunks:
                if chunk and not is_event_chunk(chunk):
                    yield sse.frame(numbered(chunk, given))
        except Exception as error:
            yield sse.frame(as_api_error(error, turn.id).body())
        yield sse.frame(sse.DONE)
