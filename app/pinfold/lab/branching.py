"""Trains the fold decisions: rollouts branch where a decision matters, and the estimator gives each its credit."""

from collections.abc import Iterator, Sequence
from statistics import pstdev
from typing import NamedTuple

import numpy as np

from pinfold.compiler.features import Floats
from pinfold.compiler.strategy import Moment, Move, Strategy
from pinfold.compiler.weights import CHOICES, SIGNS, habits, signs, to_move
from pinfold.core.edit import Fold
from pinfold.core.profile import Profile
from pinfold.lab.estimator import Group, Snapshot, sensitivity
from pinfold.lab.hindsight import Adam
from pinfold.lab.recordings import Recording
from pinfold.lab.replay import Compiler, Replay
from pinfold.wire.chat import Parser

PREFILL_PRICE = 0.015
"""A rise of 1 in the prefill ratio costs as much as this share of turns going blind."""
EPISODE_FOLDS = 4
TRUNKS = 2
BRANCHES = 6
KL = 0.02
_STEPS = 300
_PRIOR = 6  # a pull towards the default that only many lessons outweigh


class Decision(NamedTuple):
    moment: Moment
    choice: int


class Lesson(NamedTuple):
    decision: Decision
    advantage: float
    """In blind turns."""


def _softmax(logits: Floats) -> Floats:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(odds / odds.sum(-1, keepdims=True))


def _exploring(moment: Moment) -> Floats:
    """The chances of each choice in a rollout: the default's habit of waiting, but any kind of fold alike."""
    chances = _softmax(habits(moment))
    chances[1:] = chances[1:].mean()
    return chances


class _Explorer(Strategy):
    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.decisions: list[Decision] = []

    def move(self, moment: Moment) -> Move | None:
        choice = int(self.rng.choice(len(CHOICES), p=_exploring(moment)))
        self.decisions.append(Decision(moment, choice))
        return to_move(choice, moment)


class _Fork(NamedTuple):
    decision: Decision
    before: Replay


def lessons(recording: Recording, parser: Parser, limit: int, rng: np.random.Generator) -> list[Lesson]:
    """One group of rollouts for each stretch of a few folds, each from where the default would stand."""
    found: list[Lesson] = []
    for start, end in _episodes(recording, parser, limit):
        group: Group[_Fork] = Group()
        for _ in range(TRUNKS):
            group.add(*_roll(start, start, end, rng))
        for point, _ in zip(group.branch_points(budget=10**6), range(BRANCHES), strict=False):
            group.add(*_roll(start, point.snapshot.data.before, end, rng), at=point)
        credits = group.credits()
        # A group in which only prefill differed must not weigh as much as one in which references were lost.
        spread = pstdev([credit.reward for credit in credits]) if credits else 0
        found += [Lesson(credit.data.decision, credit.advantage * spread) for credit in credits]
    return found


def _episodes(recording: Recording, parser: Parser, limit: int) -> Iterator[tuple[Replay, int]]:
    compiler = Compiler(parser, Profile(recall=False))
    playing = Replay(recording, compiler, limit)
    start, folds = playing.fork(), 0
    while recording.sizes[-1] > limit and not playing.finished:
        playing.step()
        folds += any(isinstance(edit, Fold) for edit in compiler.edits)
        if folds == EPISODE_FOLDS or (folds and playing.finished):
            yield start, playing.done
            start, folds = playing.fork(), 0


def _roll(start: Replay, at: Replay, end: int, rng: np.random.Generator) -> tuple[list[Snapshot[_Fork]], float]:
    playing, explorer = at.fork(), _Explorer(rng)
    assert isinstance(playing.method, Compiler)
    playing.method.strategy = explorer
    snapshots: list[Snapshot[_Fork]] = []
    while playing.done < end:
        before = playing.fork()
        playing.step()
        if explorer.decisions:
            decision = explorer.decisions.pop()
            budget = playing.limit - playing.recording.frame_tokens
            after = sum(message.tokens for message in playing.prompt)
            change = sensitivity(int(decision.moment.size * budget), after)
            snapshots.append(Snapshot(_Fork(decision, before), change))
    return snapshots, _reward(start, playing)


def _reward(start: Replay, playing: Replay) -> float:
    first, last = start.tally, playing.tally
    # A full prompt at the end has only put its next fold off.
    owed = 0 if playing.finished else sum(message.tokens for message in playing.prompt)
    prefill = (last.prefill - first.prefill + owed) / max(last.floor - first.floor, 1)
    return first.blind - last.blind - PREFILL_PRICE * (last.turns - first.turns) * prefill


def fit_moves(taught: Sequence[Lesson]) -> dict[str, dict[str, float]]:
    """Raises the expected advantage, weighted for how each choice was sampled, less a KL from the default's habits."""
    if not taught:
        return {}
    moments = [lesson.decision.moment for lesson in taught]
    inputs, prior = np.array([*map(signs, moments)]), np.array([*map(habits, moments)])
    gains = np.zeros_like(prior)
    for row, ((moment, choice), advantage) in zip(gains, taught, strict=True):
        row[choice] = advantage / _exploring(moment)[choice]
    table = np.zeros((len(CHOICES), len(SIGNS)))
    adam = Adam([table], 0.05, _STEPS)
    for _ in range(_STEPS):
        shift = inputs @ table.T
        chances = _softmax(prior + shift)
        values = gains - KL * shift
        slope = chances * (values - (chances * values).sum(1, keepdims=True))
        adam.descend([(table * _PRIOR - slope.T @ inputs) / len(taught)])
    return {
        choice: dict(zip(SIGNS, row, strict=True)) for choice, row in zip(CHOICES, table.round(3).tolist(), strict=True)
    }
