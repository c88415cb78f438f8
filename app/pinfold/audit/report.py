"""The audit. It recomputes from stored bytes, so it can fail."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sqlalchemy import Connection

from pinfold.audit import attribution, replay
from pinfold.audit.bodies import Reader
from pinfold.audit.commits import commits
from pinfold.audit.diff import Diff
from pinfold.audit.findings import Finding, Findings
from pinfold.audit.presence import Presence, Seen
from pinfold.audit.registry import PinHistory
from pinfold.core.pin import Pin
from pinfold.store import evidence as store
from pinfold.store.evidence import Evidence, PinEvidence
from pinfold.store.records import Damaged, Place


@dataclass(frozen=True)
class Check:
    findings: list[Finding]
    complete: bool = True
    """False if some prompts could not be looked at: they are erased, or their records are damaged."""

    @property
    def ok(self) -> bool | None:
        return False if self.findings else True if self.complete else None


@dataclass(frozen=True)
class Report:
    turns: int
    erased: bool
    presence: Check
    attribution: Check
    replay: Check
    pins: Mapping[str, Pin] = field(default_factory=dict)
    """Every pin that was active in some turn, in its newest version."""
    seen: Mapping[str, Mapping[str, Seen]] = field(default_factory=dict)
    """By pin, then by turn."""

    @property
    def unapplied(self) -> bool:
        """Whether a registry pin was active in a turn whose profile adds none."""
        return any("unapplied" in turns.values() for turns in self.seen.values())


def gather(connection: Connection, tenant: str, key: str) -> tuple[Evidence, PinEvidence]:
    with store.one_moment(connection):
        return store.of_conversation(connection, key), store.of_pins(connection, tenant, key)


def audit(evidence: Evidence, pins: PinEvidence) -> Report:
    absent, unexplained, broken = Findings(), Findings(), Findings()
    if not (vault := evidence.vault):
        replay.check_log(evidence, set(), broken)
        return Report(len(evidence.turns), True, Check([], False), Check([], False), Check(broken.first()))
    presence, reader = Presence(PinHistory(pins, vault, broken), absent), Reader()
    wires = {turn.id: turn.wire for turn in evidence.turns}
    stored: set[Place] = set()
    unchecked = {Place(e.turn, e.seq) for e in evidence.events if e.type == "turn.sent"}
    erased = {turn.id for turn in evidence.turns if not turn.vault}  # before its id was used again
    for commit in commits(evidence):
        stored.add(commit.place)
        replay.check_commit(commit, vault, broken)
        if not commit.damage:
            presence.check_carried(commit)
        if commit.is_round:
            try:
                diff = Diff(commit, reader)
                presence.check_round(diff, wires.get(commit.turn))
                attribution.check(diff, wires.get(commit.turn), unexplained)
                unchecked.discard(commit.place)
            except Damaged as damage:
                broken.add("record_unreadable", f"A record makes no sense: {damage}.", commit.turn)
    replay.check_log(evidence, stored, broken)
    complete = all(place.turn in erased for place in unchecked)
    checks = Check(absent.first(), complete), Check(unexplained.first(), complete), Check(broken.first())
    return Report(len(evidence.turns), False, *checks, presence.pins, presence.seen)
