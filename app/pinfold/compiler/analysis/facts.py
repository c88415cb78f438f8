"""What is known about one message by itself. Worked out once, and kept for as long as the message is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from pinfold.compiler.analysis.names import files, names
from pinfold.compiler.shrink.kinds import GUTTER, MATCH
from pinfold.compiler.shrink.priority import DEFINITION, FAILURE
from pinfold.core.context import Context
from pinfold.core.message import Message
from pinfold.core.user_text import is_observation

Ints = NDArray[np.int64]

SHORTEST_LINE = 24  # a shorter line is easy to guess, and is kept only to join its neighbours
LONGEST_LINE = 400
_MOST_CHARACTERS = 60_000  # read from each end of a longer message
_ARGUMENT = re.compile(r"([\w-]{1,40}):(?: |$)")
_PASSING = re.compile(r"::\S+ +PASSED\b|^(?:PASSED \S+::|--- PASS|=== RUN)|\.\.\. ok$")  # its name is enough
_COMMENT = re.compile(r"#|//|/?\*|--")
_IMPORT = re.compile(r"(?:import|from|use|alias|require|#include)\b")


class Trait(IntFlag):
    """Where a line stands, and what it looks like."""

    TYPED = auto()
    RESULT = auto()
    SAID = auto()
    """The agent's words to the user."""
    WRITTEN = auto()
    """In a fenced block of the agent's, or in an argument of several lines."""
    ARGUMENT = auto()
    """A whole argument on one line, or a fenced block of one line."""
    OPENING = auto()
    """An argument of several lines, of which the first stands for it."""
    REPLACED = auto()
    """In the old text of an edit."""
    CALL = auto()
    """A tool's name."""
    THOUGHT = auto()
    DEFINITION = auto()
    FAILURE = auto()
    NUMBERED = auto()
    COMMENT = auto()
    IMPORT = auto()
    PATH = auto()


AGENT = Trait.SAID | Trait.WRITTEN | Trait.ARGUMENT | Trait.CALL


class Action(NamedTuple):
    """A tool call, or a command in a fenced block."""

    call_id: str
    tool: str
    arguments: dict[int, str]
    """Those that take one line, by the index of that line in the body."""
    files: tuple[str, ...]
    writes: bool
    """Whether it has an argument of several lines, as an edit has."""


@dataclass(frozen=True)
class Facts:
    mentions: Ints
    """A row for each name on each line, and for each line: key, line index, traits, characters, index in `names`."""
    names: list[str]
    actions: tuple[Action, ...]
    density: float
    """Tokens for each character."""


KEY, LINE, TRAITS, CHARACTERS, NAME = range(5)

_known: WeakKeyDictionary[Message, tuple[int, Facts]] = WeakKeyDictionary()


def facts(context: Context, number: int) -> Facts:
    message = context.transcript[number]
    masked = hash(context.body(number)) if message.role == "user" or number in context.fixed else 0  # pins come and go
    known = _known.get(message)
    if known is None or known[0] != masked:
        known = _known[message] = masked, _study(message, context.body(number))
    return known[1]


def answered(context: Context, numbers: Sequence[int]) -> dict[int, Action]:
    """For each result among these messages, the action that it answers."""
    found: dict[int, Action] = {}
    waiting: list[Action] = []
    for number in numbers:
        message = context.transcript[number]
        if message.role == "assistant":
            waiting = list(facts(context, number).actions)
        elif action := next((action for action in waiting if action.call_id == message.call_id), None):
            waiting.remove(action)
            found[number] = action
    return found


def superseded(context: Context, numbers: Sequence[int]) -> dict[int, int]:
    """For each of these results that a later one repeats, or whose read of a file was made again, that later one."""
    found: dict[int, int] = {}
    newest: dict[object, int] = {}
    for number, action in reversed(answered(context, numbers).items()):
        message = context.transcript[number]
        read = (action.tool, *action.arguments.values()) if action.files and not action.writes else number
        later = newest.get(message.text, newest.get(read))
        # A much shorter answer to the same call is an error, or says that nothing has changed.
        if later is not None and context.transcript[later].tokens * 2 >= message.tokens:
            found[number] = later
        else:
            newest |= {message.text: number, read: number}
    return found


def is_typed(message: Message) -> bool:
    return message.role == "user" and not is_observation(message.text)


def content(line: str) -> str:
    """A line without its indentation, and without the number that a viewer or grep put before it."""
    prefix = GUTTER.match(line) or MATCH.match(line)
    return (line[prefix.end() :] if prefix else line).strip()


