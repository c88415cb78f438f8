"""Keeps heavy work off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


async def compute(heavy: bool, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Light work runs in place, since waking a thread would take longer than doing it."""
    return await asyncio.to_thread(job, *args, **kwargs) if heavy else job(*args, **kwargs)


async def while_wanted(job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs a long job in a thread. If its caller is cancelled, the job ends at its next `stop_if_abandoned`."""
    abandoned = threading.Event()

    def run() -> T:
        _abandoned.set(abandoned)
        return job(*args, **kwargs)

    try:
        return await asyncio.to_thread(run)
    finally:
        abandoned.set()


def stop_if_abandoned() -> None:
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise asyncio.CancelledError
