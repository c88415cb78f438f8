"""Why a turn's prompt lacks a text that an earlier turn had."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from sqlalchemy import Row

from pinfold.audit.causes import Logged

Kind = Literal[
    "removed", "demoted", "replaced", "rewound", "new_history", "other_frame", "subagent", "summary", "aside"
]


@dataclass(frozen=True, eq=False)
class Reason:
    """Turns that lack a text for the same reason share one of these.

    `removed`, `demoted` and `replaced` happened on the turn's own branch. The other kinds name a branch that never
    had the text: one that goes on from an earlier turn, a new history with the same or another system prompt and
    tools, or a client's call on the side of its main thread.
    """

    kind: Kind
    turn: str | None = None
    """Where it was removed or demoted, or the turn that the client rewound to."""
    event: Logged | None = None


def grouped(reasons: Mapping[str, Reason]) -> list[tuple[Reason, list[str]]]:
    """Each reason with its turns, oldest first."""
    turns: dict[Reason, list[str]] = {}
    for turn in sorted(reasons):
        turns.setdefault(reasons[turn], []).append(turn)
    return list(turns.items())


class TurnTree:
    def __init__(self, turns: Sequence[Row[Any]]) -> None:
        self._turns = {turn.id: turn for turn in turns}
        self._reason = cache(Reason)
        self._partings = cache(self._find_partings)

    def aside(self, turn: str) -> Reason | None:
        """If the turn is a sub-agent's, or the client's own request for a summary or a title."""
        purpose = self._turns[turn].purpose if turn in self._turns else None
        return self._reason(purpose) if purpose else None

    def parting(self, arrival: str, turn: str) -> Reason:
        """Why `turn` does not follow on from `arrival`, the turn that brought a text."""
        return self.aside(turn) or self._partings(arrival).get(turn) or self._reason("removed")

    def _find_partings(self, arrival: str) -> dict[str, Reason]:
        ancestors, wanted = set(), arrival
        for turn in reversed(self._turns.values()):
            if turn.id == wanted:
                ancestors.add(turn.id)
                wanted = turn.parent
        frame = self._turns[arrival].frame_key if arrival in self._turns else None
        found: dict[str, Reason] = {}
        for turn in self._turns.values():
            if turn.id in ancestors or turn.parent == arrival:
                continue
            if turn.parent is None:
                found[turn.id] = self._reason("other_frame" if frame and turn.frame_key != frame else "new_history")
            elif turn.parent in ancestors:
                found[turn.id] = self._reason("rewound", turn.parent)
            elif turn.parent in found:
                found[turn.id] = found[turn.parent]
        return found
