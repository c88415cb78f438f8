"""The audit. It recomputes from stored bytes, so it can fail."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from sqlalchemy import Connection

from pinfold.audit import attribution, replay
from pinfold.audit.abridged import Settled
from pinfold.audit.absences import Kind, grouped
from pinfold.audit.bodies import Reader
from pinfold.audit.commits import LoggedCommit, commits
from pinfold.audit.diff import Diff
from pinfold.audit.findings import Finding, Findings
from pinfold.audit.presence import Presence, Seen, Version
from pinfold.audit.registry import PinHistory
from pinfold.audit.rules import Rule, RuleWatch
from pinfold.store import evidence as store
from pinfold.store.evidence import Evidence, PinEvidence
from pinfold.store.records import Damaged, Place

_MALFORMED = (ValueError, LookupError, AttributeError)  # from a body that cannot be abridged, and so is checked whole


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


class _Rounds:
    """Checks presence and attribution in each round: abridged where that finds nothing, and else whole."""

    def __init__(self, evidence: Evidence, presence: Presence, unexplained: Findings, reader: Reader) -> None:
        self._presence, self._unexplained, self._reader = presence, unexplained, reader
        self._wires = {turn.id: turn.wire for turn in evidence.turns}
        self._settled: dict[Place | None, Settled] = {}

    def see(self, commit: LoggedCommit) -> None:
        """Takes each undamaged commit, after its base."""
        settled = self._settled.get(commit.base.place, Settled()).carried(commit)
        if commit.is_round:
            if not (short := self._sound_abridged(commit, settled)):
                settled, short = Settled(), self._sound_whole(commit)
            with suppress(Damaged, *_MALFORMED):
                further = short and settled.further(short, lambda raw: self._reader.message(raw).role)
                settled = further if further and self._sound_abridged(commit, further) else settled
        self._settled[commit.place] = settled

    def _sound_whole(self, commit: LoggedCommit) -> LoggedCommit | None:
        before = self._presence.findings.added + self._unexplained.added
        diff, wire = Diff(commit, self._reader), self._wires.get(commit.turn)
        self._presence.check_round(diff, wire)
        attribution.check(diff, wire, self._unexplained)
        return commit if self._presence.findings.added + self._unexplained.added == before else None

    def _sound_abridged(self, commit: LoggedCommit, settled: Settled) -> LoggedCommit | None:
        if not settled.history:
            return None
        findings, wire = Findings(), self._wires.get(commit.turn)
        presence, (short, pinned) = Presence(self._presence.history, findings), settled.abridged(commit)
        with suppress(Damaged, *_MALFORMED):
            presence.check_round(Diff(pinned, self._reader), wire)
            attribution.check(Diff(short, self._reader), wire, findings)
            if not findings.added and settled.is_in_place(short):
                for version, turns in presence.seen.items():
                    for turn, seen in turns.items():
                        if self._presence.seen[version].get(turn) != "missing":
                            self._presence.seen[version][turn] = seen
                return short
        return None


def audit(evidence: Evidence, pins: PinEvidence) -> Report:
    absent, unexplained, broken = Findings(), Findings(), Findings()
    if not (vault := evidence.vault):
        replay.check_log(evidence, set(), broken)
        return Report(len(evidence.turns), True, Check([], False), Check([], False), Check(broken.first()))
    presence, reader = Presence(PinHistory(pins, vault, broken), absent), Reader()
    watch, checked = RuleWatch(evidence, pins, reader), set()
    rounds, bodies = _Rounds(evidence, presence, unexplained, reader), replay.BodyDigests(vault)
    stored: set[Place] = set()
    unchecked = {Place(e.turn, e.seq) for e in evidence.events if e.type == "turn.sent"}
    erased = {turn.id for turn in evidence.turns if not turn.vault}  # before its id was used again
    for commit in commits(evidence):
        stored.add(commit.place)
        replay.check_commit(commit, vault, bodies, broken)
        if commit.damage:
            continue
        presence.check_carried(commit)
        try:
            watch.see(commit)
            rounds.see(commit)
            if commit.is_round:
                unchecked.discard(commit.place)
                checked.add(commit.turn)
        except Damaged as damage:
            broken.add("record_unreadable", f"A record makes no sense: {damage}.", commit.turn)
    replay.check_log(evidence, stored, broken)
    complete = all(place.turn in erased for place in unchecked)
    checks = Check(absent.first(), complete), Check(unexplained.first(), complete), Check(broken.first())
    return Report(len(evidence.turns), False, *checks, presence.seen, watch.rules, frozenset(checked))
