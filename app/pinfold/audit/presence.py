"""Presence: every active pin is in every prompt."""

import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace
from sqlalchemy import Row

from pinfold.audit.attribution import Diff, deferred_tools
from pinfold.audit.commits import Findings, Logged, LoggedCommit, fact
from pinfold.core.message import quote
from pinfold.core.pin import Pin, PinSpec
from pinfold.protect.verify import reader_of, verify, verify_translation
from pinfold.store import events, ids
from pinfold.store.conversations import Vault
from pinfold.store.evidence import PinEvidence
from pinfold.wire.body import assemble

# ----------------------------------------------------------------------------------------------------------------------
# What the pin tables and the pin events say was pinned, and when. Each is checked against the other.


class State(NamedTuple):
    since: int
    pin: Pin | None
    """None while it is released, expired, or meant for another conversation or user."""
    for_user: bool = False
    needs: frozenset[str] = frozenset()
    """The keys of its project and its file. It applies only to a turn that ran within them."""


@dataclass
class PinStates:
    states: list[State] = field(default_factory=lambda: [State(0, None)])

    def add(self, state: State, expires: int | None = None) -> None:
        self.states = [earlier for earlier in self.states if earlier.since < state.since or not earlier.since]
        self.states += [state, *([State(max(expires, state.since), None)] if expires else [])]

    def between(self, start: int, end: int, owned: bool, within: Sequence[str] | None) -> list[Pin | None]:
        """Every form that the pin had in this time, oldest first. `within` is None for a turn from before 0.3.0."""
        first, last = (bisect_right(self.states, moment, key=lambda state: state.since) for moment in (start, end))
        return [
            state.pin if (owned or not state.for_user) and (within is None or state.needs.issubset(within)) else None
            for state in self.states[max(first - 1, 0) : last]
        ]


class PinHistory:
    def __init__(self, evidence: PinEvidence, vault: Vault, findings: Findings) -> None:
        self._evidence, self._vault, self._findings = evidence, vault, findings
        self.rows = {row.id: row for row in evidence.pins}
        self._versions = {(row.pin, row.version): row for row in evidence.versions}
        self.timelines: dict[str, PinStates] = {}
        """Of the registry pins that ever applied to this conversation."""
        self.released: dict[str, int] = {}
        logged: dict[str, list[Logged]] = defaultdict(list)
        for event in evidence.events:
            logged[str(fact(event, "pin"))].append(event)
            if events.seal(event._mapping) != event.digest:
                findings.add("event_altered", f"Event {event.id} does not match its digest.", event=event.id)
        for pin in {**self.rows, **logged}:
            if pin in self.rows:
                self._follow(self.rows[pin], logged[pin])
            elif not self._was_erased(logged[pin]):
                findings.add("pin_missing", f"Pin {pin} has events, but is gone from the pin tables.", pin=pin)

    def _was_erased(self, logged: Sequence[Logged]) -> bool:
        """Whether an erasure explains a missing pin: one of its conversation, or of a user if it was a user's."""
        last, for_user = logged[-1], any(fact(event, "for_user") for event in logged)
        later = (erasure for erasure in self._evidence.erasures if erasure.id > last.id)
        return any(for_user if e.type == "user.erased" else e.conversation == last.conversation for e in later)

    def _follow(self, row: Row[Any], logged: Sequence[Logged]) -> None:
        timeline, made = PinStates(), []
        for event in logged:
            if event.type == "pin.released":
                timeline.add(State(event.created_at, None))
                self.released[row.id] = event.created_at
            else:
                made.append(fact(event, "version"))
                self._add_version(timeline, row, event)
        released = bool(logged) and logged[-1].type == "pin.released"
        versions = list(range(1, row.version + 1)) if row.source == "registry" else []
        if made != versions or released != (row.status == "released"):
            self._altered(row.id, "status or version is not what its events say")
        if any(state.pin for state in timeline.states):
            self.timelines[row.id] = timeline

    def _add_version(self, timeline: PinStates, row: Row[Any], event: Logged) -> None:
        number = fact(event, "version")
        stored = self._versions.get((row.id, number)) if isinstance(number, int) else None
        if not stored or ids.digest(row.salt, stored.data).hex() != fact(event, "text"):
            self._altered(row.id, f"version {number} {'does not match its digest' if stored else 'is missing'}")
            timeline.add(State(event.created_at, None))
            return
        spec = PinSpec.stored(stored.data)
        applies = spec.conversation in (None, self._vault.name) and spec.user in (None, self._vault.user)
        pin = Pin(row.id, spec.kind, "registry", spec.text, number, spec.placement) if applies else None
        expires = round(spec.expires_at.timestamp() * 1e6) if spec.expires_at else None
        needs = frozenset(filter(None, [fact(event, "project"), row.file_key]))
        timeline.add(State(event.created_at, pin, spec.user is not None, needs), expires)

    def check_listed(self, pin: Pin) -> None:
        """Checks that a marked or detected pin is in the tables too, where operators see and release it."""
        stored = self._versions.get((pin.id, 1))
        try:
            same = stored is not None and json.loads(stored.data)["text"] == pin.text
        except (ValueError, LookupError, TypeError):
            same = False
        if not same:
            self._altered(pin.id, "listed text is missing, or is not the one in the conversation")

    def _altered(self, pin: str, how: str) -> None:
        self._findings.add("pin_altered", f"Pin {pin}'s {how}.", pin=pin)


# ----------------------------------------------------------------------------------------------------------------------
# Presence: every active pin is in every prompt.

