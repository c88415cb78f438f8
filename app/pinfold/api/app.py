"""Builds the web application, with its probes and metrics."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pinfold import __version__
from pinfold.api import inspector
from pinfold.api.auth import gateway_of
from pinfold.api.manage import audit, log, pins, report, search
from pinfold.api.manage.base import SlashesInIds
from pinfold.api.proxy import formats, messages, passthrough, responses
from pinfold.api.proxy.identity import RunInPath
from pinfold.api.proxy.replying import error_response
from pinfold.core.errors import ApiError, Unavailable
from pinfold.gateway.admin_key import admin_key, proof
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.turn.loop import as_api_error
from pinfold.store.records import Damaged, Erased
from pinfold.wire.body import CompactionRefused

logger = logging.getLogger(__name__)

# ----------------------------------------------------------------------------------------------------------------------
# Probes and metrics. They need no key, and hold nothing of any tenant's.

health_router = APIRouter(include_in_schema=False)


@health_router.get("/healthz")
async def healthz(request: Request, challenge: Annotated[str, Query(max_length=64)] = "") -> dict[str, str]:
    """A command sends a challenge before it sends the admin key, since any account can listen at the usual port."""
    if not challenge:
        return {"status": "ok"}
    gateway = gateway_of(request)
    facts = {"port": request.scope["server"][1], "database": gateway.database.url}  # the port, against a relay
    return {"status": "ok"} | {
        name: proof(admin_key(gateway.settings), challenge, fact) for name, fact in facts.items()
    }


@health_router.get("/readyz")
async def readyz(request: Request) -> dict[str, str]:
    """Ready means that turns can be logged. A backend that is down is down for every replica, so it does not count."""
    await gateway_of(request).database.check_writable()
    return {"status": "ready"}


@health_router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(gateway_of(request).services.metrics.text(), media_type=CONTENT_TYPE_LATEST)


# ----------------------------------------------------------------------------------------------------------------------
# Builds the web application.

_ROUTERS = (
    *(formats.router, messages.router, responses.router, passthrough.router, health_router),
    *(pins.router, log.router, search.router, report.runs_router, report.router, audit.router, log.undo_router),
    *(pins.holds_router, log.memories_router, log.erasure_router, audit.dry_run_router, inspector.router),
)


# Given OTEL_* variables, FastAPI would export paths and errors, which hold ids and text.
_NO_TELEMETRY: Any = dict.fromkeys(("auto_configure", "tracing", "metrics", "logs"), False)


def create_app(gateway: GatewayCore) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with gateway:
            yield

    # FastAPI's own documentation pages load their scripts from other hosts.
    app = FastAPI(
        title="pinfold", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None, telemetry=_NO_TELEMETRY
    )
    app.state.gateway = gateway
    app.add_middleware(SlashesInIds)
    app.add_middleware(RunInPath)
    app.add_middleware(_LeaveStalledClients)
    for router in _ROUTERS:
        app.include_router(router)
    app.add_route("/", lambda _: RedirectResponse("/ui/"), include_in_schema=False)
    for kind in (ApiError, Unavailable, Damaged, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


class _LeaveStalledClients:
    """Cancels a request whose client has stopped reading, as if it had left, and so frees its upstream call."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        patience = asyncio.timeout(None)
        sender = _WatchedSender(send, patience, scope["app"].state.gateway.settings.upstream_timeout)
        try:
            async with patience:
                await self._app(scope, receive, sender.send)
        except TimeoutError:
            if not patience.expired():
                raise
        finally:
            sender.timer.cancel()


class _WatchedSender:
    """Ends `patience` once a send has lasted `seconds`. It has one timer, since one a chunk would slow a stream."""

    def __init__(self, send: Send, patience: asyncio.Timeout, seconds: float) -> None:
        self._send, self._patience, self._seconds = send, patience, seconds
        self._sending_since = math.inf
        self._check()

    async def send(self, message: Message) -> None:
        self._sending_since = min(self._sending_since, time.monotonic())  # a keep-alive may join a stuck send
        try:
            await self._send(message)
        finally:
            self._sending_since = math.inf

    def _check(self) -> None:
        left = self._seconds - max(time.monotonic() - self._sending_since, 0)
        if left > 0:
            self.timer = asyncio.get_running_loop().call_later(left, self._check)
        else:
            self._patience.reschedule(0)


async def _answer_error(request: Request, error: Exception) -> Response:
    headers = {}
    match error:
        case HTTPException(status_code=404):
            try:
                return await passthrough.forward(request)
            except (ApiError, Unavailable) as refusal:
                error = refusal
        case HTTPException():
            headers = dict(error.headers or {})
            error = ApiError(error.status_code, HTTPStatus(error.status_code).name.lower(), f"{error.detail}.")
        case RequestValidationError():
            fault = error.errors()[0]
            param = ".".join(str(part) for part in fault["loc"] if part not in ("body", "query", "path")) or "body"
            cause = fault["msg"].removeprefix("Value error, ")
            error = ApiError(400, "invalid_request", f"`{param}` is invalid: {cause}.", param=param)
        case CompactionRefused():  # it comes before there is a turn to log it in
            logger.warning("A provider's own compaction was refused.", extra={"facts": {"field": error.param}})
        case Erased():
            error = ApiError(410, "conversation_erased", "The conversation was erased during this request.")
        case Damaged():
            error = ApiError(500, "log_damaged", f"The log is damaged: {error}.")
    response = error_response(as_api_error(error), formats.format_at(request.scope["path"]))
    response.headers.update(headers)
    return response
