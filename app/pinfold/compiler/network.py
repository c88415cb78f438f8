"""The learned strategy: a small network that corrects the default's ranking, and a choice among a few folds.

Weights only ever order candidates and pick from a fixed list, so none can reach a pin or a size limit.
"""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from pinfold.compiler.candidates import FEATURES, Candidates, Floats
from pinfold.compiler.strategy import DEFAULT, Moment, Move, Strategy

SHIPPED = Path(__file__).with_name("learned.json")
MOST_BYTES = 2**20

CHOICES = ("wait", "usual", "deeper", "lighter", "more_steps")
_CHANGES = ((0, 0), (0, -0.08), (0, 0.08), (0.1, -0.1))  # to the shares of recent steps and of notes
SIGNS = ("constant", "size", "over", "bulky", "boundary", "busy", "reuse")
HABIT = 2.0
"""The default's choice starts this many logits ahead."""

Row = list[Annotated[float, Meta(ge=-1e6, le=1e6)]]


class Weights(Struct, frozen=True, forbid_unknown_fields=True):
    format: Literal[1]
    features: list[str]
    """Any of `FEATURES`, so that a file outlives the addition of others."""
    hidden: Annotated[list[Row], Meta(max_length=256)]
    """For each unit, a weight for each feature and then its bias."""
    output: Row
    """A weight for each feature, then for each unit."""
    moves: dict[str, dict[str, Annotated[float, Meta(ge=-1e6, le=1e6)]]] = {}
    """For each of `CHOICES`, a weight for each of `SIGNS`. What is not given is 0."""
    credit: str = ""

    def __post_init__(self) -> None:
        signs = {sign for row in self.moves.values() for sign in row}
        if unknown := {*self.features} - {*FEATURES} or {*self.moves} - {*CHOICES} or signs - {*SIGNS}:
            raise ValueError(f"{min(unknown)[:40]!r} is not known to this version of pinfold")
        if not self.features or len(set(self.features)) < len(self.features):
            raise ValueError("`features` must name each feature once")
        inputs = len(self.features)
        if any(len(row) != inputs + 1 for row in self.hidden) or len(self.output) != inputs + len(self.hidden):
            raise ValueError("the sizes of `features`, `hidden` and `output` do not agree")

    @property
    def version(self) -> str:
        """A digest of the numbers, so that no two policies share a version."""
        numbers = [self.features, self.hidden, self.output, self.moves]
        return hashlib.sha256(msgspec.json.encode(numbers, order="sorted")).hexdigest()[:12]


def load_weights(path: Path | None = None) -> Weights:
    """Raises ValueError, naming the cause."""
    path = (path or SHIPPED).expanduser()
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MOST_BYTES + 1)
        if len(text) > MOST_BYTES:
            raise ValueError("it is over 1 MB")
        return msgspec.json.decode(text, type=Weights)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise ValueError(f"{path} is not a file from `pinfold train policy`: {error}.") from None


def signs(moment: Moment) -> Floats:
    size = min(moment.size, 1.5) - 1
    return np.array([1, 5 * size, size > 0, 3 * moment.bulky - 1, moment.boundary, moment.busy, 4 * moment.reuse - 1])


def habits(moment: Moment) -> Floats:
    """The logits of `CHOICES` before any training. A view that does not fit cannot wait."""
    logits = np.zeros(len(CHOICES))
    logits[0] = -np.inf if moment.size > 1 else 0
    if DEFAULT.move(moment):
        logits[1] = HABIT
    else:
        logits[0] = 2 * HABIT  # it is asked at every turn, so even a small chance of folding adds up
    return logits


def to_move(choice: int, moment: Moment) -> Move | None:
    if not choice:
        return None
    usual, (recent, notes) = DEFAULT.depth(moment), _CHANGES[choice - 1]
    return Move(usual.recent + recent, usual.notes + notes)


class Learned(Strategy):
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.actor = f"learned@{weights.version}"

    @cached_property
    def _layers(self) -> tuple[Floats, Floats]:
        hidden = np.array(self.weights.hidden).reshape(-1, len(self.weights.features) + 1)
        return hidden.T, np.array(self.weights.output)

    def odds(self, offer: Candidates) -> Floats:
        hidden, output = self._layers
        inputs = np.column_stack([offer.features[name] for name in self.weights.features])
        # Not `@`, which would start a pool of threads for sums this small.
        units = np.maximum(np.einsum("ij,jk->ik", inputs, hidden[:-1]) + hidden[-1], 0)
        return np.asarray(super().odds(offer) + np.einsum("ij,j->i", np.hstack([inputs, units]), output))

    def logits(self, moment: Moment) -> Floats:
        table = [[self.weights.moves.get(choice, {}).get(sign, 0.0) for sign in SIGNS] for choice in CHOICES]
        return np.asarray(habits(moment) + np.array(table) @ signs(moment))

    def move(self, moment: Moment) -> Move | None:
        return to_move(int(np.argmax(self.logits(moment))), moment)
