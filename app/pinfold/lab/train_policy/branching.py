"""Trains the fold decisions: rollouts branch where a decision matters, and the estimator gives each its credit."""

from collections.abc import Iterator, Sequence
from statistics import pstdev
from typing import NamedTuple

from sklearn.linear_model import Ridge

from pinfold.compiler.ranking.strategy import DEFAULT, FoldShape, FoldSignals, Strategy
from pinfold.compiler.ranking.weights import CHOICES, SIGNS, alternatives, habit, signs, to_move
from pinfold.core.profile import Profile
from pinfold.lab.estimator import Decision, Group, sensitivity
from pinfold.lab.offline.recordings import Recording
from pinfold.lab.train_policy.replay import Compiler, Replay
from pinfold.wire.chat.request import Parser

PREFILL_PRICE = 0.015
"""A rise of 1 in the prefill ratio costs as much as this share of turns going blind."""
EPISODE_FOLDS = 4
MOST_POINTS = 64
RIDGE = 40.0
"""A pull towards the default that only many lessons outweigh."""


class Lesson(NamedTuple):
    """What another choice than the default's gained at a moment, in blind turns."""

    moment: FoldSignals
    choice: int
    gain: float


class _Decision(NamedTuple):
    moment: FoldSignals
    choice: int
    before: Replay


class _Deviant(Strategy):
    """Makes one given choice, then the default's. Sampling every choice would drown each one's effect in noise."""

    def __init__(self, first: int | None) -> None:
        self.first = first
        self.made: list[tuple[FoldSignals, int]] = []

    def move(self, moment: FoldSignals) -> FoldShape | None:
        choice, self.first = habit(moment) if self.first is None else self.first, None
        self.made.append((moment, choice))
        return to_move(choice, moment)


def lessons(recording: Recording, parser: Parser, limit: int) -> list[Lesson]:
    """One group of rollouts for each stretch of a few folds."""
    return [lesson for start, end in _episodes(recording, parser, limit) for lesson in _compared(start, end)]


def _compared(start: Replay, end: int) -> list[Lesson]:
    group: Group[_Decision] = Group()
    trunk = group.add(*_roll(start, start, end, None))
    untried = {snapshot: alternatives(snapshot.data.moment) for snapshot in trunk.snapshots}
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
        Lesson(other.data.moment, other.data.choice, (credits[other].advantage - credits[usual].advantage) * spread)
        for other, usual in forks
    ]


def _episodes(recording: Recording, parser: Parser, limit: int) -> Iterator[tuple[Replay, int]]:
    compiler = Compiler(parser, Profile(recall=False), DEFAULT)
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
    assert isinstance(playing.method, Compiler)
    playing.method.strategy = strategy
    budget = playing.limit - playing.recording.frame_tokens
    snapshots: list[Decision[_Decision]] = []
    while playing.done < end:
        before = playing.fork()
        playing.step()
        if strategy.made:
            moment, choice = strategy.made.pop()
            if alternatives(moment):
                change = sensitivity(int(moment.size * budget), sum(message.tokens for message in playing.prompt))
                snapshots.append(Decision(_Decision(moment, choice, before), change))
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
            inputs, gains = [signs(lesson.moment) for lesson in own], [lesson.gain for lesson in own]
            row = Ridge(alpha=RIDGE, fit_intercept=False).fit(inputs, gains).coef_  # one sign is a constant
            moves[name] = dict(zip(SIGNS, row.round(4).tolist(), strict=True))
    return moves
