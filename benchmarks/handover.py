"""Measures whether someone could take over from a fold that no model wrote.

Usage: python benchmarks/handover.py CASES [--window 16384] [--switch-off]

CASES is a folder of JSON files, or some of its files. Each stops a recorded run in mid-job, and lists what a successor
must know. A fact is seen if the prompt holds one of its quotations, so a paraphrase gets no credit:

    {"trace": "runs/a.json", "at": 56, "questions": [{"kind": "plan", "evidence": [["a quotation", "or another"]]}]}

`trace` is a chat request, and its path starts from the folder's parent. `at` counts its messages. The window is the
room beside the system text and the tools. `--switch-off` measures again without each of the fold's weights and cues
in turn: one that moves no figure on cases that it was not tuned on should be deleted.
"""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

from pinfold.backends.tokens import counter
from pinfold.compiler.fold import choice, worth
from pinfold.compiler.ranking import strategy
from pinfold.core.message import Message
from pinfold.core.profile import Profile
from pinfold.lab.offline.recordings import Recording, recording
from pinfold.lab.offline.replay import BASELINES, Method
from pinfold.lab.train_policy.replay import EngineRun
from pinfold.wire.chat.request import Parser

REPLY_TOKENS = 1024
parser = Parser(counter())


class Case(NamedTuple):
    run: Recording
    questions: list[dict[str, Any]]


def load(path: Path) -> Case:
    case = json.loads(path.read_bytes())
    trace = json.loads((path.resolve().parent.parent / case["trace"]).read_bytes())
    return Case(
        recording(path.stem, trace | {"messages": trace["messages"][: case["at"] + 1]}, parser), case["questions"]
    )


def last_prompt(run: Recording, method: Method, window: int) -> Sequence[Message]:
    return [method(run.messages[:turn], window - REPLY_TOKENS) for turn in run.turns][-1]


def plain(text: str) -> str:
    return " ".join(text.replace("\\", "").split())


def seen(case: Case, shown: str) -> Iterator[tuple[str, float]]:
    """For each question, its kind and the share of its facts that are shown."""
    text = plain(shown)
    for question in case.questions:
        yield question["kind"], fmean(any(plain(quote) in text for quote in fact) for fact in question["evidence"])


def measure(cases: Sequence[Case], window: int, baseline: str = "") -> dict[str, float]:
    shares = defaultdict(list)
    for case in cases:
        method = BASELINES[baseline](parser) if baseline else EngineRun(parser, Profile())
        for kind, share in seen(case, "\n".join(message.body for message in last_prompt(case.run, method, window))):
            shares["all"].append(share)
            shares[kind].append(share)
    return {kind: round(100 * fmean(values), 1) for kind, values in sorted(shares.items())}


def switches() -> Iterator[tuple[str, Any]]:
    """Each weight and cue, with a context in which it is off."""
    for module in (worth, choice):
        for name, value in vars(module).copy().items():
            if isinstance(value, re.Pattern):
                yield name, patch.object(module, name, re.compile("(?!)"))
            elif isinstance(value, float) and name.isupper() and name[0] != "_":
                yield name, patch.object(module, name, 0.0)
    for kind, weights in (("name", strategy.NAME_WEIGHTS), ("line", strategy.LINE_WEIGHTS)):
        for feature in weights:
            yield f"{kind}.{feature}", patch.dict(weights, {feature: 0.0})


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("cases", type=Path, nargs="+")
    arguments.add_argument("--window", type=int, default=16_384)
    arguments.add_argument("--switch-off", action="store_true")
    options = arguments.parse_args()
    paths = [path for given in options.cases for path in (sorted(given.glob("*.json")) if given.is_dir() else [given])]
    if not paths:
        arguments.error("the folder holds no JSON file")
    cases = [load(path) for path in paths]
    usual = measure(cases, options.window)
    print("halving", measure(cases, options.window, "halving"))
    print("pinfold", usual)
    for name, off in switches() if options.switch_off else ():
        with off:
            print(f"without {name}: {measure(cases, options.window)['all'] - usual['all']:+.1f}", flush=True)


if __name__ == "__main__":
    main()
