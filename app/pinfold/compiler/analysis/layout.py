"""The layout of a message's body: which lines are the agent's words, a call's arguments, or text that it wrote."""

import re
from enum import IntFlag, auto

from msgspec import Struct
from msgspec.structs import replace

from pinfold.compiler.analysis.names import files
from pinfold.compiler.analysis.passages import Part
from pinfold.core.message import Message
from pinfold.core.user_text import is_observation

ActionKey = tuple[int, int]

LONGEST_LINE = 400
_MOST_ARGUMENTS = 24
_ARGUMENT = re.compile(r"([\w-]{1,40}):(?: |$)")
_KEY = re.compile(r'"([\w-]{1,40})"\s*:')
_PATCHED_FILE = re.compile(r"(?:\*\*\* \w+ File: |\+\+\+ (?:b/)?)(?!/dev/null)(.{1,300})")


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
    # A name has the traits of its line, and these of its own.
    DOTTED = auto()
    NUMERIC = auto()
    """A number, a hash or an id."""
    CAPITAL = auto()


AGENT = Trait.SAID | Trait.WRITTEN | Trait.ARGUMENT | Trait.CALL
# As plain numbers, for the loops over lines.
_ARGUMENT_TRAIT, _WRITTEN_TRAIT, _REPLACED_TRAIT = Trait.ARGUMENT.value, Trait.WRITTEN.value, Trait.REPLACED.value
_CALL_TRAIT, _OPENING_TRAIT, _THOUGHT_TRAIT = Trait.CALL.value, Trait.OPENING.value, Trait.THOUGHT.value
_PARTS = {Trait[part.name].value: part for part in Part if part is not Part.UNCHANGED}


class Action(Struct, frozen=True):
    """A tool call, or a command in a fenced block."""

    call_id: str
    tool: str
    arguments: dict[int, str]
    """Those that take one line, by the index of that line in the body."""
    files: tuple[str, ...]
    writes: bool
    """Whether it has an argument of several lines, or old text to replace, as an edit has."""
    lines: range
    """The indexes of its lines in the body."""
    patched: tuple[str, ...]
    """The paths that its text names as a patch does."""
    number: int = -1
    """Its message, which a `Timeline` fills in: equal messages share their facts."""
    key: ActionKey = (-1, -1)
    """`number` and its first line, which together tell it from every other action."""

    def in_message(self, number: int) -> "Action":
        return replace(self, number=number, key=(number, self.lines.start))


def is_typed(message: Message) -> bool:
    return message.role == "user" and not is_observation(message.text)


def _clip(line: str) -> str:
    line = line.strip()
    return line if len(line) <= LONGEST_LINE else line[:LONGEST_LINE].rsplit(" ", 1)[0] + " …"


def places_of(message: Message, lines: list[str]) -> list[int]:
    """For each line of the body, the traits that say where it stands."""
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
        old, keys = Trait(0), set(_KEY.findall(call.arguments))
        for line in call.readable().split("\n")[1:]:
            named = _ARGUMENT.match(line)
            if named and named[1] in keys:
                old = Trait.REPLACED if named[1].lower().startswith("old") else Trait(0)
                places.append(Trait.ARGUMENT | old)
            else:
                places.append(Trait.WRITTEN | old)
    values = [place.value for place in places[: len(lines)]]
    values += [_THOUGHT_TRAIT] * (len(lines) - len(values))
    for index in range(len(values) - 1):
        if values[index] & _ARGUMENT_TRAIT and values[index + 1] & _WRITTEN_TRAIT:
            values[index] |= _OPENING_TRAIT
    return values


def with_opening(lines: list[str], index: int) -> str:
    """The line that names an argument of several lines, followed by the first of them."""
    return f"{lines[index]} {lines[index + 1][:LONGEST_LINE]} …"


def parts_of(message: Message, lines: list[str], places: list[int]) -> list[Part | None]:
    """For each line, the kind of passage that it may stand in. Calls are told by `Action`, and old text is gone."""
    parts: list[Part | None] = [_PARTS.get(place) for place in places]
    if message.role != "assistant":
        return parts
    said = message.text.count("\n") + 1 if message.text else 0
    command = range(0) if message.calls else _last_block(lines, places)
    parts[:said] = [Part.WRITTEN if index in command else Part.SAID for index in range(min(said, len(lines)))]
    old = {line for line, place in zip(lines, places, strict=True) if place & _REPLACED_TRAIT}
    is_patch = any(line.startswith("@@") for line in lines)
    written = [index for index, part in enumerate(parts) if part is Part.WRITTEN and index >= said]
    changed = {i for i in written if (lines[i].startswith(("+", "-", "*")) if is_patch else lines[i] not in old)}
    for index in written:
        if changed.isdisjoint((index - 1, index, index + 1)):
            parts[index] = Part.UNCHANGED
    return parts


def _last_block(lines: list[str], places: list[int]) -> range:
    """The lines of the last fenced block, which is the command where a harness has no tool calls."""
    fences = [index for index, line in enumerate(lines) if line.startswith("```") and places[index] == Trait.SAID]
    return range(fences[-2], fences[-1] + 1) if len(fences) > 1 else range(0)


def actions_in(message: Message, lines: list[str], places: list[int]) -> tuple[Action, ...]:
    starts = [index for index, place in enumerate(places) if place == _CALL_TRAIT]
    ends = [*starts[1:], len(lines) - places.count(_THOUGHT_TRAIT)]
    spans = [
        (call.id, call.name, range(start + 1, end))
        for call, start, end in zip(message.calls, starts, ends, strict=False)
    ]
    if not spans and (block := _last_block(lines, places)):
        spans = [("", "", block)]
    return tuple(_action(call_id, tool, own, lines, places) for call_id, tool, own in spans)


def _action(call_id: str, tool: str, own: range, lines: list[str], places: list[int]) -> Action:
    short = [index for index in own if places[index] & _ARGUMENT_TRAIT]
    written = [index for index in own if places[index] & _WRITTEN_TRAIT]
    arguments = {
        index: _clip(with_opening(lines, index) if places[index] & _OPENING_TRAIT else lines[index])
        for index in short[:_MOST_ARGUMENTS] or written[:1]
    }
    headers = (_PATCHED_FILE.match(lines[index]) for index in written)
    patched = tuple(dict.fromkeys(header[1].strip() for header in headers if header))[:_MOST_ARGUMENTS]
    plain = [line for index, line in arguments.items() if not places[index] & _OPENING_TRAIT]
    writes = len(written) > 1 or any(places[index] & _REPLACED_TRAIT for index in short)
    return Action(call_id, tool, arguments, tuple(files("\n".join([*plain, *patched]))), writes, own, patched)
