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
from pinfold.compiler.analysis.passages import Line, Part, Passage, cut
from pinfold.compiler.analysis.plain_text import COLOURS, media_of, unwrapped, without_base64
from pinfold.compiler.shrink.kinds import GUTTER, MATCH, kind_of
from pinfold.compiler.shrink.priority import DEFINITION, FAILURE
from pinfold.core.context import Context
from pinfold.core.message import Message
from pinfold.core.user_text import is_observation

Ints = NDArray[np.int64]
ActionKey = tuple[int, int]

SHORTEST_LINE = 24  # a shorter line is easy to guess, and is kept only to join its neighbours
LONGEST_LINE = 400
_MOST_CHARACTERS = 60_000  # read from each end of a longer message
_ARGUMENT = re.compile(r"([\w-]{1,40}):(?: |$)")
_PASSING = re.compile(r"::\S+ +PASSED\b|^(?:PASSED \S+::|--- PASS|=== RUN)|\.\.\. ok$")  # its name is enough
_COMMENT = re.compile(r"#|//|/?\*|--")
_SENTENCE = re.compile(r"(?:(?<!\S)[^\W\d_]{1,20}[,.;:]? ){3}|[，。]")
_NOT_PROSE = re.compile(r"^[-+]?\s*(?://|/?\*[ *]*$|\* @)|[;{(]$|^\S+:\d+|^\S+\(\d+,\d+\)|^[0-9a-f]{7,} ")
_NUMBER = re.compile(r"\d+")
_SAMPLED_LINES = 60
PROSE = 0.4
"""A text with a larger share of sentences is a document."""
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
# As plain numbers, for the loops over lines.
_ARGUMENT_TRAIT, _WRITTEN_TRAIT, _REPLACED_TRAIT = Trait.ARGUMENT.value, Trait.WRITTEN.value, Trait.REPLACED.value
_DEFINITION_TRAIT, _COMMENT_TRAIT = Trait.DEFINITION.value, Trait.COMMENT.value
_PARTS = {Trait[part.name].value: part for part in Part if part is not Part.UNCHANGED}


class Action(NamedTuple):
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
    number: int = -1
    """Its message, which `actions_of` fills in: equal messages share their facts."""

    @property
    def key(self) -> ActionKey:
        return self.number, self.lines.start


@dataclass(frozen=True)
class Facts:
    text: str
    """The message's body without its packaging."""
    same_lines: bool
    """Whether the lines of `text` have the numbers that they have in the body, so that a ref can name them."""
    passages: list[Passage]
    mentions: Ints
    """A row for each name on each line, and for each line: key, line index, traits, characters, index in `names`."""
    names: list[str]
    actions: tuple[Action, ...]
    density: float
    """Tokens for each character."""
    prose: float
    """The share of a result's text that is in sentences."""
    is_code: bool
    """Whether a result shows the content of files, rather than how something went."""
    is_viewed: bool
    """Whether a file viewer has numbered its lines."""
    media: tuple[str, ...]
    """What each part that is not text was, such as "an image"."""


KEY, LINE, TRAITS, CHARACTERS, NAME = range(5)

_known: WeakKeyDictionary[Message, tuple[int, Facts]] = WeakKeyDictionary()


def facts(context: Context, number: int) -> Facts:
    message = context.transcript[number]
    masked = hash(context.body(number)) if message.role == "user" or number in context.fixed else 0  # pins come and go
    known = _known.get(message)
    if known is None or known[0] != masked:
        known = _known[message] = masked, _study(message, context.body(number))
    return known[1]


def actions_of(context: Context, number: int) -> list[Action]:
    return [action._replace(number=number) for action in facts(context, number).actions]


