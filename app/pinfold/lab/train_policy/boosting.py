"""Fits a forest to weighted yes-or-no examples, by gradient boosting on the logistic loss."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pinfold.compiler.ranking.features import Floats, Mask
from pinfold.compiler.ranking.forest import DEPTH, Tree

TREES = 300
_RATE = 0.08
_RIDGE = 10.0
_TRIES = 16  # splits drawn at random for each level. Trying all would fit the noise in so few runs
_LONGEST_STEP = 2.0


def boost(
    names: Sequence[str], columns: NDArray[np.float32], labels: Mask, weights: Floats, rng: np.random.Generator
) -> list[Tree]:
    """`columns` has a row for each name. Both labels must occur. The forest's sum is the log-odds of a yes."""
    scores = np.zeros(len(labels))
    trees: list[Tree] = []
    base = np.log(weights[labels].sum() / weights[~labels].sum())
    positives = np.flatnonzero(labels)
    for _ in range(TREES):
        chance = 1 / (1 + np.exp(-base - scores))
        slope, curve = weights * (labels - chance), weights * chance * (1 - chance)
        leaf, splits = np.zeros(len(labels), np.intp), []
        for _ in range(DEPTH):
            drawn = rng.choice(len(names), _TRIES, replace=False)
            tries = [(at, round(float(columns[at, rng.choice(positives)]) + 1e-3, 3)) for at in drawn]
            leaves = [2 * leaf + (columns[at] > threshold) for at, threshold in tries]
            best = np.argmax([_steps(each, slope, curve)[1] for each in leaves])
            leaf = leaves[best]
            splits.append((names[tries[best][0]], tries[best][1]))
        steps = _RATE * np.clip(_steps(leaf, slope, curve)[0], -_LONGEST_STEP, _LONGEST_STEP)
        scores += steps[leaf]
        trees.append(Tree(splits, (steps + base * (not trees)).round(3).tolist()))
    return trees


def _steps(leaf: NDArray[np.intp], slope: Floats, curve: Floats) -> tuple[Floats, float]:
    """Newton's step for each leaf, and how much the steps lower the loss."""
    pull = np.bincount(leaf, slope, 2**DEPTH)
    steps = pull / (np.bincount(leaf, curve, 2**DEPTH) + _RIDGE)
    return steps, float(steps @ pull)
