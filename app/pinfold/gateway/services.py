"""What all turns share."""

import asyncio
import logging
from collections.abc import Coroutine
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import httpx2
from cachetools import LRUCache, TTLCache

from pinfold.backends.compressor import WordCompressor
from pinfold.backends.dialects import by_address
from pinfold.backends.embeddings import make_embedder
from pinfold.backends.router import Router
from pinfold.backends.server import HEALTH_SECONDS, Backend
from pinfold.backends.tokens import counter
from pinfold.compiler.retrieval.search import Retriever
from pinfold.core.caches import Caches
from pinfold.engine.inputs import Limit
from pinfold.gateway.costs.prices import PriceList
from pinfold.gateway.settings import BackendSettings, Settings
from pinfold.gateway.telemetry.observer import Metrics, TurnObserver
from pinfold.gateway.telemetry.tracing import make_tracer
from pinfold.policies.base import Policy
from pinfold.policies.prepared_cache import PreparedTextCache
from pinfold.policies.registry import make_policy
from pinfold.store.database import Database
from pinfold.store.records import Records
from pinfold.wire.chat.request import Parser

log = logging.getLogger(__name__)

_LIMIT_SECONDS = 300
_AUDITS_AT_ONCE = 2  # each takes a thread, and turns need the others

_followed: ContextVar[Router | None] = ContextVar("followed", default=None)


def make_backends(settings: Settings, transport: httpx2.AsyncBaseTransport | None = None) -> list[Backend]:
    return [
        Backend(
            b.urls,
            b.key.get_secret_value() if b.key else None,
            b.window,
            b.models,
            settings.upstream_timeout,
            transport,
            b.api,
            by_address(b.urls[0]).key_header,
            bool(by_address(b.urls[0]).hosts),
        )
        for b in settings.all_backends()
    ]


@dataclass
class ConversationCache:
    """What this process keeps for one conversation, over all its branches. It may be dropped at any time."""

    prepared: PreparedTextCache = field(default_factory=PreparedTextCache)
    limits: TTLCache[tuple[str, Limit], int] = field(default_factory=lambda: TTLCache(16, _LIMIT_SECONDS))
    """By model, the limits that only a refusal has named. They lapse, since the backend may be given larger ones."""
    asked_to_compact: float | None = None
    """When its client was last told that its history is near the body limit, by `time.monotonic`."""


class Services:
    """What one gateway's turns share: its settings, database, backends, caches and background jobs."""

    def __init__(self, settings: Settings, transport: httpx2.AsyncBaseTransport | None = None) -> None:
        self.settings = settings
        self.caches = caches = Caches(settings.cache_mb * 2**20)
        self.parser = Parser(counter(), caches, max_messages=settings.max_messages)
        self.database = Database(settings.database)
        # A run and a server can read one file at once, as a project's and as settings. Each reading has its own pins.
        readings = (f"{file.path or ''}\0{file.project or ''}\0{file.tenant or ''}" for file in settings.pin_files)
        self.file_keys = tuple(self.database.key("file", "", reading) for reading in readings)
        """Of `settings.pin_files`, in their order."""
        self.records = Records(caches)
        self._configured = Router(make_backends(settings, transport))
        self._destinations: dict[str, Router] = {}
        self.compressor = WordCompressor(settings.compressor) if settings.compressor else None
        embedder = make_embedder(settings.embedder, self._configured) if settings.embedder else None
        self.retriever = Retriever(caches, embedder)
        self.metrics = Metrics()
        self.observer = TurnObserver(self.metrics, make_tracer())
        self.prices = PriceList(settings.prices)
        self.running_turns = 0
        self.audits = asyncio.Semaphore(_AUDITS_AT_ONCE)
        self._policies: dict[str, Policy] = {}
        self._conversations: LRUCache[int, ConversationCache] = LRUCache(512)
        caches.include(self._conversations.clear)
        caches.include(self.prices.forget)
        self._jobs: dict[asyncio.Task[None], bool] = {}
        """Each with whether it must finish."""

    @property
    def models(self) -> Router:
        """The backends for the current request: those of the settings, unless it follows its client."""
        return _followed.get() or self._configured

    def follow(self, url: str) -> None:
        """Sends the calls of the current task, and of those that it starts, to the base URL that its client named."""
        if url not in self._destinations:
            api = self.settings.upstream_api if "upstream_api" in self.settings.model_fields_set else "client"
            # Not validated, since that would add `/v1` to a bare host.
            backend = BackendSettings.model_construct(url=url, api=api, window=self.settings.window)
            alone = Settings.model_construct({"backends"}, **{**dict(self.settings), "backends": [backend]})
            self._destinations[url] = Router(make_backends(alone))
        _followed.set(self._destinations[url])

    def policy(self, profile: str) -> Policy:
        if profile not in self._policies:
            self._policies[profile] = make_policy(self.settings.profiles[profile])
        return self._policies[profile]

    def conversation_cache(self, vault: int) -> ConversationCache:
        return self._conversations.get(vault) or self._conversations.setdefault(vault, ConversationCache())

    async def watch_replicas(self, backend: Backend) -> None:
        """Checks a backend's replicas until it is cancelled, so that no turn has to find out whether one is back."""
        while True:
            await backend.check_health()
            for replica in backend.replicas:
                self.metrics.replica_up.labels(replica.url).set(replica.is_up)
            await asyncio.sleep(HEALTH_SECONDS)

    def spawn(self, job: Coroutine[Any, Any, None], *, must_finish: bool = False) -> None:
        """Runs a job in the background. Closing cancels it, or waits for it if it must finish."""
        task = asyncio.create_task(job)
        self._jobs[task] = must_finish
        task.add_done_callback(self._finished)

    def _finished(self, task: "asyncio.Task[None]") -> None:
        del self._jobs[task]
        if not task.cancelled() and task.exception():
            log.error("A background job failed.", exc_info=task.exception())

    async def close(self) -> None:
        self.caches.forget()  # stops the embedder's background work
        for task, must_finish in self._jobs.items():
            if not must_finish:
                task.cancel()
        await asyncio.gather(*self._jobs, return_exceptions=True)
        for router in (self._configured, *self._destinations.values()):
            await router.close()
        await asyncio.to_thread(self.observer.tracer.close)
        await asyncio.to_thread(self.database.close)
