"""Gives each decision of a policy its own credit, by branching where decisions matter (ContextPilot, arXiv 2608.28476).

Pure, and blind to the kind of policy: a snapshot's `data` is a prompt and its reply for a language model, or features
and a choice for the fold policy. The caller runs the rollouts::

    group = Group()
    for _ in range(8):
        group.add(*play())
    for point in group.branch_points(budget=128):
        group.add(*play(after=point.snapshot.data), at=point)
    credits = group.credits()
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from statistics import fmean, pstdev
from typing import Generic, TypeVar

T = TypeVar("T")

ENTROPY_TOKENS = 20
TOP_LOGPROBS = 10
EPSILON = 1e-6


@dataclass(frozen=True, eq=False)
class Decision(Generic[T]):
    """What a policy saw and did since the last cut. Rollouts that share a past hold the very same objects."""

    data: T
    sensitivity: float | None = None
    """How much its closing action changed. None where there is no action to branch from."""


@dataclass(frozen=True, eq=False)
class Rollout(Generic[T]):
    snapshots: tuple[Decision[T], ...]
    """From the start of the task, so a branch begins with those of its trunk."""
    reward: float
    violated: bool
    """Whether it tried to hide protected text or broke a guard."""
    branch: bool


@dataclass(frozen=True)
class BranchPoint(Generic[T]):
    """Just before the action that closes one snapshot of a trunk."""

    rollout: Rollout[T]
    index: int

    @property
    def snapshot(self) -> Decision[T]:
        """The snapshot that a branch replaces."""
        return self.rollout.snapshots[self.index]


@dataclass(frozen=True)
class Credit(Generic[T]):
    data: T
    reward: float
    """The mean over the rollouts that pass through the snapshot, after the hard constraint."""
    advantage: float
    rollouts: int


@dataclass
class Group(Generic[T]):
    """The rollouts of one task. Advantages compare snapshots within a group only."""

    rollouts: list[Rollout[T]] = field(default_factory=list)

    def add(
        self,
        snapshots: Iterable[Decision[T]],
        reward: float,
        violated: bool = False,
        *,
        at: BranchPoint[T] | None = None,
    ) -> Rollout[T]:
        """Records a finished rollout.

        For a branch, give the snapshots from its branch point on, but the reward and violation of the whole path.
        """
        if not math.isfinite(reward):
            raise ValueError(f"a reward must be finite, not {reward}")
        shared = at.rollout.snapshots[: at.index] if at else ()
        self.rollouts.append(Rollout((*shared, *snapshots), reward, violated, branch=at is not None))
        return self.rollouts[-1]

    @property
    def snapshots(self) -> list[Decision[T]]:
        return list(dict.fromkeys(snapshot for rollout in self.rollouts for snapshot in rollout.snapshots))

    def branch_points(self, budget: int) -> Iterator[BranchPoint[T]]:
        """The trunks' actions, most sensitive first and then round again, until the group holds `budget` snapshots.

        Add each branch before taking the next point. The last branch runs to its end, so it may pass the budget.
        """
        points = [
            BranchPoint(rollout, index)
            for rollout in self.rollouts
            if not rollout.branch
            for index, snapshot in enumerate(rollout.snapshots)
            if snapshot.sensitivity is not None
        ]
        points.sort(key=lambda point: -(point.snapshot.sensitivity or 0.0))
        # The range ends the loop even if branches fail and add nothing.
        for point, _ in zip(cycle(points), range(budget - len(self.snapshots))):
            if len(self.snapshots) >= budget:
                return
            yield point

    def rewards(self) -> list[float]:
        """Each rollout's reward under the hard constraint.

        All violators share one floor, so that no answer buys a violation back and none is ever reinforced. The floor
        lies a whole spread below the rest, which makes it count the same at any scale of reward.
        """
        clean = [rollout.reward for rollout in self.rollouts if not rollout.violated] or [0.0]
        floor = min(clean) - (max(clean) - min(clean) or max(1.0, abs(clean[0])))
        return [floor if rollout.violated else rollout.reward for rollout in self.rollouts]

    def credits(self) -> list[Credit[T]]:
        """One for each snapshot, in the order that they were added."""
        below: dict[Decision[T], list[float]] = {}
        for rollout, reward in zip(self.rollouts, self.rewards(), strict=True):
            for snapshot in rollout.snapshots:
                below.setdefault(snapshot, []).append(reward)
        means = [fmean(rewards) for rewards in below.values()]
        return [
            Credit(snapshot.data, mean, advantage, len(rewards))
            for (snapshot, rewards), mean, advantage in zip(below.items(), means, advantages(means), strict=True)
        ]


def advantages(rewards: Sequence[float]) -> list[float]:
    if not rewards or math.isclose(min(rewards), max(rewards)):  # rounding in a mean must not pass for a signal
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), pstdev(rewards)
    return [(reward - mean) / (spread + EPSILON) for reward in rewards]


def cut(steps: Iterable[T], closes: Callable[[T], bool]) -> list[list[T]]:
    """Splits a rollout's steps after each one that offloads or writes. Each part is one snapshot's."""
    parts: list[list[T]] = [[]]
    for step in steps:
        parts[-1].append(step)
        if closes(step):
            parts.append([])
    return [part for part in parts if part]


def entropy(top_logprobs: Sequence[Sequence[float]]) -> float:
    """The mean entropy, in nats, of a reply's first tokens, given each token's likeliest alternatives."""
    tops = [sorted(top, reverse=True)[:TOP_LOGPROBS] for top in top_logprobs[:ENTROPY_TOKENS]]
    return fmean([-sum(math.exp(p) * p for p in top if p > -math.inf) for top in tops] or [0.0])


def sensitivity(before: int, after: int, entropy_next: float = 0.0, entropy_first: float = 0.0) -> float:
    """How far an action changed the prompt's length, plus how much less sure the policy is than at its first reply."""
    return abs(after - before) / max(before, 1) + entropy_next - entropy_first