def answered(context: Context, numbers: Sequence[int]) -> dict[int, Action]:
    """For each result among these messages, the action that it answers."""
    found: dict[int, Action] = {}
    waiting: list[Action] = []
    for number in numbers:
        message = context.transcript[number]
        if message.role == "assistant":
            waiting = actions_of(context, number)
        elif waiting and is_typed(message):
            waiting = [action for action in waiting if action.tool]  # a fenced command that nobody ran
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
    plain = without_base64(COLOURS.sub("", body) if "\x1b" in body else body)
    whole = plain if message.role == "assistant" or is_typed(message) else unwrapped(plain)
    lines = whole.split("\n")
    places, viewed = _places(message, lines), _is_viewed(lines)
    parts = _parts(message, lines, places)
    rows: list[tuple[int, int, int, int, int]] = []
    found: dict[str, int] = {}
    quotable: list[Line] = []
    start = 0
    for index, (line, place, part) in enumerate(zip(lines, places, parts, strict=True)):
        begins, start = start, start + len(line) + 1
        if not line or (begins > _MOST_CHARACTERS and start < len(whole) - _MOST_CHARACTERS):
            continue
        line = line[:_MOST_CHARACTERS]
        if place & _ARGUMENT_TRAIT and index + 1 < len(lines) and places[index + 1] & _WRITTEN_TRAIT:
            line = lines[index] = f"{line} {lines[index + 1][:LONGEST_LINE]} …"
            place = places[index] = place | Trait.OPENING.value
        text = content(line)
        traits = place | _looks(line, text[:LONGEST_LINE])
        for name in names(line):
            rows.append((hash(name), index, traits, len(name), found.setdefault(name, len(found))))
        if len(text) >= SHORTEST_LINE and len(line) <= LONGEST_LINE and not _PASSING.search(text):
            rows.append((line_key(text), index, traits, len(text) + 4, -1))
        shown = GUTTER.sub("", line, 1) if viewed else line
        if part and shown.strip():
            looks = bool(traits & _DEFINITION_TRAIT), bool(traits & _COMMENT_TRAIT)
            quotable.append(Line(index, begins, begins + len(line), part, shown, *looks))
    prose, media = _prose_share(quotable), media_of(message)
    if media and not quotable:  # an empty passage stands for the message, so that it leaves a trace
        quotable.append(Line(0, 0, 0, parts[0] or Part.RESULT, "", False, False))
    return Facts(
        text=whole,
        same_lines=len(whole) == len(plain) and len(lines) == body.count("\n") + 1,
        passages=cut(quotable, prose > PROSE),
        mentions=np.array(rows, np.int64).reshape(-1, 5),
        names=list(found),
        actions=_actions(message, lines, places) if message.role == "assistant" else (),
        density=min(message.tokens / (len(body) + 20), 0.3 if message.images or len(plain) < len(body) / 2 else 2),
        prose=prose,
        is_code=prose <= PROSE and (viewed or kind_of(whole[:3000]) not in ("log", "prose")),
        is_viewed=viewed,
        media=media,
    )


def _is_viewed(lines: list[str]) -> bool:
    """A viewer's numbers run on without gaps, where those of a search are worth keeping."""
    numbers = [int(_NUMBER.findall(gutter[0])[0]) for line in lines[:16] if (gutter := GUTTER.match(line))]
    return len(numbers) > 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def _prose_share(lines: Sequence[Line]) -> float:
    sample = [line.text[:LONGEST_LINE].strip() for line in lines[:: 1 + len(lines) // _SAMPLED_LINES]]
    prose = sum(len(text) for text in sample if _SENTENCE.search(text) and not _NOT_PROSE.search(text))
    return prose / (sum(map(len, sample)) + 1)


def _parts(message: Message, lines: list[str], places: list[int]) -> list[Part | None]:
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


def _actions(message: Message, lines: list[str], places: list[int]) -> tuple[Action, ...]:
    starts = [index for index, place in enumerate(places) if place == Trait.CALL]
    ends = [*starts[1:], len(lines) - places.count(Trait.THOUGHT.value)]
    spans = [
        (call.id, call.name, range(start + 1, end))
        for call, start, end in zip(message.calls, starts, ends, strict=False)
    ]
    if not spans and (block := _last_block(lines, places)):
        spans = [("", "", block)]
    actions = []
    for call_id, tool, own in spans:
        short = [index for index in own if places[index] & _ARGUMENT_TRAIT]
        written = [index for index in own if places[index] & _WRITTEN_TRAIT]
        arguments = {index: clip(lines[index], LONGEST_LINE) for index in short[:24] or written[:1]}
        named = files("\n".join(line for at, line in arguments.items() if not places[at] & Trait.OPENING.value))
        writes = len(written) > 1 or any(places[index] & _REPLACED_TRAIT for index in short)
        actions.append(Action(call_id, tool, arguments, tuple(named), writes, own))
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
