"""Fits boosted trees with scikit-learn, and writes them in the weights file's form, which is served without it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import HistGradientBoostingClassifier

from pinfold.compiler.ranking.features import Floats, Mask
from pinfold.compiler.ranking.forest import DEPTH, NODES, Forest, Split, Tree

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
