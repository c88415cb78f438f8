"""A conversation's log as its commits, each with what its ancestors established."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqlalchemy import Row

from pinfold.audit.bodies import StoredBody, read_body
from pinfold.audit.causes import Causes, Logged, fact
from pinfold.core.snapshot import Snapshot
from pinfold.store.evidence import Evidence
from pinfold.store.records import Damaged, Place, Record


@dataclass(frozen=True)
class LoggedCommit:
    row: Row[Any]
    base: Record
    snapshot: Snapshot
    events: Sequence[Logged]
    causes: Causes
    damage: Damaged | None = None
    """Why the record could not be rebuilt. Its snapshot is then empty."""

    @property
    def turn(self) -> str:
        return str(self.row.turn)

    @property
    def place(self) -> Place:
        return Place(self.row.turn, self.row.seq)

    @property
    def is_round(self) -> bool:
        """Whether it holds a prompt that went upstream on the client's behalf."""
        return self.row.kind == "sent" and not self.damage

    @cached_property
    def request(self) -> StoredBody:
        return read_body(self.snapshot.request)

    @cached_property
    def sent(self) -> StoredBody:
        """The prompt in chat form. `translation.py` checks that the bytes that left say the same."""
        return read_body(self.snapshot.prompt or self.snapshot.sent)

    @property
    def api(self) -> str:
        """That of the bytes that left."""
        return str(fact(self.events[-1] if self.events else None, "api") or "chat")


def by_place(events: Sequence[Logged]) -> dict[Place, list[Logged]]:
    found = defaultdict(list)
    for event in events:
        if event.turn:
            found[Place(event.turn, event.seq)].append(event)
    return dict(found)


def commits(evidence: Evidence) -> Iterator[LoggedCommit]:
    """Bases first."""
    events = by_place(evidence.events)
    known: dict[Place | None, Causes] = {None: Causes()}
    for row, base, record in evidence.records:
        own = events.get(Place(row.turn, row.seq), [])
        if isinstance(record, Damaged):
            yield LoggedCommit(row, base, Snapshot(), own, Causes(), record)
        else:
            known[record.place] = known[base.place].after(base.snapshot, record.snapshot, own)
            yield LoggedCommit(row, base, record.snapshot, own, known[record.place])
