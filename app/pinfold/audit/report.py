"""The audit. It recomputes from stored bytes, so it can fail."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

from sqlalchemy import Connection

from pinfold.audit import attribution, replay
from pinfold.audit.abridged import Settled
from pinfold.audit.attribution import Diff
from pinfold.audit.commits import Finding, Findings, LoggedCommit, Reader, commits, fact
from pinfold.audit.presence import PinHistory, Presence, Seen, Version
from pinfold.audit.trail import AbsenceKind, Needle, Reason, TurnTree, grouped, haystack
from pinfold.store import evidence as store
from pinfold.store.evidence import AuditEvidence, PinEvidence
from pinfold.store.records import Damaged, Place

# ----------------------------------------------------------------------------------------------------------------------
# Follows users' rules through the prompts in which they were not pinned.
#
# The presence check covers a pin while it is active on a branch. A rule can still be missing from later prompts: it was
# demoted at its cap, or the turn is on a branch that never had it. Neither breaks a guarantee, but a reader must be
# told.


@dataclass
class Rule:
    """A marked or detected pin, in the turns that came after it but did not have it as a pin."""

    text: str
    arrival: str
    """The turn that brought it."""
    released_at: int | None
    demoted: bool = False
    """Whether it went over its cap."""
    unpinned: set[str] = field(default_factory=set)
    """The turns that had it as ordinary text."""
    absent: dict[str, Reason] = field(default_factory=dict)
    """The turns with a prompt that lacked it."""


class RuleWatch:
    def __init__(self, evidence: AuditEvidence, pins: PinEvidence, reader: Reader) -> None:
        self._tree, self._reader = TurnTree(evidence.turns), reader
        # A client's own request, as for a title, does none of the user's work and is given no pins.
        self._asides = {turn.id for turn in evidence.turns if turn.purpose == "aside"}
        found = _rules(evidence, pins)
        self.rules = {pin: rule for pin, rule in found.items() if not self._tree.aside(rule.arrival)}
        """By pin. What a model told its sub-agent was never meant for the other turns."""
        self._needles = {pin: Needle(rule.text) for pin, rule in self.rules.items()}
        self._rules_in = cache(self._find_rules)
        self._ended: dict[Place | None, frozenset[str]] = {None: frozenset()}
        """By commit, the rules that their user has ended on its branch. No prompt is expected to have them."""
        self._demotions: dict[Place | None, dict[str, Reason]] = {None: {}}

    def see(self, commit: LoggedCommit) -> None:
        """Takes each undamaged commit, after its base."""
        ended = (str(fact(event, "pin")) for event in commit.events if event.type == "pin.ended")
        self._ended[commit.place] = (
            self._ended[commit.base.place].union(ended).difference(pin.id for pin in commit.snapshot.pins)
        )
        demotions = self._demotions[commit.place] = self._demoted_by(commit)
        if not commit.is_round or commit.turn in self._asides or not (wanted := self._expected_but_not_pinned(commit)):
            return
        for pin in demotions.keys() & wanted:  # only now, as a refused turn's demotions reach no prompt
            self.rules[pin].demoted |= demotions[pin].kind == "demoted"
        shown = frozenset[str]().union(*map(self._rules_in, commit.sent.messages))
        for pin in wanted:
            rule = self.rules[pin]
            if pin in shown:
                rule.unpinned.add(commit.turn)
            else:
                rule.absent[commit.turn] = demotions.get(pin) or self._tree.parting(rule.arrival, commit.turn)

    def _demoted_by(self, commit: LoggedCommit) -> dict[str, Reason]:
        """The rules on this commit's branch that went over their cap, or whose message the client replaced."""
        reasons = {"gateway": Reason("demoted", commit.turn), "client": Reason("replaced", commit.turn)}
        ended = (event for event in commit.events if event.type == "pin.demoted" and event.actor in reasons)
        new = {str(fact(event, "pin")): reasons[event.actor] for event in ended}
        return self._demotions[commit.base.place] | new if new else self._demotions[commit.base.place]

    def _expected_but_not_pinned(self, commit: LoggedCommit) -> list[str]:
        pinned, turn = {pin.id for pin in commit.snapshot.pins} | self._ended[commit.place], commit.turn
        sent_at = max((event.created_at for event in commit.events), default=0)
        return [
            pin
            for pin, rule in self.rules.items()
            if pin not in pinned and rule.arrival <= turn and (rule.released_at is None or sent_at < rule.released_at)
        ]

    def _find_rules(self, raw: bytes) -> frozenset[str]:
        prepared = haystack(self._reader.message(raw).body)
        return frozenset(pin for pin, needle in self._needles.items() if needle.within(prepared))


def has_lost_a_rule(evidence: AuditEvidence, pins: PinEvidence) -> bool:
    """Whether `audit` would report an absent rule. It spares the three checks, and so costs far less."""
    turns = evidence.turns
    is_one_line = all(turn.parent == before.id for before, turn in pairwise(turns))
    if is_one_line and not any(event.type == "pin.demoted" for event in evidence.events):
        return False  # along a branch, pins are carried
    watch = RuleWatch(evidence, pins, Reader())
    for commit in commits(evidence) if watch.rules else ():
        with suppress(Damaged):
            if not commit.damage:
                watch.see(commit)
        if any(rule.absent for rule in watch.rules.values()):
            return True
    return False


def _rules(evidence: AuditEvidence, pins: PinEvidence) -> dict[str, Rule]:
    stored = {row.pin: row.data for row in pins.versions}
    released = {row.id: row.ended_at for row in pins.pins if row.status == "released"}
    rules: dict[str, Rule] = {}
    for event in evidence.events:
        if event.type == "pin.created" and event.turn and (pin := str(fact(event, "pin"))) not in rules:
            with suppress(ValueError, LookupError, TypeError):  # erased, or damaged, which the audit reports
                rules[pin] = Rule(str(json.loads(stored[pin])["text"]), event.turn, released.get(pin))
    return rules


# ----------------------------------------------------------------------------------------------------------------------
# The audit. It recomputes from stored bytes, so it can fail.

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
    reason: AbsenceKind
    turns: list[str]


@dataclass(frozen=True)
class AuditReport:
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


def gather(connection: Connection, tenant: str, key: str) -> tuple[AuditEvidence, PinEvidence]:
    with store.one_moment(connection):
        return store.of_conversation(connection, key), store.of_pins(connection, tenant, key)


class _Rounds:
    """Checks presence and attribution in each round: abridged where that finds nothing, and else whole."""

    def __init__(self, evidence: AuditEvidence, presence: Presence, unexplained: Findings, reader: Reader) -> None:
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


def audit(evidence: AuditEvidence, pins: PinEvidence) -> AuditReport:
    absent, unexplained, broken = Findings(), Findings(), Findings()
    if not (vault := evidence.vault):
        replay.check_log(evidence, set(), broken)
        return AuditReport(len(evidence.turns), True, Check([], False), Check([], False), Check(broken.first()))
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
    return AuditReport(len(evidence.turns), False, *checks, presence.seen, watch.rules, frozenset(checked))
