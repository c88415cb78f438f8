"""One backend: its replicas, its key and the connections to them."""

import asyncio
import hashlib
import logging
import os
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from ipaddress import ip_address, ip_network
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import certifi
import httpx2
import truststore

from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.json import Json, load
from pinfold.wire.api import Api, ApiSetting
from pinfold.wire.credentials import LEAST_ECHOED
from pinfold.wire.registry import APIS, api_by_headers

log = logging.getLogger(__name__)

# ----------------------------------------------------------------------------------------------------------------------
# HTTP connections to a backend, also from behind a company's web proxy and its own certificate authority.

_ONLY_AUTHORITIES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
_MORE_AUTHORITIES = ("NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE", "REQUESTS_CA_BUNDLE")  # as the agents read them
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
NETWORK_VARIABLES = (*_ONLY_AUTHORITIES, *_MORE_AUTHORITIES, *_PROXY_VARIABLES, *map(str.lower, _PROXY_VARIABLES))
"""The variables that decide how a backend is reached. They are read at the first call to it."""

_IDLE_SECONDS = 4  # uvicorn and llama.cpp close an idle connection after 5
_MOST_IDLE = 32  # the pool checks each of them at every request
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def trusted_certificates() -> ssl.SSLContext:
    """The system's authorities, or else those of `SSL_CERT_FILE` and `SSL_CERT_DIR`, with any that an agent adds."""
    names = (*_ONLY_AUTHORITIES, *_MORE_AUTHORITIES)
    return _trusting(**{name: path for name in names if (path := os.environ.get(name))})


@cache
def _trusting(**paths: str) -> ssl.SSLContext:
    if paths.keys() & _ONLY_AUTHORITIES:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    else:
        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(certifi.where())  # a bare container has none of its own
    for name, path in paths.items():
        try:
            context.load_verify_locations(*((None, path) if name == "SSL_CERT_DIR" else (path,)))
        except OSError as error:  # Node goes on too, and the file may not be needed
            log.warning(f"{name} is ignored, since no PEM certificate can be read from it: {error.strerror}")
    return context


def web_proxy(url: str) -> str | None:
    """The web proxy that the environment or the system names for a URL. None can reach a server on this machine."""
    parts, proxies = urlsplit(url), getproxies()
    host, proxy = parts.hostname or "", proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or host.rpartition(".")[2] == "localhost" or proxy_bypass(parts.netloc):
        return None
    for direct in ("127.0.0.0/8", "::1", "0.0.0.0", "::", *proxies.get("no", "").split(",")):
        with suppress(ValueError):  # either is a name, which urllib has compared. It knows no ranges.
            if ip_address(host) in ip_network(direct.strip(), strict=False):
                return None
    return proxy if "://" in proxy else f"http://{proxy}"


def network_transport(url: str) -> httpx2.AsyncHTTPTransport:
    """A pool of connections to the server at a URL."""
    try:
        address = web_proxy(url)
        is_secure = bool(address and address.startswith("https:"))
        proxy = httpx2.Proxy(address, ssl_context=trusted_certificates() if is_secure else None) if address else None
    except (ValueError, httpx2.InvalidURL):  # its message would quote the password
        cause = "The web proxy's address must be an http, https or socks5 URL. See HTTPS_PROXY and ALL_PROXY."
        raise ApiError(502, "upstream_unreachable", cause) from None
    return httpx2.AsyncHTTPTransport(
        # Loading the certificates is slow, and plain HTTP never uses them.
        verify=trusted_certificates() if url.startswith("https") else _NO_TLS,
        proxy=proxy,
        limits=httpx2.Limits(
            max_connections=None, max_keepalive_connections=_MOST_IDLE, keepalive_expiry=_IDLE_SECONDS
        ),
    )


class Connections:
    """A pool of connections whose failures are `ApiError`s. `transport` replaces it, and is its owner's to close."""

    def __init__(self, url: str, timeout: float, transport: httpx2.AsyncBaseTransport | None = None) -> None:
        self._url, self._timeout = url, timeout
        self._transport, self._owns_transport = transport, transport is None

    @asynccontextmanager
    async def open(
        self, method: str, url: httpx2.URL, body: bytes | None, headers: Mapping[str, str], timeout: float | None = None
    ) -> AsyncIterator[httpx2.Response]:
        """Leaving early closes the connection, which is what makes a backend stop generating."""
        seconds = timeout or self._timeout
        limits = {"connect": min(seconds, 10), "read": seconds, "write": seconds, "pool": seconds}
        request = httpx2.Request(method, url, content=body, headers=headers, extensions={"timeout": limits})
        self._transport = self._transport or network_transport(self._url)
        try:
            response = await self._transport.handle_async_request(request)
            try:
                yield response
            finally:
                await response.aclose()
        except (httpx2.ReadTimeout, httpx2.WriteTimeout):
            raise ApiError(504, "upstream_timeout", f"The backend was silent for {seconds:g} seconds.") from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise ApiError(502, "upstream_unreachable", _why_unreachable(url, error)) from None
        except httpx2.RequestError as error:
            cause = f"The connection to the backend broke ({type(error).__name__})."
            raise ApiError(502, "upstream_disconnected", cause) from None

    async def close(self) -> None:
        if self._owns_transport and self._transport:
            await self._transport.aclose()


