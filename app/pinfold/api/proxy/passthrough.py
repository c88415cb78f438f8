"""The backend's routes that pass through, and the refusal of all others."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from fnmatch import fnmatchcase
from urllib.parse import quote

import httpx2
import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from pinfold.api.auth import client, gateway_of
from pinfold.api.proxy.replying import json_response
from pinfold.api.reading import read_body, upstream_headers
from pinfold.backends.server import Replica
from pinfold.core.errors import ApiError
from pinfold.core.json import dump

router = APIRouter(include_in_schema=False)

# None of these generates text, so none can get around a pin.
_HARMLESS = {
    *("/v1/embeddings", "/tokenize", "/detokenize"),
    *("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score"),
}
_OURS = ("/api/v1/", "/ui/", "/v1/chat/completions", "/v1/responses", "/v1/models")


class _Named(msgspec.Struct):
    model: str | None = None


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    headers = upstream_headers(request, await client(request))
    return json_response(dump(await gateway_of(request).services.models.listing(headers, request.url.query)))


@router.get("/v1/models/{name:path}")
async def get_model(request: Request, name: str) -> Response:
    models, headers = gateway_of(request).services.models, upstream_headers(request, await client(request))
    listing = await models.listing(headers)
    for entry in listing.get("data") or []:
        if isinstance(entry, dict) and entry.get("id") == name:
            return json_response(dump(entry))
    if "has_more" in listing:  # Anthropic's list is paged, and leaves out aliases
        return json_response(dump(await models.backends[0].fetch(f"/v1/models/{quote(name, safe='')}", headers)))
    raise ApiError(404, "model_not_found", "No backend serves this model.")


async def forward(request: Request) -> Response:
    """Answers every request that no route of ours takes."""
    gateway, path = gateway_of(request), request.scope["path"]
    opened = any(fnmatchcase(path, pattern) for pattern in gateway.settings.open_routes) and ".." not in path
    if path.startswith(_OURS):
        raise ApiError(404, "unknown_route", "There is no such route.")
    if not opened and not (path in _HARMLESS and request.method == "POST"):
        cause = (
            "pinfold does not serve this route. The API is under /v1; `open_routes` lets a backend's own pass through."
        )
        raise ApiError(404, "unknown_route", cause)
    headers = upstream_headers(request, await client(request))
    body = await read_body(request)
    backend = (await gateway.services.models.find(_model(body), headers)).backend
    if (kind := request.headers.get("content-type", "")).isascii() and kind:
        headers["content-type"] = kind
    stack = AsyncExitStack()

    async def open_at(replica: Replica) -> httpx2.Response:
        url = replica.address(quote(path)).copy_with(query=request.scope["query_string"] or None)
        return await stack.enter_async_context(backend.open(replica, request.method, url, body or None, headers))

    response = await backend.failover(headers).run(open_at)

    async def relay() -> AsyncIterator[bytes]:
        async with stack:
            async for piece in response.aiter_bytes():
                yield piece

    return StreamingResponse(relay(), response.status_code, media_type=response.headers.get("content-type"))


def _model(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=_Named).model or ""
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return ""
