"""The database: connections, transactions, migrations and group commit, for SQLite and PostgreSQL."""

import asyncio
import secrets
import shutil
import socket
import sqlite3
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from sqlalchemy import (
    URL,
    Connection,
    Insert,
    NullPool,
    Table,
    create_engine,
    event,
    exc,
    inspect,
    make_url,
    select,
    text,
)
from sqlalchemy.dialects import postgresql, sqlite

from pinfold.core.errors import Unavailable
from pinfold.store import ids
from pinfold.store.statement import CompiledStatement
from pinfold.store.tables import REVISION, installation, metadata

# ----------------------------------------------------------------------------------------------------------------------
# Brings a database to the current schema.

_PACKAGE = Path(__file__).parent.parent
# A wheel has them inside the package, and a checkout at its top.
MIGRATIONS = next(path for path in (_PACKAGE / "migrations", _PACKAGE.parent.parent / "migrations") if path.is_dir())


class UnknownSchema(Exception):
    pass


def ensure_schema(connection: Connection) -> None:
    """Migrates a new or older database. Alembic is imported only then, as it costs a sixth of start-up."""
    present = set(inspect(connection).get_table_names())
    versioned = "alembic_version" in present
    revision = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() if versioned else None
    if installation.name not in present and (revision or not present.isdisjoint(metadata.tables)):
        raise UnknownSchema("it holds another program's tables, so give pinfold a database of its own")
    if revision != REVISION:
        upgrade(connection)


def upgrade(connection: Connection, revision: str = "head") -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    try:
        command.upgrade(config, revision)
    except CommandError as error:
        raise UnknownSchema(f"its schema is from a newer pinfold, so upgrade this one ({error})") from None


# ----------------------------------------------------------------------------------------------------------------------
# Group commit: jobs that wait at the same time share one transaction, and so one flush to disk.

_AnyJob = Callable[[Connection], Any]
Commit = Callable[[], Any]
"""Ends a transaction whose job has run, and returns the job's result."""


class _Waiting(NamedTuple):
    job: _AnyJob
    is_quick: bool
    done: "asyncio.Future[Any]"


class _Appender:
    def __init__(self, write: Callable[[_AnyJob], Any], try_begin: Callable[[_AnyJob], Commit | None]) -> None:
        """`write` runs a job in a transaction, and may wait. `try_begin` runs one without waiting, or declines."""
        self._write, self._try_begin = write, try_begin
        self._waiting: list[_Waiting] = []
        self._writer: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "appender")

    def submit(self, job: _AnyJob, *, is_quick: bool) -> "asyncio.Future[Any]":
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
        """Stores a batch. Quick jobs run on the event loop, as a thread would contend with it at every statement."""
        jobs = [entry.job for entry in batch]
        commit = self._try_begin(partial(_run_all, jobs)) if all(entry.is_quick for entry in batch) else None
        outcomes = await asyncio.get_running_loop().run_in_executor(self._thread, self._outcomes, jobs, commit)
        for entry, outcome in zip(batch, outcomes, strict=True):
            if not entry.done.done():
                (entry.done.set_exception if isinstance(outcome, Exception) else entry.done.set_result)(outcome)

    def _outcomes(self, jobs: list[_AnyJob], commit: Commit | None = None) -> list[Any]:
        try:
            return list(commit() if commit else self._write(partial(_run_all, jobs)))
        except Exception as error:
            if len(jobs) == 1 or isinstance(error, Unavailable):  # an outage meets every job alike
                return [error] * len(jobs)
        return [self._outcomes([job])[0] for job in jobs]  # one bad row must not fail its neighbours


def _run_all(jobs: list[_AnyJob], connection: Connection) -> list[Any]:
    return [job(connection) for job in jobs]


# ----------------------------------------------------------------------------------------------------------------------
# Connections, transactions and migrations, for SQLite and PostgreSQL.

T = TypeVar("T")
Job = Callable[[Connection], T]
_LoopUse = Literal["in place", "committed by a thread"]

_THREADS = 8
_SILENCE_SECONDS = 10  # without an answer to a turn's own small job, the database counts as down
_PING_SECONDS = 2  # how often a long job checks that the database still answers
# PostgreSQL advisory locks
_MIGRATING = 0x70696E01
_APPENDING = 0x70696E02

_SQLITE_OPTIONS = {"timeout": _SILENCE_SECONDS, "check_same_thread": False}
_BEGIN_SQLITE = CompiledStatement(text("BEGIN IMMEDIATE"))
_BEGIN_POSTGRES = CompiledStatement(text(f"BEGIN; SELECT pg_advisory_xact_lock_shared({_APPENDING})"))
_NEVER_WAIT = CompiledStatement(text("PRAGMA busy_timeout = 0"))
_COMMIT = CompiledStatement(text("COMMIT"))
_PING = CompiledStatement(text("SELECT 1"))
_WRITE_SQLITE = CompiledStatement(text("PRAGMA user_version = 0"))  # as it was, but its page goes to the disk
_WRITE_POSTGRES = CompiledStatement(
    text("UPDATE turns SET id = id WHERE false")
)  # locks no row that a turn could wait for
_ROLLBACK = CompiledStatement(text("ROLLBACK"))

