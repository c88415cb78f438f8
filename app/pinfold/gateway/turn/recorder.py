"""Commits one turn's records to the database, in order."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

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
from pinfold.store.records import Kind, Place, Record
from pinfold.store.turn_row import TurnRow, count_events

Mark = Literal["asked", "answered"]
"""A column of the turn's row that points at one of its records."""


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
        task = asyncio.ensure_future(self._commit(kind, number, snapshot, events, aside, mark))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            await asyncio.wait([task])
            task.exception()
            raise

    async def _commit(
        self,
        kind: Kind,
        number: int,
        snapshot: Snapshot,
        events: Sequence[Event],
        aside: Record | None,
        mark: Mark | None,
    ) -> Record:
        async with self._lock:
            base, place = aside or self.record, Place(self._row.id, self._seq)
            self._seq += 1  # even if this fails: a lost connection leaves it unknown whether it was stored
            arguments = self._tenant, self._vault, place, kind, number, base, snapshot, events
            commit = await compute(self._heavy, Commit.prepare, *arguments)
            count_events(self._row, events)
            columns = asdict(self._row)
            if mark:
                columns[mark] = place.seq
            changed = {name: value for name, value in columns.items() if self._written.get(name, ...) != value}
            found, demoted = ((), ()) if aside else (self.found, self.demoted)

            def write(connection: Connection) -> None:
                commit.write(connection, changed)
                pins.save_found(connection, self._tenant, self._vault, found, demoted)

            try:
                await self._services.database.append(write)
            except IntegrityError:
                if not await self._is_erased():
                    raise
                raise ApiError(410, "conversation_erased", "The conversation was erased during this turn.") from None
            self._written = columns
            if mark:
                setattr(self._row, mark, place.seq)
            if not aside:
                self._services.records.remember(commit.record, instead_of=base.place)
                self.record, self.found, self.demoted = commit.record, (), ()
        self._services.observer.committed(events)
        return commit.record

    async def _is_erased(self) -> bool:
        """The conversation's id may have been used again since, with a new vault."""
        vault = await self._services.database.read(partial(conversations.find_vault, key=self._vault.conversation))
        return not vault or vault.id != self._vault.id
