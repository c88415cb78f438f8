"""Trains the ranking of lines and names on what the agent went on to use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from pinfold.compiler.analysis.facts import CHARACTERS, KEY, LINE, NAME, TRAITS, Ints, facts
from pinfold.compiler.analysis.layout import AGENT
from pinfold.compiler.fold.filling import HAND_OVER_TOKENS, INDEX_WITHIN
from pinfold.compiler.ranking.candidates import Candidates
from pinfold.compiler.ranking.features import FEATURES, Floats, Mask
from pinfold.compiler.ranking.strategy import DEFAULT, LINE_WEIGHTS, NAME_WEIGHTS, Strategy, linear
from pinfold.compiler.ranking.weights import Weights
from pinfold.core.context import Context
from pinfold.core.edit import Fold
from pinfold.core.profile import Profile
from pinfold.lab.offline.recordings import Recording
from pinfold.lab.offline.references import LINE_CHARACTERS
from pinfold.lab.train_policy.replay import Compiler
from pinfold.wire.chat.request import Parser

HORIZON = 0.5
"""In budgets. A use this far ahead counts for 1/e: by then another fold has had its say."""
PENALTY = 5.0
"""Pulls the weights towards the default's."""
DEFAULT_RANKING = Weights(1, NAME_WEIGHTS, LINE_WEIGHTS)
LEAST_GAIN = 0.1
"""The share of blind turns that a new ranking must save on folds that it was not fitted to."""
_UNPENALISED = 100  # an input this many times larger needs so small a weight that the penalty leaves it alone
_UNNEEDED_KEPT = 0.15  # most candidates are never needed; a weighted sample stands for them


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
    features = frozenset(FEATURES)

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
            found.append(_example(whole, turn, offer, _ranked_room(parser.count(blocks[0].text)), rng))
    return [example for example in found if len(example.stakes)]


def _ranked_room(fold_tokens: int) -> float:
    """The part of a fold that the ranking fills. The brief and the state of the work take the rest."""
    return fold_tokens - (1 - INDEX_WITHIN) * min(fold_tokens, HAND_OVER_TOKENS)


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


def fit_ranking(folds: Sequence[Example]) -> Weights:
    """The default's weights, unless a fit to each half of the folds clearly beats them on the other half."""
    halves = folds[: len(folds) // 2], folds[len(folds) // 2 :]
    if all(halves):
        fits = [_fit(half) for half in reversed(halves)]
        fitted = sum(_blind(fold, _rank(fold, fit)) for half, fit in zip(halves, fits, strict=True) for fold in half)
        if fitted < (1 - LEAST_GAIN) * sum(_blind(fold, fold.rank) for fold in folds):
            return _fit(folds)
    return DEFAULT_RANKING


def _rank(fold: Example, weights: Weights) -> Floats:
    features = dict(zip(FEATURES, fold.features.T.astype(np.float64), strict=True))
    change = linear(features, weights.names, weights.lines) - linear(features, NAME_WEIGHTS, LINE_WEIGHTS)
    return fold.rank + change


def _blind(fold: Example, rank: Floats) -> float:
    order = np.argsort(-rank, kind="stable")
    lacking = fold.needed_by[order[np.cumsum(fold.tokens[order]) > fold.room]]
    return float(fold.stakes[np.unique(lacking[lacking >= 0])].sum())


def _fit(folds: Sequence[Example]) -> Weights:
    """A logistic regression of whether a candidate is needed, as a correction to the default's log-odds."""
    features = np.concatenate([fold.features for fold in folds]).astype(np.float64)
    needed = np.concatenate([fold.needed_by >= 0 for fold in folds])
    if needed.all():
        return DEFAULT_RANKING
    columns = dict(zip(FEATURES, features.T, strict=True))
    is_name = columns["name"][:, None]
    scaler = StandardScaler().fit(features)
    scaled = scaler.transform(features)
    default_odds = linear(columns, NAME_WEIGHTS, LINE_WEIGHTS)[:, None]
    inputs = np.hstack([scaled * is_name, scaled * (1 - is_name), _UNPENALISED * default_odds])
    importance = np.concatenate([_importance(fold) for fold in folds])
    model = LogisticRegression(C=1 / PENALTY, solver="newton-cholesky").fit(inputs, needed, importance)
    names, lines = model.coef_[0, :-1].reshape(2, -1) / scaler.scale_
    names[list(FEATURES).index("name")] -= (names - lines) @ scaler.mean_  # undoes the centring, where the kinds differ
    trust = _UNPENALISED * model.coef_[0, -1]
    return Weights(1, _corrected(NAME_WEIGHTS, trust, names), _corrected(LINE_WEIGHTS, trust, lines))


def _importance(fold: Example) -> Floats:
    """The needs of one reply share its stake, since a turn is blind only once. The others stand for those left out."""
    needed = fold.needed_by >= 0
    replies = fold.needed_by[needed]
    importance = np.full(len(needed), 1 / _UNNEEDED_KEPT)
    importance[needed] = (fold.stakes / np.bincount(replies))[replies]
    return importance


def _corrected(weights: dict[str, float], trust: float, change: Floats) -> dict[str, float]:
    return {
        name: round(float(trust * weights.get(name, 0) + more), 3) for name, more in zip(FEATURES, change, strict=True)
    }