GRACE = 2_000_000
"""Microseconds. A pin's change is stamped before it commits, and by another replica's clock."""

Seen = Literal["present", "missing", "unapplied"]
Version = tuple[str, int]
"""A pin's id and its version's number."""


@dataclass
class Presence:
    history: PinHistory
    findings: Findings
    seen: dict[Version, dict[str, Seen]] = field(default_factory=lambda: defaultdict(dict))
    """For each version of a pin, the turns in which it was active."""

    def check_carried(self, commit: LoggedCommit) -> None:
        """Checks that a marked or detected pin left its branch only by a release, a demotion or its user's word."""
        before, after = commit.base.snapshot.pins, commit.snapshot.pins
        if before is after:
            return
        for pin in set(after).difference(before):
            self.history.check_listed(pin)
        demoted = {fact(event, "pin") for event in commit.events if event.type in ("pin.demoted", "pin.ended")}
        latest = max((event.created_at for event in commit.events), default=0) + GRACE
        for gone in {pin.id for pin in before} - {pin.id for pin in after} - demoted:
            if self.history.released.get(gone, latest) >= latest:
                message = f"Pin {gone} left its branch, though it was neither released nor demoted."
                self.findings.add("pin_absent", message, commit.turn, pin=gone)
                self.seen[gone, 1][commit.turn] = "missing"

    def check_round(self, diff: Diff, wire: str | None) -> None:
        commit = diff.commit
        registry = self._registry(commit)
        if commit.snapshot.mode == "apply":
            self._verify(diff, wire, [*registry, *_in_their_roles(commit)])
            return
        for pin in registry:
            self._note(pin, commit, "unapplied")
        for pin in commit.snapshot.pins:
            held = _client_holds(diff, pin)
            self._note(pin, commit, "present" if held else "missing")
            if not held:
                message = f"The client itself dropped pin {pin.id}, and this profile puts nothing back."
                self.findings.add("client_dropped", message, commit.turn, pin=pin.id)

    def _registry(self, commit: LoggedCommit) -> list[Pin]:
        """What the tables and events required when the turn read its pins, and whatever more the turn says it read."""
        last = commit.events[-1] if commit.events else None
        read_at, owned = fact(last, "pins_read"), bool(fact(last, "owned"))
        claimed = {pin.id: pin for pin in commit.snapshot.registry}
        if not isinstance(read_at, int):
            return list(claimed.values())  # its event is lost or altered, which replay reports
        settled = {(pin.id, pin.version) for pin in commit.base.snapshot.registry}
        required = dict(claimed)
        for name, timeline in self.history.timelines.items():
            forms = timeline.between(read_at - GRACE, read_at + GRACE, owned, fact(last, "within"))
            # A version that an earlier turn saw had committed, so no form before it can have been read.
            seen = (at for at, form in enumerate(forms) if form and (name, form.version) in settled)
            forms = forms[next(seen, 0) :]
            if name in claimed and any(form and form.text == claimed[name].text for form in forms):
                continue
            if all(forms) and forms[-1]:
                required[name] = forms[-1]
        return list(required.values())

    def _verify(self, diff: Diff, wire: str | None, pins: list[Pin]) -> None:
        commit, snapshot = diff.commit, diff.commit.snapshot
        if not pins and snapshot.sent == snapshot.received:
            return
        named = {pin.id: pin for pin in pins}
        absent = set()
        for fault in _faults(diff, wire, pins):
            if pin := next((word for word in fault.split() if word in named), None):
                absent.add(pin)
                self.findings.add("pin_absent", f"Pin {pin} is missing or out of place.", commit.turn, pin=pin)
            else:
                self.findings.add("implicit_absent", f"In the prompt, {fault}.", commit.turn)
        for name, found in named.items():
            self._note(found, commit, "missing" if name in absent else "present")

    def _note(self, pin: Pin, commit: LoggedCommit, seen: Seen) -> None:
        turns = self.seen[pin.id, pin.version]
        if turns.get(commit.turn) != "missing":
            turns[commit.turn] = seen


def _faults(diff: Diff, wire: str | None, pins: list[Pin]) -> list[str]:
    api, snapshot = diff.commit.api, diff.commit.snapshot
    sent, received = b"".join(snapshot.sent), _protected_part(diff)
    deferred = deferred_tools(diff.commit.causes.standing)
    if reader_of(api).is_stored_form:
        return verify(sent, received, pins, deferred)
    chat = b"".join(snapshot.prompt or snapshot.sent)
    return verify_translation(api, sent, chat, received, pins, deferred, same_api=wire == api)


def _in_their_roles(commit: LoggedCommit) -> Iterable[Pin]:
    """A commit's pins in the roles that they are sent in. One whose message was dropped goes in the user role."""
    for pin in commit.snapshot.pins:
        yield pin if pin.role == "user" or pin.number in commit.snapshot.history else replace(pin, role="user")


def _protected_part(diff: Diff) -> bytes:
    """The request without the messages that the verifier skips, since parsing them for every turn is quadratic."""
    request = diff.commit.request
    system = filter(diff.reader.is_system, request.messages[1:])
    fields = {"tools": request.fields.get("tools", b"null"), "messages": b""}
    return b"".join(assemble(fields, [*request.messages[:1], *system]))


def _client_holds(diff: Diff, pin: Pin) -> bool:
    messages, place = diff.commit.sent.messages, diff.places.get(pin.number or 0)
    likely = [] if place is None else messages[place : place + 1]
    return any(pin.text.strip() in quote(diff.reader.message(raw).text) for raw in (*likely, *messages))
