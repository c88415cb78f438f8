"""Reading records back. Replay joins stored bytes; it never compiles again."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection, Row, and_, bindparam, literal, select

from pinfold.core.caches import Cache, Caches
from pinfold.core.snapshot import Snapshot
from pinfold.core.threads import stop_if_abandoned
from pinfold.store import delta
from pinfold.store.tables import records, turns

Kind = Literal["sent", "reply", "side_sent", "side_reply", "failed"]


class Place(NamedTuple):
    turn: str
    seq: int


class Record(NamedTuple):
    place: Place | None
    snapshot: Snapshot
    head: bytes
    """The digest that the next event on this branch chains from."""
    dictionary: bytes


ROOT = Record(None, Snapshot(), b"", b"")


class Damaged(Exception):
    """A record is missing or cannot be read."""


class Erased(Damaged):
    """A record is missing because its conversation was erased after the reader had found it."""


def _ancestry() -> Any:
    here = select(records, literal(0).label("depth"))
    chain = here.where(records.c.turn == bindparam("turn"), records.c.seq == bindparam("seq")).cte(recursive=True)
    step = and_(records.c.turn == chain.c.base_turn, records.c.seq == chain.c.base_seq)
    above = select(records, chain.c.depth + 1).join(chain, step).where(chain.c.depth < bindparam("most"))
    return select(chain.union_all(above)).order_by("depth")


_ANCESTRY = _ancestry()


def base_of(row: Row[Any]) -> Place | None:
    return Place(row.base_turn, row.base_seq) if row.base_turn else None


def _build(row: Row[Any], base: Record) -> Record:
    try:
        snapshot, dictionary = delta.decode(row.data, base.snapshot, base.dictionary)
    except ValueError as error:
        raise Damaged(f"record {row.seq} of {row.turn} cannot be read: {error}") from None
    return Record(Place(row.turn, row.seq), snapshot, row.head, dictionary)


def _memory(snapshot: Snapshot) -> int:
    """The bytes that a record holds, less its chat messages, which the parser's cache counts and keeps as long."""
    lists = len(snapshot.request) + len(snapshot.sent) + len(snapshot.prompt) + 8 * len(snapshot.order)
    received = snapshot.received if snapshot.received != snapshot.request else ()
    sent = snapshot.sent if snapshot.sent != snapshot.received else ()
    return 20_000 + 16 * lists + sum([sum(map(len, pieces)) for pieces in (received, sent, snapshot.prompt)])


class Records:
    """Loads records, and keeps the tips of recent branches in memory. Records never change, so nothing goes stale."""

    def __init__(self, caches: Caches) -> None:
        self._cache: Cache[Place, Record] = caches.new()

    def cached(self, place: Place) -> Record | None:
        return self._cache.get(place)

    def remember(self, record: Record, instead_of: Place | None = None) -> None:
        if instead_of:
            self._cache.pop(instead_of)
        if record.place:
            self._cache.put(record.place, record, _memory(record.snapshot))

    def load(self, connection: Connection, place: Place) -> Record:
        rows: list[Row[Any]] = []
        seen: set[Place] = set()
        wanted: Place | None = place
        record = self.cached(place)
        while wanted and not record:
            # Another replica's last turns are usually all that is missing, so start with a few.
            found = connection.execute(_ANCESTRY, {**wanted._asdict(), "most": 2000 if rows else 6}).all()
            if not found and connection.scalar(select(turns.c.vault.is_(None)).where(turns.c.id == wanted.turn)):
                raise Erased("its conversation was erased")
            if not found or wanted in seen:
                raise Damaged(f"record {wanted.seq} of {wanted.turn} is missing")
            seen.add(wanted)
            for row in found:
                rows.append(row)
                wanted = base_of(row)
                if wanted and (record := self.cached(wanted)):
                    break
        record = record or ROOT
        for row in reversed(rows):
            record = _build(row, record)
        return record


def find(connection: Connection, turn: str, kinds: Sequence[Kind], number: int | None = None) -> Place | None:
    """A turn's last record of these kinds, or the one for a given round or side call."""
    query = select(records.c.seq).where(records.c.turn == turn, records.c.kind.in_(kinds))
    if number is not None:
        query = query.where(records.c.number == number)
    seq = connection.scalar(query.order_by(records.c.seq.desc()).limit(1))
    return None if seq is None else Place(turn, seq)


def walk(connection: Connection, vault: int) -> Iterator[tuple[Row[Any], Record, Record | Damaged]]:
    """Every record of a conversation from its stored bytes, as its row, its base and itself, bases first."""
    query = select(records).where(records.c.vault == vault).order_by(records.c.turn, records.c.seq)
    rows = connection.execute(query).all()
    children: dict[Place | None, list[Row[Any]]] = {}
    for row in reversed(rows):
        children.setdefault(base_of(row), []).append(row)
    stack = [(row, ROOT) for row in children.pop(None, [])]
    while stack:
        stop_if_abandoned()
        row, base = stack.pop()
        try:
            record = _build(row, base)
        except Damaged as damage:
            yield row, base, damage
        else:
            yield row, base, record
            stack += [(child, record) for child in children.pop(record.place, [])]
    for row in sorted((row for orphans in children.values() for row in orphans), key=lambda row: (row.turn, row.seq)):
        yield row, ROOT, Damaged(f"record {row.seq} of {row.turn} builds on one that is missing or cannot be read")
