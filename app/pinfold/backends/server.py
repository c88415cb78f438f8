"""The address, key and connections of one model server."""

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
ACCOUNT_HEADERS = ("openai-organization", "openai-project", "chatgpt-account-id")
ANTHROPIC_VERSION = "2023-06-01"
# What a client's own retries, pacing and support requests depend on.
_RETURNED_HEADERS = (
    *("retry-after", "x-should-retry", "x-ratelimit-", "anthropic-ratelimit-", "x-codex-"),
    *("x-request-id", "request-id", "apim-request-id"),
)


def without_client_key(headers: Headers) -> Headers:
    """For a backend that does not serve the client's model."""
    return {name: value for name, value in headers.items() if name not in (*KEY_HEADERS, *ACCOUNT_HEADERS)}


def returned_headers(response: httpx2.Response) -> dict[str, str]:
    """Those of a backend's headers that go on to the client."""
    headers = response.headers.items()
    return {name: value for name, value in headers if name.startswith(_RETURNED_HEADERS) and value.isascii()}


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
