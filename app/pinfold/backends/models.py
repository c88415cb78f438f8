"""What the gateway learns of a served model: its server's kind, its window and how it counts. All of it can change."""

import time
from contextlib import suppress

from cachetools import TTLCache

from pinfold.backends.base import Upstream
from pinfold.backends.chat import ChatUpstream
from pinfold.backends.dialects import UNKNOWN, detect
from pinfold.backends.dialects.base import CountPrompt, Listing, objects_in
from pinfold.backends.server import Backend, Headers
from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.json import Json

FRESH_SECONDS = 30  # a backend may come back with another window
USUAL_SCALE = 1.15
"""A model's tokens for one of ours, until it has shown its own. It allows for a small vocabulary."""
LEAST_TELLING = 500
"""In a prompt of fewer tokens, the template's own distort the scale."""
_DISTRUST_SECONDS = 600
_SCALE_RANGE = 0.5, 4
_SCALE_STEP = 0.3


class Model:
    """One model on one backend."""

    def __init__(self, name: str, backend: Backend) -> None:
        self.name, self.backend = name, backend
        self.upstream: Upstream = ChatUpstream(backend)
        self.dialect = UNKNOWN
        self.scale = USUAL_SCALE
        self._detected = False
        self._reported_window: int | None = None
        self._fresh_until = 0.0
        self._doubts_setting = False
        self._without_tools: TTLCache[str, bool] = TTLCache(10_000, _DISTRUST_SECONDS)
        self._counter: CountPrompt | None = None
        """The one that has worked."""
        self._count_again_at = 0.0

    def parses_tools(self, tenant: str) -> bool:
        return tenant not in self._without_tools

    def distrust_tools(self, tenant: str) -> None:
        """For a while, and for one tenant: the backend may be given a parser, and a user can provoke an odd reply."""
        self._without_tools[tenant] = True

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
            fix = "Set it with --window, PINFOLD_WINDOW, or `window` in pinfold.toml."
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
            self._reported_window = await self.reported_window(headers)
        if self.backend.window or self._reported_window:
            self._fresh_until = time.monotonic() + FRESH_SECONDS if self._detected else 0

    async def _check_setting(self, headers: Headers) -> None:
        """A setting that is too large shows in a refusal, except on a server that cuts the prompt instead."""
        if not self._detected:
            await self._detect(await self._listing_if_allowed(headers), headers)
        if self._doubts_setting or self.dialect.cuts_silently:
            self._reported_window = await self.reported_window(headers)

    async def _detect(self, listing: Listing, headers: Headers) -> None:
        self.dialect, self._detected = await detect(self.backend, listing, headers), True

    async def listed(self, headers: Headers) -> dict[str, Json]:
        entries = objects_in((await self.backend.probe("/v1/models", headers)).get("data"))
        return {str(entry.get("id")): entry for entry in entries}

    async def _listing(self, headers: Headers) -> Listing:
        entries = await self.listed(headers)
        # llama.cpp serves its one model under any name.
        only = next(iter(entries.values())) if len(entries) == 1 or (entries and not self.name) else {}
        return Listing(self.name, entries.get(self.name) or entries.get(f"{self.name}:latest") or only, entries)

    async def _listing_if_allowed(self, headers: Headers) -> Listing:
        try:
            return await self._listing(headers)
        except UpstreamError:
            return Listing(self.name, {}, {})

    async def reported_window(self, headers: Headers) -> int | None:
        listing = await self._listing(headers)
        if not self._detected:
            await self._detect(listing, headers)
        read = self.dialect.read_window
        window = await read(self.backend, listing, headers) if read else None
        if not window:
            self._detected = bool(self.backend.window)  # another kind of server may have taken the address
            if listing.entries and not listing.entry:
                cause = f"The backend serves only: {', '.join(listing.entries)}."
                raise ApiError(404, "model_not_found", cause, param="model")
        return window

    @property
    def may_count(self) -> bool:
        """False where no counter is worth trying just now."""
        return bool(self.dialect.counters) and time.monotonic() >= self._count_again_at

    async def count(self, body: bytes, headers: Headers) -> int | None:
        """The backend's own count of a chat body, if it can give one. A failure here never fails a request."""
        if not self.may_count:
            return None
        for counter in [self._counter] if self._counter else self.dialect.counters:
            with suppress(ApiError):
                if tokens := await counter(self.backend, body, headers):
                    self._counter = counter
                    return tokens
        # A counter that has worked before may have refused this one body, so it gets another chance.
        self._count_again_at = 0 if self._counter else time.monotonic() + FRESH_SECONDS
        self._counter = None
        return None
