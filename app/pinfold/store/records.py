"""Records: each snapshot stored as its change from another, and read back."""

import operator
import re
import zlib
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, compress, count, groupby
from typing import Any, Generic, Literal, NamedTuple, TypeVar, get_args, get_origin

import msgspec
from msgspec import Struct
from msgspec.structs import fields
from sqlalchemy import Connection, Row, and_, bindparam, literal, select

from pinfold.core.caches import Cache, Caches
from pinfold.core.pin import Pin
from pinfold.core.snapshot import CacheState, Gauge, Mode, Snapshot
from pinfold.core.threads import stop_if_abandoned
from pinfold.core.view import Item
from pinfold.store.tables import records, turns

# ----------------------------------------------------------------------------------------------------------------------
# A snapshot as its change from another, so that storage grows with new bytes only.
#
# Each list is written as runs copied from the base's same list or from this snapshot's `request`, and what is left is
# new. The result is deflated with the ancestors' last bytes as a dictionary, since a client sends each reply back.
#
# An image stands in several entries that differ around it: in each API's form, and with and without the cache
# breakpoint
# that its client moves on. Only the first holds it. The others have it cut out, and name where it is.

T = TypeVar("T")
_Places = dict[int, dict[Hashable, int]]
"""Where each entry stands in a list, by the list's `id`. Several lists are built from the same source."""

_FORMAT = b"\x01"
_DICTIONARY_BYTES = 12_000
_SMALL_BYTES, _LARGE_BYTES = 4000, 2**18
_NEW = -1
_LEAST_MEDIA_BYTES = 8000  # the dictionary finds shorter repeats
_MEDIA = re.compile(rb'[",]([A-Za-z0-9+/\\]{%d,}+)' % _LEAST_MEDIA_BYTES)  # base64, as a string or in a `data:` URL
# The further sources of a list, which are always written before it. Runs name them by position, so add at the end only.
_ALSO_FROM = {
    "received": ["request"],
    "sent": ["request", "received"],
    "transcript": ["request"],
    "answer": ["reply"],
    "prompt": ["request"],
}
_BODIES = ("request", "received", "sent", "transcript", "prompt")


class _Loan(NamedTuple):
    """Bytes that are cut out of a new entry, since an entry of a source has them too."""

    new: int
    at: int
    """Where they go back in, once the loans before this one are back."""
    source: int
    entry: int
    start: int
    length: int


class _Delta(Struct, Generic[T], array_like=True, omit_defaults=True):
    runs: list[tuple[int, int, int]]
    """Source, start and length."""
    new: list[T]
    loans: list[_Loan] = []


class _Changes(Struct, array_like=True):
    """How a snapshot differs from its base. None is an unchanged list. Add fields only at the end, with a default."""

    mode: Mode
    edited: bool
    gauge: Gauge | None
    request: _Delta[bytes] | None = None
    received: _Delta[bytes] | None = None
    sent: _Delta[bytes] | None = None
    reply: _Delta[bytes] | None = None
    answer: _Delta[bytes] | None = None
    transcript: _Delta[bytes] | None = None
    history: _Delta[int] | None = None
    order: _Delta[int] | None = None
    view: _Delta[Item] | None = None
    pins: _Delta[Pin] | None = None
    registry: _Delta[Pin] | None = None
    state: _Delta[tuple[str, str]] | None = None
    standing: _Delta[tuple[str, str]] | None = None
    lookalikes: _Delta[str] | None = None
    cache: CacheState | None = None
    prompt: _Delta[bytes] | None = None


def _holds_delta(annotation: Any) -> bool:
    return any(get_origin(option) is _Delta for option in get_args(annotation))


_LISTS = [field.name for field in fields(_Changes) if _holds_delta(field.type)]
_SCALARS = [field.name for field in fields(_Changes) if not _holds_delta(field.type)]
_DECODER = msgspec.msgpack.Decoder(_Changes)


def _match(target: Sequence[Any], at: int, source: Sequence[Any], start: int) -> int:
    """How many entries agree from these places on. Slices are compared, so that the loop runs in C."""
    most, done, step = min(len(target) - at, len(source) - start), 0, 1
    while done < most:
        step = min(step, most - done)
        ours, theirs = target[at + done : at + done + step], source[start + done : start + done + step]
        if ours != theirs:
            return done + next(compress(count(), map(operator.ne, ours, theirs)), step)
        done, step = done + step, min(step * 4, 1024)
    return most


def _diff(target: Sequence[Hashable], sources: Sequence[Sequence[Hashable]], places: _Places) -> _Delta[Any]:
    before = sources[0]
    if len(sources) == 1 and target[: len(before)] == before:  # the usual cases, which need no search
        return _Delta([(0, 0, len(before)), (_NEW, 0, len(target) - len(before))], list(target[len(before) :]))
    if target == sources[-1] or not target:
        return _Delta([(len(sources) - 1, 0, len(target))], [])
    delta: _Delta[Any] = _Delta([], [])
    cursors = [0] * len(sources)
    at = 0
    while at < len(target):
        length, source, start = max((_match(target, at, s, cursors[n]), n, cursors[n]) for n, s in enumerate(sources))
        for number, entries in enumerate(sources):
            if length <= 1 and cursors[number] < len(entries):
                if id(entries) not in places:
                    places[id(entries)] = dict(zip(entries, count()))
                if (place := places[id(entries)].get(target[at])) is not None:
                    length, source, start = max(
                        (length, source, start), (_match(target, at, entries, place), number, place)
                    )
        if length:
            delta.runs.append((source, start, length))
            cursors[source] = start + length if length > 1 else cursors[source]
        else:
            if delta.runs and delta.runs[-1][0] == _NEW:
                delta.runs[-1] = (_NEW, delta.runs[-1][1], delta.runs[-1][2] + 1)
            else:
                delta.runs.append((_NEW, len(delta.new), 1))
            delta.new.append(target[at])
        at += length or 1
    return delta


