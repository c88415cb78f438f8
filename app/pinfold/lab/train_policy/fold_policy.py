"""Trains the learned profile's weights, and measures them on conversations that the training did not see."""

from collections.abc import Callable, Iterator, Sequence
from statistics import pstdev
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from sklearn.linear_model import Ridge

from pinfold.compiler.ranking.strategy import DEFAULT, FoldShape, FoldSignals, Strategy
from pinfold.compiler.ranking.weights import CHOICES, SIGNS, Learned, Weights, alternatives, habit, signs, to_move
from pinfold.core.profile import Profile
from pinfold.lab.estimator import Decision, Group, sensitivity
from pinfold.lab.offline.recordings import Recording
from pinfold.lab.offline.replay import Tally, prompt_limit, summary
from pinfold.lab.train_policy.hindsight import Example, Misses, examples, fit_outlook, fit_ranking, misses
from pinfold.lab.train_policy.replay import EngineRun, Replay, replay
from pinfold.wire.chat.request import Parser

# ----------------------------------------------------------------------------------------------------------------------
# Trains the fold decisions: rollouts branch where a decision matters, and the estimator gives each its credit.

PREFILL_PRICE = 0.015
"""A rise of 1 in the prefill ratio costs as much as this share of turns going blind."""
EPISODE_FOLDS = 4
MOST_POINTS = 64
RIDGE = 40.0
"""A pull towards the default that only many lessons outweigh."""


class Lesson(NamedTuple):
    """What another choice than the default's gained at a moment, in blind turns."""

    signals: FoldSignals
    choice: int
    gain: float


class _Decision(NamedTuple):
    signals: FoldSignals
    choice: int
    before: Replay


class _Deviant(Strategy):
    """Makes one given choice, then the default's. Sampling every choice would drown each one's effect in noise."""

    def __init__(self, first: int | None) -> None:
        self.first = first
        self.made: list[tuple[FoldSignals, int]] = []

    def move(self, signals: FoldSignals) -> FoldShape | None:
        choice, self.first = habit(signals) if self.first is None else self.first, None
        self.made.append((signals, choice))
        return to_move(choice, signals)


def lessons(recording: Recording, parser: Parser, limit: int) -> list[Lesson]:
    """One group of rollouts for each stretch of a few folds."""
    return [lesson for start, end in _episodes(recording, parser, limit) for lesson in _compared(start, end)]


def _compared(start: Replay, end: int) -> list[Lesson]:
    group: Group[_Decision] = Group()
    trunk = group.add(*_roll(start, start, end, None))
    untried = {snapshot: alternatives(snapshot.data.signals) for snapshot in trunk.snapshots}
    forks = []
    for point, _ in zip(group.branch_points(budget=10**6), range(MOST_POINTS), strict=False):
        if untried[point.snapshot]:
            snapshots, reward = _roll(start, point.snapshot.data.before, end, untried[point.snapshot].pop())
            group.add(snapshots, reward, at=point)
            forks.append((snapshots[0], point.snapshot))
    credits = dict(zip(group.snapshots, group.credits(), strict=True))
    # Back in units of reward, or a group in which only prefill differed would weigh as much as one with losses.
    spread = pstdev([credit.reward for credit in credits.values()]) if forks else 0
    return [
        Lesson(other.data.signals, other.data.choice, (credits[other].advantage - credits[usual].advantage) * spread)
        for other, usual in forks
    ]


def _episodes(recording: Recording, parser: Parser, limit: int) -> Iterator[tuple[Replay, int]]:
    compiler = EngineRun(parser, Profile(recall=False), DEFAULT)
    playing = Replay(recording, compiler, limit)
    start, folds = playing.fork(), 0
    while not playing.finished:
        playing.step()
        folds += compiler.folded
        if folds == EPISODE_FOLDS or (folds and playing.finished):
            yield start, playing.done
            start, folds = playing.fork(), 0


def _roll(start: Replay, at: Replay, end: int, first: int | None) -> tuple[list[Decision[_Decision]], float]:
    playing, strategy = at.fork(), _Deviant(first)
    assert isinstance(playing.method, EngineRun)
    playing.method.strategy = strategy
    budget = playing.limit - playing.recording.frame_tokens
    snapshots: list[Decision[_Decision]] = []
    while playing.done < end:
        before = playing.fork()
        playing.step()
        if strategy.made:
            signals, choice = strategy.made.pop()
            if alternatives(signals):
                change = sensitivity(int(signals.size * budget), sum(message.tokens for message in playing.prompt))
                snapshots.append(Decision(_Decision(signals, choice, before), change))
    return snapshots, _reward(start, playing)


def _reward(start: Replay, playing: Replay) -> float:
    first, last = start.tally, playing.tally
    # A full prompt at the end has only put its next fold off.
    owed = 0 if playing.finished else sum(message.tokens for message in playing.prompt)
    prefill = (last.prefill - first.prefill + owed) / max(last.floor - first.floor, 1)
    return first.blind - last.blind - PREFILL_PRICE * (last.turns - first.turns) * prefill


def fit_moves(taught: Sequence[Lesson]) -> dict[str, dict[str, float]]:
    """For each choice, a ridge regression of its gain on the moment's signs."""
    moves = {}
    for choice, name in enumerate(CHOICES):
        if own := [lesson for lesson in taught if lesson.choice == choice]:
            inputs, gains = [signs(lesson.signals) for lesson in own], [lesson.gain for lesson in own]
            row = Ridge(alpha=RIDGE, fit_intercept=False).fit(inputs, gains).coef_  # one sign is a constant
            moves[name] = dict(zip(SIGNS, row.round(4).tolist(), strict=True))
    return moves


