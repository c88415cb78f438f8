"""What a conversation's page says of its pins: each version with its own turns, and the rules that prompts lacked."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pinfold.api.manage.schemas import Pin, PinVersion
from pinfold.audit.absences import Reason, grouped
from pinfold.audit.report import Report
from pinfold.audit.rules import Rule


@dataclass(frozen=True)
class PinLine:
    pin: Pin
    version: PinVersion
    states: Mapping[str, str]
    """By turn: `present`, `missing` or `unapplied` while it was active, else `unpinned` (ordinary text) or `gone`."""

    @property
    def is_current(self) -> bool:
        return self.version.version == self.pin.version

    def turns(self, *states: str) -> list[str]:
        return [turn for turn, state in self.states.items() if state in states]


def pin_lines(pins: Sequence[tuple[Pin, Sequence[PinVersion]]], report: Report | None) -> list[PinLine]:
    """Those that a prompt lacked come first. After a pin's current version come the earlier ones that turns had."""
    return sorted(
        _lines(pins, report), key=lambda line: (not line.turns("missing", "gone"), not line.turns("unpinned"))
    )


def _lines(pins: Sequence[tuple[Pin, Sequence[PinVersion]]], report: Report | None) -> Iterator[PinLine]:
    for pin, versions in pins:
        rule = report.rules.get(pin.id) if report else None
        for version in reversed(versions):
            states: dict[str, str] = dict(report.seen.get((pin.id, version.version), {})) if report else {}
            if rule:
                states = dict.fromkeys(rule.unpinned, "unpinned") | states | dict.fromkeys(rule.absent, "gone")
            if states or version.version == pin.version:
                yield PinLine(pin, version, states)


class Loss(NamedTuple):
    """Rules that the same turns lacked, for the same reason."""

    reason: Reason
    turns: tuple[str, ...]
    rules: list[Rule]


def losses(report: Report) -> list[Loss]:
    """Earliest first."""
    found: dict[tuple[Reason, tuple[str, ...]], list[Rule]] = defaultdict(list)
    for rule in report.absent_rules.values():
        for reason, turns in grouped(rule.absent):
            found[reason, tuple(turns)].append(rule)
    return sorted((Loss(*key, rules) for key, rules in found.items()), key=lambda loss: loss.turns)
