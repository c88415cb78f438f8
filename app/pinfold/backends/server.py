"""The address, key and connections of one model server."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

import httpx

from pinfold.backends.connections import Connections
from pinfold.core.errors import UpstreamError
from pinfold.core.json import Json, load

Headers = Mapping[str, str]
"""The client's headers that may go upstream."""

_PROBE_SECONDS = 30
_KEY_HEADERS = ("authorization", "x-api-key", "api-key")


def without_client_key(headers: Headers) -> Headers:
    """For a backend that does not serve the client's model."""
    return {name: value for name, value in headers.items() if name not in _KEY_HEADERS}


@dataclass
class Backend:
    url: str
    key: str | None = None
    window: int | None = None
    models: Sequence[str] = ()
    timeout: float = 600
    transport: httpx.AsyncBaseTransport | None = None

    def __post_init__(self) -> None:
        self._connections = Connections(self.url, self.timeout, self.transport)

    def __repr__(self) -> str:
        return f"Backend({self.url})"

    def address(self, path: str) -> httpx.URL:
        """Paths under `/v1` follow the base URL, whatever it ends in. Others, like `/tokenize`, are at its root."""
        return httpx.URL(self.url + path[3:] if path.startswith("/v1/") else self.url.removesuffix("/v1") + path)

    def open(
        self, method: str, url: httpx.URL, body: bytes | None, headers: Headers, timeout: float | None = None
    ) -> AbstractAsyncContextManager[httpx.Response]:
        own = {"authorization": f"Bearer {self.key}"} if self.key else {}
        return self._connections.open(
            method, url, body, {"content-type": "application/json", **headers, **own}, timeout
        )

    async def fetch(
        self, path: str, headers: Headers, body: bytes | None = None, timeout: float = _PROBE_SECONDS
    ) -> Json:
        """A JSON object, or an empty one if the answer is anything else."""
        async with self.open("POST" if body else "GET", self.address(path), body, headers, timeout) as response:
            await raise_refusal(response)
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


async def raise_refusal(response: httpx.Response) -> None:
    if not response.is_success:
        status = response.status_code if response.is_error else 502
        raise UpstreamError(status, _payload(await response.aread()), response.headers.get("retry-after"))
