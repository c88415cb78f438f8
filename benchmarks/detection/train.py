"""Trains the rule classifier on examples/, and writes its weights into the package.

A model wrote and labelled every example. Each line is one message, in which `\\n` is a line break.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

from pinfold.protect.detection import classifier
from pinfold.protect.detection.classifier import Features
from pinfold.protect.detection.directives import Force, Sentence
from pinfold.protect.detection.prose import passages, sentences

EXAMPLES = Path(__file__).parent / "examples"
FITTED = [Path(__file__).parents[2] / "tests/protect/examples" / name for name in ("rules.txt", "others.txt")]
"""The grammar was written to fit these, so its verdict on them would teach too much trust in it."""
PENALTY = 2.0
LEAST_EXAMPLES = 2
"""A feature of one example only would learn that example by heart."""
LEAST_WEIGHT = 3
"""Hundredths. Smaller weights are most of the file, and decide next to nothing."""


class Example(NamedTuple):
    features: Features
    is_rule: bool


def read(path: Path) -> Iterator[Example]:
    is_rule = "rules" in (path.parent.name, path.stem)
    for line in path.read_text(encoding="utf-8").splitlines():
        text = "" if line.startswith("# ") else line.replace("\\n", "\n")
        found = [Sentence(masked) for passage in passages(text) for _, masked in sentences(text, passage)]
        # Of several sentences in a rule's message, nothing says which is the rule.
        if not is_rule or len(found) == 1:
            yield from (Example(classifier.features(one), is_rule) for one in found if one.force is not Force.QUESTION)


def examples() -> Iterator[Example]:
    for path in sorted(EXAMPLES.glob("*/*.txt")):
        yield from read(path)
    for path in FITTED:
        for features, is_rule in read(path):
            yield Example({name: value for name, value in features.items() if not name.startswith("force ")}, is_rule)


def fit(rows: Sequence[Example]) -> dict[str, float]:
    """The weights of a logistic regression with an L2 penalty."""
    vectorizer = DictVectorizer()
    inputs, labels = vectorizer.fit_transform(row.features for row in rows), np.array([row.is_rule for row in rows])
    common = np.flatnonzero(inputs.getnnz(0) >= LEAST_EXAMPLES)
    inputs, names = inputs[:, common], vectorizer.get_feature_names_out()[common]
    # A feature that leans to one side is scaled up, and so penalised less, as in Wang and Manning's NBSVM.
    in_rules, in_others = (1 + inputs[side].getnnz(0) for side in (labels, ~labels))
    leaning = np.abs(np.log(in_rules / in_rules.sum() * in_others.sum() / in_others))
    scale = (1 + leaning) / 2
    model = LogisticRegression(C=1 / PENALTY, fit_intercept=False, solver="newton-cg", tol=1e-7)  # "bias" is a feature
    model.fit(inputs.multiply(scale).tocsr(), labels)
    return dict(zip(names, (model.coef_[0] * scale).tolist(), strict=True))


def train() -> dict[str, int]:
    rounded = {name: round(100 * weight) for name, weight in fit(list(examples())).items()}
    return {name: weight for name, weight in rounded.items() if abs(weight) >= LEAST_WEIGHT}


def main() -> None:
    weights = train()
    saved = {"version": classifier.VERSION, "hundredths": weights}
    path = Path(classifier.__file__).with_name(classifier.WEIGHTS)
    path.write_text(json.dumps(saved, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")
    print(f"Wrote {len(weights)} weights to {path}")


if __name__ == "__main__":
    main()
