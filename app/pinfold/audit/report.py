"""The audit. It recomputes from stored bytes, so it can fail."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sqlalchemy import Connection

from pinfold.audit import attribution, replay
from pinfold.audit.absences import Kind, grouped
from pinfold.audit.bodies import Reader
from pinfold.audit.commits import commits
from pinfold.audit.diff import Diff
from pinfold.audit.findings import Finding, Findings
from pinfold.audit.presence import Presence, Seen, Version
from pinfold.audit.registry import PinHistory
from pinfold.audit.rules import Rule, RuleWatch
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
class Absence:
    """The turns whose prompts lacked a user's rule for one reason."""

    pin: str
    reason: Kind
    turns: list[str]


@dataclass(frozen=True)
class Report:
    turns: int
    erased: bool
    presence: Check
    attribution: Check
    replay: Check
    seen: Mapping[Version, Mapping[str, Seen]] = field(default_factory=dict)
    """For each version of a pin, the turns in which it was active."""
    rules: Mapping[str, Rule] = field(default_factory=dict)
    """Users' rules by pin, with the later turns in which they were not active."""
    checked: frozenset[str] = frozenset()
    """The turns whose prompts were read. The others sent none, or are erased or damaged."""

    @property
    def absent_rules(self) -> dict[str, Rule]:
        return {pin: rule for pin, rule in self.rules.items() if rule.absent}

    @property
    def absences(self) -> list[Absence]:
        return [
            Absence(pin, reason.kind, turns)
            for pin, rule in self.rules.items()
            for reason, turns in grouped(rule.absent)
        ]

    @property
    def demoted_rules(self) -> dict[str, Rule]:
        return {pin: rule for pin, rule in self.rules.items() if rule.demoted}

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
    watch, checked = RuleWatch(evidence, pins, reader), set()
    wires = {turn.id: turn.wire for turn in evidence.turns}
    stored: set[Place] = set()
    unchecked = {Place(e.turn, e.seq) for e in evidence.events if e.type == "turn.sent"}
    erased = {turn.id for turn in evidence.turns if not turn.vault}  # before its id was used again
    for commit in commits(evidence):
        stored.add(commit.place)
        replay.check_commit(commit, vault, broken)
        if commit.damage:
            continue
        presence.check_carried(commit)
        try:
            watch.see(commit)
            if commit.is_round:
                diff = Diff(commit, reader)
                presence.check_round(diff, wires.get(commit.turn))
                attribution.check(diff, wires.get(commit.turn), unexplained)
                unchecked.discard(commit.place)
                checked.add(commit.turn)
        except Damaged as damage:
            broken.add("record_unreadable", f"A record makes no sense: {damage}.", commit.turn)
    replay.check_log(evidence, stored, broken)
    complete = all(place.turn in erased for place in unchecked)
    checks = Check(absent.first(), complete), Check(unexplained.first(), complete), Check(broken.first())
    return Report(len(evidence.turns), False, *checks, presence.seen, watch.rules, frozenset(checked))
