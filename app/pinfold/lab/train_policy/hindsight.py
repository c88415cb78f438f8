"""Trains the ranking of lines and names on what the agent went on to use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pinfold.compiler.analysis.facts import AGENT, CHARACTERS, KEY, LINE, NAME, TRAITS, Ints, facts
from pinfold.compiler.ranking.candidates import Candidates
from pinfold.compiler.ranking.features import FEATURES, Floats, Mask
from pinfold.compiler.ranking.strategy import DEFAULT, LINE_WEIGHTS, NAME_WEIGHTS, Strategy, linear
from pinfold.compiler.ranking.weights import Weights
from pinfold.core.context import Context
from pinfold.core.edit import Fold
from pinfold.core.profile import Profile
from pinfold.lab.offline.recordings import LINE_CHARACTERS, Recording
from pinfold.lab.offline.replay import Compiler
from pinfold.wire.chat.request import Parser

HORIZON = 0.5
"""In budgets. A use this far ahead counts for 1/e: by then another fold has had its say."""
DECAY = 0.04
"""Pulls the weights towards the default's."""
LEAST_GAIN = 0.1
"""The share of blind turns that a new ranking must save on folds that it was not fitted to."""
_STEPS, _BATCH = 600, 8
_ENOUGH_FOLDS = 200  # with fewer, the pull is stronger
_UNNEEDED_KEPT = 0.15  # most candidates are never needed; a weighted sample stands for them
_CHOSEN_SHARE = 0.85  # of a fold's block, what the ranking decides


class Example(NamedTuple):
    """One fold. The arrays have a row for each candidate, but `stakes` has one for each later reply."""

    features: NDArray[np.float32]
    rank: Floats
    """The default's score."""
    tokens: Floats
    needed_by: Ints
    """An index into `stakes`, or -1."""
    stakes: Floats
    room: float


class _Watcher(Strategy):
    def __init__(self) -> None:
        self.offers: list[Candidates] = []

    def odds(self, offer: Candidates) -> Floats:
        self.offers.append(offer)
        return super().odds(offer)


def examples(recording: Recording, parser: Parser, limit: int, rng: np.random.Generator) -> list[Example]:
    """Replays a conversation under the default, and labels the candidates of each fold."""
    watcher, budget = _Watcher(), limit - recording.frame_tokens
    compiler = Compiler(parser, Profile(recall=False), watcher)
    whole = Context(recording.messages, (), budget, parser.count)
    found: list[Example] = []
    for turn in recording.turns:
        watcher.offers.clear()
        compiler(recording.messages[:turn], budget)
        blocks = [edit for edit in compiler.edits if isinstance(edit, Fold)]
        if blocks and watcher.offers and len(offer := watcher.offers[-1]):
            found.append(_example(whole, turn, offer, _CHOSEN_SHARE * parser.count(blocks[0].text), rng))
    return [example for example in found if len(example.stakes)]


def _example(whole: Context, turn: int, offer: Candidates, room: float, rng: np.random.Generator) -> Example:
    rank = DEFAULT.odds(offer) - np.log(offer.tokens)
    at_stake = ~_come_free(whole, offer, rank, room)
    needed_by, stakes = needs(whole, turn, offer, at_stake)
    kept = (needed_by >= 0) | (at_stake & (rng.random(len(offer)) < _UNNEEDED_KEPT))
    features = np.column_stack([offer.features[name][kept] for name in FEATURES]).astype(np.float32)
    tokens = offer.tokens * np.where(needed_by >= 0, 1, 1 / _UNNEEDED_KEPT)
    return Example(features, rank[kept], tokens[kept], needed_by[kept], stakes, room)


def _come_free(whole: Context, offer: Candidates, rank: Floats, room: float) -> Mask:
    """The names on the lines that the default keeps. They cost nothing and cannot be lost."""
    order = np.argsort(-rank, kind="stable")
    shown: list[int] = []
    for at in order[np.cumsum(offer.tokens[order]) <= room]:
        if offer.mentions[at, NAME] < 0:
            rows = facts(whole, int(offer.numbers[at])).mentions
            shown += rows[(rows[:, LINE] == offer.mentions[at, LINE]) & (rows[:, NAME] >= 0), KEY].tolist()
    return np.isin(offer.mentions[:, KEY], shown)


def needs(whole: Context, turn: int, offer: Candidates, among: Mask) -> tuple[Ints, Floats]:
    """A candidate is needed by the first reply to use it, unless a tool or the user shows it again before that."""
    waiting = {key: at for at, key in enumerate(offer.mentions[:, KEY].tolist()) if among[at]}
    needed_by = np.full(len(offer), -1)
    stakes: list[float] = []
    elapsed = 0.0
    for number in range(turn, len(whole.transcript)):
        rows = facts(whole, number).mentions
        counts = (rows[:, NAME] >= 0) | (rows[:, CHARACTERS] > LINE_CHARACTERS)
        used = set(rows[counts & (rows[:, TRAITS] & AGENT.value != 0), KEY].tolist())
        met = {key: waiting.pop(key) for key in rows[:, KEY].tolist() if key in waiting}
        if needed := [at for key, at in met.items() if key in used]:
            needed_by[needed] = len(stakes)
            stakes.append(np.exp(-elapsed / HORIZON))
        elapsed += min(whole.transcript[number].tokens / whole.budget, 0.3)
        if elapsed > 3 * HORIZON:
            break
    return needed_by, np.array(stakes)


