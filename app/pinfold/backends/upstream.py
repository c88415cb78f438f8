"""Calls to a backend in one API, as that API's record describes them. Replies come back in chat form."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import AbstractAsyncContextManager

import httpx2

from pinfold.backends.server import Backend, Failover, Headers, Replica
from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.json import Json
from pinfold.wire import sse
from pinfold.wire.api import Api, ReadEvent
from pinfold.wire.body import assemble, split
from pinfold.wire.chat.reply import Assembler, Reply, figure
from pinfold.wire.outgoing import Encoded

_MISREAD = (LookupError, TypeError, AttributeError, ValueError, ApiError)


class Upstream:
    """One API of one backend. Its calls raise UpstreamError for a refusal, and ApiError for any other failure."""

    def __init__(self, backend: Backend, api: Api) -> None:
        self._backend, self._api = backend, api
        self._urls = {replica: replica.address(api.path) for replica in backend.replicas}

    def send(
        self, replica: Replica, encoded: Encoded, headers: Headers
    ) -> AbstractAsyncContextManager[httpx2.Response]:
        """Enters once the replica has accepted the request."""
        return self._backend.accepted(replica, self._urls[replica], encoded.body.raw, _with_features(headers, encoded))

    async def complete(self, encoded: Encoded, headers: Headers, failover: Failover | None = None) -> Reply:
        """Sends a request that does not stream. A caller that gives a `failover` can read there who answered."""

        async def ask(replica: Replica) -> Reply:
            async with self.send(replica, encoded, headers) as response:
                return await self.whole(response)

        return await (failover or self._backend.failover(headers)).run(ask)

    async def count(self, encoded: Encoded, headers: Headers) -> int | None:
        """The request's tokens, by the API's own route for counting."""
        fields = split(encoded.body.raw, "", 0).fields
        body = b"".join(assemble({name: fields[name] for name in self._api.counted_fields if name in fields}, [], ""))
        counted = await self._backend.probe(self._api.counting_path, _with_features(headers, encoded), body)
        return figure(counted, "input_tokens")

    async def whole(self, response: httpx2.Response) -> Reply:
        raw = await response.aread()
        # A stream is known by its start, since ChatGPT's backend may give no content type.
        if not (self._api.may_stream_unasked and raw.startswith((b"event:", b"data:", b":"))):
            try:
                return self._api.read_reply(raw)
            except _MISREAD as error:
                raise self._blamed(error) from None
        assembler = Assembler()
        async for chunk in self.chunks(response):
            assembler.add(chunk)
        if not assembler.finished:
            raise ApiError(502, "upstream_disconnected", "The backend's stream ended without a finish reason.")
        return assembler.reply()

    async def chunks(self, response: httpx2.Response) -> AsyncGenerator[Json, None]:
        """Raises an error that arrives in the stream, under status 200."""
        decoder, read = sse.Decoder(), self._api.event_reader()
        async for received in response.aiter_bytes():
            for chunk in self._chunks_in(received, decoder, read):
                yield chunk
        for chunk in self._chunks_in(None, decoder, read):
            yield chunk

    def _chunks_in(self, received: bytes | None, decoder: sse.Decoder, read: ReadEvent) -> Iterator[Json]:
        """The chunks of the events that these bytes complete. None ends the stream."""
        try:
            for data in decoder.close() if received is None else decoder.feed(received):
                yield from () if data == sse.DONE else read(data)
        except _MISREAD as error:
            raise self._blamed(error) from None

    def _blamed(self, error: Exception) -> Exception:
        """What to raise for an error that came of reading a reply."""
        if isinstance(error, UpstreamError) or (isinstance(error, ApiError) and error.status >= 500):
            return error
        detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        cause = f"The backend's reply is not in the shape of {self._api.title}: {detail[:200]}."
        return ApiError(502, "upstream_malformed", cause)


def _with_features(headers: Headers, encoded: Encoded) -> Headers:
    """The client's headers, with what the body needs."""
    for name, feature in encoded.features.items():
        if feature not in (asked := headers.get(name, "")):
            headers = {**headers, name: f"{asked},{feature}" if asked else feature}
    return headers
