"""Plays an episode against a real backend, and records every model call."""

import asyncio
import hashlib
import os
import time
import zlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import httpx2

from pinfold.backends import refusals
from pinfold.backends.tokens import counter
from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.events import Event
from pinfold.core.json import Json, dump, load
from pinfold.core.message import Call
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.request import TurnRequest
from pinfold.gateway.settings import DEFAULT_TENANT, Settings
from pinfold.lab.offline.replay import BASELINES
from pinfold.lab.tasks.episode import Episode, Grade, say
from pinfold.store import events
from pinfold.wire.chat.reply import TEXT_FIELDS, Reply

# ----------------------------------------------------------------------------------------------------------------------
# Sits between a gateway and its backend, to record every model call and to play recorded ones again.

_REMEMBERED = 4  # prompts that the modelled prefix cache holds, so that a side call does not evict the conversation


@dataclass(frozen=True)
class Exchange:
    sent: bytes
    """The request's body, before the tap adds its own fields."""
    status: int
    received: bytes

    @cached_property
    def request(self) -> Json:
        return dict(load(self.sent))

    @cached_property
    def reply(self) -> Reply:
        return Reply.read(self.received)

    @property
    def side(self) -> bool:
        """Whether it is a side call. The lab's requests all carry a seed, which the gateway leaves out of those."""
        return "seed" not in self.request

    @property
    def prompt(self) -> str:
        return dump([self.request.get("tools"), self.request["messages"]]).decode(errors="replace")

    @cached_property
    def prompt_tokens(self) -> int:
        return self.reply.usage("prompt_tokens") or counter()(self.prompt)

    @property
    def reply_tokens(self) -> int:
        return self.reply.usage("completion_tokens") or counter()(self.reply.text)


class Tap(httpx2.AsyncBaseTransport):
    """Records model calls. It answers those in `past` as before, which lets a run branch off at any round."""

    def __init__(
        self, network: httpx2.AsyncBaseTransport, seed: str, fields: Json, past: Sequence[Exchange] = ()
    ) -> None:
        self._network, self._seed, self._fields, self._past = network, seed, fields, list(past)
        self.exchanges: list[Exchange] = []

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if not request.url.path.endswith("/chat/completions"):
            return await self._network.handle_async_request(request)
        if exchange := next((past for past in self._past if past.sent == request.content), None):
            self._past.remove(exchange)
        else:
            exchange = await self._sample(request)
        self.exchanges.append(exchange)
        return httpx2.Response(exchange.status, content=exchange.received)

    async def _sample(self, request: httpx2.Request) -> Exchange:
        """Sends a call to the backend, with a seed of its own."""
        seed = zlib.crc32(f"{self._seed} {len(self.exchanges)}".encode()) >> 1
        body = dump({**self._fields, **load(request.content), "seed": seed})
        headers = {name: value for name, value in request.headers.items() if name != "content-length"}
        response = await self._network.handle_async_request(
            httpx2.Request("POST", request.url, content=body, headers=headers, extensions=request.extensions)
        )
        try:
            return Exchange(request.content, response.status_code, await response.aread())
        finally:
            await response.aclose()


def answered(exchanges: Sequence[Exchange]) -> list[Exchange]:
    return [exchange for exchange in exchanges if exchange.status == httpx2.codes.OK]


def prefill(exchanges: Sequence[Exchange]) -> int:
    """Prompt tokens that a prefix cache would miss, had it held this run's recent prompts and nothing else.

    The backend's own figure is not used: many give none, and it depends on which profile ran the episode first.
    """
    recent: list[str] = []
    missed = 0.0
    for exchange in exchanges:
        prompt = exchange.prompt
        shared = max((len(os.path.commonprefix([prompt, old])) for old in recent), default=0)  # noqa: RUF071
        missed += exchange.prompt_tokens * (1 - shared / len(prompt))
        recent = [prompt, *recent][:_REMEMBERED]
    return round(missed)


