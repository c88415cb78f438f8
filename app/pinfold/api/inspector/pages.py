"""What every page shares: its checks, its headers, its templates and its errors."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import parse_qsl, urlsplit

from fastapi import APIRouter, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute

from pinfold.api.auth import check_origin, gateway_of
from pinfold.api.inspector import sign_in
from pinfold.api.inspector.display import words
from pinfold.api.manage.base import MAX_BODY_BYTES, not_found
from pinfold.api.reading import read_body
from pinfold.core.errors import ApiError, Unavailable
from pinfold.core.pin import KINDS, MAX_PIN_CHARACTERS
from pinfold.gateway.request import Caller
from pinfold.gateway.turn.loop import as_api_error
from pinfold.store.records import Damaged

if TYPE_CHECKING:
    from jinja2 import Environment

Text = Annotated[str, Query(max_length=2000)]
Count = Annotated[int, Query(ge=0, le=2**62)]

_HERE = Path(__file__).parent
_STATIC = {
    "style.css": "text/css",
    "icon.svg": "image/svg+xml",
    **dict.fromkeys(("inspector.js", "documents.js", "live.js", "pin_form.js"), "text/javascript"),
}
_MOST_FIELDS = 50
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",  # with none at all, browsers would hide the Origin of our own forms
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",  # a browser's cache would outlive erasure
}


@cache
def _templates() -> "Environment":
    import jinja2  # only the inspector needs it, and start-up should stay short

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=words.visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(words.FILTERS)
    environment.globals.update(KINDS=KINDS, MAX_PIN_CHARACTERS=MAX_PIN_CHARACTERS, new_token=secrets.token_hex)
    return environment


async def page(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    def render() -> str:
        here = request.scope["raw_path"].decode("latin-1") + (f"?{request.url.query}" if request.url.query else "")
        caller = getattr(request.state, "caller", None)
        settings = gateway_of(request).settings
        idle_profile = settings.profile if settings.profiles[settings.profile].mode != "apply" else None
        shared = {
            "caller": caller,
            "tenant": caller.tenant if caller else "",
            "here": here,
            "idle_profile": idle_profile,
        }
        return _templates().get_template(f"{template}.html").render(**shared, **values)

    return HTMLResponse(await asyncio.to_thread(render), status)


async def read_form(request: Request, limit: int = MAX_BODY_BYTES) -> dict[str, str]:
    """Browsers send a text area's line breaks as CRLF, which is not what was typed."""
    body = (await read_body(request, limit)).decode(errors="replace")
    try:
        fields = await asyncio.to_thread(parse_qsl, body, max_num_fields=_MOST_FIELDS)
    except ValueError:
        raise ApiError(400, "invalid_request", f"A form has at most {_MOST_FIELDS} fields.") from None
    return {name: value.replace("\r\n", "\n") for name, value in fields}


def check_tenant(form: dict[str, str], caller: Caller) -> None:
    """A browser's tabs share one sign-in, so it can change while a form is open."""
    if (opened := form.get("tenant", caller.tenant)) != caller.tenant:
        cause = (
            f"This form was opened under the tenant “{opened[:100]}”, but you are now signed in to “{caller.tenant}”."
        )
        raise ApiError(409, "other_tenant", f"{cause} Nothing was changed.")


def go_to(path: str | None) -> Response:
    """Only within the inspector, since forms choose the place."""
    return RedirectResponse(path if path and path.startswith("/ui/") else "/ui/", 303)


def _referrer(request: Request) -> str:
    """The page that a form was on."""
    with suppress(ValueError):
        return urlsplit(request.headers.get("referer", "/ui/"))._replace(scheme="", netloc="").geturl()
    return "/ui/"


async def _error_page(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        error = ApiError(400, "invalid_request", f"“{fault['loc'][-1]}” is invalid: {fault['msg']}.")
    elif isinstance(error, Damaged):
        error = ApiError(500, "log_damaged", f"The log is damaged: {error}. The conversation's audit says more.")
    refusal = as_api_error(error)
    if refusal.status == 401:
        problem, back = (refusal.message, sign_in.place(request)) if refusal.code == "link_expired" else (None, None)
        if request.method != "GET":
            problem, back = (
                "Your sign-in has expired, so that was not done. Sign in, and do it again.",
                _referrer(request),
            )
        return await page(request, "sign_in", 401, problem=problem, back=back)
    return await page(request, "error", refusal.status, error=refusal)


class OpenRoute(APIRoute):
    """Needs no key. Every other page is a `Route`."""

    async def check(self, request: Request) -> None:
        check_origin(request)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def checked(request: Request) -> Response:
            try:
                if not (response := await sign_in.follow_link(request)):
                    await self.check(request)
                    response = await handle(request)
            except (ApiError, Damaged, Unavailable, RequestValidationError) as error:
                response = await _error_page(request, error)
            response.headers.update(_HEADERS)
            return response

        return checked


class Route(OpenRoute):
    async def check(self, request: Request) -> None:
        check_origin(request)
        request.state.caller = await sign_in.signed_in(request)


router = APIRouter(route_class=OpenRoute)


@router.get("/static/{name}")
async def static_file(name: str) -> Response:
    if name not in _STATIC:
        raise not_found("file")
    return FileResponse(_HERE / "static" / name, media_type=_STATIC[name])


@router.get("/{_:path}")
async def unknown_page() -> Response:
    raise not_found("page")
