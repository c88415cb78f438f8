"""Commits one turn's records, in order."""

import asyncio
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError

from pinfold.core.errors import ApiError
from pinfold.core.events import Event
from pinfold.core.pin import Pin
from pinfold.core.snapshot import Snapshot
from pinfold.core.threads import compute
from pinfold.gateway.services import Services
from pinfold.store import pins
from pinfold.store.commit import Commit
from pinfold.store.conversations import Vault
from pinfold.store.records import Kind, Place, Record


class Recorder:
    def __init__(
        self, parts: Services, tenant: str, vault: Vault, base: Record, row: dict[str, Any], heavy: bool
    ) -> None:
        self._parts, self._tenant, self._vault, self._heavy = parts, tenant, vault, heavy
        self.record = base
        """The newest on the turn's main line."""
        self.row = row
        """The turn's row. What is changed here goes out with the next commit."""
        self.found: list[Pin] = []
        self.demoted: list[Pin] = []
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
        marks: Sequence[str] = (),
    ) -> Record:
        """`marks` names the turn's columns that should point at this record. A side call builds on `aside`.

        A commit that has begun is seen through even if the turn is cancelled, so that the next one knows its base.
        """
        task = asyncio.ensure_future(self._commit(kind, number, snapshot, events, aside, marks))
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
        marks: Sequence[str],
    ) -> Record:
        async with self._lock:
            base, place = aside or self.record, Place(self.row["id"], self._seq)
            self._seq += 1  # even if this fails: a lost connection leaves it unknown whether it was stored
            arguments = self._tenant, self._vault, place, kind, number, base, snapshot, events
            commit = await compute(self._heavy, Commit.prepare, *arguments)
            row = self.row | dict.fromkeys(marks, place.seq)
            changed = {name: value for name, value in row.items() if self._written.get(name, ...) != value}
            found, demoted = ([], []) if aside else (self.found, self.demoted)

            def write(connection: Connection) -> None:
                commit.write(connection, changed)
                pins.save_found(connection, self._tenant, self._vault, found, demoted)

            try:
                await self._parts.database.append(write)
            except IntegrityError:
                raise ApiError(410, "conversation_erased", "The conversation was erased during this turn.") from None
            self._written = row
            self.row.update(dict.fromkeys(marks, place.seq))
            if not aside:
                self._parts.records.remember(commit.record, instead_of=base.place)
                self.record, self.found, self.demoted = commit.record, [], []
        for event in events:
            self._parts.metrics.events.labels(event.type).inc()
        return commit.record