def _why_unreachable(url: httpx2.URL, error: httpx2.TransportError) -> str:
    backend, cause = f"backend at {url.netloc.decode()}", error.__cause__
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        reason = str(getattr(cause, "verify_message", cause)).rstrip(".")  # the system's verifier may set none
        return (
            f"The certificate of the {backend} is not trusted: {reason}. If your network "
            "inspects TLS, add its authority to the system's certificates, or name its PEM file in NODE_EXTRA_CA_CERTS."
        )
    if proxy := web_proxy(str(url)):
        answer = f", which answered {error}" if isinstance(error, httpx2.ProxyError) else ""
        return (
            f"The {backend} cannot be reached through the web proxy at {httpx2.URL(proxy).netloc.decode()}{answer}. "
            "To reach it directly, add its host to NO_PROXY."
        )
    if isinstance(cause, ssl.SSLError):
        return f"The {backend} did not complete the TLS handshake ({cause.reason}). Should its URL start with http://?"
    return f"The {backend} cannot be reached. Start it, or set --upstream or your SDK's base URL."


# ----------------------------------------------------------------------------------------------------------------------
# The servers behind one backend, and how a call chooses among them.

T = TypeVar("T")


class Replica:
    """One of the servers that a backend's `url` lists."""

    def __init__(self, url: str, timeout: float, transport: httpx2.AsyncBaseTransport | None) -> None:
        self.url, self.connections = url, Connections(url, timeout, transport)
        self.is_up = True
        """A failed call clears it at once, and only a health check sets it again."""

    def address(self, path: str) -> httpx2.URL:
        """Paths under `/v1` follow the base URL, whatever it ends in. Others, like `/tokenize`, are at its root."""
        return httpx2.URL(self.url + path[3:] if path.startswith("/v1/") else self.url.removesuffix("/v1") + path)


class Failover:
    """One call's way through a backend's replicas: the healthy ones first, in an order that its conversation fixes.

    The order is by rendezvous hashing. So gateways agree on it without talking, and a replica that comes or goes moves
    only the conversations that rank it first.
    """

    def __init__(self, replicas: Sequence[Replica], conversation: str) -> None:
        def rank(replica: Replica) -> tuple[bool, bytes]:
            return not replica.is_up, hashlib.sha256(f"{replica.url} {conversation}".encode()).digest()

        self.replica, *self._untried = sorted(replicas, key=rank)
        self._has_choice = bool(self._untried)
        self._failures: dict[Replica, ApiError] = {}

    @property
    def facts(self) -> dict[str, Any]:
        """For the log: the replica that took the call, and those that failed it before."""
        failed = [replica.url for replica in self._failures if replica is not self.replica]
        return (
            {"replica": self.replica.url, **({"failed_replicas": failed} if failed else {})} if self._has_choice else {}
        )

    def move_on(self, error: ApiError, *, may_repeat: bool = True) -> None:
        """Turns to the next replica after a failure. Raises if there is none, or if another would do no better."""
        if error.status < 500 or not self._has_choice:
            raise error
        self._failures[self.replica] = error
        if error.status == 503 or not isinstance(error, UpstreamError):  # another may be the request's own doing
            self.replica.is_up = False
        if not may_repeat:
            raise error
        if not self._untried:
            # A live replica's refusal says more than a dead one's silence, and may be one that can be mended.
            refusing = (replica for replica, failure in self._failures.items() if isinstance(failure, UpstreamError))
            self.replica = min(refusing, key=lambda replica: self._failures[replica].status, default=self.replica)
            raise self._failures[self.replica]
        self.replica = self._untried.pop(0)

    async def run(self, call: Callable[[Replica], Awaitable[T]]) -> T:
        """The result of a call, from the first replica that gives one."""
        while True:
            try:
                return await call(self.replica)
            except ApiError as error:
                self.move_on(error)


# ----------------------------------------------------------------------------------------------------------------------
# A backend, and the headers that go to it and come back.

Headers = Mapping[str, str]
"""The client's headers that may go upstream."""
QUERY = ":query"
"""Holds the request's query string among its headers, so that it reaches no backend that they may not. No real header
can have this name."""
CONVERSATION = ":conversation"
"""Holds the conversation's key among the headers. It is a keyed digest, which tells nothing of the client's own id."""
_AFFINITY_HEADER = "x-session-id"  # the first that vLLM's router hashes

_PROBE_SECONDS = 30
HEALTH_SECONDS = 5
KEY_HEADERS = ("authorization", "x-api-key", "api-key")
ACCOUNT_HEADERS = ("openai-organization", "openai-project", "chatgpt-account-id", "anthropic-workspace-id")
PUBLIC_HEADERS = ("traceparent", "tracestate", "x-request-id", "anthropic-version", "anthropic-beta", "openai-beta")
"""The client's headers that any backend may see. Another could hold a credential."""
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
    return {name: value for name, value in headers.items() if name in (*PUBLIC_HEADERS, CONVERSATION)}


