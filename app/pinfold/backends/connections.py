"""HTTP connections to a backend, also from behind a company's web proxy and its own certificate authority."""

import logging
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cache
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import certifi
import httpx2
import truststore

from pinfold.core.errors import ApiError

log = logging.getLogger(__name__)

_ONLY_AUTHORITIES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
_MORE_AUTHORITIES = ("NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE", "REQUESTS_CA_BUNDLE")  # as the agents read them
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
NETWORK_VARIABLES = (*_ONLY_AUTHORITIES, *_MORE_AUTHORITIES, *_PROXY_VARIABLES, *map(str.lower, _PROXY_VARIABLES))
"""Those that decide how a backend is reached. They are read at the first call to it."""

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
    return f"The {backend} cannot be reached. Start it, or set --upstream."
