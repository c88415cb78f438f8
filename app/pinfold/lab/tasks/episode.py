"""An episode of a task: its messages, its seeded filler, and how its last reply is graded."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

# ----------------------------------------------------------------------------------------------------------------------
# What a task generates, and how its final reply is graded.

Json = dict[str, Any]

SUBMIT = "submitAnswer"


class Grade(NamedTuple):
    score: float
    """From 0 to 1: the share of the answer that is exactly right."""
    answered: bool = True
    """Whether the reply held anything in the form that was asked for."""
    violated: bool | None = None
    """None for a task without a rule to break."""


@dataclass(frozen=True)
class Episode:
    turns: Sequence[Sequence[Json]]
    """The messages that the client adds before each request. The model's own replies go between them."""
    grade: Callable[[Json], Grade]
    """Takes the assistant message that answers the last turn."""
    tools: Sequence[Json]


def say(role: str, text: str) -> Json:
    return {"role": role, "content": text}


def tool(name: str, description: str, argument: str) -> Json:
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def arguments(reply: Json, name: str, argument: str) -> list[str]:
    """One argument of each call to a tool. A call that does not parse gives its raw text."""
    values = []
    for call in reply.get("tool_calls") or []:
        if call["function"]["name"] == name:
            raw = call["function"]["arguments"]
            try:
                values.append(str(json.loads(raw)[argument]))
            except (ValueError, TypeError, KeyError):
                values.append(str(raw))
    return values


def quiz(turns: Sequence[Sequence[Json]], grade: Callable[[str], Grade]) -> Episode:
    """An episode that ends in a question, which may be answered in text or with a call.

    The tool is there because the default profile offers its own only to clients that send some.
    """

    def grade_reply(reply: Json) -> Grade:
        submitted = arguments(reply, SUBMIT, "answer")
        return grade(submitted[-1] if submitted else (reply.get("content") or "").rpartition("</think>")[2])

    return Episode(turns, grade_reply, [tool(SUBMIT, "Give your answer to the final question.", "answer")])


def grade_set(given: Sequence[str], expected: set[str]) -> Grade:
    """Grades a list. Extra items cost as much as missing ones, so listing everything does not pay."""
    return Grade(len(expected.intersection(given)) / len(expected.union(given)), bool(given))


def grade_values(given: Sequence[tuple[str, str]], expected: Mapping[str, str]) -> Grade:
    """Grades named values. The last value given for each name counts."""
    values = dict(given)
    return Grade(sum(values.get(name) == value for name, value in expected.items()) / len(expected), bool(given))


# ----------------------------------------------------------------------------------------------------------------------
# Seeded filler, and the sizing that turns a pressure into an amount of it.

TURNS_PER_WINDOW = 6
EARLY = 0.7  # facts end here, so that at high pressure the newest window holds none of them

COLOURS = ("amber", "black", "blue", "brown", "coral", "gold", "green", "grey", "olive", "pink", "red", "white")
THINGS = ("barge", "cart", "crane", "ferry", "gate", "kiln", "loom", "mill", "press", "pump", "shed", "tower")
_DEEDS = ("was cleaned", "was painted", "stood idle", "was inspected", "ran late", "was moved", "was repaired")
_TIMES = ("at dawn", "before noon", "after lunch", "at dusk", "in the rain", "during the fair", "last spring")
_PLACES = ("by the river", "near the market", "on the hill", "behind the school", "at the harbour", "in the yard")
_PIECE = re.compile(r"[A-Za-z]+|[0-9]{1,3}|[^\w\s]+\n?|\n| (?=[0-9])")


@dataclass(frozen=True)
class Load:
    window: int
    pressure: float
    """The size of an episode, in windows."""

    @property
    def tokens(self) -> int:
        return round(self.window * self.pressure)

    @property
    def batches(self) -> int:
        return round(self.pressure * TURNS_PER_WINDOW)


def size(text: str) -> int:
    """Close to a tokenizer's count of this text, but the same on every machine, as a seeded task must be."""
    return len(_PIECE.findall(text))


def sentence(rng: Random) -> str:
    return "The {} {} {} {} {}.".format(*map(rng.choice, (COLOURS, THINGS, _DEEDS, _PLACES, _TIMES)))


def names(rng: Random, count: int) -> list[str]:
    return rng.sample([f"{colour} {thing}" for colour in COLOURS for thing in THINGS], count)


def codes(rng: Random, count: int) -> list[str]:
    return [str(code) for code in rng.sample(range(100_000, 1_000_000), count)]


def fill(tokens: int, line: Callable[[], str]) -> list[str]:
    lines = []
    while tokens > 0:
        lines.append(line())
        tokens -= size(lines[-1] + "\n")
    return lines


def scatter(rng: Random, facts: Sequence[str], filler: Sequence[str], load: Load) -> list[str]:
    """Sets the facts among the filler, in their order, one in each equal stretch.

    Under pressure they start after the first batch: it is the opening message, which even a sliding window keeps.
    """
    start = (len(filler) + len(facts)) / load.batches if load.pressure > 1 else 0
    lines, stretch = list(filler), max(len(filler) * EARLY - start, 0) / len(facts)
    for index, fact in reversed(list(enumerate(facts))):
        lines.insert(int(start + (index + rng.random()) * stretch), fact)
    return lines


def among_prose(rng: Random, facts: Sequence[str], load: Load) -> list[str]:
    return scatter(rng, facts, fill(load.tokens - size("\n".join(facts)), lambda: sentence(rng)), load)


def batches(lines: Sequence[str], load: Load) -> list[str]:
    count = max(1, min(len(lines), load.batches))
    return ["\n".join(lines[len(lines) * n // count : len(lines) * (n + 1) // count]) for n in range(count)]


def stream(brief: str, lines: Sequence[str], question: str, load: Load) -> list[list[Json]]:
    """A turn for each batch of lines, then one for the question."""
    turns = [[say("user", text)] for text in [*batches(lines, load), question]]
    turns[0].insert(0, say("system", f"{brief} Reply to each batch with OK. A question comes at the end."))
    return turns