# ----------------------------------------------------------------------------------------------------------------------
# Plays an episode against a real backend, through a gateway of its own.

T = TypeVar("T")

MAX_TOKENS = 1024
_RETRIES = 4
_SCALE_STEP = 1.15  # a baseline's first guess at the model's tokens for each of ours, and its rise after an overflow
_SCALE_MARGIN = 1.02  # once the backend has reported a size
_OUTAGES = (401, 403, 404, 408, 429, 502, 503, 504)


@dataclass(frozen=True)
class Bench:
    """The model under test, and what every request to it carries."""

    settings: Settings
    network: httpx2.AsyncBaseTransport
    model: str = ""
    window: int = 0
    max_tokens: int = 0
    tools: bool = True
    extra: Json = field(default_factory=dict)

    @asynccontextmanager
    async def gateway(self, transport: httpx2.AsyncBaseTransport) -> AsyncIterator[GatewayCore]:
        """A gateway with an empty log, so that no episode learns from another and the user's log is left alone."""
        with TemporaryDirectory() as folder:
            own = {"database": f"sqlite:///{Path(folder, 'log.db')}", "allowed_profiles": list(self.settings.profiles)}
            async with GatewayCore(self.settings.model_copy(update=own), transport) as gateway:
                await gateway.apply_configured_pins()
                yield gateway

    async def ready(self) -> "Bench":
        """A copy with the model, the window and the reply's limit filled in, by asking the backend."""
        async with self.gateway(self.network) as gateway:
            models, name = gateway.services.models, self.model
            if not name:
                served = [str(entry.get("id")) for entry in (await models.listing({})).get("data") or []]
                if len(served) != 1:
                    raise ValueError(f"Choose a --model. The backend serves: {', '.join(served) or 'none'}.")
                name = served[0]
            model = await models.find(name, {})
            if not model.api.is_stored_form:
                raise ValueError(f'Tasks need a backend whose API is "chat", and that of {name} is set otherwise.')
            window = await model.window({})
        if self.max_tokens > window // 2:
            raise ValueError(f"--max-tokens must leave half of the window of {window} for the prompt.")
        return replace(self, model=name, window=window, max_tokens=self.max_tokens or min(MAX_TOKENS, window // 8))

    def fingerprint(self, profile: str, *more: object) -> str:
        """A digest of every setting that results depend on, so that a file is never resumed under others."""
        chosen = self.settings.profiles.get(profile)
        settings = (chosen.model_dump_json(exclude_defaults=True) if chosen else profile, self.settings.configured_pins)
        facts = (self.model, self.window, self.max_tokens, self.tools, self.extra, *settings, *more)
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Outcome:
    grade: Grade
    error: str | None
    exchanges: Sequence[Exchange]
    events: Sequence[Event]
    seconds: float


async def play(
    bench: Bench, episode: Episode, profile: str, seed: str, fields: Json | None = None, past: Sequence[Exchange] = ()
) -> Outcome:
    """Plays one episode through a profile or a baseline, and grades it.

    `fields` go in every model call, and the calls in `past` are answered as they were then.
    What the model or the profile gets wrong ends the episode with an error. An outage is raised, as it is no result.
    """
    tap = Tap(bench.network, seed, {**(fields or {}), **bench.extra}, past)
    async with bench.gateway(tap) as gateway:
        client = (_Baseline if profile in BASELINES else _Client)(gateway, bench, episode, profile)
        began, error, last = time.monotonic(), None, {}
        try:
            last = await client.converse()
        except ApiError as fault:
            _raise_unless_a_result(fault, tap)
            error = fault.message
        seconds = time.monotonic() - began
        rows = await gateway.database.read(lambda connection: events.page(connection, DEFAULT_TENANT))
    log = [Event(row.type, row.actor, row.reason, data=row.data) for row in rows]
    return Outcome(episode.grade(last), error, tap.exchanges, log, seconds)


def _raise_unless_a_result(fault: ApiError, tap: Tap) -> None:
    upstream = isinstance(fault, UpstreamError)
    if isinstance(fault, UpstreamError) and refusals.refuses_tools(fault):
        raise ValueError(f"The backend refuses tools. Turn its tool parser on, or give --no-tools. {fault}") from fault
    too_long = isinstance(fault, UpstreamError) and refusals.overflow(fault)
    misconfigured = upstream and fault.status < 500 and not too_long and not answered(tap.exchanges)
    if misconfigured or fault.status in _OUTAGES:
        raise fault


class _Client:
    """A stateless chat client: it resends the whole history, with the model's own replies in it."""

    def __init__(self, gateway: GatewayCore, bench: Bench, episode: Episode, profile: str) -> None:
        self.gateway, self.bench, self.episode, self.profile = gateway, bench, episode, profile

    async def converse(self) -> Json:
        history: list[Json] = []
        for turn in self.episode.turns:
            history += turn
            reply = await self.send(history)
            history += _resent(reply)
        return reply.message

    def body(self, messages: Sequence[Json]) -> bytes:
        bench = self.bench
        tools = {"tools": self.episode.tools} if bench.tools else {}
        own = {"model": bench.model, "messages": messages, **tools, "max_tokens": bench.max_tokens, "seed": 0}
        return dump({**bench.extra, **own})

    async def send(self, messages: Sequence[Json]) -> Reply:
        ask = TurnRequest(await self.gateway.parse(self.body(messages)), conversation="episode", profile=self.profile)
        return await (await self.gateway.open(ask)).complete()


class _Baseline(_Client):
    """Trims its own history, and has the gateway only forward it."""

    def __init__(self, gateway: GatewayCore, bench: Bench, episode: Episode, profile: str) -> None:
        super().__init__(gateway, bench, episode, "off")
        self.method = BASELINES[profile](gateway.services.parser)
        self.scale = _SCALE_STEP

    async def send(self, messages: Sequence[Json]) -> Reply:
        request, retries = await self.gateway.parse(self.body(messages)), _RETRIES
        while True:
            budget = int((self.bench.window - self.bench.max_tokens) / self.scale) - request.frame_tokens
            kept = self.method(request.history, budget)
            try:
                reply = await super().send([load(message.raw) for message in (*request.system, *kept)])
            except UpstreamError as error:
                if not retries or not refusals.overflow(error):
                    raise
                self.scale, retries = self.scale * _SCALE_STEP, retries - 1
                continue
            if reported := reply.usage("prompt_tokens"):
                self.scale = _SCALE_MARGIN * reported / (request.frame_tokens + sum(message.tokens for message in kept))
            return reply


def _resent(reply: Reply) -> list[Json]:
    """A reply as the client resends it. A call gets a filler result, and a reply to that for strict templates."""
    message = {**say("assistant", ""), **{name: reply.message[name] for name in TEXT_FIELDS if reply.message.get(name)}}
    if not reply.calls:
        return [message]
    results = [{**say("tool", "Not needed yet."), "tool_call_id": call.id} for call in reply.calls]
    return [{**message, "tool_calls": list(map(_resent_call, reply.calls))}, *results, say("assistant", "OK")]


def _resent_call(call: Call) -> Json:
    """A call as the client resends it, without arguments that were cut off, which llama.cpp would refuse."""
    try:
        arguments = call.arguments if isinstance(load(call.arguments.encode()), dict) else "{}"
    except ValueError:
        arguments = "{}"
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


async def in_order(jobs: Iterable[Coroutine[Any, Any, T]], at_once: int, take: Callable[[T], None]) -> None:
    """Runs several jobs at a time but hands results over in order, so that a file does not depend on timing."""
    running: deque[asyncio.Task[T]] = deque()
    try:
        for job in jobs:
            running.append(asyncio.create_task(job))
            if len(running) == at_once:
                take(await running.popleft())
        while running:
            take(await running.popleft())
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
