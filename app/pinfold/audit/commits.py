"""A conversation's log as the audit reads it: its commits, their bodies and causes, and the findings on them."""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from sqlalchemy import Row

from pinfold.audit.originals import parse
from pinfold.core.errors import ApiError
from pinfold.core.json import load
from pinfold.core.message import SYSTEM_ROLES, Message, clean, from_runs, parse_ref
from pinfold.core.snapshot import Snapshot
from pinfold.core.view import Item, View
from pinfold.store.evidence import AuditEvidence
from pinfold.store.records import Damaged, Place, Record
from pinfold.wire.body import Fragments, split
from pinfold.wire.chat.message import is_text_part

# ----------------------------------------------------------------------------------------------------------------------
# What an audit found wrong.

MOST_FINDINGS = 100


@dataclass
class Finding:
    code: str
    """Of presence: `pin_absent`, `implicit_absent` (a system message or a tool changed) or `client_dropped`. Of
    attribution: `unexplained_` and what it is. Of replay: the part, and how it is wrong, such as `event_altered`."""
    message: str
    """Holds no text from the conversation."""
    turn: str | None = None
    """The first turn that it was found in."""
    pin: str | None = None
    event: int | None = None
    turns: int = 0
    """How many turns it was found in."""


class Findings:
    """Collects an audit's findings. A fault that lasts for many turns is one finding."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], tuple[Finding, set[str]]] = {}
        self.added = 0

    def add(
        self, code: str, message: str, turn: str | None = None, *, pin: str | None = None, event: int | None = None
    ) -> None:
        self.added += 1
        finding, turns = self._found.setdefault((code, message), (Finding(code, message, turn, pin, event), set()))
        if turn:
            turns.add(turn)
            finding.turn, finding.turns = min(turn, finding.turn or turn), len(turns)

    def first(self) -> list[Finding]:
        found = [finding for finding, _ in self._found.values()]
        return sorted(found, key=lambda finding: finding.turn or "")[:MOST_FINDINGS]


# ----------------------------------------------------------------------------------------------------------------------
# Reads stored bodies. A long conversation repeats its messages in every turn, so each is parsed once.

_HOLE = f'"{secrets.token_hex(6)}"'.encode()
_NO_LIMIT = 2**31


class StoredBody(NamedTuple):
    fields: dict[str, bytes]
    """All but the messages, as they were written."""
    messages: list[bytes]
    first: int | None = None
    """The fragment that is the first message. None if the body was not cut at its messages."""

    def fragment_of(self, message: int) -> int | None:
        return self.first + 2 * message if self.first and 0 <= message < len(self.messages) else None


def read_body(fragments: Fragments, history: str = "messages") -> StoredBody:
    """Parses a stored body. Every second fragment is a whole value, so only what lies between them is read."""
    try:
        return _read_around(fragments, history) or _read(b"".join(fragments), history)
    except ApiError:
        raise Damaged("a stored body is not a chat request") from None


def _read(raw: bytes, history: str) -> StoredBody:
    body = split(raw, history, _NO_LIMIT)
    return StoredBody(dict(body.fields), body.items)


def _read_around(fragments: Fragments, history: str) -> StoredBody | None:
    """Parses what lies between a body's values. None if the fragments were not cut at values."""
    values = fragments[1::2]
    try:
        fields, holes, _ = _read(_HOLE.join(fragments[::2]), history)
    except ApiError:
        return None
    if holes.count(_HOLE) != len(holes) or len(holes) + list(fields.values()).count(_HOLE) != len(values):
        return None
    messages, first, at = [], None, 0
    for name, value in fields.items():
        if name == history:
            messages, first, at = list(values[at : at + len(holes)]), 2 * at + 1, at + len(holes)
        elif value == _HOLE:
            fields[name], at = values[at], at + 1
    return StoredBody(fields, messages, first)


@dataclass(frozen=True)
class Parsed:
    message: Message

    @cached_property
    def _json(self) -> dict[str, Any]:
        return dict(load(self.message.raw))

    @cached_property
    def texts(self) -> list[str]:
        """The runs of text, which only images divide."""
        if not self.message.images:
            return [self.message.text]
        parts = filter(is_text_part, self._json["content"])
        return [clean(part if isinstance(part, str) else part["text"]) for part in parts]

    @cached_property
    def media(self) -> list[Any]:
        return [part for part in self._json["content"] if not is_text_part(part)] if self.message.images else []

    @cached_property
    def envelope(self) -> dict[str, Any]:
        """A message's role, calls and other fields, without its content."""
        return {name: value for name, value in self._json.items() if name != "content"}


class Reader:
    """Parses stored messages, each once. It lives for one request, so erasure has nothing to clear."""

    def __init__(self) -> None:
        self.parsed = parsed = cache(self._parse)
        self.is_system = cache(lambda raw: parsed(raw).message.role in SYSTEM_ROLES)

    @staticmethod
    def _parse(raw: bytes) -> Parsed:
        try:
            return Parsed(parse(raw))
        except ValueError:
            raise Damaged("a stored message is not a chat message") from None

    def message(self, raw: bytes) -> Message:
        return self.parsed(raw).message


# ----------------------------------------------------------------------------------------------------------------------
# Which event accounts for each part of a view. An event counts only if it was committed with the change itself.

