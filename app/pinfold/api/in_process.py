"""pinfold inside a Python program: `pinfold.Gateway`, and the transports of the HTTP clients that it gives out.

The server's own routes answer each call, on an event loop in a thread of the gateway's. So one gateway serves any
number of the host's threads and loops, and never runs on one of them.
"""

import asyncio
import math
import os
import queue
import re
import secrets
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any, Generic, NamedTuple, Self, TypeVar
from urllib.parse import quote, unquote

import httpx2
from cachetools import TTLCache
from sqlalchemy import Connection, Row
from starlette.types import Message

from pinfold.api.app import create_app
from pinfold.api.auth import KNOWN_CALLER
from pinfold.api.manage import pins as pin_routes
from pinfold.api.manage.schemas import Pin
from pinfold.api.reading import RELAYED
from pinfold.backends.server import trusted_certificates, web_proxy
from pinfold.core.errors import ApiError, Unavailable
from pinfold.core.pin import Kind, PinSpec, Placement
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.holds import HoldInfo as Hold
from pinfold.gateway.holds import Holds
from pinfold.gateway.request import Caller
from pinfold.gateway.settings import SettingsError, program_settings
from pinfold.store.pins import FilePins, Registry

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

__all__ = ["Gateway", "Hold", "Pin"]

T = TypeVar("T")

_SDK_TIMEOUT = httpx2.Timeout(600, connect=5)

# ----------------------------------------------------------------------------------------------------------------------
# The public class.


class Gateway:
    """A pinfold gateway inside this program, with no server and no open port.

        with pinfold.Gateway(pins=[{"kind": "policy", "text": "Never delete mail."}]) as gateway:
            client = OpenAI(http_client=gateway.http_client())

    It takes the settings of `pinfold.toml` as keywords, over `PINFOLD_*` variables, and reads no file. A wrong setting
    raises ValueError. Any thread may use it.
    """

    def __init__(self, **settings: Any) -> None:
        try:
            self._host = _Host(settings)
        except SettingsError as error:
            raise ValueError(str(error)) from None

    def http_client(self) -> httpx2.Client:
        """A client for an SDK's `http_client`. Closing it leaves the gateway open."""
        return httpx2.Client(transport=_SyncTransport(self._host), timeout=_SDK_TIMEOUT, follow_redirects=True)

    def async_http_client(self) -> httpx2.AsyncClient:
        """As `http_client`, for an SDK that runs on asyncio."""
        return httpx2.AsyncClient(transport=_AsyncTransport(self._host), timeout=_SDK_TIMEOUT, follow_redirects=True)

    def add_pin(
        self,
        text: str,
        *,
        kind: Kind = "policy",
        guard: Mapping[str, Any] | None = None,
        name: str | None = None,
        user: str | None = None,
        conversation: str | None = None,
        project: str | None = None,
        placement: Placement = "system",
        expires_at: datetime | None = None,
    ) -> Pin:
        """Pins a text in this gateway's prompts until it closes. The same `name` again makes a new version.

        Raises ValueError for a pin or a guard that would not work.
        """
        fields = {"kind": kind, "text": text, "guard": None if guard is None else dict(guard), "name": name}
        scope = {"user": user, "conversation": conversation, "project": project, "expires_at": expires_at}
        spec = PinSpec.model_validate({**fields, **scope, "placement": placement})
        return self._host.run(self._host.pins.add(spec))

    def pins(self, *, conversation: str | None = None, user: str | None = None) -> list[Pin]:
        """The registry pins that this gateway sends, oldest first. A conversation's list has its typed rules too."""
        return self._host.run(self._host.pins.listed(conversation, user))

    def release_pin(self, pin_id: str) -> Pin:
        """Ends a pin. Raises LookupError if there is none, and ValueError if a file or another gateway set it."""
        return self._host.run(self._host.pins.release(pin_id))

    def holds(self, *, conversation: str | None = None) -> list[Hold]:
        """The replies whose calls wait for a person, oldest first: in this gateway's conversations, or a named one."""
        return self._host.run(self._host.holds.page(conversation) if conversation else self._host.own_holds())

    def approve(self, hold_id: str) -> Hold:
        """Lets a held call through once: at the user's next message, or when the model makes it again.

        Raises LookupError if there is no such hold, and ValueError if it has ended.
        """
        return self._host.run(self._host.holds.approve(hold_id))

    def deny(self, hold_id: str) -> Hold:
        """Blocks a held call in its conversation. Raises as `approve` does."""
        return self._host.run(self._host.holds.deny(hold_id))

    def close(self) -> None:
        """Cancels the calls in flight, and releases this gateway's pins. A program that ends does the same."""
        self._host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)