_BAD_STATEMENT = (exc.IntegrityError, exc.DataError, exc.ProgrammingError, exc.NotSupportedError)
"""Faults of ours, which no retry mends. Any other error of the driver's is an outage."""
_NO_PRIVILEGE = "42501"
_DISK_FULL = ("SQLITE_FULL", "53100")
_DISK_FAULTS = (*_DISK_FULL, "SQLITE_IOERR", "58030")
_DISK_FAULT_SECONDS = 10  # for so long a failed write counts against readiness, unless another succeeds


def parse_url(written: str) -> URL:
    try:
        url = make_url(written)
    except (exc.ArgumentError, ValueError):
        raise ValueError("it must be a URL such as sqlite:///pinfold.db or postgresql://user@host/name") from None
    kind = url.get_backend_name()
    if kind in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if kind != "sqlite" or url.database in (None, "", ":memory:"):
        raise ValueError("it must name an SQLite file or a PostgreSQL database")
    return url.set(drivername="sqlite", database=str(Path(url.database or "").expanduser()))


def shown_url(written: str) -> URL:
    """The URL for printing. SQLAlchemy hides a password only after the user's name, so the query's is removed."""
    return parse_url(written).difference_update_query(["password", "sslpassword"])


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    # secure_delete overwrites erased text instead of leaving it in free pages.
    # Each connection has a cache of its own, which every other's write empties, so 400 KB serve as well as 2 MB.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON", "cache_size=-400"):
        connection.execute(f"PRAGMA {pragma}")


