"""Follows users' rules through the prompts in which they were not pinned.

The presence check covers a pin while it is active on a branch. A rule can still be missing from later prompts: it was
demoted at its cap, or the turn is on a branch that never had it. Neither breaks a guarantee, but a reader must be told.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from pinfold.audit.absences import Reason, TurnTree
from pinfold.audit.bodies import Reader
from pinfold.audit.causes import fact
from pinfold.audit.commits import LoggedCommit
from pinfold.audit.needle import Needle, haystack
from pinfold.store.evidence import Evidence, PinEvidence
from pinfold.store.records import Place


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
    def __init__(self, evidence: Evidence, pins: PinEvidence, reader: Reader) -> None:
        self._tree, self._reader = TurnTree(evidence.turns), reader
        # A client's own request, as for a title, does none of the user's work and is given no pins.
        self._asides = {turn.id for turn in evidence.turns if turn.purpose == "aside"}
        found = _rules(evidence, pins)
        self.rules = {pin: rule for pin, rule in found.items() if not self._tree.aside(rule.arrival)}
        """By pin. What a model told its sub-agent was never meant for the other turns."""
        self._needles = {pin: Needle(rule.text) for pin, rule in self.rules.items()}
        self._rules_in = cache(self._find_rules)
        self._demotions: dict[Place | None, dict[str, Reason]] = {None: {}}

    def see(self, commit: LoggedCommit) -> None:
        """Takes each undamaged commit, after its base."""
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
        pinned, turn = {pin.id for pin in commit.snapshot.pins}, commit.turn
        sent_at = max((event.created_at for event in commit.events), default=0)
        return [
            pin
            for pin, rule in self.rules.items()
            if pin not in pinned and rule.arrival <= turn and (rule.released_at is None or sent_at < rule.released_at)
        ]

    def _find_rules(self, raw: bytes) -> frozenset[str]:
        prepared = haystack(self._reader.message(raw).body)
        return frozenset(pin for pin, needle in self._needles.items() if needle.within(prepared))


def _rules(evidence: Evidence, pins: PinEvidence) -> dict[str, Rule]:
    stored = {row.pin: row.data for row in pins.versions}
    released = {row.id: row.ended_at for row in pins.pins if row.status == "released"}
    rules: dict[str, Rule] = {}
    for event in evidence.events:
        if event.type == "pin.created" and event.turn and (pin := str(fact(event, "pin"))) not in rules:
            with suppress(ValueError, LookupError, TypeError):  # erased, or damaged, which the audit reports
                rules[pin] = Rule(str(json.loads(stored[pin])["text"]), event.turn, released.get(pin))
    return rules
