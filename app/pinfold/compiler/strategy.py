"""The judgements behind a plan: when to fold, how deeply, and what is worth keeping. `learned` replaces them."""

from typing import NamedTuple

import numpy as np

from pinfold.compiler.candidates import Candidates, Floats


class Moment(NamedTuple):
    """A view that is nearly full or too full. Sizes are shares of the budget."""

    size: float
    bulky: float
    """How much of the recent history came in large pieces. Those are shrunk, so they leave prefill to spend."""
    reuse: float
    """How many of the agent's recent steps repeated a line from well before."""
    boundary: bool
    """A user has made a new request, or the agent has just finished something."""
    busy: bool
    """The agent is in the middle of an edit, or repeating itself."""


class Move(NamedTuple):
    """A fold. Its sizes are shares of the room that the task and the pins leave."""

    recent: float
    """The newest steps, which stay as they are."""
    notes: float


SOFT_MARK = 0.95
USUAL = Move(recent=0.12, notes=0.35)
BULK_BONUS = 0.55

# Rounded from a logistic fit to what agents went on to use. `candidates.py` says what each feature is.
NAME_WEIGHTS = {
    "name": -2.8,
    "used": 0.8,
    "heat": 1.0,
    "age": -0.45,
    "turns": -0.3,
    "argument": 1.0,
    "result": -0.5,
    "terse": 1.2,
    "line_echo": 1.5,
    "line_number": -0.1,
    "numeric": -0.6,
}
LINE_WEIGHTS = {
    "length": -0.95,
    "uses": 1.1,
    "age": -0.5,
    "turns": -0.5,
    "argument": 2.2,
    "opening": -1.1,
    "path": 0.5,
    "file_recent": 1.8,
    "under_work": 1.5,
    "line_echo": 1.8,
    "line_number": -0.2,
}


class Strategy:
    actor = "default"

    def move(self, moment: Moment) -> Move | None:
        """None waits, which is only heeded while the view fits."""
        if moment.size <= 1 and (moment.size < SOFT_MARK or not moment.boundary or moment.busy):
            return None
        return self.depth(moment)

    def depth(self, moment: Moment) -> Move:
        return USUAL._replace(notes=USUAL.notes + BULK_BONUS * min(moment.bulky, 0.5))

    def odds(self, offer: Candidates) -> Floats:
        """For each candidate, the log-odds that the agent needs it before the next fold, up to a constant."""
        names, lines = (
            sum(weight * offer.features[key] for key, weight in each.items()) for each in (NAME_WEIGHTS, LINE_WEIGHTS)
        )
        return np.where(offer.features["name"] > 0, names, lines)


DEFAULT = Strategy()
