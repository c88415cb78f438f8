"""Keeps heavy work off the event loop."""

import asyncio
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def compute(heavy: bool, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Light work runs in place, since waking a thread would take longer than doing it."""
    return await asyncio.to_thread(job, *args, **kwargs) if heavy else job(*args, **kwargs)
