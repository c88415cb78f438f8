"""Trains the ranking and foresight on what the agent went on to use."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from pinfold.compiler.analysis.facts import CHARACTERS, KEY, LINE, NAME, TRAITS, Ints, content, facts, line_key
from pinfold.compiler.analysis.passages import AGENT
from pinfold.compiler.fold.choice import INDEX_WITHIN, hand_over_tokens
from pinfold.compiler.ranking.features import FEATURES, Candidates, Floats, Mask
from pinfold.compiler.ranking.strategy import DEFAULT, LINE_WEIGHTS, NAME_WEIGHTS, Strategy, linear
from pinfold.compiler.ranking.weights import DEPTH, NODES, Forest, Outlook, Split, Tree, Weights, shortlist
from pinfold.core.context import Context
from pinfold.core.profile import Profile
from pinfold.core.view import Fold
from pinfold.lab.offline.recordings import LINE_CHARACTERS, Recording
from pinfold.lab.train_policy.replay import EngineRun, Replay
from pinfold.wire.chat.request import Parser

# ----------------------------------------------------------------------------------------------------------------------
# Fits boosted trees with scikit-learn, and writes them in the weights file's form, which is served without it.

TREES = 150
_CHECKED_ROWS = 1000
_ROUNDING_ERROR = 0.02  # in log-odds, over all the trees


def boost(
    names: Sequence[str], columns: NDArray[np.float32], labels: Mask, weights: Floats, rng: np.random.Generator
) -> list[Tree]:
    """`columns` has a row for each name. Both labels must occur. The trees' sum is the log-odds of a yes."""
    model = HistGradientBoostingClassifier(
        max_iter=TREES,
        max_depth=DEPTH,
        learning_rate=0.06,
        # A few dozen runs are little data: trees that may try every feature, unpenalised, fit their noise.
        max_features=0.2,
        l2_regularization=10,
        early_stopping=False,
        random_state=int(rng.integers(2**31)),
    ).fit(columns.T, labels, weights)
    # scikit-learn has no public view of these trees, so the copy is checked against the model.
    biases = [model._baseline_prediction.item()] + [0.0] * (TREES - 1)
    trees = [_complete(tree.nodes, names, bias) for (tree,), bias in zip(model._predictors, biases, strict=True)]
    sample = columns[:, :_CHECKED_ROWS]
    copied = Forest(trees)(dict(zip(names, sample.astype(np.float64), strict=True)))
    if np.median(np.abs(copied - model.decision_function(sample.T))) > _ROUNDING_ERROR:
        raise ValueError("pinfold cannot read the trees of this version of scikit-learn")
    return trees


def _complete(nodes: NDArray[Any], names: Sequence[str], bias: float) -> Tree:
    """Pads a tree to the full depth: a leaf that comes early becomes a split with the same value on both sides."""
    splits: list[Split] = []
    places = [nodes[0]]
    for place in range(NODES):
        node = places[place]
        if node["is_leaf"]:
            splits.append((names[0], 0.0))
            places += [node, node]
        else:
            splits.append((names[node["feature_idx"]], _short(node["num_threshold"])))
            places += [nodes[node["left"]], nodes[node["right"]]]
    return Tree(splits, [round(float(leaf["value"]) + bias, 4) for leaf in places[NODES:]])


def _short(threshold: float) -> float:
    """The shortest decimal that is the same 32-bit float, since features are compared as those."""
    return float(str(np.float32(threshold)))


# ----------------------------------------------------------------------------------------------------------------------
# Trains the ranking of lines and names on what the agent went on to use.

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
    compiler = EngineRun(parser, Profile(recall=False), watcher)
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
    return fold_tokens - (1 - INDEX_WITHIN) * hand_over_tokens(fold_tokens)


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


# ----------------------------------------------------------------------------------------------------------------------
# Trains foresight on the default's misses: what a reply used that its prompt lacked.

LEAST_BLIND = 20
"""With fewer blind turns to learn from, there is no foresight."""
_AHEAD = 8  # turns
_FADING = 0.7  # for each turn ahead, since there will be another chance
_TOGETHER = 1.1  # a turn that lacks many things is seldom saved by guessing at each
_UNNEEDED_KEPT_FOR_FORESIGHT = 0.015


class Misses(NamedTuple):
    """Of one conversation under one limit."""

    limit: int
    pressed: int
    blind: int
    features: NDArray[np.float32]
    """A column for each of a sample of the candidates at each turn."""
    saved: Floats
    """The blind turns that recalling it would have saved."""


def misses(recording: Recording, parser: Parser, limit: int, rng: np.random.Generator) -> Misses:
    compiler = EngineRun(parser, Profile())
    playing = Replay(recording, compiler, limit)
    open_offers: deque[tuple[Candidates, Floats]] = deque()
    features, savings = [np.zeros((len(FEATURES), 0), np.float32)], [np.zeros(0)]

    def close(leaving: int) -> None:
        while len(open_offers) > leaving:
            offer, saved = open_offers.popleft()
            kept = (saved > 0) | (rng.random(len(offer)) < _UNNEEDED_KEPT_FOR_FORESIGHT)
            features.append(np.array([offer.features[name][kept] for name in FEATURES], np.float32))
            savings.append(saved[kept])

    while not playing.finished:
        playing.step()
        close(0 if compiler.folded else _AHEAD)  # a fold withdraws recalls
        if compiler.context and (offer := shortlist(compiler.context)):
            open_offers.append((offer, np.zeros(len(offer))))
        lost = [hash(each.text) if each.is_name else line_key(content(each.text)) for each in playing.lost]
        for ago, (offer, saved) in enumerate(reversed(open_offers) if lost else ()):
            np.maximum(saved, np.isin(offer.mentions[:, KEY], lost) * _FADING**ago / len(lost) ** _TOGETHER, out=saved)
    close(0)
    return Misses(limit, playing.tally.pressed, playing.tally.blind, np.hstack(features), np.concatenate(savings))


def fit_outlook(found: Sequence[Misses], rng: np.random.Generator) -> Outlook | None:
    saved = np.concatenate([each.saved for each in found])
    needed = saved > 0
    if sum(each.blind for each in found) < LEAST_BLIND or needed.all() or not needed.any():
        return None
    features = np.hstack([each.features for each in found])
    trees = boost(list(FEATURES), features, needed, np.where(needed, saved, 1 / _UNNEEDED_KEPT_FOR_FORESIGHT), rng)
    limits = sorted({each.limit for each in found})
    return Outlook(trees, [(limit, _blind_share([each for each in found if each.limit == limit])) for limit in limits])


def _blind_share(found: Sequence[Misses]) -> float:
    """Never zero, which would make any recall worth its price."""
    return round((sum(each.blind for each in found) + 1) / (sum(each.pressed for each in found) + 1), 6)
