"""What the management routes share."""

import re
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, NamedTuple
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.routing import APIRoute
from sqlalchemy import Connection, Row
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pinfold.api.auth import admin
from pinfold.api.manage.schemas import Error
from pinfold.api.reading import read_body
from pinfold.core.errors import ApiError
from pinfold.core.json import load
from pinfold.core.pin import MAX_NAME_CHARACTERS
from pinfold.gateway.request import Caller
from pinfold.store import conversations
from pinfold.store.database import Database

# ----------------------------------------------------------------------------------------------------------------------
# What the management routes share.

MAX_BODY_BYTES = 2**20


class _CheckedRoute(APIRoute):
    """Checks the key and the limits on size and nesting before FastAPI reads a body."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def checked(request: Request) -> Response:
            request.state.caller = await admin(request)
            return await handle(await _with_checked_body(request) if self.body_field else request)

        return checked


async def _with_checked_body(request: Request) -> Request:
    """The request with its body checked as JSON, whatever its Content-Type, since `curl -d` sends another."""
    body = await read_body(request, MAX_BODY_BYTES)
    try:
        load(body)
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"The body must be JSON in UTF-8: {error}.") from None

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    MutableHeaders(scope=request.scope)["content-type"] = "application/json"
    return Request(request.scope, receive)


def management_router(tag: str) -> APIRouter:
    """A router whose every route needs an admin key, whether or not it asks who the caller is."""
    errors: dict[int | str, dict[str, Any]] = {"4XX": {"model": Error}, "503": {"model": Error}}
    return APIRouter(prefix="/api/v1", tags=[tag], route_class=_CheckedRoute, responses=errors)


class SlashesInIds:
    """Middleware that keeps `%2F` encoded until `path_id`. Decoded before routing, it would cut an id in two."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        raw = scope.get("raw_path") or b""
        if b"%" in raw and raw.startswith((b"/api/v1/", b"/ui/")):
            scope["path"] = "/".join(as_segment(unquote(part)) for part in raw.decode("latin-1").split("/"))
        await self.app(scope, receive, send)


def as_segment(name: str) -> str:
    return name.replace("%", "%25").replace("/", "%2F")


def path_id(segment: str) -> str:
    return segment.replace("%2F", "/").replace("%25", "%")


def not_found(what: str) -> ApiError:
    return ApiError(404, "not_found", f"There is no such {what}.")


def erased() -> ApiError:
    return ApiError(410, "erased", "This conversation's text has been erased.")


def find_conversation(connection: Connection, database: Database, caller: Caller, segment: str) -> Row[Any]:
    name = path_id(segment)
    if row := conversations.find(connection, database, caller.tenant, name):
        return row
    raise not_found(f"conversation: {name[:MAX_NAME_CHARACTERS]}")


def find_turn(connection: Connection, caller: Caller, turn: str) -> Row[Any]:
    if row := conversations.find_turn(connection, caller.tenant, turn):
        return row
    raise not_found("turn")


# ----------------------------------------------------------------------------------------------------------------------
# The `since` and `until` of a query.

_EPOCH = datetime.fromtimestamp(0, UTC)
_LOST_PLUS = re.compile(r"(?<=\d:\d\d) (?=\d\d:?\d\d$)|(?<=\.\d{3}) |(?<=\.\d{6}) ")  # a query reads `+` as a space
_FORM = "An ISO 8601 date or time; UTC unless it names a zone."


class Period(NamedTuple):
    """A span of time, in microseconds since the epoch."""

    since: int | None
    until: int | None


async def _period(
    since: Annotated[str | None, Query(max_length=64, description=f"From this moment on. {_FORM}")] = None,
    until: Annotated[str | None, Query(max_length=64, description=f"Before this moment. {_FORM}")] = None,
) -> Period:
    return Period(_microseconds("since", since), _microseconds("until", until))


During = Annotated[Period, Depends(_period)]


def _microseconds(name: str, written: str | None) -> int | None:
    if not written:
        return None
    try:
        moment = datetime.fromisoformat(_LOST_PLUS.sub("+", written.strip().upper()))
    except ValueError:
        cause = f"`{name}` must be an ISO 8601 date or time, such as 2026-03-01 or 2026-03-01T09:30Z, not {written!r}."
        raise ApiError(400, "invalid_request", cause, param=name) from None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)
