"""What a task generates, and how its final reply is graded."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
