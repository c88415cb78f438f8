"""The learned strategy: trained weights for the ranking, for foresight, and for a choice among a few kinds of fold.

Weights only ever score candidates and pick from a fixed list, so none can reach a pin or a size limit. A file holds
a `Weights` as JSON. Its version is a digest of its numbers, and each edit is logged under `learned@VERSION`.
"""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from pinfold.compiler.ranking.candidates import Candidates
from pinfold.compiler.ranking.features import FEATURES, Floats
from pinfold.compiler.ranking.forest import Forest, Number, Tree
from pinfold.compiler.ranking.strategy import DEFAULT, FoldShape, FoldSignals, Strategy, linear
from pinfold.core.context import Context

SHIPPED = Path(__file__).with_name("learned.json")
MOST_BYTES = 2**20

CHOICES = ("wait", "usual", "deeper", "lighter", "more_steps")
_CHANGES = ((0, 0), (0, -0.08), (0, 0.05), (0.1, -0.1))  # to the shares of recent steps and of notes
SIGNS = ("constant", "size", "over", "bulky", "boundary", "busy", "reuse", "scale")
WAIT, USUAL_FOLD = 0, 1
MARGIN = 0.1
"""The gain, in blind turns, that another choice must promise before it replaces the default's."""
EXCHANGE = 1.1
"""Foresight adds 1% to the prefill only where it expects this many percent fewer blind turns."""
_PACED = 400  # messages
_LASTING = 16_000  # in a larger budget, a recall serves more turns than the trees look ahead

Table = dict[str, Number]
"""What is not given is 0, so a file outlives the addition of features."""


class Outlook(Struct, frozen=True, forbid_unknown_fields=True):
    trees: Annotated[list[Tree], Meta(min_length=1, max_length=2000)]
    """Their sum is the log-odds that recalling a candidate now saves a blind turn."""
    blind: Annotated[
        list[tuple[Annotated[int, Meta(gt=0, le=2**31)], Annotated[float, Meta(ge=1e-6, le=1)]]], Meta(min_length=1)
    ]
    """For some budgets, the share of turns that the default left blind."""


class Weights(Struct, frozen=True, forbid_unknown_fields=True):
    format: Literal[1]
    names: Table
    """For a name's log-odds, a weight for each of `FEATURES`."""
    lines: Table
    moves: dict[str, Table] = {}
    """For the gain from each of `CHOICES`, a weight for each of `SIGNS`."""
    foresight: Outlook | None = None
    credit: str = ""

    def __post_init__(self) -> None:
        signs = {sign for row in self.moves.values() for sign in row}
        asked = {name for tree in (self.foresight.trees if self.foresight else []) for name, _ in tree.splits}
        features = {*self.names, *self.lines, *asked}
        if unknown := features - {*FEATURES} or {*self.moves} - {*CHOICES} or signs - {*SIGNS}:
            raise ValueError(f"{min(unknown)[:40]!r} is not known to this version of pinfold")

    @property
    def version(self) -> str:
        """A digest of the numbers, so that no two policies share a version."""
        numbers = [self.names, self.lines, self.moves, self.foresight]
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


def signs(moment: FoldSignals) -> Floats:
    """In the order of `SIGNS`, each of about unit size."""
    over = min(moment.size, 1.5) - 1
    flags = [over > 0, 3 * moment.bulky - 1, moment.boundary, moment.busy]
    return np.array([1, 5 * over, *flags, 4 * moment.reuse - 1, moment.scale])


def habit(moment: FoldSignals) -> int:
    """The default's choice."""
    return USUAL_FOLD if DEFAULT.move(moment) else WAIT


def alternatives(moment: FoldSignals) -> list[int]:
    """The other choices. A view that fits is folded early only at a break, and one that does not cannot wait."""
    if habit(moment) == WAIT:
        return [USUAL_FOLD] * moment.boundary
    return [choice for choice in range(len(CHOICES)) if choice != USUAL_FOLD and (choice != WAIT or moment.size <= 1)]


def to_move(choice: int, moment: FoldSignals) -> FoldShape | None:
    if choice == WAIT:
        return None
    usual, (recent, notes) = DEFAULT.depth(moment), _CHANGES[choice - 1]
    return FoldShape(usual.recent + recent, usual.notes + notes)


class _Foresight:
    def __init__(self, outlook: Outlook) -> None:
        self._forest = Forest(outlook.trees)
        self._budgets, self._blind = np.log(sorted(outlook.blind)).T

    def __call__(self, context: Context, offer: Candidates) -> Floats:
        saved = np.exp(-np.logaddexp(0, -self._forest(offer.features)))
        blind = np.exp(np.interp(np.log(context.budget), self._budgets, self._blind))
        recent = context.transcript[-_PACED:]
        grown = sum(min(message.tokens, context.budget // 2) for message in recent)
        pace = grown / (1 + sum(message.role == "assistant" for message in recent))
        # Prefill grows in step with what a turn adds, so a token costs 1/pace of a turn's.
        return np.asarray(saved * max(1, context.budget / _LASTING) / blind * pace / EXCHANGE)


class Learned(Strategy):
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.features = DEFAULT.features.union(weights.names, weights.lines)
        self.actor = f"learned@{weights.version}"
        self.foresight = _Foresight(weights.foresight) if weights.foresight else None

    def odds(self, offer: Candidates) -> Floats:
        """The default's odds, dealt out in the learned order. So no weights can push the brief out of a fold."""
        scores, odds = linear(offer.features, self.weights.names, self.weights.lines), DEFAULT.odds(offer)
        for is_name in (True, False):
            rows = np.flatnonzero((offer.features["name"] > 0) == is_name)
            odds[rows[np.argsort(scores[rows], kind="stable")]] = np.sort(odds[rows])
        return odds

    def move(self, moment: FoldSignals) -> FoldShape | None:
        table = [[self.weights.moves.get(choice, {}).get(sign, 0.0) for sign in SIGNS] for choice in CHOICES]
        gains = np.array(table) @ signs(moment)
        gains[habit(moment)] = MARGIN
        return to_move(max([habit(moment), *alternatives(moment)], key=lambda choice: gains[choice]), moment)