# ----------------------------------------------------------------------------------------------------------------------
# Trains the learned profile's weights, and measures them on conversations that they were not trained on.

VARIANTS = ("default", "ranking", "foresight", "branching")
"""Each adds one part to the one before."""
_RESAMPLES = 2000

Progress = Callable[[str, int, int], None]


class Study(NamedTuple):
    """What one conversation teaches. It comes from the default's own replays, so any split can use it."""

    examples: list[Example]
    misses: list[Misses]
    lessons: list[Lesson]


class Ratio(NamedTuple):
    """To the default, with a 95% interval from resampling whole conversations."""

    value: float
    low: float
    high: float


class HeldOutRow(NamedTuple):
    window: int
    variant: str
    figures: dict[str, float | None]
    blind: Ratio | None
    prefill: Ratio | None


class PolicyTrainer:
    def __init__(
        self,
        recordings: Sequence[Recording],
        parser: Parser,
        windows: Sequence[int],
        seed: int,
        progress: Progress,
        *,
        branching: bool = True,
    ) -> None:
        """Without `branching`, which takes most of the time, the weights fold when and as deeply as the default."""
        self.parser, self.seed, self.progress, self.branching = parser, seed, progress, branching
        self.limits = {window: prompt_limit(window, Profile(), None) for window in windows}
        self.recordings = [each for each in recordings if self._pressing(each)]
        if not self.recordings:
            raise ValueError(
                f"No conversation outgrows a window of {min(windows):,} tokens, so there is no fold to learn from. "
                "Give longer ones, or a smaller --window."
            )
        self.studies = []
        for done, recording in enumerate(self.recordings):
            progress("studying", done, len(self.recordings))
            self.studies.append(self._study(recording, np.random.default_rng([seed, done])))
        progress("studying", len(self.recordings), len(self.recordings))

    def _pressing(self, recording: Recording) -> list[int]:
        """The limits that this conversation outgrows, though its system text and tools fit."""
        size = recording.sizes[recording.turns[-1]]
        return [limit for limit in self.limits.values() if recording.frame_tokens < limit < size]

    def _study(self, recording: Recording, rng: np.random.Generator) -> Study:
        limits = self._pressing(recording)
        return Study(
            [example for limit in limits for example in examples(recording, self.parser, limit, rng)],
            [misses(recording, self.parser, limit, rng) for limit in limits],
            [lesson for limit in limits if self.branching for lesson in lessons(recording, self.parser, limit)],
        )

    def train(self, without: Sequence[int] = ()) -> Weights:
        studies = [study for at, study in enumerate(self.studies) if at not in without]
        rng = np.random.default_rng(self.seed)
        return replace(
            fit_ranking([each for study in studies for each in study.examples]),
            foresight=fit_outlook([each for study in studies for each in study.misses], rng),
            moves=fit_moves([each for study in studies for each in study.lessons]),
        )

    def splits(self, count: int) -> list[list[int]]:
        """Deals the conversations out by length, so that the splits are alike in size."""
        order = sorted(range(len(self.recordings)), key=lambda at: -len(self.recordings[at].turns))
        count = min(count, len(order))
        return [order[first::count] for first in range(count)] if count > 1 else []

    def validate(self, count: int) -> list[HeldOutRow]:
        """Replays each conversation under weights trained on the other splits. Empty without two conversations."""
        tallies: dict[tuple[int, str], list[Tally]] = {}
        done = 0
        for split in self.splits(count):
            weights = self.train(without=split)
            strategies = self._variants(weights)
            for recording in (self.recordings[at] for at in split):
                for window, limit in self.limits.items():
                    for variant, strategy in strategies.items() if limit in self._pressing(recording) else ():
                        tally = replay(recording, EngineRun(self.parser, Profile(), strategy), limit)
                        tallies.setdefault((window, variant), []).append(tally)
                done += 1
                self.progress("validating", done, len(self.recordings))
        ordered = sorted(tallies, key=lambda key: (key[0], VARIANTS.index(key[1])))
        return [
            self._row(window, variant, tallies[window, variant], tallies[window, "default"])
            for window, variant in ordered
        ]

    def _variants(self, weights: Weights) -> dict[str, Strategy]:
        parts = [replace(weights, foresight=None, moves={}), replace(weights, moves={})]
        if self.branching:
            parts.append(weights)
        return dict(zip(VARIANTS, [DEFAULT, *map(Learned, parts)], strict=False))

    def _row(self, window: int, variant: str, own: list[Tally], default: list[Tally]) -> HeldOutRow:
        blind = ratio([tally.blind for tally in own], [tally.blind for tally in default], self.seed)
        prefill = ratio([each.weighted_prefill for each in own], [each.weighted_prefill for each in default], self.seed)
        return HeldOutRow(window, variant, summary(own), blind, prefill)


def ratio(own: Sequence[float], default: Sequence[float], seed: int) -> Ratio | None:
    """Of two sums over the same conversations. None where the default's is zero."""
    if not sum(default):
        return None
    draws = np.random.default_rng(seed).integers(len(own), size=(_RESAMPLES, len(own)))
    above, below = np.array(own)[draws].sum(1), np.array(default)[draws].sum(1)
    low, high = np.percentile(above[below > 0] / below[below > 0], [2.5, 97.5])
    return Ratio(round(sum(own) / sum(default), 3), round(float(low), 3), round(float(high), 3))
