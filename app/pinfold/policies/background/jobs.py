"""Runs a policy's work in the background, so that no request waits for it."""

from collections.abc import Awaitable, Callable

from pinfold.policies.background.cache import PreparedTextCache
from pinfold.policies.context import PolicyContext, SideCalls

MOST_JOBS = 8

Job = Callable[[SideCalls], Awaitable[None]]


class BackgroundJobs:
    """At most one job runs for a conversation, and `MOST_JOBS` in all."""

    def __init__(self) -> None:
        self._running = 0

    def start(self, work: PolicyContext, job: Job) -> bool:
        """Returns False if the job found no place. The caller tries again at a later turn."""
        if not work.side or work.prepared.busy or self._running >= MOST_JOBS:
            return False
        work.prepared.busy = True
        self._running += 1
        work.side.spawn(self._run(job, work.side, work.prepared))
        return True

    async def _run(self, job: Job, side: SideCalls, cache: PreparedTextCache) -> None:
        try:
            await job(side)
        finally:
            cache.busy = False
            self._running -= 1
