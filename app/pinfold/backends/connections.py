"""HTTP connections to a backend."""

import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cache

import httpx

from pinfold.core.errors import ApiError

_IDLE_SECONDS = 4  # uvicorn and llama.cpp close an idle connection after 5
_MOST_IDLE = 256
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


class Connections:
    """A stack of one-connection transports, because httpx's own pool scans every connection for every request.

    With 16 turns at once, this saves a quarter of a turn's CPU (`benchmarks/plumbing.py`).
    """

    def __init__(self, url: str, timeout: float, transport: httpx.AsyncBaseTransport | None = None) -> None:
        self._secure, self._timeout, self._shared = url.startswith("https"), timeout, transport
        self._idle: list[httpx.AsyncBaseTransport] = []

    def _take(self) -> httpx.AsyncBaseTransport:
        if self._shared or self._idle:
            return self._shared or self._idle.pop()
        limits = httpx.Limits(max_connections=1, keepalive_expiry=_IDLE_SECONDS)
        # Loading the system's certificates is slow, and plain HTTP never uses the context.
        return httpx.AsyncHTTPTransport(verify=_tls() if self._secure else _NO_TLS, limits=limits)

    @asynccontextmanager
    async def open(
        self, method: str, url: httpx.URL, body: bytes | None, headers: Mapping[str, str], timeout: float | None = None
    ) -> AsyncIterator[httpx.Response]:
        """Leaving early closes the connection, which is what makes a backend stop generating."""
        seconds = timeout or self._timeout
        limits = {"connect": min(seconds, 10), "read": seconds, "write": seconds, "pool": seconds}
        request = httpx.Request(method, url, content=body, headers=headers, extensions={"timeout": limits})
        transport, reusable = self._take(), False
        try:
            response = await transport.handle_async_request(request)
            try:
                yield response
            finally:
                await response.aclose()
                reusable = True
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise ApiError(504, "upstream_timeout", f"The backend was silent for {seconds:g} seconds.") from None
        except (httpx.ConnectError, httpx.ConnectTimeout):
            cause = f"The backend at {url.netloc.decode()} cannot be reached. Start it, or set --upstream."
            raise ApiError(502, "upstream_unreachable", cause) from None
        except httpx.RequestError as error:
            cause = f"The connection to the backend broke ({type(error).__name__})."
            raise ApiError(502, "upstream_disconnected", cause) from None
        finally:
            if transport is not self._shared:
                if reusable and len(self._idle) < _MOST_IDLE:
                    self._idle.append(transport)
                else:
                    await transport.aclose()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()
