"""What a fold chooses among, and the scale on which it compares them.

A piece's worth is the log of its value for each token, to a model that must carry on from the fold. The brief starts
at about 10, the state of the work at about 6, and passages for reference at about 3. Worth fades with age and with
depth in a long text, so that the opening of an old ticket can still give way to a fresh failure.
"""

import math

from msgspec import Struct

from pinfold.compiler.analysis.layout import Action
from pinfold.compiler.analysis.passages import Passage
from pinfold.compiler.fold.history import History

FADE_BY_REPLY = 0.6
FADE_BY_REQUEST = 0.4


class Piece(Struct, frozen=True, gc=False):
    worth: float
    number: int
    what: Passage | Action
    in_story: bool = True
    """It is told in its place among the messages, rather than after them for reference."""
    reuse: float = 0
    """Grows with the odds that the agent will quote it, for its size."""


def fading(amount: float, scale: float) -> float:
    """Grows with the log of `amount`, from 0. At `scale` it is 0.7."""
    return math.log1p(amount / scale) if amount > 0 else 0


def age(history: History, number: int) -> float:
    """The worth that a message has lost to the replies and requests that came after it."""
    by_replies = FADE_BY_REPLY * math.log1p(history.replies_since[number] / 8)
    return by_replies + FADE_BY_REQUEST * math.log1p(history.requests_since[number])
