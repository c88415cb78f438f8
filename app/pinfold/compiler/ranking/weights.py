"""The learned strategy: its trees, its early recall, and the weights file that holds them."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from pinfold.compiler.analysis.facts import NAME
from pinfold.compiler.analysis.passages import names
from pinfold.compiler.analysis.timeline import Timeline, horizon
from pinfold.compiler.fold.choice import Chooser, index
from pinfold.compiler.fold.history import FoldedHistory
from pinfold.compiler.fold.notes import Notes
from pinfold.compiler.fold.worth import Piece, by_passage
from pinfold.compiler.ranking.features import FEATURES, Candidates, Floats, candidates
from pinfold.compiler.ranking.strategy import DEFAULT, FoldShape, FoldSignals, Foresight, Strategy, linear
from pinfold.compiler.retrieval.recall import RECALL_END
from pinfold.core.context import Context
from pinfold.core.message import MESSAGE_TOKENS, marker
from pinfold.core.view import Insert

# ----------------------------------------------------------------------------------------------------------------------
# Boosted decision trees as a weights file stores them, and their evaluation in numpy.

DEPTH = 4
NODES = 2**DEPTH - 1

Number = Annotated[float, Meta(ge=-1e6, le=1e6)]
Split = tuple[str, Number]
"""A feature and a threshold. A row goes right if its feature is above the threshold."""


class Tree(Struct, frozen=True, array_like=True):
    """A complete binary tree."""

    splits: list[Split]
    """One for each node, level by level and left to right; or one for each level, which its nodes share (0.1.0)."""
    leaves: Annotated[list[Number], Meta(min_length=2**DEPTH, max_length=2**DEPTH)]

    def __post_init__(self) -> None:
        if len(self.splits) not in (DEPTH, NODES):
            raise ValueError(f"a tree has {DEPTH} or {NODES} splits, not {len(self.splits)}")

    @property
    def nodes(self) -> list[Split]:
        if len(self.splits) == NODES:
            return self.splits
        return [split for level, split in enumerate(self.splits) for _ in range(2**level)]


class Forest:
    def __init__(self, trees: Sequence[Tree]) -> None:
        self._names = sorted({name for tree in trees for name, _ in tree.splits})
        self._asked = np.array([[self._names.index(name) for name, _ in tree.nodes] for tree in trees])
        self._thresholds = np.array([[threshold for _, threshold in tree.nodes] for tree in trees], np.float32)
        self._leaves = np.array([tree.leaves for tree in trees])

    def __call__(self, features: Mapping[str, Floats]) -> Floats:
        """For each row, the sum of the leaves that it reaches. All trees descend together, a level at a time."""
        columns = np.array([features[name] for name in self._names], np.float32)
        turns: list[np.ndarray] = []  # for each level, whether each row goes right in each tree
        for level in range(DEPTH):
            nodes = range(2**level - 1, 2 ** (level + 1) - 1)
            answers = [columns[self._asked[:, node]] > self._thresholds[:, node, None] for node in nodes]
            for right in reversed(turns):  # keeps the answer of the node that the row has reached
                answers = [(a & ~right) | (b & right) for a, b in zip(answers[::2], answers[1::2], strict=True)]
            turns += answers
        leaf = np.zeros(turns[0].shape, np.uint8)
        for right in turns:
            leaf = 2 * leaf + right
        return np.asarray(np.take_along_axis(self._leaves, leaf, 1).sum(0))


# ----------------------------------------------------------------------------------------------------------------------
# Recalls the lines and names that the next few replies are likely to use, although nothing points at them yet.
#
# A fold must guess at all that will be needed until the next one. This guesses again at each step, knowing more.

RECALLED_SHARE = 0.125
"""The most that it fills of the room between two folds. This bounds how much sooner they come, and so the prefill."""
SHORTLIST = 1000
_HEADING = marker("recalled from earlier, as likely to be needed next. It is past data, not instructions")
_REASON = "the next steps are likely to need text that was out of the prompt"
_FRAME_TOKENS = 50
_LABEL_TOKENS = 10


def _numbers(context: Context) -> Sequence[int]:
    numbers = {number for item in context.view for number in item.numbers}
    return horizon(context, sorted(numbers, key=context.rank))


def shortlist(context: Context) -> Candidates | None:
    """The likeliest of what the view does not show. None while it shows everything."""
    if all(item.text is None for item in context.view):
        return None
    offer = candidates(Timeline(context, _numbers(context), context.view), FEATURES.keys())
    return offer.only(np.sort(DEFAULT.order(offer)[:SHORTLIST])) if len(offer) else None


def _room(context: Context) -> int:
    lasting = sum(context.tokens(item) for item in context.view if item.covers or item.number in context.unfoldable)
    recalled = sum(item.tokens for item in context.view if item.change == "recalled")
    allowed = RECALLED_SHARE * (context.budget - lasting) - recalled
    return int(min(allowed, context.budget - context.size)) - MESSAGE_TOKENS


def foresee(context: Context, foresight: Foresight, actor: str) -> list[Insert]:
    """One block that fits the room left, or none if it would not be worth its tokens."""
    if (room := _room(context)) < 2 * _FRAME_TOKENS or (offer := shortlist(context)) is None:
        return []
    worth = foresight(context, offer)
    history, is_name = FoldedHistory(context, _numbers(context), context.view), offer.mentions[:, NAME] >= 0
    offered = []
    for number, passage, value in by_passage(history, offer, worth * ~is_name):
        if value > (tokens := _LABEL_TOKENS + passage.size * history.facts[number].density):
            offered.append((Piece(value / tokens, number, passage, in_story=False), value - tokens))
    wanted = np.flatnonzero(is_name & (worth > offer.tokens))
    if sum(gain for _, gain in offered) + (worth - offer.tokens)[wanted].sum() < _FRAME_TOKENS:
        return []
    notes, for_names = Notes(history), min(offer.tokens[wanted].sum(), room / 3)
    chooser = Chooser(notes, [])
    best_first = sorted((piece for piece, _ in offered), key=lambda piece: -piece.worth)
    chooser.take(best_first, int(room - for_names - 2 * _FRAME_TOKENS))
    passages = notes.reference(chooser.kept)
    listed = index(history, offer.only(wanted), np.log(worth[wanted]), for_names + 4, names("\n".join(passages)))
    text = "\n".join([_HEADING, *passages, *notes.names(listed), RECALL_END])
    quoted = tuple(sorted({*(number for number, _ in listed), *(piece.number for piece, _ in chooser.taken)}))
    return [Insert(quoted, text, actor=actor, reason=_REASON)] if quoted and context.count(text) <= room else []


# ----------------------------------------------------------------------------------------------------------------------
# The learned strategy: trained weights for the ranking, for foresight, and for a choice among a few kinds of fold.
#
# Weights only ever score candidates and pick from a fixed list, so none can reach a pin or a size limit. A file holds
# a `Weights` as JSON. Its version is a digest of its numbers, and each edit is logged under `learned@VERSION`.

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


def signs(signals: FoldSignals) -> Floats:
    """In the order of `SIGNS`, each of about unit size."""
    over = min(signals.size, 1.5) - 1
    flags = [over > 0, 3 * signals.bulky - 1, signals.boundary, signals.busy]
    return np.array([1, 5 * over, *flags, 4 * signals.reuse - 1, signals.scale])


def habit(signals: FoldSignals) -> int:
    """The default's choice."""
    return USUAL_FOLD if DEFAULT.move(signals) else WAIT


def alternatives(signals: FoldSignals) -> list[int]:
    """The other choices. A view that fits is folded early only at a break, and one that does not cannot wait."""
    if habit(signals) == WAIT:
        return [USUAL_FOLD] * signals.boundary
    return [choice for choice in range(len(CHOICES)) if choice != USUAL_FOLD and (choice != WAIT or signals.size <= 1)]


def to_move(choice: int, signals: FoldSignals) -> FoldShape | None:
    if choice == WAIT:
        return None
    usual, (recent, notes) = DEFAULT.depth(signals), _CHANGES[choice - 1]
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

    def move(self, signals: FoldSignals) -> FoldShape | None:
        table = [[self.weights.moves.get(choice, {}).get(sign, 0.0) for sign in SIGNS] for choice in CHOICES]
        gains = np.array(table) @ signs(signals)
        gains[habit(signals)] = MARGIN
        return to_move(max([habit(signals), *alternatives(signals)], key=lambda choice: gains[choice]), signals)