Logged = Row[Any]
"""A row of the events table."""

_SHAPE_NOTHING = ("edit.rejected", "edit.restored", "edit.withdrawn", "edit.recalled")


@dataclass(frozen=True)
class Causes:
    items: Mapping[Item, Logged] = field(default_factory=dict)
    """For edited messages and for blocks."""
    folded: Mapping[int, Logged] = field(default_factory=dict)
    spliced: Mapping[int, Logged] = field(default_factory=dict)
    pins: Mapping[str, Logged] = field(default_factory=dict)
    """Where each marked or detected pin was found."""
    standing: Mapping[str, Logged] = field(default_factory=dict)
    """The `request.*` changes in force, by name."""

    def after(self, base: Snapshot, snapshot: Snapshot, events: Sequence[Logged]) -> "Causes":
        causes = self._with_notices(snapshot, events)
        before, view = base.view, snapshot.view
        if view is before or (view[: len(before)] == before and all(map(is_whole, view[len(before) :]))):
            return causes
        return causes._with_edits(before, view, [event for event in events if event.type.startswith("edit.")])

    def _with_notices(self, snapshot: Snapshot, events: Sequence[Logged]) -> "Causes":
        standing = {**self.standing, **{event.type.removeprefix("request."): event for event in events}}
        spliced = {n: event for event in events if event.type == "request.spliced" for n in numbers(event)}
        pins = {str(fact(event, "pin")): event for event in events if event.type == "pin.created"}
        return replace(
            self,
            standing={name: standing[name] for name, _ in snapshot.standing if name in standing},
            spliced={**self.spliced, **spliced} if spliced else self.spliced,
            pins={**self.pins, **pins} if pins else self.pins,
        )

    def _with_edits(self, before: View, view: View, edits: Sequence[Logged]) -> "Causes":
        named = [(event, set(numbers(event))) for event in reversed(edits)]
        known, items = set(before), {}
        for item in view:
            if not is_whole(item):
                own = set(item.numbers or from_runs(item.quotes))
                fresh = (event for event, refs in named if event.type == f"edit.{item.change}" and refs & own)
                if event := next(fresh, None) if item not in known else self.items.get(item):
                    items[item] = event
        shaping = [(event, refs) for event, refs in named if is_edit(event) and event.type not in _SHAPE_NOTHING]
        latest = {n: event for event, refs in reversed(shaping) for n in refs}
        was = covered(before)
        found = ((n, self.folded.get(n) if n in was else latest.get(n)) for n in covered(view))
        return replace(self, items=items, folded={number: event for number, event in found if event})


def is_whole(item: Item) -> bool:
    return item.number is not None and item.change == "kept"


def covered(view: View) -> set[int]:
    return set().union(*(range(first, last + 1) for item in view for first, last in item.covers))


def is_edit(event: Logged) -> bool:
    """Whether an event records an edit. The size notes of `editor` do not count, as they remove nothing."""
    return bool(event.type.startswith("edit.") and not fact(event, "size_note"))


def unsent_edits(events: Sequence[Logged]) -> set[int]:
    """The ids of the edits that a failed turn made after its last prompt, if it sent any. No model saw them."""
    waiting: dict[str, list[int]] = {}
    unsent: set[int] = set()
    for event in events:
        if event.type.startswith("edit."):
            waiting.setdefault(event.turn, []).append(event.id)
        elif event.type in ("turn.sent", "turn.completed"):
            waiting.pop(event.turn, None)
        elif event.type == "turn.failed":
            unsent.update(waiting.pop(event.turn, ()))
    return unsent


def numbers(event: Logged) -> list[int]:
    refs = event.refs if isinstance(event.refs, list) else []
    return [ref.number for name in refs if (ref := parse_ref(str(name)))]


def fact(event: Logged | None, name: str) -> Any:
    """A field of an event's data, or None. A tampered row may hold any JSON, which must not crash the audit."""
    return event.data.get(name) if event and isinstance(event.data, dict) else None


# ----------------------------------------------------------------------------------------------------------------------
# A conversation's log as its commits, each with what its ancestors established.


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
        """The prompt in chat form. `replay.py` checks that the bytes that left say the same."""
        return read_body(self.snapshot.prompt or self.snapshot.sent)

    @property
    def api(self) -> str:
        """The API in which the request was sent."""
        return str(fact(self.events[-1] if self.events else None, "api") or "chat")


def by_place(events: Sequence[Logged]) -> dict[Place, list[Logged]]:
    found = defaultdict(list)
    for event in events:
        if event.turn:
            found[Place(event.turn, event.seq)].append(event)
    return dict(found)


def commits(evidence: AuditEvidence) -> Iterator[LoggedCommit]:
    """A conversation's commits, each after its base."""
    events = by_place(evidence.events)
    known: dict[Place | None, Causes] = {None: Causes()}
    for row, base, record in evidence.records:
        own = events.get(Place(row.turn, row.seq), [])
        if isinstance(record, Damaged):
            yield LoggedCommit(row, base, Snapshot(), own, Causes(), record)
        else:
            known[record.place] = known[base.place].after(base.snapshot, record.snapshot, own)
            yield LoggedCommit(row, base, record.snapshot, own, known[record.place])
