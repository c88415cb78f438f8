"""The judgements behind a plan: when to fold, how deeply, and what is worth keeping. `learned` replaces them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from pinfold.compiler.analysis.facts import Ints
from pinfold.compiler.ranking.candidates import Candidates
from pinfold.compiler.ranking.features import Features, Floats
from pinfold.core.context import Context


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
    "numbered": -0.6,
    "line_echo": 2.4,
    "uptake": 0.9,
    "echo": 1.2,
    "terse": 2.3,
    "length": -0.5,
    "dotted": 0.6,
    "numeric": -0.5,
}
LINE_WEIGHTS = {
    "age": -0.5,
    "turns": -0.6,
    "uses": 2.0,
    "habit": 0.5,
    "heat": 1.8,
    "glare": -1.3,
    "said": -1.1,
    "argument": 3.2,
    "opening": -1.3,
    "replaced": -0.9,
    "definition": 0.6,
    "path": 0.4,
    "line_echo": 2.7,
    "terse": 1.6,
    "file_recent": 1.9,
    "under_work": 2.5,
    "file_named": 0.7,
    "pending": 1.5,
    "own_work": 2.0,
    "refused": 3.0,
    "gone": -1.5,
    "line_number": -0.3,
    "length": -1.0,
}


class Strategy:
    actor = "default"
    foresight: Foresight | None = None
    features = frozenset({*NAME_WEIGHTS, *LINE_WEIGHTS})
    """Those that `odds` reads. No others are worked out."""

    def move(self, moment: FoldSignals) -> FoldShape | None:
        """None waits, which is only heeded while the view fits."""
        if moment.size <= 1 and (moment.size < SOFT_MARK or not moment.boundary or moment.busy):
            return None
        return self.depth(moment)

    def depth(self, moment: FoldSignals) -> FoldShape:
        bonus = BULK_BONUS - LARGE_BUDGET_CUT * max(moment.scale, 0)
        return USUAL._replace(notes=USUAL.notes + bonus * min(moment.bulky, 0.5))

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
