"""Reads a request's body and headers, within limits."""

import asyncio
import gzip
import io
import re
import zlib
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import zstandard
from fastapi import Request
from starlette.requests import ClientDisconnect

from pinfold.api.auth import gateway_of, presented_key
from pinfold.api.proxy.identity import PROJECT_HEADER, RUN_HEADER, conversation_id, sender_of, user_id
from pinfold.backends.server import ACCOUNT_HEADERS, HOP_HEADERS, KEY_HEADERS, PUBLIC_HEADERS, QUERY
from pinfold.core.errors import ApiError
from pinfold.gateway.request import Caller, TurnRequest
from pinfold.wire.api import Api
from pinfold.wire.body import MAX_VALUES, has_too_many_values
from pinfold.wire.chat.request import ChatRequest
from pinfold.wire.chat.upstream import CHAT_API

# A provider accepts a subscription's token only from its own client, which it knows by the last three.
_ACCOUNT = frozenset({*KEY_HEADERS, *ACCOUNT_HEADERS, "user-agent", "x-app", "originator"})
# Browsers, and the proxies and applications in front of the gateway, say who the user is. That is not for a provider.
_FOR_THE_GATEWAY = re.compile(
    r"cookie|origin|referer|via|forwarded|x-real-ip|true-client-ip"
    r"|(?:sec|x-forwarded|x-original|x-auth-request|x-authentik|x-pomerium|x-envoy|remote|tailscale|cf-access"
    r"|cf-connecting|x-amzn-oidc|x-goog-iap|x-goog-authenticated|x-ms-client-principal|x-ms-token|x-openwebui)(?:-.*)?"
    r"|idempotency-key"  # one turn may make several calls, and each would get the first one's answer
)
_CREDENTIAL = re.compile(r"auth|token|key|secret|passw|credential|signature|jwt")
RELAYED = "pinfold.relayed"
"""Set in the scope of a request whose backend is where its client would have gone. That gets all of its headers."""
_READERS: dict[str, Callable[[io.BytesIO], Any]] = {
    "gzip": lambda source: gzip.GzipFile(fileobj=source),
    "zstd": lambda source: zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True),
}


def _too_large(limit: int) -> ApiError:
    return ApiError(413, "body_too_large", f"The body is larger than the limit of {limit / 2**20:g} MB.")


async def read_body(request: Request, limit: int | None = None) -> bytes:
    """The body, decompressed. The limit holds both before and after."""
    limit = limit or int(gateway_of(request).settings.max_body_mb * 2**20)
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding != "identity" and encoding not in _READERS:
        raise ApiError(415, "unsupported_encoding", "Content-Encoding may be gzip or zstd.")
    if int(request.headers.get("content-length") or 0) > limit:
        raise _too_large(limit)
    pieces, size = [], 0
    try:
        async for piece in request.stream():
            pieces.append(piece)
            if (size := size + len(piece)) > limit:
                raise _too_large(limit)
    except ClientDisconnect:
        raise ApiError(400, "incomplete_body", "The connection closed before the body was whole.") from None
    raw = b"".join(pieces)
    if encoding != "identity":
        raw = await asyncio.to_thread(_decompress, raw, encoding, limit)
    if len(raw) > MAX_VALUES and await asyncio.to_thread(has_too_many_values, raw):
        raise ApiError(400, "too_many_values", f"The body has more than the limit of {MAX_VALUES} JSON values.")
    return raw


def _decompress(raw: bytes, encoding: str, limit: int) -> bytes:
    try:
        body: bytes = _READERS[encoding](io.BytesIO(raw)).read(limit + 1)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise ApiError(400, "invalid_encoding", f"The body is not valid {encoding}.") from None
    if len(body) > limit:
        raise _too_large(limit)
    return body


def upstream_headers(
    request: Request, caller: Caller, api: Api = CHAT_API, *, same_api: bool = False
) -> dict[str, str]:
    """The client's headers that go upstream. A backend that speaks the `same_api` also gets those not known here.

    It gets the query string too, less any parameter that is or holds a credential which is not for it.

    On a gateway without keys, the client's key is meant for the backend. A gateway key never goes there.
    An agent under `pinfold run` was set up for another provider, so its other credentials stay here too.
    """
    gateway_key, headers = presented_key(request) if caller.keyed else "", dict[str, str]()
    withholds_credentials = caller.keyed or RUN_HEADER in request.headers

    def passes(name: str) -> bool:
        if HOP_HEADERS.fullmatch(name):
            return False
        if name in PUBLIC_HEADERS or request.scope.get(RELAYED):
            return True
        if name in _ACCOUNT:
            return not caller.keyed
        return same_api and not (_FOR_THE_GATEWAY.fullmatch(name) or is_credential(name))

    def is_sendable(value: str) -> bool:
        return bool(value) and value.isascii() and not (gateway_key and gateway_key in value + unquote(value))

    def is_credential(name: str) -> bool:
        return withholds_credentials and not request.scope.get(RELAYED) and bool(_CREDENTIAL.search(name))

    for name, value in request.headers.items():
        if passes(name) and is_sendable(value):
            headers[name] = f"{headers[name]},{value}" if name in headers and name not in _ACCOUNT else value
    given = request.scope["query_string"].decode("latin-1").replace("#", "%23").split("&") if same_api else []
    if kept := [pair for pair in given if is_sendable(pair) and not is_credential(unquote(pair).split("=")[0].lower())]:
        headers[QUERY] = "&".join(kept)
    return {**api.required_headers, **headers}


def text_headers(request: Request) -> dict[str, str]:
    """Starlette reads headers as Latin-1, but an id must equal the same id in a JSON body or a URL."""
    return {name.decode("latin-1"): value.decode(errors="replace") for name, value in request.headers.raw}


def turn_request(request: Request, caller: Caller, chat: ChatRequest, **overrides: Any) -> TurnRequest:
    """A `TurnRequest` from the request's headers and body, with no `headers` yet. `overrides` set fields."""
    headers = text_headers(request)
    budget = headers.get("x-pinfold-budget", "").strip()
    if budget and not (budget.isascii() and budget.isdigit() and len(budget) < 10 and int(budget)):
        raise ApiError(400, "invalid_budget", "X-Pinfold-Budget must be a positive whole number of tokens.")
    sender = sender_of(headers, chat)
    own_run = sender.run if sender.client == "aider" else None  # it sends no id, and holds one chat in a run
    fields: dict[str, Any] = {
        "conversation": conversation_id(headers, chat.options) or own_run,
        "sender": sender,
        "user": user_id(headers, chat.options),
        "project": headers.get(PROJECT_HEADER, "").strip() or None,
        "profile": headers.get("x-pinfold-profile", "").strip() or None,
        "budget": int(budget) if budget else None,
    }
    return TurnRequest(chat, caller, **(fields | overrides))
