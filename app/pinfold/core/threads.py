"""Keeps heavy work off the event loop.

Work whose cost follows from its size asks `is_heavy`. Work whose cost does not, such as planning a fold, a search or
a guard's schema, always goes to a thread.
"""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# Python lets a thread keep the interpreter for 5 ms, so shorter work would hold the loop up in a thread too.
_SWITCH_NANOSECONDS = 5_000_000

_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


def is_heavy(*, scanned: int = 0, decoded: int = 0, analysed: int = 0, code: int = 0, messages: int = 0) -> bool:
    """Whether work of this size should leave the event loop.

    Sizes are bytes that are only split, hashed or copied; JSON that is decoded or encoded; new text that is tokenized
    or searched for rules; and source code that is parsed. Each message has a cost of its own besides.
    """
    nanoseconds = 2.5 * scanned + 15 * decoded + 100 * analysed + 600 * code + 2500 * messages
    return nanoseconds > _SWITCH_NANOSECONDS


async def compute(heavy: bool, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs a heavy job in a thread, and any other in place."""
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
