"""HTTP connections to a backend."""

import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cache

import certifi
import httpx2

from pinfold.core.errors import ApiError

_IDLE_SECONDS = 4  # uvicorn and llama.cpp close an idle connection after 5
_MOST_IDLE = 32  # the pool checks each of them at every request
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@cache
def trusted_certificates() -> ssl.SSLContext:
    """certifi's unless a variable names others, since a bare container has none of its own."""
    if os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR"):
        return httpx2.create_ssl_context()
    return ssl.create_default_context(cafile=certifi.where())


class Connections:
    """A pool of connections whose failures are `ApiError`s. `transport` replaces it, and is its owner's to close."""

    def __init__(self, url: str, timeout: float, transport: httpx2.AsyncBaseTransport | None = None) -> None:
        self._timeout, self._owns_transport = timeout, transport is None
        self._transport = transport or httpx2.AsyncHTTPTransport(
            # Loading the certificates is slow, and plain HTTP never uses them.
            verify=trusted_certificates() if url.startswith("https") else _NO_TLS,
            limits=httpx2.Limits(
                max_connections=None, max_keepalive_connections=_MOST_IDLE, keepalive_expiry=_IDLE_SECONDS
            ),
        )

    @asynccontextmanager
    async def open(
        self, method: str, url: httpx2.URL, body: bytes | None, headers: Mapping[str, str], timeout: float | None = None
    ) -> AsyncIterator[httpx2.Response]:
        """Leaving early closes the connection, which is what makes a backend stop generating."""
        seconds = timeout or self._timeout
        limits = {"connect": min(seconds, 10), "read": seconds, "write": seconds, "pool": seconds}
        request = httpx2.Request(method, url, content=body, headers=headers, extensions={"timeout": limits})
        try:
            response = await self._transport.handle_async_request(request)
            try:
                yield response
            finally:
                await response.aclose()
        except (httpx2.ReadTimeout, httpx2.WriteTimeout):
            raise ApiError(504, "upstream_timeout", f"The backend was silent for {seconds:g} seconds.") from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            cause = f"The backend at {url.netloc.decode()} cannot be reached. Start it, or set --upstream."
            raise ApiError(502, "upstream_unreachable", cause) from None
        except httpx2.RequestError as error:
            cause = f"The connection to the backend broke ({type(error).__name__})."
            raise ApiError(502, "upstream_disconnected", cause) from None

    async def close(self) -> None:
        if self._owns_transport:
            await self._transport.aclose()
