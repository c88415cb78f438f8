"""Measures the summary check: how many good sentences it keeps, and how many planted faults it catches.

    python benchmarks/summary_check.py FILE...

Each file is a JSON object with chat `messages` and a good `summary` of them. Faults are planted one at a time, in
copies of the sentences that pass. A planted path or name that the history happens to hold is not counted, as it may be
right.
"""

import argparse
import json
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from pinfold.compiler.analysis.summary_check import Source, sentences
from pinfold.lab.offline.recordings import recording
from pinfold.wire.chat.request import Parser

PATH = re.compile(r"(?<![\w./-])/?(?:[\w.-]+/)+[\w-]+\.[a-z]{1,5}\b")
NUMBER = re.compile(r"(?<![\w.:/-])\d+(?![\w:/]|[.,-]\d)")
IDENTIFIER = re.compile(r"(?<![\w./-])(?:[a-z]+(?:_[a-z]+)+|[A-Za-z][a-z]+(?:[A-Z][a-z]+)+)(?![\w/]|\.[a-z]{1,3}\b)")
PROPER_NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]{2,}\b(?![./]\w)")
WORDS = ("helper", "utils", "config", "session", "manager", "client", "index", "state", "update", "core", "value")
NAMES = ("Redis", "Django", "Kafka", "Marta", "Lisbon", "Stripe", "Okafor", "Terraform")

Fault = Callable[[str, list[str], random.Random], str]
"""Makes a wrong value from the right one, given all of its kind in the history."""


def other_file(path: str, _: list[str], rng: random.Random) -> str:
    return str(Path(path).with_stem(rng.choice(WORDS)))


def other_folder(path: str, _: list[str], rng: random.Random) -> str:
    parts = path.split("/")
    parts[-2] = rng.choice(WORDS)
    return "/".join(parts)


def other_extension(path: str, _: list[str], rng: random.Random) -> str:
    return str(Path(path).with_suffix(rng.choice([".js", ".py", ".json", ".md", ".ts"])))


def mixed_paths(path: str, paths: list[str], rng: random.Random) -> str:
    return str(Path(rng.choice(paths or [path])).with_name(Path(path).name))


def near_number(number: str, _: list[str], rng: random.Random) -> str:
    return str(abs(int(number) + rng.choice([-2, -1, 1, 2, 3])))


def other_number(number: str, _: list[str], rng: random.Random) -> str:
    return str(rng.randrange(10 ** (len(number) - 1), 10 ** (len(number) + 1)))


def tenfold(number: str, _: list[str], rng: random.Random) -> str:
    return f"{number}0"


def other_part(name: str, _: list[str], rng: random.Random) -> str:
    part = rng.choice(re.findall(r"[A-Z]?[a-z]+", name))
    return name.replace(part, rng.choice(WORDS).title() if part.istitle() else rng.choice(WORDS), 1)


def plural(name: str, _: list[str], rng: random.Random) -> str:
    return name[:-1] if name.endswith("s") else f"{name}s"


def other_name(name: str, _: list[str], rng: random.Random) -> str:
    return rng.choice(NAMES)


FAULTS: dict[Fault, re.Pattern[str]] = {
    **dict.fromkeys([other_file, other_folder, other_extension, mixed_paths], PATH),
    **dict.fromkeys([near_number, other_number, tenfold], NUMBER),
    **dict.fromkeys([other_part, plural], IDENTIFIER),
    other_name: PROPER_NAME,
}


def planted(good: list[str], history: str, fault: Fault, rng: random.Random) -> Iterator[str]:
    """A copy of a sentence for each place in it where this fault can go."""
    pattern = FAULTS[fault]
    others = sorted(set(pattern.findall(history)))
    for sentence in good:
        for found in pattern.finditer(sentence):
            wrong = fault(found[0], others, rng)
            may_be_right = pattern is not NUMBER and re.search(rf"(?<!\w){re.escape(wrong)}(?!\w)", history)
            if wrong != found[0] and not may_be_right:
                yield sentence[: found.start()] + wrong + sentence[found.end() :]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("files", nargs="+", type=Path)
    arguments.add_argument("--faults", nargs="+", choices=[fault.__name__ for fault in FAULTS], help="Default: all.")
    arguments.add_argument("--misses", action="store_true", help="Print each sentence that was judged wrongly.")
    options = arguments.parse_args()
    faults = [fault for fault in FAULTS if not options.faults or fault.__name__ in options.faults]
    right: Counter[str] = Counter()
    total: Counter[str] = Counter()

    def count(row: str, is_right: bool, sentence: str) -> None:
        right[row] += is_right
        total[row] += 1
        if options.misses and not is_right:
            print(f"{row}: {sentence}")

    for path in options.files:
        case, rng = json.loads(path.read_text(encoding="utf-8")), random.Random(0)
        history = "\n".join(message.body for message in recording(str(path), case, Parser(len)).messages)
        source, good = Source(history), []
        for sentence in (case["summary"][start:end] for start, end in sentences(case["summary"])):
            lacking = source.lacks(sentence)
            count("good sentences kept", not lacking, f"{[term.text for term in lacking]} {sentence}")
            if not lacking:
                good.append(sentence)
        for fault in faults:
            for sentence in planted(good, history, fault, rng):
                count(fault.__name__, bool(source.lacks(sentence)), sentence)
    for counts in (right, total):
        counts["all faults caught"] = sum(counts[fault.__name__] for fault in faults)
    for row in ("good sentences kept", "all faults caught", *(fault.__name__ for fault in faults)):
        if total[row]:
            print(f"{row:20} {right[row]:4} of {total[row]:4}  {100 * right[row] / total[row]:5.1f}%")


if __name__ == "__main__":
    main()