class _Adam:
    """Changes the given arrays in place, at a rate that falls to zero."""

    def __init__(self, arrays: Sequence[Floats], rate: float, steps: int) -> None:
        self.arrays, self.rate, self.steps, self.done = arrays, rate, steps, 0
        self.means = [np.zeros_like(array) for array in arrays]
        self.squares = [np.zeros_like(array) for array in arrays]

    def descend(self, gradients: Sequence[Floats]) -> None:
        self.done += 1
        rate = self.rate * (1 - self.done / self.steps)
        for array, gradient, mean, square in zip(self.arrays, gradients, self.means, self.squares, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            array -= rate * mean / (np.sqrt(square / (1 - 0.99**self.done)) + 1e-8)


def _slope(example: Example, rank: Floats) -> Floats:
    """The gradient, by each candidate's score, of a smooth count of the replies that would lack something.

    A candidate is kept if it scores above the one at which the room runs out, so raising one lowers the others.
    """
    order = np.argsort(-rank)
    last = np.searchsorted(np.cumsum(example.tokens[order]), example.room)
    slope = np.zeros(len(rank))
    if last == len(order):
        return slope
    kept = 1 / (1 + np.exp(np.clip(rank[order[last]] - rank, -30, 30)))
    needed = np.flatnonzero(example.needed_by >= 0)
    reply = example.needed_by[needed]
    together = np.bincount(reply)
    # The root allows for needs that stand or fall together. The last term keeps a hopeless reply's needs in play.
    served = np.exp(np.bincount(reply, np.log(kept[needed])) / together**0.3)
    slope[needed] = -(example.stakes * (served / together**0.3 + 0.05 / together))[reply] * (1 - kept[needed])
    marginal = example.tokens * kept * (1 - kept)
    return np.asarray(slope - slope.sum() * marginal / marginal.sum())


def fit_ranking(folds: Sequence[Example], rng: np.random.Generator) -> Weights:
    """The default's weights, unless a fit to each half of the folds clearly beats them on the other half."""
    halves = folds[: len(folds) // 2], folds[len(folds) // 2 :]
    if all(halves):
        fits = [_fit(half, rng) for half in reversed(halves)]
        fitted = sum(_blind(fold, _rank(fold, fit)) for half, fit in zip(halves, fits, strict=True) for fold in half)
        if fitted < (1 - LEAST_GAIN) * sum(_blind(fold, fold.rank) for fold in folds):
            return _fit(folds, rng)
    return Weights(1, NAME_WEIGHTS, LINE_WEIGHTS)


def _rank(fold: Example, weights: Weights) -> Floats:
    features = dict(zip(FEATURES, fold.features.T.astype(np.float64), strict=True))
    change = linear(features, weights.names, weights.lines) - linear(features, NAME_WEIGHTS, LINE_WEIGHTS)
    return fold.rank + change


def _blind(fold: Example, rank: Floats) -> float:
    order = np.argsort(-rank, kind="stable")
    lacking = fold.needed_by[order[np.cumsum(fold.tokens[order]) > fold.room]]
    return float(fold.stakes[np.unique(lacking[lacking >= 0])].sum())


def _fit(folds: Sequence[Example], rng: np.random.Generator) -> Weights:
    """Starts from the default's weights."""
    spread = np.concatenate([fold.features for fold in folds[:: 1 + len(folds) // 500]]).std(0) + 0.1
    name = list(FEATURES).index("name")
    change, offset = np.zeros((2, len(FEATURES))), np.zeros(1)
    centre = np.mean([fold.features.mean(0) for fold in folds], 0)
    adam = _Adam([change, offset], 0.02, _STEPS)
    for _ in range(_STEPS):
        gradients = [DECAY * max(1, _ENOUGH_FOLDS / len(folds)) * change, DECAY * offset]
        for fold in (folds[at] for at in rng.integers(len(folds), size=_BATCH)):
            inputs = (fold.features - centre) / spread
            kinds = np.array([fold.features[:, name], 1 - fold.features[:, name]])
            slope = _slope(fold, fold.rank + (change @ inputs.T * kinds).sum(0) + offset * kinds[0]) / _BATCH
            gradients[0] += slope * kinds @ inputs
            gradients[1] += slope @ kinds[0]
        adam.descend(gradients)
    names, lines = change / spread
    names[name] += offset[0] - (names - lines) @ centre  # only the difference between the two kinds matters
    return Weights(1, _added(NAME_WEIGHTS, names), _added(LINE_WEIGHTS, lines))


def _added(weights: dict[str, float], change: Floats) -> dict[str, float]:
    return {name: round(weights.get(name, 0) + more, 3) for name, more in zip(FEATURES, change.tolist(), strict=True)}