class _OwnPins:
    """The pins that were given to one `Gateway`. They have an owner as a file's do, so no other gateway sends them."""

    def __init__(self, gateway: GatewayCore) -> None:
        self._gateway = gateway
        key = gateway.database.key("file", "", secrets.token_hex())
        self._owner = FilePins(key, f"{pin_routes.PROGRAM} {os.getpid()}", (), trusted=False)
        gateway.services.file_keys = (key,)
        self._named: dict[tuple[str | None, ...], str] = {}

    async def add(self, spec: PinSpec) -> Pin:
        name = spec.name, spec.project, spec.user, spec.conversation

        def write(registry: Registry) -> Row[Any]:
            registry.lock()
            if (namesake := registry.get(self._named.get(name, ""))) and namesake.status == "active":
                registry.change(namesake, spec)
                return pin_routes.find_pin(registry, namesake.id)
            pin = registry.create(spec, file=self._owner)
            if spec.name:
                self._named[name] = pin
            return pin_routes.find_pin(registry, pin)

        return Pin.of(await pin_routes.in_transaction(self._gateway, Caller(), write))

    async def listed(self, conversation: str | None, user: str | None) -> list[Pin]:
        def read(connection: Connection) -> list[Pin]:
            registry = Registry(connection, self._gateway.database, Caller().tenant)
            rows = registry.page(user, conversation, 0, None, () if conversation else ["registry"])
            return [Pin.of(row) for row in rows if row.file_key in (None, self._owner.key)]

        return await self._gateway.database.read(read)

    async def release(self, pin: str) -> Pin:
        def write(registry: Registry) -> Row[Any]:
            is_own = pin_routes.find_pin(registry, pin).file_key == self._owner.key
            if (row := pin_routes.find_pin(registry, pin, to_change=not is_own)).status != "released":
                registry.release(row)
            return pin_routes.find_pin(registry, pin)

        return Pin.of(await pin_routes.in_transaction(self._gateway, Caller(), write))

    async def release_all(self) -> None:
        key, reason = self._owner.key, "its program's gateway closed"
        await pin_routes.in_transaction(self._gateway, Caller(), lambda registry: registry.release_all(key, reason))


# ----------------------------------------------------------------------------------------------------------------------
# The gateway's thread.

# What the gateway answers, after any base URL. Anthropic's needs its `/v1`, as OpenAI has `/threads/ID/messages`.
_POSTED = re.compile(r"(?:/chat/completions|(?<=/v1)/messages(?:/count_tokens)?|/responses(?:/compact)?)$")
_FETCHED = re.compile(r"/responses/[^/]+$")
# These generate in forms that pinfold cannot read, so they would get no pin and no guard.
_UNGUARDED = re.compile(
    r"(?:/completions|/v1/complete|/messages/batches|/threads/(?:[^/]+/)?runs"
    r"|/model/.+/(?:invoke|converse)[\w-]*|:(?:stream)?(?:rawPredict|generateContent))$",
    re.IGNORECASE,
)


class _Route(NamedTuple):
    path: str
    """As the server has it."""
    base_url: str | None
    """Where the SDK was pointed. None if the call goes to the backends of the settings."""


Delivery = Message | httpx2.TransportError
"""What a call's reader gets next."""


