"""What the turn loop needs from a backend's API. Prompts come in, and replies go out, in the chat format."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import ClassVar

import httpx2

from pinfold.backends.server import Backend, Headers
from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.json import Json
from pinfold.wire import sse
from pinfold.wire.body import assemble, split
from pinfold.wire.chat.reply import Reply
from pinfold.wire.outgoing import Encoded, Outgoing
from pinfold.wire.target import Api

ReadEvent = Callable[[bytes], list[Json]]
"""Turns the data of each event of one stream into chat chunks."""


class Upstream(ABC):
    """One API of one backend. Its calls raise UpstreamError for a refusal, and ApiError for any other failure."""

    api: ClassVar[Api]
    title: ClassVar[str]
    """The API's name, for people."""
    path: ClassVar[str]

    def __init__(self, backend: Backend) -> None:
        self.backend, self._url = backend, backend.address(self.path)

    @abstractmethod
    def encode(self, outgoing: Outgoing) -> Encoded:
        """The bytes to send, which are what is verified and logged. Raises ApiError for a field with no translation."""

    @abstractmethod
    def _read_whole(self, raw: bytes) -> Reply: ...

    @abstractmethod
    def _event_reader(self) -> ReadEvent: ...

    def signatures(self, messages: Sequence[Json]) -> list[str]:
        """A fingerprint of each piece of signed thinking that this API would be sent of these chat messages."""
        return []

    async def count(self, encoded: Encoded, headers: Headers) -> int | None:
        """By the API's own route for counting. Chat has none, so there it is a matter of the server's dialect."""
        return None

    def headers(self, encoded: Encoded, headers: Headers) -> Headers:
        """The client's headers, with any that this body needs."""
        return headers

    def send(self, encoded: Encoded, headers: Headers) -> AbstractAsyncContextManager[httpx2.Response]:
        """Enters once the backend has accepted the request."""
        return self.backend.accepted("POST", self._url, encoded.body.raw, self.headers(encoded, headers))

    async def complete(self, encoded: Encoded, headers: Headers) -> Reply:
        """Sends a request that does not stream."""
        async with self.send(encoded, headers) as response:
            return await self.whole(response)

    async def whole(self, response: httpx2.Response) -> Reply:
        raw = await response.aread()
        with self._reading():
            return self._read_whole(raw)

    async def chunks(self, response: httpx2.Response) -> AsyncGenerator[Json, None]:
        """Raises an error that arrives in the stream, under status 200."""
        decoder, read = sse.Decoder(), self._event_reader()
        async for received in response.aiter_bytes():
            with self._reading():
                events = decoder.feed(received)
            for data in events:
                for chunk in self._chunks_of(data, read):
                    yield chunk
        for data in decoder.close():
            for chunk in self._chunks_of(data, read):
                yield chunk

    def _chunks_of(self, data: bytes, read: ReadEvent) -> list[Json]:
        with self._reading():
            return [] if data == sse.DONE else read(data)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, AttributeError, ValueError, ApiError) as error:
            if isinstance(error, UpstreamError) or (isinstance(error, ApiError) and error.status >= 500):
                raise
            detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            cause = f"The backend's reply is not in the shape of {self.title}: {detail[:200]}."
            raise ApiError(502, "upstream_malformed", cause) from None


def only_fields(encoded: Encoded, names: Sequence[str]) -> bytes:
    """A body with only these top-level fields, for a route that refuses the others."""
    fields = split(encoded.body.raw, "", 0).fields
    return b"".join(assemble({name: fields[name] for name in names if name in fields}, [], ""))
