"""A conversation as its rows describe it: numbered turns, branches and counts. No record is read."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqlalchemy import Row

from pinfold.api.inspector.chart import Chart
from pinfold.audit.causes import Logged, fact, is_edit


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

    @cached_property
    def edits(self) -> dict[str, Counter[str]]:
        """By turn, then by kind."""
        found: dict[str, Counter[str]] = defaultdict(Counter)
        for event in self.events:
            if is_edit(event):
                found[event.turn][event.type.removeprefix("edit.")] += 1
        return dict(found)

    @property
    def edit_counts(self) -> list[tuple[str, int]]:
        kinds = Counter(
            event.type.removeprefix("edit.") + " (would be)" * bool(fact(event, "observed"))
            for event in self.events
            if is_edit(event) or event.type == "guard.blocked"
        )
        return [("blocked by a guard" if kind == "guard.blocked" else kind, n) for kind, n in kinds.most_common()]

    @property
    def proxy_calls(self) -> Counter[str]:
        return Counter(str(fact(event, "tool")) for event in self.events if event.type == "tool.called")

    @property
    def demoted(self) -> int:
        """These pins stopped being active without anyone asking, so a clean audit does not tell the whole story."""
        capped = (event for event in self.events if event.type == "pin.demoted" and event.actor == "gateway")
        return len({str(fact(event, "pin")) for event in capped})

    @cached_property
    def undone(self) -> set[str]:
        """The batches of edits that an operator has asked to undo."""
        return {str(fact(event, "batch")) for event in self.events if event.type == "undo.requested"}

    @cached_property
    def branches(self) -> list[list[Row[Any]]]:
        """The turns in unbroken lines. At a fork the longest line goes on, so a retry is a short branch beside it."""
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
        return sorted(lines, key=lambda line: line[0].id != heir.get(None))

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
