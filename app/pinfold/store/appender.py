"""Group commit: jobs that wait at the same time share one transaction, and so one flush to disk."""

import asyncio
import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from sqlalchemy import Connection

Job = Callable[[Connection], Any]


class _Waiting(NamedTuple):
    job: Job
    done: "asyncio.Future[Any]"


class Appender:
    """`write` runs a job in a transaction. An error of the kind `fatal` would meet every job alike."""

    def __init__(self, write: Callable[[Job], Any], fatal: type[Exception]) -> None:
        self._write, self._fatal = write, fatal
        self._queue: queue.SimpleQueue[_Waiting | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="appender", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> "asyncio.Future[Any]":
        done = asyncio.get_running_loop().create_future()
        self._queue.put(_Waiting(job, done))
        return done

    def close(self) -> None:
        """Returns once all that was submitted is written."""
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._next_batch():
            pass

    def _next_batch(self) -> bool:
        """A function of its own, so that nothing of a batch stays in memory while the thread waits."""
        entries = [self._queue.get()]
        entries += [self._queue.get() for _ in range(self._queue.qsize())]
        # A job that nobody waits for any more has been reported as failed.
        if batch := [entry for entry in entries if entry and not entry.done.cancelled()]:
            batch[0].done.get_loop().call_soon_threadsafe(_resolve, batch, self._outcomes(batch))
        return None not in entries

    def _outcomes(self, batch: list[_Waiting]) -> list[Any]:
        try:
            return list(self._write(lambda connection: [entry.job(connection) for entry in batch]))
        except Exception as error:
            if len(batch) == 1 or isinstance(error, self._fatal):
                return [error] * len(batch)
        return [self._outcomes([entry])[0] for entry in batch]  # one bad row must not fail its neighbours


def _resolve(batch: list[_Waiting], outcomes: list[Any]) -> None:
    for (_, done), outcome in zip(batch, outcomes, strict=True):
        if not done.done():
            (done.set_exception if isinstance(outcome, Exception) else done.set_result)(outcome)