def _media_in(sources: Sequence[Sequence[bytes]], kept: Sequence[bytes]) -> Iterator[tuple[bytes, int, int, int]]:
    """The media that a new entry is likely to repeat, newest first, each with its source, entry and start.

    Those of the base's list count only where this one no longer has their entry, so a new image reads no history.
    """
    for source, entries in enumerate(sources[:2]):
        unchanged = set() if source else set(kept)
        for place in reversed(range(len(entries))):
            if len(entry := entries[place]) >= _LEAST_MEDIA_BYTES and entry not in unchanged:
                yield from ((found[1], source, place, found.start(1)) for found in _MEDIA.finditer(entry))


def _borrow_media(delta: _Delta[bytes], target: Sequence[bytes], sources: Sequence[Sequence[bytes]]) -> None:
    offered, places = _media_in(sources, target), dict[int, tuple[int, int, int]]()

    def find(media: bytes) -> tuple[int, int, int] | None:
        while hash(media) not in places and (other := next(offered, None)):
            places.setdefault(hash(other[0]), other[1:])
        place = places.get(hash(media))
        return place if place and sources[place[0]][place[1]].startswith(media, place[2]) else None

    for number, entry in enumerate(delta.new):
        rest, done = [], 0
        for found in _MEDIA.finditer(entry) if len(entry) >= _LEAST_MEDIA_BYTES else ():
            if place := find(found[1]):
                delta.loans.append(_Loan(number, found.start(1), *place, found.end() - found.start(1)))
                rest.append(entry[done : found.start(1)])
                done = found.end()
        if rest:
            delta.new[number] = b"".join([*rest, entry[done:]])


def _return_media(delta: _Delta[bytes], sources: Sequence[Sequence[bytes]]) -> None:
    for number, loans in groupby(delta.loans, key=operator.attrgetter("new")):
        whole = bytearray(delta.new[number])
        for _, at, source, entry, start, length in loans:
            whole[at:at] = sources[source][entry][start : start + length]
        delta.new[number] = bytes(whole)


def encode(snapshot: Snapshot, base: Snapshot, dictionary: bytes) -> tuple[bytes, bytes]:
    """The data to store, and the dictionary for records that build on it."""
    values = {name: getattr(snapshot, name) for name in _SCALARS}
    places: _Places = {}
    for name in _LISTS:
        target, before = getattr(snapshot, name), getattr(base, name)
        if target is not before and target != before:
            also = [getattr(snapshot, source) for source in _ALSO_FROM.get(name, ())]
            if len(also) > 1 and also[-1] is also[-2]:  # a chat client's request is what was received
                also.pop()
            values[name] = _diff(target, [before, *also], places)
            if name in _BODIES:
                _borrow_media(values[name], target, [before, *also])
    plain = msgspec.msgpack.encode(_Changes(**values))
    return _FORMAT + _deflated(plain, dictionary), _next_dictionary(dictionary, plain)


def _deflated(plain: bytes, dictionary: bytes) -> bytes:
    if len(plain) <= _SMALL_BYTES:  # the usual tables would take longer to set up than to use
        deflate = zlib.compressobj(level=4, wbits=14, memLevel=5, zdict=dictionary)
    else:
        deflate = zlib.compressobj(level=1 if len(plain) > _LARGE_BYTES else 4, zdict=dictionary)
    return deflate.compress(plain) + deflate.flush()


def decode(data: bytes, base: Snapshot, dictionary: bytes) -> tuple[Snapshot, bytes]:
    """The snapshot in a record's data, and the dictionary for later records. Raises ValueError if it is damaged."""
    try:
        if not data.startswith(_FORMAT):
            raise ValueError("unknown format")
        plain = zlib.decompressobj(zdict=dictionary).decompress(data[1:])
        changes = _DECODER.decode(plain)
        values = {name: getattr(changes, name) for name in _SCALARS}
        for name in _LISTS:
            values[name] = getattr(base, name)
            if delta := getattr(changes, name):
                sources = [values[name], *(values[source] for source in _ALSO_FROM.get(name, ())), delta.new]
                _return_media(delta, sources)
                values[name] = _joined([sources[source][at : at + length] for source, at, length in delta.runs])
    except (zlib.error, msgspec.MsgspecError, LookupError, TypeError) as error:
        raise ValueError(str(error)) from None
    return Snapshot(**values), _next_dictionary(dictionary, plain)


def _joined(runs: list[Sequence[Any]]) -> tuple[Any, ...]:
    """The runs as one tuple. The short ones are joined first, so that the history is copied only once more."""
    if not runs:
        return ()
    longest = max(range(len(runs)), key=lambda at: len(runs[at]))
    before, after = (tuple(chain.from_iterable(side)) for side in (runs[:longest], runs[longest + 1 :]))
    return before + tuple(runs[longest]) + after


def _next_dictionary(dictionary: bytes, plain: bytes) -> bytes:
    return (dictionary + plain[-_DICTIONARY_BYTES:])[-_DICTIONARY_BYTES:]


# ----------------------------------------------------------------------------------------------------------------------
# Reading records back. Replay joins stored bytes; it never compiles again.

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
        snapshot, dictionary = decode(row.data, base.snapshot, base.dictionary)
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
