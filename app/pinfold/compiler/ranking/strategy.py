"""The judgements behind a plan: when to fold, how deeply, and what is worth keeping."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from pinfold.compiler.analysis.facts import KEY, NAME, TRAITS, Ints, facts
from pinfold.compiler.analysis.passages import AGENT
from pinfold.compiler.line_choice import FAILURE
from pinfold.compiler.ranking.features import Candidates, Features, Floats, scale
from pinfold.core.context import Context

# ----------------------------------------------------------------------------------------------------------------------
# The judgements behind a plan: when to fold, how deeply, and what is worth keeping. `learned` replaces them.


class FoldSignals(NamedTuple):
    """A view that is nearly full or too full. Sizes are shares of the budget."""

    size: float
    bulky: float
    """How much of the recent history came in large pieces. Those are shrunk, so they leave prefill to spend."""
    reuse: float
    """How many of the agent's recent steps repeated a line from well before."""
    scale: float
    """How large the budget is; see `features.scale`."""
    boundary: bool
    """A user has made a new request, or the agent has just finished something."""
    busy: bool
    """The agent is in the middle of an edit, or repeating itself."""


class FoldShape(NamedTuple):
    """A fold. Its sizes are shares of the room that the task and the pins leave."""

    recent: float
    """The newest steps, which stay as they are."""
    notes: float


Foresight = Callable[[Context, Candidates], Floats]
"""For each candidate, how many tokens it is worth to show it now."""

SOFT_MARK = 0.96
USUAL = FoldShape(recent=0.07, notes=0.41)
BULK_BONUS = 0.55
"""Bulky results are shrunk as they come, and the prefill that this saves is spent on larger notes."""
LARGE_BUDGET_CUT = 0.06
"""A large budget holds the brief and the state of the work anyway, so it needs less of that bonus."""

# Rounded from a fit to what agents went on to use. `features.py` says what each feature is.
NAME_WEIGHTS = {
    "age": -0.7,
    "turns": -0.4,
    "used": 0.5,
    "heat": 1.2,
    "result": -0.4,
    "argument": 1.3,
    "line_echo": 2.4,
    "uptake": 0.9,
    "echo": 1.2,
    "terse": 2.3,
    "length": -0.5,
    "dotted": 0.6,
}
LINE_WEIGHTS = {
    "age": -0.5,
    "turns": -0.6,
    "uses": 2.0,
    "heat": 1.8,
    "glare": -1.3,
    "argument": 3.2,
    "file_recent": 1.9,
    "under_work": 2.5,
    "file_named": 0.7,
    "pending": 1.5,
    "own_work": 2.0,
    "refused": 3.0,
    "length": -1.0,
}


class Strategy:
    actor = "default"
    foresight: Foresight | None = None
    features = frozenset({*NAME_WEIGHTS, *LINE_WEIGHTS})
    """The features that `odds` reads. No others are worked out."""

    def move(self, signals: FoldSignals) -> FoldShape | None:
        """None waits, which is only heeded while the view fits."""
        if signals.size <= 1 and (signals.size < SOFT_MARK or not signals.boundary or signals.busy):
            return None
        return self.depth(signals)

    def depth(self, signals: FoldSignals) -> FoldShape:
        bonus = BULK_BONUS - LARGE_BUDGET_CUT * max(signals.scale, 0)
        return USUAL._replace(notes=USUAL.notes + bonus * min(signals.bulky, 0.5))

    def odds(self, offer: Candidates) -> Floats:
        """For each candidate, the log-odds that the agent needs it before the next fold, up to a constant."""
        return linear(offer.features, NAME_WEIGHTS, LINE_WEIGHTS)

    def order(self, offer: Candidates) -> Ints:
        """The candidates' rows, by their odds for each token, best first."""
        return np.argsort(np.log(offer.tokens) - self.odds(offer), kind="stable")


def linear(features: Features, names: Mapping[str, float], lines: Mapping[str, float]) -> Floats:
    as_name, as_line = (sum(weight * features[key] for key, weight in each.items()) for each in (names, lines))
    return np.where(features["name"] > 0, as_name, as_line)


DEFAULT = Strategy()


# ----------------------------------------------------------------------------------------------------------------------
# Reads from the newest steps whether this is a good time to fold (a model-free form of SelfCompact's rubric).

_FINISHED = re.compile(r"\b\d+ passed\b|\b0 fail|\ball tests pass|(?-i:^OK$)|\b\d+ files? changed\b", re.I | re.M)
_MESSAGES = 400
_STUDIED = 60  # messages
_BULKY = 0.1  # of the budget
_LOOKED_AT = 600  # characters at a result's end


def read_signals(context: Context) -> FoldSignals:
    numbers = [item.number for item in context.view if item.number is not None]
    sizes = [message.tokens for message in context.transcript[-_MESSAGES:]]
    bulky = 1 - sum(min(size, _BULKY * context.budget) for size in sizes) / max(sum(sizes), 1)
    asked = bool(numbers) and numbers[-1] == context.request
    ending = context.transcript[numbers[-1]].text[-_LOOKED_AT:] if numbers else ""
    finished = bool(_FINISHED.search(ending)) and not FAILURE.search(ending.replace("0 failed", ""))
    replies = [number for number in numbers[-12:] if context.transcript[number].role == "assistant"][-3:]
    editing = any(action.writes for number in replies[-1:] for action in facts(context, number).actions)
    repeating = len({context.transcript[number].key for number in replies}) < len(replies)
    busy = not asked and (repeating or (editing and not finished))
    return FoldSignals(
        context.size / context.budget, bulky, _reuse(context, numbers), scale(context), asked or finished, busy
    )


def _reuse(context: Context, numbers: list[int]) -> float:
    first: dict[int, int] = {}
    reused = []
    for number in range(max(numbers[-1] - _STUDIED, 0), numbers[-1] + 1) if numbers else ():
        rows = facts(context, number).mentions
        rows = rows[rows[:, NAME] < 0]
        if context.transcript[number].role == "assistant":
            own = rows[rows[:, TRAITS] & AGENT.value != 0, KEY].tolist()
            reused.append(any(first.get(key, number) < number - 8 for key in own))
        first |= dict.fromkeys(rows[:, KEY].tolist(), number)
    return sum(reused) / max(len(reused), 1)
