"""Trains the rule classifier, and writes its weights into the package.

    python benchmarks/detection/train.py [FILE.jsonl ...]

It learns from examples/, which a model wrote and labelled. Each line there is one message, in which `\\n` is a line
break. Each line of a FILE is a further message, as `{"text": "...", "label": 1}` for a rule and with 0 for any other.
It may have a `"weight"`.

Give it turns that people really typed: without them it pins several times as much that is no rule. A feature gets a
weight only if examples/ has it too, so the weights hold no words from a FILE.

The shipped weights also learnt from this public data, which is model-labelled or labelled by where it stands:

- turns typed to coding agents, from Togetherbench/SWE-Together (Apache-2.0) and entireio/cli (MIT);
- turns, agents' reports and lines of instruction files, from the conversations that entireio, EntityProcess/agentv,
  desplega-ai/agent-swarm, eitatech/gatomia-vscode, badlogic/pi-mono and marot/spotter have published (MIT), and from
  LiveMCPBench (Apache-2.0), SWE-agent and OpenHands runs (MIT) and other MIT and Apache-2.0 repositories;
- turns and rules from LongMemEval and tau-bench (MIT), and from Cohere Labs' MemoryCode.
"""

import json
import sys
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
PENALTY = 1.0
OUTSIDE_WEIGHT = 3.0
"""A real message counts for several that a model made up."""
LEAST_EXAMPLES = 2
"""A feature of one example only would learn that example by heart."""
LEAST_WEIGHT = 5
"""Hundredths. Smaller weights are most of the file, and decide next to nothing."""


class Example(NamedTuple):
    features: Features
    is_rule: bool
    weight: float = 1.0


def in_message(text: str, is_rule: bool, weight: float = 1.0) -> list[Example]:
    found = [Sentence(masked) for passage in passages(text) for _, masked in sentences(text, passage)]
    found = [sentence for sentence in found if sentence.force is not Force.QUESTION]
    if is_rule and len(found) > 1:
        # Nothing says which of the sentences is the rule, so it is taken to be the first that is most like one.
        likest = max(found, key=lambda sentence: sentence.force)
        found = [likest] if likest.force >= Force.ORDER else []
    return [Example(classifier.features(sentence), is_rule, weight) for sentence in found]


def read(path: Path) -> Iterator[Example]:
    for line in path.read_text(encoding="utf-8").splitlines():
        if path.suffix == ".jsonl":
            row = json.loads(line)
            yield from in_message(row["text"], bool(row["label"]), row.get("weight", OUTSIDE_WEIGHT))
        elif not line.startswith("# "):
            yield from in_message(line.replace("\\n", "\n"), "rules" in (path.parent.name, path.stem))


def own_examples() -> Iterator[Example]:
    for path in sorted(EXAMPLES.glob("*/*.txt")):
        yield from read(path)
    for path in FITTED:
        for features, is_rule, _ in read(path):
            yield Example({name: value for name, value in features.items() if not name.startswith("force ")}, is_rule)


def fit(own: Sequence[Example], outside: Sequence[Example]) -> dict[str, float]:
    """The weights of a logistic regression with an L2 penalty."""
    rows = [*own, *outside]
    vectorizer = DictVectorizer().fit(row.features for row in own)
    inputs, labels = vectorizer.transform(row.features for row in rows), np.array([row.is_rule for row in rows])
    common = np.flatnonzero(inputs.getnnz(0) >= LEAST_EXAMPLES)
    inputs, names = inputs[:, common], vectorizer.get_feature_names_out()[common]
    # A feature that leans to one side is scaled up, and so penalised less, as in Wang and Manning's NBSVM.
    in_rules, in_others = (1 + inputs[side].getnnz(0) for side in (labels, ~labels))
    leaning = np.abs(np.log(in_rules / in_rules.sum() * in_others.sum() / in_others))
    scale = (1 + leaning) / 2
    model = LogisticRegression(C=1 / PENALTY, fit_intercept=False, solver="liblinear")  # "bias" is a feature
    model.fit(inputs.multiply(scale).tocsr(), labels, [row.weight for row in rows])
    return dict(zip(names, (model.coef_[0] * scale).tolist(), strict=True))


def train(files: Sequence[Path]) -> dict[str, int]:
    weights = fit(list(own_examples()), [example for path in files for example in read(path)])
    rounded = {name: round(100 * weight) for name, weight in weights.items()}
    return {name: weight for name, weight in rounded.items() if abs(weight) >= LEAST_WEIGHT}


def main() -> None:
    weights = train([Path(name) for name in sys.argv[1:]])
    saved = {"version": classifier.VERSION, "hundredths": weights}
    path = Path(classifier.__file__).with_name(classifier.WEIGHTS)
    path.write_text(json.dumps(saved, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")
    print(f"Wrote {len(weights)} weights to {path}")


if __name__ == "__main__":
    main()
