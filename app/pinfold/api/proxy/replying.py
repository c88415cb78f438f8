"""Runs a turn for an HTTP client, in any wire format, for as long as the client stays."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from urllib.parse import quote

from fastapi import Response
from starlette.types import Receive, Scope, Send

from pinfold.api.proxy.client_format import ClientFormat
from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump
from pinfold.gateway.turn.loop import Turn, as_api_error

_QUIET_SECONDS = 15  # hidden rounds and withheld calls can outlast a client's idle limit


def json_response(body: bytes, status: int = 200) -> Response:
    return Response(body, status, media_type="application/json")


def error_response(error: ApiError, kind: type[ClientFormat]) -> Response:
    response = json_response(dump(kind.error_body(error)), error.status)
    response.headers.update(error.headers)
    return response


class TurnResponse(Response):
    """A response that runs its turn while it is being sent. The route only sets the turn up."""

    def __init__(self, turn: Turn, client_format: ClientFormat) -> None:
        super().__init__()
        self._turn, self._format = turn, client_format

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A disconnect cancels the turn, which closes the upstream call and logs what there was of the reply."""

        async def watch(stay: asyncio.Timeout) -> None:
            await receive()  # with the body read, nothing but a disconnect can come
            stay.reschedule(0)

        with suppress(TimeoutError):
            async with asyncio.timeout(None) as stay:
                watching = asyncio.create_task(watch(stay))
                try:
                    await self._serve(scope, receive, send)
                finally:
                    watching.cancel()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        turn = self._turn
        async with aclosing(turn.run()) as run:
            try:
                await anext(run, None)  # to the end, or for a stream until the backend has accepted it
                response = json_response(self._format.whole(turn, turn.answer)) if turn.answer else None
            except Exception as error:
                response = error_response(as_api_error(error, turn.id), type(self._format))
            if response is None:
                await self._stream(run, send)
                return
        response.raw_headers += self._turn_headers(with_backends=bool(turn.answer))  # a refusal has its own
        await response(scope, receive, send)

    def _turn_headers(self, *, with_backends: bool = True) -> list[tuple[bytes, bytes]]:
        def safe(value: str) -> bytes:
            return value.encode() if value.isprintable() else quote(value).encode()

        own = {f"x-pinfold-{name}": value for name, value in self._turn.headers.items()}
        headers = {**own, **self._format.headers, **(self._turn.backend_headers if with_backends else {})}
        return [(name.encode(), safe(value)) for name, value in headers.items()]

    async def _stream(self, run: AsyncIterator[Json | None], send: Send) -> None:
        kind = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        headers = [*kind, (b"x-accel-buffering", b"no"), *self._turn_headers()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        quiet = True

        async def keep_alive() -> None:
            nonlocal quiet
            while True:
                quiet = True
                await asyncio.sleep(_QUIET_SECONDS)
                if quiet:
                    await send({"type": "http.response.body", "body": self._format.keep_alive(), "more_body": True})

        keeping = asyncio.ensure_future(keep_alive())
        try:
            async with aclosing(self._format.frames(self._turn, run)) as frames:
                async for frame in frames:
                    quiet = False
                    await send({"type": "http.response.body", "body": frame, "more_body": True})
        finally:
            keeping.cancel()
        await send({"type": "http.response.body", "body": b""})