class _Host:
    """A `GatewayCore` and its routes, with the thread that runs them."""

    def __init__(self, given: dict[str, Any]) -> None:
        settings = program_settings(given)
        self._follows_client = not settings.names_backend
        self._gateway = GatewayCore(settings)
        self._app = create_app(self._gateway)
        self.pins, self.holds = _OwnPins(self._gateway), Holds(self._gateway.services)
        self._conversations: TTLCache[bytes, None] = TTLCache(math.inf, settings.hold_hours * 3600)
        """Those that it has served lately, as a reply's header names them."""
        self._process, self._closed, self._lock = os.getpid(), False, threading.Lock()
        self._jobs: set[asyncio.Task[Any]] = set()
        self._loop = new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="pinfold", daemon=True)
        self._thread.start()
        _OPEN.add(self)
        try:
            self.run(self._gateway.__aenter__())
            for spec in settings.pins:
                self.run(self.pins.add(spec))
        except BaseException:
            self.close()
            raise

    def submit(self, job: Coroutine[Any, Any, T]) -> Future[T]:
        """Starts a job on the gateway's loop. Cancelling the future cancels the job."""
        if os.getpid() != self._process:
            job.close()
            raise RuntimeError("A pinfold.Gateway does not survive a fork. Make one in each process.")
        with self._lock:
            if self._closed:
                job.close()
                raise RuntimeError("This pinfold.Gateway is closed, by its `with` block or the main thread's end.")
            return asyncio.run_coroutine_threadsafe(self._tracked(job), self._loop)

    async def _tracked(self, job: Awaitable[T]) -> T:
        task = asyncio.current_task()
        assert task
        self._jobs.add(task)
        try:
            return await job
        finally:
            self._jobs.discard(task)

    def run(self, job: Coroutine[Any, Any, T]) -> T:
        """Waits for a job, and raises its refusal as one of Python's own errors."""
        try:
            return self.submit(job).result()
        except ApiError as error:
            raise (LookupError if error.status == httpx2.codes.NOT_FOUND else ValueError)(str(error)) from None

    async def own_holds(self) -> list[Hold]:
        """Leaves out those of the other programs and coding agents that share the database."""
        names = ((hold, hold.conversation) for hold in await self.holds.page())
        return [
            hold for hold, name in names if any(form.encode() in self._conversations for form in (name, quote(name)))
        ]

    def route(self, request: httpx2.Request) -> _Route | None:
        """How the gateway takes a request. None for one that is no business of its own."""
        url = request.url
        path = url.raw_path.partition(b"?")[0].decode().rstrip("/")
        pattern = {"POST": _POSTED, "GET": _FETCHED}.get(request.method)
        if pattern and (found := pattern.search(path)):
            base_url = f"{url.scheme}://{url.netloc.decode()}{path[: found.start()]}"
            return _Route(f"/v1{found[0]}", base_url if self._follows_client else None)
        return None if self._follows_client else _Route(path, None)

    def refusal(self, request: httpx2.Request) -> httpx2.Response | None:
        """The answer to a request that would pass by the gateway, if it would generate."""
        path, opened = request.url.path.rstrip("/"), self._gateway.settings.open_routes
        if request.method != "POST" or not _UNGUARDED.search(path) or any(fnmatchcase(path, glob) for glob in opened):
            return None
        cause = f"{path} would generate without pins and guards. To let it pass, name it in the setting `open_routes`."
        return httpx2.Response(400, json=ApiError(400, "unguarded_route", cause).body())

    def call(self, request: httpx2.Request, route: _Route, deliver: Callable[[Delivery], object]) -> Callable[[], None]:
        """Starts a request whose body has been read. Returns what cancels it, unless its reply is complete."""
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "http_version": "1.1",
            "method": request.method,
            "scheme": "http",
            "path": unquote(route.path),
            "raw_path": route.path.encode(),
            "query_string": request.url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
            KNOWN_CALLER: Caller(role="client"),
            RELAYED: bool(route.base_url),
        }
        unread: list[Message] = [{"type": "http.request", "body": request.content}]
        is_complete = False

        async def receive() -> Message:
            # After the body only a disconnect could come, and a caller that leaves cancels the job instead.
            return unread.pop() if unread else await self._loop.create_future()

        async def send(message: Message) -> None:
            nonlocal is_complete
            is_complete = _is_last(message)
            if conversation := dict(message.get("headers", ())).get(b"x-pinfold-conversation"):
                self._conversations[conversation] = None
            deliver(message)

        async def serve() -> None:
            if route.base_url:
                self._gateway.services.follow(route.base_url)
            await self._app(scope, receive, send)

        def ended(job: Future[None]) -> None:
            if not is_complete:
                error = httpx2.ReadError("The call was cancelled, or its pinfold.Gateway was closed.")
                error.__cause__ = None if job.cancelled() else job.exception()
                deliver(error)

        def cancel() -> None:
            if not is_complete:
                job.cancel()

        job = self.submit(serve())
        job.add_done_callback(ended)
        return cancel

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
        _OPEN.discard(self)
        try:
            asyncio.run_coroutine_threadsafe(self._wind_up(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _wind_up(self) -> None:
        for job in self._jobs:
            job.cancel()
        await asyncio.gather(*self._jobs, return_exceptions=True)
        try:
            with suppress(Unavailable):  # they bind nobody else anyway
                await self.pins.release_all()
        finally:
            await self._gateway.__aexit__()
            await self._loop.shutdown_asyncgens()


_OPEN: set[_Host] = set()


def _close_all() -> None:
    for host in list(_OPEN):
        host.close()


# `atexit` would be too late: by then Python has shut the thread pools that the database needs, from this same hook.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]


# ----------------------------------------------------------------------------------------------------------------------
# The transports. A reply reaches its reader piece by piece, through a queue of the reader's own kind.

Pool = TypeVar("Pool", httpx2.HTTPTransport, httpx2.AsyncHTTPTransport)


class _Transport(Generic[Pool]):
    def __init__(self, host: _Host, pool_type: type[Pool]) -> None:
        self._host = host
        self._pool_type: type[Pool] = pool_type
        self._pools: dict[str | None, Pool] = {}
        """For the requests that pass by the gateway, by their web proxy."""

    def _pool_for(self, request: httpx2.Request) -> Pool:
        for name in [name for name in request.headers if name.startswith("x-pinfold-")]:
            del request.headers[name]
        if (proxy := web_proxy(str(request.url))) not in self._pools:
            self._pools.setdefault(proxy, self._pool_type(verify=trusted_certificates(), proxy=proxy))
        return self._pools[proxy]


class _SyncTransport(_Transport[httpx2.HTTPTransport], httpx2.BaseTransport):
    def __init__(self, host: _Host) -> None:
        super().__init__(host, httpx2.HTTPTransport)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        if not (route := self._host.route(request)):
            return self._host.refusal(request) or self._pool_for(request).handle_request(request)
        request.read()
        reply = _SyncReply(self._host, request, route)
        head = reply.next()
        return httpx2.Response(head["status"], headers=head["headers"], stream=reply)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()


class _AsyncTransport(_Transport[httpx2.AsyncHTTPTransport], httpx2.AsyncBaseTransport):
    def __init__(self, host: _Host) -> None:
        super().__init__(host, httpx2.AsyncHTTPTransport)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if not (route := self._host.route(request)):
            return self._host.refusal(request) or await self._pool_for(request).handle_async_request(request)
        await request.aread()
        reply = _AsyncReply(self._host, request, route)
        head = await reply.next()
        return httpx2.Response(head["status"], headers=head["headers"], stream=reply)

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()


class _SyncReply(httpx2.SyncByteStream):
    def __init__(self, host: _Host, request: httpx2.Request, route: _Route) -> None:
        self._queue: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
        self._seconds = _read_timeout(request)
        self._cancel = host.call(request, route, self._queue.put)

    def next(self) -> Message:
        try:
            return _unless_error(self._queue.get(timeout=self._seconds))
        except BaseException as error:  # such as Ctrl-C, after which the backend should stop too
            self._cancel()
            raise _timed_out(self._seconds) if isinstance(error, queue.Empty) else error  # noqa: B904

    def __iter__(self) -> Iterator[bytes]:
        while not _is_last(message := self.next()):
            yield message["body"]
        yield message["body"]

    def close(self) -> None:
        self._cancel()


class _AsyncReply(httpx2.AsyncByteStream):
    def __init__(self, host: _Host, request: httpx2.Request, route: _Route) -> None:
        self._queue: asyncio.Queue[Delivery] = asyncio.Queue()
        self._seconds, self._loop = _read_timeout(request), asyncio.get_running_loop()
        self._cancel = host.call(request, route, self._deliver)

    def _deliver(self, delivery: Delivery) -> None:
        with suppress(RuntimeError):  # the reader's loop has closed
            self._loop.call_soon_threadsafe(self._queue.put_nowait, delivery)

    async def next(self) -> Message:
        try:
            async with asyncio.timeout(self._seconds):
                return _unless_error(await self._queue.get())
        except BaseException as error:
            self._cancel()
            raise _timed_out(self._seconds) if isinstance(error, TimeoutError) else error  # noqa: B904

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while not _is_last(message := await self.next()):
            yield message["body"]
        yield message["body"]

    async def aclose(self) -> None:
        self._cancel()


def _is_last(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")


def _unless_error(delivery: Delivery) -> Message:
    if isinstance(delivery, Exception):
        raise delivery
    return delivery


def _read_timeout(request: httpx2.Request) -> float | None:
    seconds: float | None = request.extensions.get("timeout", {}).get("read")
    return seconds


def _timed_out(seconds: float | None) -> httpx2.ReadTimeout:
    return httpx2.ReadTimeout(f"Nothing of the reply came for {seconds} seconds.")
