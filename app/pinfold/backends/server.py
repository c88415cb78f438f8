"""The address, key and connections of one model server."""

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import httpx2

from pinfold.backends.connections import Connections
from pinfold.core.errors import UpstreamError
from pinfold.core.json import Json, load
from pinfold.wire.target import Api, UpstreamApi

Headers = Mapping[str, str]
"""The client's headers that may go upstream."""

_PROBE_SECONDS = 30
KEY_HEADERS = ("authorization", "x-api-key", "api-key")
ACCOUNT_HEADERS = ("openai-organization", "openai-project", "chatgpt-account-id", "anthropic-workspace-id")
PUBLIC_HEADERS = ("traceparent", "tracestate", "x-request-id", "anthropic-version", "anthropic-beta", "openai-beta")
"""The client's headers that any backend may see. Another could hold a credential."""
ANTHROPIC_VERSION = "2023-06-01"
HOP_HEADERS = re.compile(
    r"host|connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|(?:content-|accept|proxy-|x-pinfold-).*"
)
"""Headers that describe one connection or the bytes of one body, and the gateway's own."""
# These are about the backend's site or the operator's account, and a client would take them to be about the gateway.
_SITE_HEADERS = re.compile(
    r"date|server|location|set-cookie|alt-svc|strict-transport-security|access-control-.*|cache-control|etag|vary"
    r"|x-accel-.*|openai-(?:organization|project)|anthropic-(?:organization|workspace)-id"
)


def without_client_key(headers: Headers) -> Headers:
    """For a backend that does not serve the client's model."""
    return {name: value for name, value in headers.items() if name in PUBLIC_HEADERS}


def returned_headers(response: httpx2.Response) -> dict[str, str]:
    """The backend's headers that go on to the client."""
    return {
        name: value
        for name, value in response.headers.items()
        if value.isascii() and not (HOP_HEADERS.fullmatch(name) or _SITE_HEADERS.fullmatch(name))
    }


@dataclass
class Backend:
    url: str
    key: str | None = None
    window: int | None = None
    models: Sequence[str] = ()
    timeout: float = 600
    transport: httpx2.AsyncBaseTransport | None = None
    api: UpstreamApi = "chat"
    key_header: str = ""
    """As `Dialect.key_header`."""

    def __post_init__(self) -> None:
        self._connections = Connections(self.url, self.timeout, self.transport)

    def __repr__(self) -> str:
        return f"Backend({self.url})"

    def api_for(self, client: Api) -> Api:
        return client if self.api == "client" else self.api

    def address(self, path: str) -> httpx2.URL:
        """Paths under `/v1` follow the base URL, whatever it ends in. Others, like `/tokenize`, are at its root."""
        return httpx2.URL(self.url + path[3:] if path.startswith("/v1/") else self.url.removesuffix("/v1") + path)

    def open(
        self, method: str, url: httpx2.URL, body: bytes | None, headers: Headers, timeout: float | None = None
    ) -> AbstractAsyncContextManager[httpx2.Response]:
        own = {"content-type": "application/json", **self._in_own_style(headers, url)}
        return self._connections.open(method, url, body, own, timeout)

    def _in_own_style(self, headers: Headers, url: httpx2.URL) -> Headers:
        """Puts the backend's key, or else the client's, in the header that the route reads."""
        from_anthropic_client = "anthropic-version" in headers
        is_messages = self.api_for("messages" if from_anthropic_client else "chat") == "messages"
        is_messages = is_messages or (bool(self.key_header) and not url.path.endswith("/chat/completions"))
        if not self.key and is_messages == from_anthropic_client:
            return headers  # as the client would have sent them itself
        key = self.key or headers.get("authorization", "").partition(" ")[2] or headers.get("x-api-key")
        kept = {name: value for name, value in headers.items() if name not in KEY_HEADERS or not key}
        if key and not (is_messages and self.key_header):
            kept["authorization"] = f"Bearer {key}"
        if key and is_messages:
            kept[self.key_header or "x-api-key"] = key
        return {"anthropic-version": ANTHROPIC_VERSION, **kept} if is_messages else kept

    @asynccontextmanager
    async def accepted(
        self, method: str, url: httpx2.URL, body: bytes | None, headers: Headers, timeout: float | None = None
    ) -> AsyncIterator[httpx2.Response]:
        """As `open`, but raises UpstreamError for a refusal."""
        async with self.open(method, url, body, headers, timeout) as response:
            if not response.is_success:
                status = response.status_code if response.is_error else 502
                raise UpstreamError(status, _payload(await response.aread()), returned_headers(response))
            yield response

    async def fetch(
        self, path: str, headers: Headers, body: bytes | None = None, timeout: float = _PROBE_SECONDS
    ) -> Json:
        """A JSON object, or an empty one if the answer is anything else."""
        async with self.accepted("POST" if body else "GET", self.address(path), body, headers, timeout) as response:
            value = _payload(await response.aread())
        return value if isinstance(value, dict) else {}

    async def probe(
        self, path: str, headers: Headers, body: bytes | None = None, timeout: float = _PROBE_SECONDS
    ) -> Json:
        """As `fetch`, but empty if this kind of server has no such route."""
        try:
            return await self.fetch(path, headers, body, timeout)
        except UpstreamError as error:
            if error.status in (404, 405, 501):
                return {}
            raise

    async def close(self) -> None:
        await self._connections.close()


def _payload(raw: bytes) -> Any:
    try:
        return load(raw)
    except ValueError:
        return raw.decode(errors="replace")
