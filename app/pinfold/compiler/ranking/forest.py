"""Boosted decision trees as a weights file stores them, and their evaluation in numpy."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from pinfold.compiler.ranking.features import Floats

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
