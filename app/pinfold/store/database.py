"""Connections, transactions and migrations, for SQLite and PostgreSQL."""

import asyncio
import secrets
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Insert, Table, create_engine, event, exc, make_url, select
from sqlalchemy.dialects import postgresql, sqlite

from pinfold.store import ids
from pinfold.store.tables import installation

T = TypeVar("T")
Job = Callable[[Connection], T]
_Waiting = list[tuple[Job[Any], "asyncio.Future[Any]"]]

_THREADS = 8
# PostgreSQL advisory locks
_MIGRATING = 0x70696E01
_APPENDING = 0x70696E02


class Unavailable(Exception):
    """The database cannot be used now. The message holds no data and no password."""


def parse_url(text: str) -> URL:
    try:
        url = make_url(text)
    except (exc.ArgumentError, ValueError):
        raise ValueError("it must be a URL such as sqlite:///pinfold.db or postgresql://user@host/name") from None
    kind = url.get_backend_name()
    if kind in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if kind != "sqlite" or url.database in (None, "", ":memory:"):
        raise ValueError("it must name an SQLite file or a PostgreSQL database")
    return url.set(drivername="sqlite", database=str(Path(url.database or "").expanduser()))


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    # secure_delete overwrites erased text instead of leaving it in free pages.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")


class Database:
    def __init__(self, url: str) -> None:
        """Connects, and migrates to the current schema."""
        self.url = parse_url(url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.engine = create_engine(
            self.url,
            isolation_level="AUTOCOMMIT",  # a read is then one round trip; `transaction` brackets the writes
            pool_size=_THREADS + 2,
            hide_parameters=True,
            connect_args={"timeout": 20} if self.is_sqlite else {"connect_timeout": 5},
        )
        if self.is_sqlite:
            event.listen(self.engine, "connect", _configure_sqlite)
        self._threads = ThreadPoolExecutor(_THREADS, "database")
        self._appender = ThreadPoolExecutor(1, "appender")
        self._waiting: _Waiting = []
        self._appending: asyncio.Task[None] | None = None
        self.secret = self._migrate()

    def _migrate(self) -> bytes:
        from pinfold.store.migrate import upgrade

        if self.is_sqlite:
            prepare_file(Path(self.url.database or ""))
        with self.connect() as connection, self.transaction(connection):
            if not self.is_sqlite:
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATING})")
            upgrade(connection)
            connection.execute(
                insert_new(connection, installation), {"id": 1, "secret": secrets.token_bytes(32), "erasures": 0}
            )
            return bytes(connection.execute(select(installation.c.secret)).scalar_one())

    def key(self, kind: str, tenant: str, name: str) -> str:
        """Stands for a client's id for a conversation or a user, in rows that outlive erasure."""
        return f"{kind[0]}_{ids.spell(ids.digest(self.secret, kind, tenant, name, size=10))}"

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        try:
            with self.engine.connect() as connection:
                yield connection
        except exc.IntegrityError:
            raise
        except (exc.DBAPIError, exc.TimeoutError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise Unavailable(cause) from error

    @contextmanager
    def transaction(self, connection: Connection) -> Iterator[None]:
        begin = f"BEGIN; SELECT pg_advisory_xact_lock_shared({_APPENDING})"
        connection.exec_driver_sql("BEGIN IMMEDIATE" if self.is_sqlite else begin)
        try:
            yield
            connection.exec_driver_sql("COMMIT")
        except BaseException:
            if not connection.invalidated:
                connection.connection.rollback()
            raise

    def _run(self, job: Job[T], *, writes: bool) -> T:
        """A pooled connection may have died in a restart, so a job that cannot have committed gets a second try."""
        began = False

        def attempt() -> T:
            nonlocal began
            with self.connect() as connection:
                if not writes:
                    return job(connection)
                with self.transaction(connection):
                    began = True
                    return job(connection)

        try:
            return attempt()
        except Unavailable as error:
            if began or not getattr(error.__cause__, "connection_invalidated", False):
                raise
            return attempt()

    def read_now(self, job: Job[T]) -> T:
        return self._run(job, writes=False)

    def write_now(self, job: Job[T]) -> T:
        return self._run(job, writes=True)

    async def read(self, job: Job[T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self.read_now, job)

    async def look_up(self, job: Job[T]) -> T:
        """For a few indexed rows. SQLite's readers never wait, and answer sooner than a thread can be woken."""
        return self.read_now(job) if self.is_sqlite else await self.read(job)

    async def write(self, job: Job[T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self.write_now, job)

    async def append(self, job: Job[T]) -> T:
        """As `write`, but jobs that wait at the same time share one transaction, and so one flush to disk."""
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append((job, done))
        if not self._appending or self._appending.done():
            self._appending = asyncio.create_task(self._drain())
        return await done

    async def _drain(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            await self._commit(batch)

    async def _commit(self, batch: _Waiting) -> None:
        def jobs(connection: Connection) -> list[Any]:
            return [job(connection) for job, _ in batch]

        try:
            results = await asyncio.get_running_loop().run_in_executor(self._appender, self.write_now, jobs)
        except Exception as error:
            for entry in batch:
                if len(batch) > 1 and not isinstance(error, Unavailable):
                    await self._commit([entry])  # one bad row must not fail its neighbours
                elif not entry[1].done():
                    entry[1].set_exception(error)
        else:
            for (_, done), result in zip(batch, results, strict=True):
                if not done.done():
                    done.set_result(result)

    async def close(self) -> None:
        if self._appending:
            await self._appending
        self._threads.shutdown()
        self._appender.shutdown()
        self.engine.dispose()


def prepare_file(path: Path) -> None:
    """The log holds conversations, so only its owner may read it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)
    except OSError as error:
        raise Unavailable(f"{path}: {error.strerror}") from None


def insert_new(connection: Connection, table: Table) -> Insert:
    """An insert that skips rows which are there already."""
    insert = sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)
    return insert.on_conflict_do_nothing()


def settled_event_id(connection: Connection) -> int:
    """An id up to which every event is visible.

    PostgreSQL hands out ids before their transactions commit, so a reader paging by id could step over a slow writer.
    Writers hold a shared lock; taking it alone waits for those in flight.
    """
    newest = "SELECT coalesce(max(id), 0) FROM events"
    bound = int(connection.exec_driver_sql(newest).scalar_one())
    if connection.dialect.name != "sqlite":
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_APPENDING})")
    return bound
