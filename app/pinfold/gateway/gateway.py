"""The gateway, without HTTP."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

import httpx2
from sqlalchemy import Connection

from pinfold.backends.tokens import counter
from pinfold.core.errors import ApiError, Unavailable
from pinfold.core.json import Json, load
from pinfold.core.pin import Pin
from pinfold.core.threads import compute, is_heavy
from pinfold.gateway.request import Caller, TurnRequest
from pinfold.gateway.services import Services
from pinfold.gateway.settings import Settings, SettingsError
from pinfold.gateway.turn.loop import DryRun, Turn, dry_run
from pinfold.gateway.turn.prompt import PromptEncoder
from pinfold.gateway.turn.setup import set_up
from pinfold.store import conversations, erasure, ids, pins
from pinfold.store.records import Place
from pinfold.wire.body import Body
from pinfold.wire.chat.request import ChatRequest
from pinfold.wire.outgoing import Outgoing
from pinfold.wire.registry import APIS

log = logging.getLogger(__name__)

_MOST_COUNTED_BYTES = 8_000_000  # more than any window holds, and slow to write anew for a counter
_NEAR_BODY_LIMIT = 7 / 8
# Agents that answer an overflow by compacting. Another program would just fail sooner, and Codex goes by usage.
_COMPACT_AT_OVERFLOW = ("claude-code", "opencode", "pi", "qwen-code")
_ASK_AGAIN_SECONDS = 300
_TEND_SECONDS = 2
_SWEEP_EVERY = 30  # tendings


def _gist(pin: Pin) -> str:
    return f"“{' '.join(pin.text.split()):.80}”"


@dataclass(frozen=True)
class PastTurn:
    """A completed turn, for wire formats whose clients refer to one instead of resending it."""

    conversation: str
    created_at: int
    received: bytes
    request: bytes
    """In chat form."""
    answer: Json


class GatewayCore:
    """Opens turns for the server, a run and `pinfold.Gateway` alike. Use it as an async context manager.

    `transport` stands in for the network between it and its backends.
    """

    def __init__(self, settings: Settings, transport: httpx2.AsyncBaseTransport | None = None) -> None:
        self.services = Services(settings, transport)
        self.settings, self.database = settings, self.services.database
        for name, profile in settings.profiles.items():
            if name == settings.profile or profile.weights:
                try:
                    self.services.policy(name)
                except ValueError as error:
                    raise SettingsError(f"profiles.{name}: {error}") from None

    async def apply_configured_pins(self) -> list[str]:
        """Brings the pins of this gateway's files up to date. Call it only once the gateway is sure to serve.

        Returns a line for each pin that was released, and for each old one that no file has taken over.
        """
        database, keys = self.database, self.services.file_keys

        def configure(connection: Connection) -> list[str]:
            notes = []
            for key, file in zip(keys, self.settings.pin_files, strict=True):
                path = os.fsencode(file.path).decode(errors="backslashreplace") if file.path else None
                wanted = pins.FilePins(key, path, [(pin.tenant, pin) for pin in file.pins], trusted=not file.project)
                for pin in pins.configure(connection, database, wanted):
                    notes.append(f"Released {pin.id}, which is no longer in {path or 'the settings'}: {_gist(pin)}")
            return notes

        notes = await database.write(configure) if keys else []
        others = await database.read(lambda connection: pins.configured_elsewhere(connection, keys))
        notes += [
            f"{row.id} is from an earlier version's config file, and holds until `pinfold pin release {row.id}`: "
            + _gist(pins.as_pin(row))
            for row in others
            if not row.file_key
        ]
        for note in notes:
            log.warning(note)
        if files := sorted({row.file for row in others if row.file}):
            log.info(f"This gateway does not read {', '.join(files)}, so the pins from there do not apply.")
        return notes

    async def __aenter__(self) -> Self:
        self.services.spawn(self._tend(await self.database.read(erasure.count)))
        for backend in self.services.models.backends:
            if len(backend.replicas) > 1:
                self.services.spawn(self.services.watch_replicas(backend))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.services.close()

    async def parse(self, raw: bytes) -> ChatRequest:
        return await self.parse_body(await compute(is_heavy(scanned=len(raw)), self.services.parser.split, raw))

    async def parse_body(self, body: Body) -> ChatRequest:
        parser, heavy_with = self.services.parser, partial(is_heavy, scanned=len(body.raw), messages=len(body.items))
        heavy = heavy_with() or heavy_with(analysed=parser.unseen_bytes(body))
        return await compute(heavy, parser.request, body)

    async def count_tokens(self, request: TurnRequest) -> int:
        """The size of a request as it stands: by the backend's own counter, or else by estimate."""
        chat = request.chat
        model = await self.services.models.find(chat.model, request.headers, request.wire)
        estimate = round(chat.tokens * model.scale)
        if len(chat.body.raw) > _MOST_COUNTED_BYTES:
            return estimate
        client_api = APIS[request.wire]
        outgoing = Outgoing(chat.body, chat.body, request.original, client_api, has_late_system=chat.has_late_system)
        sender = PromptEncoder(model, request.caller.tenant)
        encoded = await compute(
            is_heavy(decoded=len(chat.body.raw), messages=len(chat.history)), sender.encode, outgoing
        )
        return await model.count(encoded, request.headers) or estimate

    async def open(self, request: TurnRequest) -> Turn:
        """Sets a turn up, for the caller to run."""
        began = time.monotonic()
        setup = await set_up(self.services, request)
        if request.sender.client in _COMPACT_AT_OVERFLOW and setup.inputs.applies and setup.base.place:
            asked = setup.cache.asked_to_compact
            if self.should_compact(request) and (asked is None or began - asked > _ASK_AGAIN_SECONDS):
                setup.cache.asked_to_compact = began
                cause = (
                    f"The history is near pinfold's limit of {self.settings.max_body_mb:g} MB for a request, which is "
                    "its maximum context length (context_length_exceeded). Compact it now, or send it again to go on."
                )
                raise ApiError(400, "context_length_exceeded", cause)
        return Turn(self.services, setup, began)

    def should_compact(self, request: TurnRequest) -> bool:
        """Whether the client must shorten its history now, since past the body limit it could not ask for a summary."""
        size = sum(map(len, request.received)) if request.received else len(request.chat.body.raw)
        return request.sender.purpose != "summary" and size > self.settings.max_body_mb * 2**20 * _NEAR_BODY_LIMIT

    async def dry_run(self, request: TurnRequest) -> DryRun:
        return await dry_run(await set_up(self.services, request, dry=True))

    async def past_turn(self, caller: Caller, user: str | None, turn: str) -> PastTurn | None:
        """None unless it completed, is not erased, and is the caller's to see."""

        def read(connection: Connection) -> PastTurn | None:
            row, named = conversations.find_turn(connection, caller.tenant, turn), caller.user or user
            if not row or not row.vault or row.answered is None or (named and row.user and row.user != named.encode()):
                return None
            snapshot = self.services.records.load(connection, Place(turn, row.answered)).snapshot
            bodies = b"".join(snapshot.received), b"".join(snapshot.request)
            return PastTurn(row.name.decode(), row.created_at // 10**6, *bodies, load(snapshot.answer[0]))

        return await self.database.read(read)

    async def after_erasure(self) -> None:
        self.services.caches.forget()
        await self.database.read(erasure.scrub)

    async def _tend(self, erasures: int) -> None:
        """Applies the retention period, and empties the caches when any gateway on this database has erased text."""
        for tending in range(2**62):
            with suppress(Unavailable):
                if self.settings.retention_days and tending % _SWEEP_EVERY == 0:
                    await self._sweep(ids.now() - int(self.settings.retention_days * 86_400e6))
                if (count := await self.database.read(erasure.count)) != erasures:
                    erasures = count
                    await self.after_erasure()
            await asyncio.sleep(_TEND_SECONDS)
            counter().start()

    async def _sweep(self, moment: int) -> None:
        def erase_some(connection: Connection) -> int:
            idle = erasure.idle_since(connection, moment, limit=10)
            for scope in idle:
                erasure.erase_conversation(connection, scope, "retention", "idle for longer than the retention period")
            return len(idle)

        while await self.database.write(erase_some):
            pass
