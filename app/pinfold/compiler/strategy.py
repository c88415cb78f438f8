"""The judgements behind a plan: when to fold, how deeply, and what is worth keeping. `learned` replaces them."""

from typing import NamedTuple

import numpy as np

from pinfold.compiler.candidates import Features, Floats


class Moment(NamedTuple):
    """A view that is nearly full or too full. Sizes are shares of the budget."""

    size: float
    folded: float
    """The blocks of earlier folds."""
    boundary: bool
    """A user has made a new request, or the agent has just finished something."""
    busy: bool
    """The agent is in the middle of an edit, or repeating itself."""


class Move(NamedTuple):
    """A fold. Its sizes are shares of the room that the task and the pins leave."""

    recent: float
    """The newest steps, which stay as they are."""
    notes: float
    rebuild: bool
    """Whether earlier folds are made anew too. If not, their blocks stay in the backend's cache."""


WEIGHTS = {
    "age": -0.6,
    "used": 1.0,
    "uses": 0.6,
    "name": 2.0,
    "argument": 2.0,
    "showings": 0.5,
    "file_heat": 0.4,
    "current": 0.5,
    "uptake": 1.5,
}


class Strategy:
    actor = "default"
    SOFT = 0.9
    MOVE = Move(0.12, 0.36, True)
    MINOR = Move(0.12, 0.12, False)
    LIMIT = 0.0

    def move(self, moment: Moment) -> Move | None:
        """None waits, which is only heeded while the view fits."""
        if moment.size <= 1 and (moment.size < self.SOFT or not moment.boundary or moment.busy):
            return None
        return self.MINOR if 0 < moment.folded < self.LIMIT else self.MOVE

    def odds(self, features: Features) -> Floats:
        """For each candidate, the log-odds that the agent needs it before the next fold, up to a constant."""
        return np.asarray(sum(weight * features[name] for name, weight in WEIGHTS.items()))


DEFAULT = Strategy()