def clip(line: str, characters: int) -> str:
    line = line.strip()
    return line if len(line) <= characters else line[:characters].rsplit(" ", 1)[0] + " …"


def keys(text: str) -> list[int]:
    """The keys of the names and lines that a text shows. They only tell things apart, so may differ by process."""
    return [*map(hash, names(text)), *(line_key(content(line)) for line in text.split("\n"))]


def line_key(text: str) -> int:
    """A name's key is its plain hash."""
    return ~hash(text)


def _study(message: Message, body: str) -> Facts:
    lines = body.split("\n")
    places = _places(message, lines)
    for index, place in enumerate(places[:-1]):
        if place & Trait.ARGUMENT.value and places[index + 1] & Trait.WRITTEN.value:
            lines[index] += f" {lines[index + 1]} …"
            places[index] |= Trait.OPENING.value
    rows: list[tuple[int, int, int, int, int]] = []
    found: dict[str, int] = {}
    start = 0
    for index, (line, place) in enumerate(zip(lines, places, strict=True)):
        begins, start = start, start + len(line) + 1
        if len(line) < 3 or (begins > _MOST_CHARACTERS and start < len(body) - _MOST_CHARACTERS):
            continue
        text = content(line[:_MOST_CHARACTERS])
        traits = place | _looks(line, text[:LONGEST_LINE])
        for name in names(line[:_MOST_CHARACTERS]):
            rows.append((hash(name), index, traits, len(name), found.setdefault(name, len(found))))
        if len(text) >= SHORTEST_LINE and len(line) <= LONGEST_LINE and not _PASSING.search(text):
            rows.append((line_key(text), index, traits, len(text) + 4, -1))
    actions = _actions(message, lines, places) if message.role == "assistant" else ()
    density = min(message.tokens / (len(body) + 20), 0.3 if message.images else 2)
    return Facts(np.array(rows, np.int64).reshape(-1, 5), list(found), actions, density)


def _actions(message: Message, lines: list[str], places: list[int]) -> tuple[Action, ...]:
    starts = [index for index, place in enumerate(places) if place == Trait.CALL]
    spans = [(call.id, call.name, start) for call, start in zip(message.calls, starts, strict=False)]
    if not spans:
        fences = [index for index, line in enumerate(lines) if line.startswith("```") and places[index] == Trait.SAID]
        spans = [("", "", start) for start in fences[-2:-1]]
    actions = []
    for (call_id, tool, start), end in zip(spans, [*starts[1:], len(lines)], strict=False):
        own = range(start + 1, end)
        short = [index for index in own if places[index] & Trait.ARGUMENT.value]
        written = [index for index in own if places[index] & Trait.WRITTEN.value]
        arguments = {index: clip(lines[index], LONGEST_LINE) for index in short[:24] or written[:1]}
        named = files("\n".join(line for at, line in arguments.items() if not places[at] & Trait.OPENING.value))
        actions.append(Action(call_id, tool, arguments, tuple(named), len(written) > 1))
    return tuple(actions)


def _looks(line: str, text: str) -> int:
    return (
        Trait.DEFINITION.value * bool(DEFINITION.match(text))
        | Trait.FAILURE.value * bool(FAILURE.search(text))
        | Trait.NUMBERED.value * bool(GUTTER.match(line))
        | Trait.COMMENT.value * bool(_COMMENT.match(text))
        | Trait.IMPORT.value * bool(_IMPORT.match(text))
        | Trait.PATH.value * (text.count("/") > 1)
    )


def _places(message: Message, lines: list[str]) -> list[int]:
    """The part of the message that each line of its body belongs to."""
    if message.role != "assistant":
        return [(Trait.TYPED if is_typed(message) else Trait.RESULT).value] * len(lines)
    places: list[Trait] = []
    opened = None
    for index, line in enumerate(lines[: message.text.count("\n") + 1] if message.text else []):
        fence = line.lstrip().startswith("```")
        if fence and opened == index - 2 and not message.calls:
            places[-1] = Trait.ARGUMENT
        places.append(Trait.SAID if opened is None or fence else Trait.WRITTEN)
        opened = (index if opened is None else None) if fence else opened
    for call in message.calls:
        places.append(Trait.CALL)
        old = Trait(0)
        for line in call.readable().split("\n")[1:]:
            named = _ARGUMENT.match(line)
            if named and f'"{named[1]}"' in call.arguments:
                old = Trait.REPLACED if named[1].lower().startswith("old") else Trait(0)
                places.append(Trait.ARGUMENT | old)
            else:
                places.append(Trait.WRITTEN | old)
    return [place.value for place in [*places, *[Trait.THOUGHT] * len(lines)][: len(lines)]]
