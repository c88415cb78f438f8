"""Trains the ranking of lines and names on what the agent went on to use."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pinfold.compiler.candidates import FEATURES, Candidates, Floats
from pinfold.compiler.facts import AGENT, KEY, TRAITS, facts
from pinfold.compiler.network import Weights
from pinfold.compiler.strategy import DEFAULT, Strategy
from pinfold.core.context import Context
from pinfold.core.profile import Profile
from pinfold.lab.recordings import Recording
from pinfold.lab.replay import Compiler
from pinfold.wire.chat import Parser

HORIZON = 0.5
"""In budgets. A use this far ahead counts for 1/e: by then another fold has had its say."""
UNITS = 32
STEPS = 2000
BATCH = 1024
DECAY = 0.05
"""Pulls the network towards zero, which is the default's own ranking."""
_UNNEEDED_KEPT = 0.1  # most candidates are never needed; a weighted sample stands for them
_MOST_EXAMPLES = 1_000_000


class Examples(NamedTuple):
    """A row for each candidate."""

    features: Floats
    default: Floats
    """The default's log-odds."""
    need: Floats
    """0 if it was not needed, and 1 if it was all that the very next reply needed."""
    weight: Floats


def joined(parts: Sequence[Examples]) -> Examples:
    none = Examples(np.zeros((0, len(FEATURES))), np.zeros(0), np.zeros(0), np.zeros(0))
    return Examples(*(np.concatenate(columns, dtype=np.float32) for columns in zip(none, *parts, strict=True)))


class _Watcher(Strategy):
    offer: Candidates | None = None

    def odds(self, offer: Candidates) -> Floats:
        self.offer = offer
        return super().odds(offer)


def examples(recording: Recording, parser: Parser, limit: int, rng: np.random.Generator) -> Examples:
    """Replays a conversation under the default, and labels the candidates of each fold."""
    watcher, budget = _Watcher(), limit - recording.frame_tokens
    compiler = Compiler(parser, Profile(recall=False), watcher)
    whole = Context(recording.messages, (), budget, parser.count)
    parts = []
    for turn in recording.turns if recording.sizes[-1] > limit else ():
        watcher.offer = None
        compiler(recording.messages[:turn], budget)
        if offer := watcher.offer:
            need = needs(whole, turn, offer)
            kept = (need > 0) | (rng.random(len(need)) < _UNNEEDED_KEPT)
            features = np.column_stack([offer.features[name][kept] for name in FEATURES])
            weight = np.where(need[kept] > 0, 1, 1 / _UNNEEDED_KEPT)
            parts.append(Examples(features, DEFAULT.odds(offer)[kept], need[kept], weight))
    return joined(parts)


def needs(whole: Context, turn: int, offer: Candidates) -> Floats:
    """A candidate is needed if the agent uses it before a tool shows it again.

    One lost reference blinds a turn, so those that a reply needs together share its weight.
    """
    waiting = {key: at for at, key in enumerate(offer.mentions[:, KEY].tolist())}
    is_name = offer.features["name"].tolist()
    need, elapsed = np.zeros(len(offer)), 0.0
    for number in range(turn, len(whole.transcript)):
        mentions = facts(whole, number).mentions
        used = set(mentions[mentions[:, TRAITS] & AGENT.value != 0, KEY].tolist())
        met = {key: waiting.pop(key) for key in mentions[:, KEY].tolist() if key in waiting}
        needed = [at for key, at in met.items() if key in used]
        kinds = Counter(is_name[at] for at in needed)
        for at in needed:
            need[at] = np.exp(-elapsed / HORIZON) / kinds[is_name[at]] ** (0.7 if is_name[at] else 1.25)
        elapsed += min(whole.transcript[number].tokens / whole.budget, 0.3)
        if elapsed > 4 * HORIZON:
            break
    return need


class Adam:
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


def fit_ranking(data: Examples, rng: np.random.Generator) -> Weights:
    """Logistic regression of need on the default's log-odds plus one hidden layer."""
    if not data.need.any():
        return Weights(1, list(FEATURES), [], [0.0] * len(FEATURES))
    if len(data.need) > _MOST_EXAMPLES:
        sample = rng.choice(len(data.need), _MOST_EXAMPLES, replace=False)
        data = Examples(*(column[sample] for column in data))
    centre, spread = data.features.mean(0), data.features.std(0) + 0.05
    inputs, width = (data.features - centre) / spread, len(FEATURES)
    hidden, bias = rng.normal(0, width**-0.5, (width, UNITS)), np.zeros(UNITS)
    direct, output, offset = np.zeros(width), rng.normal(0, 0.1, UNITS), np.zeros(1)
    adam = Adam([hidden, bias, direct, output, offset], 0.01, STEPS)
    # With few needs to learn from, stay closer to the default.
    decay, scale = DECAY * max(1.0, 1000 / float(data.need.sum())), BATCH * float(data.need.mean())
    for _ in range(STEPS):
        at = rng.integers(len(inputs), size=BATCH)
        batch = inputs[at].astype(np.float64)
        units = np.maximum(batch @ hidden + bias, 0)
        odds = data.default[at] + batch @ direct + units @ output + offset
        error = data.weight[at] * ((1 + np.tanh(odds / 2)) / 2 - data.need[at]) / scale
        inner = np.outer(error, output) * (units > 0)
        adam.descend(
            [
                batch.T @ inner + decay * hidden,
                inner.sum(0),
                batch.T @ error + decay * direct,
                units.T @ error + decay * output,
                error.sum(keepdims=True),
            ]
        )
    # The file takes raw features. A constant changes no order, so it is left out, and so are dead units.
    live = np.abs(output) > 1e-3
    rows = np.column_stack([hidden.T / spread, bias - (centre / spread) @ hidden])[live]
    outputs = np.concatenate([direct / spread, output[live]])
    return Weights(1, list(FEATURES), rows.round(4).tolist(), outputs.round(4).tolist())
