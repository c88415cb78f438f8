"""Group commit: jobs that wait at the same time share one transaction, and so one flush to disk."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Connection

Job = Callable[[Connection], Any]
Commit = Callable[[], Any]
"""Ends a transaction whose job has run, and returns the job's result."""


class _Waiting(NamedTuple):
    job: Job
    is_quick: bool
    done: "asyncio.Future[Any]"


class Appender:
    def __init__(
        self, write: Callable[[Job], Any], try_begin: Callable[[Job], Commit | None], fatal: type[Exception]
    ) -> None:
        """`write` runs a job in a transaction, and may wait. `try_begin` runs one without waiting, or declines.

        An error of the kind `fatal` would meet every job alike.
        """
        self._write, self._try_begin, self._fatal = write, try_begin, fatal
        self._waiting: list[_Waiting] = []
        self._writer: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "appender")

    def submit(self, job: Job, *, is_quick: bool) -> "asyncio.Future[Any]":
        done = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting(job, is_quick, done))
        if not self._writer or self._writer.done():
            self._writer = asyncio.create_task(self._write_batches())
        return done

    def close(self) -> None:
        """Returns once the batch that is being written is stored."""
        self._thread.shutdown()

    async def _write_batches(self) -> None:
        while self._waiting:
            # A job that nobody waits for any more has been reported as failed.
            batch, self._waiting = [entry for entry in self._waiting if not entry.done.cancelled()], []
            if batch:
                await self._write_batch(batch)

    async def _write_batch(self, batch: list[_Waiting]) -> None:
        """Quick jobs run on the event loop, since a thread would fight it for the interpreter at every statement."""
        jobs = [entry.job for entry in batch]
        commit = self._try_begin(partial(_run_all, jobs)) if all(entry.is_quick for entry in batch) else None
        outcomes = await asyncio.get_running_loop().run_in_executor(self._thread, self._outcomes, jobs, commit)
        for entry, outcome in zip(batch, outcomes, strict=True):
            if not entry.done.done():
                (entry.done.set_exception if isinstance(outcome, Exception) else entry.done.set_result)(outcome)

    def _outcomes(self, jobs: list[Job], commit: Commit | None = None) -> list[Any]:
        try:
            return list(commit() if commit else self._write(partial(_run_all, jobs)))
        except Exception as error:
            if len(jobs) == 1 or isinstance(error, self._fatal):
                return [error] * len(jobs)
        return [self._outcomes([job])[0] for job in jobs]  # one bad row must not fail its neighbours


def _run_all(jobs: list[Job], connection: Connection) -> list[Any]:
    return [job(connection) for job in jobs]