def returned_headers(response: httpx2.Response) -> dict[str, str]:
    """The backend's headers that go on to the client."""
    return {
        name: value
        for name, value in response.headers.items()
        if value.isascii() and not (HOP_HEADERS.fullmatch(name) or _SITE_HEADERS.fullmatch(name))
    }


@dataclass
class Backend:
    urls: Sequence[str]
    """Of its replicas, which serve the same models."""
    key: str | None = None
    window: int | None = None
    models: Sequence[str] = ()
    timeout: float = 600
    transport: httpx2.AsyncBaseTransport | None = None
    api: ApiSetting = "chat"
    key_header: str = ""
    """The one header that takes the key on every route but chat's. It is that of the server's own API."""
    is_hosted: bool = False

    def __post_init__(self) -> None:
        self.replicas = [Replica(url, self.timeout, self.transport) for url in self.urls]

    @property
    def url(self) -> str:
        """The first replica's, which stands for all in telling the kind of server and its prices."""
        return self.urls[0]

    def __repr__(self) -> str:
        return f"Backend({self.url})"

    def api_for(self, client: Api) -> Api:
        return client if self.api == "client" else APIS[self.api]

    def failover(self, headers: Headers) -> Failover:
        return Failover(self.replicas, headers.get(CONVERSATION, ""))

    def open(
        self, replica: Replica, method: str, url: httpx2.URL, body: bytes | None, headers: Headers, timeout: float = 0
    ) -> AbstractAsyncContextManager[httpx2.Response]:
        own = {"content-type": "application/json", **self._in_own_style(headers, url)}
        if query := own.pop(QUERY, None):
            url = url.copy_with(query=b"&".join(filter(None, [url.query, query.encode()])))
        if (conversation := own.pop(CONVERSATION, None)) and not self.is_hosted:
            own.setdefault(_AFFINITY_HEADER, conversation)
        return replica.connections.open(method, url, body, own, timeout)

    def _in_own_style(self, headers: Headers, url: httpx2.URL) -> Headers:
        """Puts the backend's key, or else the client's, in the header that the route reads."""
        client = api_by_headers(headers)
        api = self.api_for(client)
        if self.key_header and not url.path.endswith("/chat/completions"):
            api = next(own for own in APIS.values() if own.key_header == self.key_header)
        if not self.key and api.key_header == client.key_header:
            return headers  # as the client would have sent them itself
        key = self.key or headers.get("authorization", "").partition(" ")[2] or headers.get("x-api-key")
        kept = {name: value for name, value in headers.items() if name not in KEY_HEADERS or not key}
        if key and not (api.key_header and self.key_header):
            kept["authorization"] = f"Bearer {key}"
        if key and api.key_header:
            kept[api.key_header] = key
        return {**api.required_headers, **kept}

    @asynccontextmanager
    async def accepted(
        self, replica: Replica, url: httpx2.URL, body: bytes | None, headers: Headers, timeout: float = 0
    ) -> AsyncIterator[httpx2.Response]:
        """Opens a call to a replica, and raises UpstreamError for a refusal."""
        async with self.open(replica, "POST" if body else "GET", url, body, headers, timeout) as response:
            if not response.is_success:
                status = response.status_code if response.is_error else 502
                said = await response.aread()
                if self.key and len(self.key) >= LEAST_ECHOED:  # the error goes to a client, whose key this is not
                    said = said.replace(self.key.encode(), b"(the backend's key)")
                raise UpstreamError(status, _payload(said), returned_headers(response))
            yield response

    async def fetch(
        self, path: str, headers: Headers, body: bytes | None = None, timeout: float = _PROBE_SECONDS
    ) -> Json:
        """A JSON object, or an empty one if the answer is anything else."""

        async def read(replica: Replica) -> bytes:
            async with self.accepted(replica, replica.address(path), body, headers, timeout) as response:
                return await response.aread()

        value = _payload(await self.failover(headers).run(read))
        return value if isinstance(value, dict) else {}

    async def probe(
        self, path: str, headers: Headers, body: bytes | None = None, timeout: float = _PROBE_SECONDS
    ) -> Json:
        """A route's JSON, or an empty object if this kind of server has no such route."""
        try:
            return await self.fetch(path, headers, body, timeout)
        except UpstreamError as error:
            if error.status in (404, 405, 501):
                return {}
            raise

    async def check_health(self) -> None:
        """Asks each replica for its models. One that refuses for want of a key or of that route is still up."""

        async def check(replica: Replica) -> None:
            try:
                async with self.accepted(replica, replica.address("/v1/models"), None, {}, HEALTH_SECONDS) as response:
                    await response.aread()
                replica.is_up = True
            except ApiError as error:
                replica.is_up = error.status < 500

        await asyncio.gather(*map(check, self.replicas))

    async def close(self) -> None:
        for replica in self.replicas:
            await replica.connections.close()


def _payload(raw: bytes) -> Any:
    try:
        return load(raw)
    except ValueError:
        return raw.decode(errors="replace")
