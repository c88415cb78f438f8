"""What the gateway learns of a served model: its server's kind, its window and how it counts. All of it can change."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import quote

from cachetools import TTLCache
from msgspec.structs import replace

from pinfold.backends.catalogue import listed_output_cap, listed_window, tabled_window
from pinfold.backends.dialects import CountPrompt, Listing, by_address, detect, objects_in
from pinfold.backends.server import Backend, Headers
from pinfold.backends.upstream import Upstream
from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.json import Json
from pinfold.core.snapshot import LEAST_TELLING, USUAL_SCALE
from pinfold.wire.api import Api
from pinfold.wire.outgoing import Encoded, Habits

FRESH_SECONDS = 30  # a backend may come back with another window
_HOSTED_FRESH_SECONDS = 3600
_DISTRUST_SECONDS = 600
_SCALE_RANGE = 0.5, 4
_SCALE_STEP = 0.3
_HABIT_SECONDS = 3600  # then one refusal teaches them again, unless the backend has changed

_CountRequest = Callable[[Encoded, Headers], Awaitable[int | None]]


class Model:
    """One model on one backend, through one of its APIs."""

    def __init__(self, name: str, backend: Backend, api: Api) -> None:
        self.name, self.backend, self.api = name, backend, api
        self.upstream = Upstream(backend, api)
        self.dialect = by_address(backend.url)
        self.scale = USUAL_SCALE
        self._detected = False
        self._reported_window: int | None = None
        self._fresh_until = 0.0
        self._doubts_setting = False
        self._without_tools: TTLCache[str, bool] = TTLCache(10_000, _DISTRUST_SECONDS)
        self._habits: TTLCache[str, Habits] = TTLCache(10_000, _HABIT_SECONDS)
        self._output_cap: int | None = None
        self._counter: _CountRequest | None = None
        """The one that has worked."""
        self._count_again_at = 0.0

    def parses_tools(self, tenant: str) -> bool:
        return tenant not in self._without_tools

    def distrust_tools(self, tenant: str) -> None:
        """For a while, and for one tenant: the backend may be given a parser, and a user can provoke an odd reply."""
        self._without_tools[tenant] = True

    def habits(self, tenant: str) -> Habits:
        if learnt := self._habits.get(tenant):
            return learnt
        return replace(self.dialect.habits, output_cap=self._output_cap) if self._output_cap else self.dialect.habits

    def learn_habits(self, tenant: str, habits: Habits) -> None:
        """For one tenant, whose key may reach another kind of account. Void thinking is a matter of one branch."""
        self._habits[tenant] = replace(habits, drops_void_thinking=False, thinks=True, void_through="")

    def learn_scale(self, counted: int, reported: int) -> None:
        if counted >= LEAST_TELLING:
            least, most = _SCALE_RANGE
            self.scale += (min(max(reported / counted, least), most) - self.scale) * _SCALE_STEP

    async def window(self, headers: Headers) -> int:
        """The smaller of the setting and what the backend reports."""
        if time.monotonic() >= self._fresh_until:
            await self._refresh(headers)
        window = min(filter(None, [self.backend.window, self._reported_window]), default=None)
        if not window:
            fix = "Set it with --window, PINFOLD_WINDOW, or `window` in pinfold.toml or pinfold.Gateway."
            raise ApiError(400, "window_unknown", f"The backend does not report this model's context window. {fix}")
        return window

    async def recheck_window(self, headers: Headers) -> int | None:
        """Asks again after a refusal. From then on the backend is asked even if there is a setting."""
        self._doubts_setting = True
        with suppress(ApiError):
            await self._refresh(headers)
        return self._reported_window

    async def _refresh(self, headers: Headers) -> None:
        if self.backend.window:
            with suppress(ApiError):  # with a setting, a backend need not answer any route but its model's
                await self._check_setting(headers)
        else:
            self._reported_window = await self.reported_window(headers) or await self.tabled_window()
        if self.backend.window or self._reported_window:
            seconds = _HOSTED_FRESH_SECONDS if self.dialect.hosts else FRESH_SECONDS
            self._fresh_until = time.monotonic() + seconds if self._detected else 0
        else:
            self._detected = False  # another kind of server may take the address

    async def _check_setting(self, headers: Headers) -> None:
        """A setting that is too large shows in a refusal, except on a server that cuts the prompt instead."""
        if not self._detected:
            await self._detect(await self._listing_if_allowed(headers), headers)
        if self._doubts_setting or self.dialect.cuts_silently:
            self._reported_window = await self.reported_window(headers)

    async def _detect(self, listing: Listing, headers: Headers) -> None:
        self.dialect, self._detected = await detect(self.backend, listing, headers), True

    async def listed(self, headers: Headers) -> dict[str, Json]:
        entries = objects_in((await self.backend.probe(self.api.models_path, headers)).get("data"))
        return {str(entry.get("id")): entry for entry in entries}

    async def _listing(self, headers: Headers) -> Listing:
        entries = await self.listed(headers)
        # llama.cpp serves its one model under any name.
        only = next(iter(entries.values())) if len(entries) == 1 or (entries and not self.name) else {}
        by_plain_name = {plain_name(name): entry for name, entry in entries.items()}
        entry = entries.get(self.name) or by_plain_name.get(plain_name(self.name)) or only
        if not entry and self.api.resolves_aliases:
            entry = await self.backend.probe(f"/v1/models/{quote(self.name, safe='')}", headers)
        self._output_cap = listed_output_cap(entry)
        return Listing(self.name, entry, entries)

    async def _listing_if_allowed(self, headers: Headers) -> Listing:
        try:
            return await self._listing(headers)
        except UpstreamError:
            return Listing(self.name, {}, {})

    async def reported_window(self, headers: Headers) -> int | None:
        # A hosted service's key may be one that can generate but not list.
        listing = await (self._listing_if_allowed if self.dialect.hosts else self._listing)(headers)
        if not self._detected:
            await self._detect(listing, headers)
        read = self.dialect.read_window
        window = await read(self.backend, listing, headers) if read else listed_window(listing.entry)
        if not window and read:
            self._detected = bool(self.backend.window)  # another kind of server may have taken the address
            if self.dialect.lists_all_models and listing.entries and not listing.entry:
                cause = f"The backend serves only: {', '.join(listing.entries)}."
                raise ApiError(404, "model_not_found", cause, param="model")
        return window

    async def tabled_window(self) -> int | None:
        return None if self.dialect.read_window else await asyncio.to_thread(tabled_window, self.backend.url, self.name)

    @property
    def may_count(self) -> bool:
        """False where no counter is worth trying just now."""
        has_counter = self.dialect.has_counting_route if self.api.counting_path else self.dialect.counters
        return bool(has_counter) and time.monotonic() >= self._count_again_at

    async def count(self, encoded: Encoded, headers: Headers) -> int | None:
        """The backend's own count of a request, if it can give one. A failure here never fails a request."""
        if not self.may_count:
            return None
        for counter in [self._counter] if self._counter else self._counters():
            with suppress(ApiError):
                if tokens := await counter(encoded, headers):
                    self._counter = counter
                    return tokens
        # A counter that has worked before may have refused this one body, so it gets another chance.
        self._count_again_at = 0 if self._counter else time.monotonic() + FRESH_SECONDS
        self._counter = None
        return None

    def _counters(self) -> list[_CountRequest]:
        def of_dialect(count: CountPrompt) -> _CountRequest:
            return lambda encoded, headers: count(self.backend, encoded.body.raw, headers)

        return [self.upstream.count] if self.api.counting_path else list(map(of_dialect, self.dialect.counters))


def plain_name(name: str) -> str:
    """Gemini lists its models under a prefix, and Ollama ignores letter case and its default tag."""
    return name.lower().removeprefix("models/").removesuffix(":latest")
