"""Boosted trees in which every node of a level asks the same question, so that all are evaluated at once."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from pinfold.compiler.ranking.features import Floats

DEPTH = 4

Number = Annotated[float, Meta(ge=-1e6, le=1e6)]


class Tree(Struct, frozen=True, array_like=True):
    splits: Annotated[list[tuple[str, Number]], Meta(min_length=DEPTH, max_length=DEPTH)]
    """Whether a feature is above a threshold. The answers are the bits of a leaf's index, highest first."""
    leaves: Annotated[list[Number], Meta(min_length=2**DEPTH, max_length=2**DEPTH)]


class Forest:
    def __init__(self, trees: Sequence[Tree]) -> None:
        self._names = sorted({name for tree in trees for name, _ in tree.splits})
        self._asked = np.array([[self._names.index(name) for name, _ in tree.splits] for tree in trees]).T
        self._thresholds = np.array([[threshold for _, threshold in tree.splits] for tree in trees], np.float32).T
        self._leaves = np.array([tree.leaves for tree in trees])

    def __call__(self, features: Mapping[str, Floats]) -> Floats:
        """The sum of the leaves that each row reaches."""
        columns = np.array([features[name] for name in self._names], np.float32)
        leaf = np.zeros((len(self._leaves), columns.shape[1]), np.uint8)
        for asked, thresholds in zip(self._asked, self._thresholds, strict=True):
            leaf = 2 * leaf + (columns[asked] > thresholds[:, None])
        return np.asarray(np.take_along_axis(self._leaves, leaf, 1).sum(0))
