"""Commits one turn's records to the database, in order."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from msgspec.structs import asdict
from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError

from pinfold.core.errors import ApiError
from pinfold.core.events import Event
from pinfold.core.pin import Pin
from pinfold.core.snapshot import Snapshot
from pinfold.core.threads import compute
from pinfold.gateway.services import Services
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.store import conversations, pins
from pinfold.store.commit import Commit
from pinfold.store.database import Job
from pinfold.store.records import Kind, Place, Record
from pinfold.store.turn_row import TurnRow, count_events

Mark = Literal["asked", "answered"]
"""A column of the turn's row that points at one of its records."""


class _Draft(NamedTuple):
    """The arguments of one `Recorder.commit`."""

    kind: Kind
    number: int
    snapshot: Snapshot
    events: Sequence[Event]
    aside: Record | None
    mark: Mark | None


class Recorder:
    """Each commit also stores what has changed in `row` since the last."""

    def __init__(self, services: Services, setup: TurnSetup, row: TurnRow) -> None:
        self._services, self._row, self._heavy = services, row, setup.heavy
        self._tenant, self._vault = setup.request.caller.tenant, setup.vault
        self.record = setup.base
        """The newest record, not counting side calls."""
        self.found: Sequence[Pin] = ()
        self.demoted: Sequence[Pin] = ()
        self._written: dict[str, Any] = {}
        self._seq = 0
        self._lock = asyncio.Lock()
        self._waiting = 0
        """How many commits hold the lock or wait for it."""

    async def commit(
        self,
        kind: Kind,
        number: int,
        snapshot: Snapshot,
        events: Sequence[Event],
        *,
        aside: Record | None = None,
        mark: Mark | None = None,
    ) -> Record:
        """A side call's record builds on `aside`.

        A commit that has begun is seen through even if the turn is cancelled, so that the next one knows its base.
        """
        count_events(self._row, events)
        draft = _Draft(kind, number, snapshot, events, aside, mark)
        if record := self._commit_in_place(draft):
            return record
        self._waiting += 1
        task = asyncio.ensure_future(self._commit(draft))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            await asyncio.wait([task])
            task.exception()
            raise
        finally:
            self._waiting -= 1

    def _commit_in_place(self, draft: _Draft) -> Record | None:
        """A turn that runs alone holds nobody up while the disk flushes, and need not wait for a thread to wake."""
        database = self._services.database
        if not database.is_sqlite or self._services.running_turns != 1 or self._heavy or self._waiting:
            return None
        commit = self._prepare(draft)
        columns, write = self._writing(draft, commit)
        if not database.try_write_now(write):
            return None
        self._seq += 1
        return self._note_stored(draft, commit, columns)

    async def _commit(self, draft: _Draft) -> Record:
        async with self._lock:
            commit = await compute(self._heavy, self._prepare, draft)
            columns, write = self._writing(draft, commit)
            self._seq += 1  # even if this fails: a lost connection leaves it unknown whether it was stored
            try:
                await self._services.database.append(write, is_quick=not self._heavy)
            except IntegrityError:
                if not await self._is_erased():
                    raise
                raise ApiError(410, "conversation_erased", "The conversation was erased during this turn.") from None
            return self._note_stored(draft, commit, columns)

    def _prepare(self, draft: _Draft) -> Commit:
        base, place = draft.aside or self.record, Place(self._row.id, self._seq)
        return Commit.prepare(
            self._tenant, self._vault, place, draft.kind, draft.number, base, draft.snapshot, draft.events
        )

    def _writing(self, draft: _Draft, commit: Commit) -> tuple[dict[str, Any], Job[None]]:
        """The turn's row as it will be stored, and the job that stores it with the commit."""
        columns = asdict(self._row)
        if draft.mark:
            columns[draft.mark] = self._seq
        changed = {name: value for name, value in columns.items() if self._written.get(name, ...) != value}
        found, demoted = ((), ()) if draft.aside else (self.found, self.demoted)

        def write(connection: Connection) -> None:
            commit.write(connection, changed)
            if found or demoted:
                pins.save_found(connection, self._tenant, self._vault, found, demoted)

        return columns, write

    def _note_stored(self, draft: _Draft, commit: Commit, columns: dict[str, Any]) -> Record:
        self._written = columns
        if draft.mark:
            setattr(self._row, draft.mark, columns[draft.mark])
        if not draft.aside:
            self._services.records.remember(commit.record, instead_of=self.record.place)
            self.record, self.found, self.demoted = commit.record, (), ()
        self._services.observer.committed(draft.events)
        return commit.record

    async def _is_erased(self) -> bool:
        """The conversation's id may have been used again since, with a new vault."""
        vault = await self._services.database.read(partial(conversations.find_vault, key=self._vault.conversation))
        return not vault or vault.id != self._vault.id