class Database:
    """The log's database. A job is a function of a connection, and runs by `read`, `write` or `append`."""

    def __init__(self, url: str) -> None:
        """Connects, and migrates to the current schema."""
        parsed = parse_url(url)
        self.url = shown_url(url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.engine = create_engine(
            parsed,
            isolation_level="AUTOCOMMIT",  # a read is then one round trip; `_transaction` brackets the writes
            poolclass=NullPool,  # each thread keeps a connection, which is quicker than borrowing one
            hide_parameters=True,
            connect_args=_SQLITE_OPTIONS if self.is_sqlite else {"connect_timeout": 5},
        )
        if self.is_sqlite:
            event.listen(self.engine, "connect", _configure_sqlite)
        self._threads = ThreadPoolExecutor(_THREADS, "database")
        self._look_up_threads = ThreadPoolExecutor(_THREADS, "look-up")  # so that long jobs never hold up a turn
        self._connections: dict[tuple[int, _LoopUse | None], Connection] = {}
        self._disk_fault: tuple[Unavailable, float] | None = None
        """The latest write's disk fault, with its time."""
        self.secret = self._migrate()
        self._appender = _Appender(partial(self._run, writes=True), self._try_begin)

    def _migrate(self) -> bytes:
        if self.is_sqlite:
            _prepare_file(Path(self.url.database or ""))
        # `begin` tells Alembic that the transaction is not its own to commit.
        with self._connect() as connection, connection.begin(), self._transaction(connection):
            if not self.is_sqlite:
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATING})")
            try:
                ensure_schema(connection)
            except UnknownSchema as error:
                raise Unavailable(str(error)) from None
            connection.execute(
                insert_new(connection, installation), {"id": 1, "secret": secrets.token_bytes(32), "erasures": 0}
            )
            return bytes(connection.execute(select(installation.c.secret)).scalar_one())

    def key(self, kind: str, tenant: str, name: str) -> str:
        """The keyed digest that stands for a client's id in rows that outlive erasure."""
        return f"{kind[0]}_{ids.spell(ids.digest(self.secret, kind, tenant, name, size=10))}"

    @contextmanager
    def _connect(self, loop_use: _LoopUse | None = None) -> Iterator[Connection]:
        """This thread's connection. One for the event loop's use fails at once if SQLite is locked."""
        owner = threading.get_ident(), loop_use
        try:
            if owner not in self._connections:
                self._connections[owner] = self.engine.connect()
                if loop_use:
                    _NEVER_WAIT(self._connections[owner])
            yield self._connections[owner]
        except exc.DBAPIError as error:
            if isinstance(error, _BAD_STATEMENT) and not error.connection_invalidated and not _is_refusal(error):
                raise
            if broken := self._connections.pop(owner, None):
                broken.invalidate()
                broken.close()
            outage = Unavailable(str(error.orig).partition("\n")[0])
            if (code := _code(error)).startswith(_DISK_FAULTS):
                outage.is_disk_full = code in _DISK_FULL or self._has_no_room()
                self._disk_fault = outage, time.monotonic()
            raise outage from error

    def _has_no_room(self) -> bool:
        """Whether the disk is full. SQLite reports a plain I/O error when its shared memory cannot grow."""
        with suppress(OSError):
            return self.is_sqlite and shutil.disk_usage(self.url.database or "").free < 2**20
        return False

    async def check_writable(self) -> None:
        """Raises Unavailable unless a small write succeeds and no larger one has just met a disk fault."""
        if self._disk_fault and time.monotonic() - self._disk_fault[1] < _DISK_FAULT_SECONDS:
            raise self._disk_fault[0].with_traceback(None)
        await self.append(_WRITE_SQLITE if self.is_sqlite else _WRITE_POSTGRES)

    @contextmanager
    def _transaction(self, connection: Connection) -> Iterator[None]:
        (_BEGIN_SQLITE if self.is_sqlite else _BEGIN_POSTGRES)(connection)
        try:
            yield
            _COMMIT(connection)
            self._disk_fault = None
        except BaseException:
            if not connection.invalidated:
                with suppress(exc.DBAPIError):  # some errors end the transaction themselves
                    _ROLLBACK(connection)
            raise

    def _run(self, job: Job[T], *, writes: bool) -> T:
        """Runs a job in this thread. If the kept connection has died, a job that cannot have committed runs again."""
        began = False

        def attempt() -> T:
            nonlocal began
            with self._connect() as connection:
                if not writes:
                    return job(connection)
                with self._transaction(connection):
                    began = True
                    return job(connection)

        try:
            return attempt()
        except Unavailable as error:
            if began or not getattr(error.__cause__, "connection_invalidated", False):
                raise
            return attempt()

    def _try_begin(self, job: Job[T]) -> Callable[[], T] | None:
        """Runs a job if the write lock is free, and returns its commit. None if it has to be written the usual way."""
        if not self.is_sqlite:
            return None
        try:
            with ExitStack() as stack:
                connection = stack.enter_context(self._connect("committed by a thread"))
                stack.enter_context(self._transaction(connection))
                result, transaction = job(connection), stack.pop_all()
        except Exception:  # the usual way meets the same error, and tells whose it is
            return None

        def commit() -> T:
            with transaction:
                return result

        return commit

    async def read(self, job: Job[T], *, is_quick: bool = False) -> T:
        """Runs a job that changes nothing. A quick one reads a few indexed rows, and never waits behind long ones."""
        run = partial(self._run, job, writes=False)
        if not is_quick:
            return await self._while_answering(run)
        if self.is_sqlite:  # its readers seldom meet a lock, and answer sooner than a thread can be woken
            with suppress(Unavailable), self._connect("in place") as connection:
                return job(connection)
        return await self._in_time(asyncio.get_running_loop().run_in_executor(self._look_up_threads, run))

    async def write(self, job: Job[T]) -> T:
        """Runs a job in a transaction of its own, however long it takes."""
        return await self._while_answering(partial(self._run, job, writes=True))

    async def append(self, job: Job[T], *, is_quick: bool = False) -> T:
        """Runs a short write, which shares a flush to disk with others. On SQLite a quick one runs on the loop."""
        result: T = await self._in_time(self._appender.submit(job, is_quick=is_quick))
        return result

    def try_append_now(self, job: Job[None]) -> bool:
        """Runs a quick write on SQLite and flushes it, holding up the event loop. It is for a caller that is alone.

        If another writer is at work or the job fails, nothing is written, and it returns False.
        """
        with suppress(Unavailable, exc.DBAPIError), self._connect("in place") as own:
            with self._transaction(own):
                job(own)
            return True
        return False

    async def _in_time(self, result: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                return await result
        except TimeoutError:
            self._cut_connections()
            raise Unavailable(f"it did not answer within {_SILENCE_SECONDS} seconds") from None

    async def _while_answering(self, run: Callable[[], T]) -> T:
        """Waits for a job that may rightly take long, for as long as the database answers small ones."""
        result = asyncio.get_running_loop().run_in_executor(self._threads, run)
        try:
            while not (await asyncio.wait([result], timeout=_PING_SECONDS))[0]:
                await self.read(_PING, is_quick=True)
            return result.result()
        finally:
            result.cancel()

    def _cut_connections(self) -> None:
        """Frees the threads that wait on a silent PostgreSQL server. Each connects again at its next job."""
        for connection in [] if self.is_sqlite else list(self._connections.values()):
            with suppress(OSError, exc.SQLAlchemyError, self.engine.dialect.loaded_dbapi.Error):  # closed already
                driver: Any = connection.connection.driver_connection
                with socket.fromfd(driver.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same_socket:
                    same_socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._appender.close()
        self._threads.shutdown()
        self._look_up_threads.shutdown()
        while self._connections:
            self._connections.popitem()[1].close()


def _is_refusal(error: exc.DBAPIError) -> bool:
    """Whether a privilege is missing. PostgreSQL calls that a programming error, but the operator must mend it."""
    return _code(error) == _NO_PRIVILEGE


def _code(error: exc.DBAPIError) -> str:
    return getattr(error.orig, "sqlstate", None) or getattr(error.orig, "sqlite_errorname", "")


def _prepare_file(path: Path) -> None:
    """Creates the SQLite file so that only its owner may read it, since it holds conversations."""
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
