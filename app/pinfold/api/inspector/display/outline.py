"""A conversation as its page shows it: its turns, its branches and its pins."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sqlalchemy import Row

from pinfold.api.inspector.display.charts import Chart
from pinfold.api.manage.schemas import Pin, PinVersion
from pinfold.audit.commits import Logged, fact, is_edit, unsent_edits
from pinfold.audit.report import AuditReport, Rule
from pinfold.audit.trail import Reason, grouped
from pinfold.core.message import to_runs

# ----------------------------------------------------------------------------------------------------------------------
# A conversation as its rows describe it: numbered turns, branches and counts. No record is read.

_MOST_RUNS = 6


@dataclass(frozen=True)
class Outline:
    row: Row[Any]
    turns: Sequence[Row[Any]]
    events: Sequence[Logged]

    @property
    def name(self) -> str:
        return str(self.row.name.decode() if self.row.name else self.row.key)

    @property
    def url(self) -> str:
        """By key, since an id such as `..` does not survive in a path."""
        return f"/ui/conversations/{self.row.key}"

    @cached_property
    def numbers(self) -> dict[str, int]:
        """Turns count from 1, in the order in which they arrived."""
        return {turn.id: number for number, turn in enumerate(self.turns, 1)}

    def name_turns(self, turns: Iterable[str]) -> str:
        """Names some turns by their numbers, with runs of them as ranges."""
        numbers = [self.numbers[turn] for turn in set(turns) if turn in self.numbers]
        runs = to_runs(numbers)
        named = [str(first) if first == last else f"{first}–{last}" for first, last in runs[:_MOST_RUNS]]
        if rest := sum(last - first + 1 for first, last in runs[_MOST_RUNS:]):
            named.append(f"{rest} more")
        listed = " and ".join(filter(None, [", ".join(named[:-1]), *named[-1:]]))
        return {0: "no turn", 1: f"turn {listed}"}.get(len(numbers), f"turns {listed}")

    @cached_property
    def unsent(self) -> set[int]:
        """The edits, by event id, of prompts that never left."""
        return unsent_edits(self.events)

    @cached_property
    def edits(self) -> dict[str, Counter[str]]:
        """By turn, then by kind."""
        found: dict[str, Counter[str]] = defaultdict(Counter)
        for event in self.events:
            if is_edit(event) and event.id not in self.unsent:
                is_of_a_note = event.type == "edit.rejected" and event.actor == "note"
                kind = "note rejected" if is_of_a_note else event.type.removeprefix("edit.")
                found[event.turn][f"would be {kind}" if fact(event, "observed") else kind] += 1
        return dict(found)

    @property
    def edit_counts(self) -> list[tuple[str, int]]:
        return sum(self.edits.values(), Counter[str]()).most_common()

    @cached_property
    def blocks(self) -> list[Logged]:
        """The calls that guards blocked or, under `observe`, would have."""
        return [event for event in self.events if event.type == "guard.blocked"]

    @cached_property
    def holds(self) -> list[Logged]:
        """The calls that were kept waiting for a person."""
        return [event for event in self.events if event.type == "guard.held" and not fact(event, "observed")]

    def ending_of(self, held: Logged) -> Logged | None:
        """The last that became of a held call, if anything did."""
        endings = (event for event in reversed(self.events) if event.type.startswith("hold."))
        return next((event for event in endings if fact(event, "hold") == fact(held, "hold")), None)

    @cached_property
    def failures(self) -> dict[str, str]:
        """The error code of each turn that failed."""
        failed = {turn.id for turn in self.turns if turn.status == "failed"}
        return {
            event.turn: event.reason for event in self.events if event.type == "turn.failed" and event.turn in failed
        }

    @property
    def proxy_calls(self) -> Counter[str]:
        return Counter(str(fact(event, "tool")) for event in self.events if event.type == "tool.called")

    @cached_property
    def undone(self) -> set[str]:
        """The batches of edits that an operator has asked to undo."""
        return {str(fact(event, "batch")) for event in self.events if event.type == "undo.requested"}

    @cached_property
    def branches(self) -> list[list[Row[Any]]]:
        """The turns in unbroken lines, oldest first. At a fork the longest goes on, so a retry is a short branch."""
        length: Counter[str | None] = Counter()
        heir: dict[str | None, str] = {}
        for turn in reversed(self.turns):
            if length[turn.id] + 1 > length[turn.parent]:
                length[turn.parent], heir[turn.parent] = length[turn.id] + 1, turn.id
        lines: list[list[Row[Any]]] = []
        line_of: dict[str, list[Row[Any]]] = {}
        for turn in self.turns:
            if turn.parent not in line_of or heir[turn.parent] != turn.id:
                lines.append([])
                line_of[turn.id] = lines[-1]
            line_of.setdefault(turn.id, line_of.get(turn.parent, [])).append(turn)
        return lines

    def is_new_history(self, turn: Row[Any]) -> bool:
        """Whether the main thread began again with this turn."""
        earlier = self.turns[: self.numbers[turn.id] - 1]
        return not (turn.parent or turn.purpose) and any(other.rounds and not other.purpose for other in earlier)

    def path(self, branch: int) -> Sequence[Row[Any]]:
        """A branch with the turns that lead up to it. Branch 0 is every turn."""
        if not 0 < branch <= len(self.branches):
            return self.turns
        wanted, path = self.branches[branch - 1][-1].id, []
        for turn in reversed(self.turns):
            if turn.id == wanted:
                wanted = turn.parent
                path.append(turn)
        return path[::-1]

    def chart(self, branch: int = 0) -> Chart:
        return Chart(self.path(branch), self.numbers, self.edits)


# ----------------------------------------------------------------------------------------------------------------------
# What a conversation's page says of its pins: each version with its own turns, and the rules that prompts lacked.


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


def pin_lines(pins: Sequence[tuple[Pin, Sequence[PinVersion]]], report: AuditReport | None) -> list[PinLine]:
    """A line for each version of a pin that turns had, newest first. Pins that a prompt lacked lead."""
    return sorted(
        _lines(pins, report), key=lambda line: (not line.turns("missing", "gone"), not line.turns("unpinned"))
    )


def _lines(pins: Sequence[tuple[Pin, Sequence[PinVersion]]], report: AuditReport | None) -> Iterator[PinLine]:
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


def losses(report: AuditReport) -> list[Loss]:
    """Earliest first."""
    found: dict[tuple[Reason, tuple[str, ...]], list[Rule]] = defaultdict(list)
    for rule in report.absent_rules.values():
        for reason, turns in grouped(rule.absent):
            found[reason, tuple(turns)].append(rule)
    return sorted((Loss(*key, rules) for key, rules in found.items()), key=lambda loss: loss.turns)
