"""What the pin tables and the pin events say was pinned, and when. Each is checked against the other."""

import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import Row

from pinfold.audit.causes import Logged, fact
from pinfold.audit.findings import Findings
from pinfold.core.pin import Pin
from pinfold.core.registry import PinSpec
from pinfold.store import events, ids
from pinfold.store.conversations import Vault
from pinfold.store.evidence import PinEvidence


class State(NamedTuple):
    since: int
    pin: Pin | None
    """None while it is released, expired, or meant for another conversation or user."""
    for_user: bool = False
    needs: frozenset[str] = frozenset()
    """The keys of its project and its file. It applies only to a turn that ran within them."""


@dataclass
class Timeline:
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
        self.timelines: dict[str, Timeline] = {}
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
        """An erasure accounts only for a pin of that conversation, or for one that was a user's."""
        last, for_user = logged[-1], any(fact(event, "for_user") for event in logged)
        later = (erasure for erasure in self._evidence.erasures if erasure.id > last.id)
        return any(for_user if e.type == "user.erased" else e.conversation == last.conversation for e in later)

    def _follow(self, row: Row[Any], logged: Sequence[Logged]) -> None:
        timeline, made = Timeline(), []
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

    def _add_version(self, timeline: Timeline, row: Row[Any], event: Logged) -> None:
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
        """A marked or detected pin must be in the tables too, where operators see and release it."""
        stored = self._versions.get((pin.id, 1))
        try:
            same = stored is not None and json.loads(stored.data)["text"] == pin.text
        except (ValueError, LookupError, TypeError):
            same = False
        if not same:
            self._altered(pin.id, "listed text is missing, or is not the one in the conversation")

    def _altered(self, pin: str, how: str) -> None:
        self._findings.add("pin_altered", f"Pin {pin}'s {how}.", pin=pin)
