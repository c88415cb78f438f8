"""Cuts a message into its parts: names, lines, and the passages that a fold keeps or drops whole."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum, IntFlag, auto
from itertools import chain, pairwise
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from pinfold.core.message import Message
from pinfold.core.text import TERMINAL_CODE, UNSPACED, sentence_ends, sentence_spans
from pinfold.core.user_text import is_observation

# ----------------------------------------------------------------------------------------------------------------------
# Names: the words that a model cannot guess, such as identifiers, file names, codes and long numbers.

LONGEST = 80

_WORD = re.compile(r"\w+(?:[-.]\w+)*\(?")
_SUFFIXED = re.compile(r"(?<![\w-])[\w-]+\.[a-z]{1,4}\b(?!\()")  # a file or a short attribute, but no method
_UNGUESSABLE = re.compile(r"[_\d]|[a-z][A-Z]")
_CODE = re.compile(r"(?=.*\d)[^\W_]+(?:-[^\W_]+)+")  # ticket numbers, dates and UUIDs stay in one piece
_RANGE_OR_STYLE = re.compile(r"\d{1,3}-\d{1,3}|[a-z]{1,3}-\d")  # 1-260 and px-4
_ID = re.compile(r"^\d|\d\d\d|\d[a-z]+\d|-\d+$")
_PART = re.compile(r"\w{5,}")
_FILE = re.compile(r"(?<![\w.-])[\w-][\w.-]{0,79}\.[A-Za-z][A-Za-z0-9]{0,5}(?![\w(/.-])")


def names(text: str) -> list[str]:
    """In order of first appearance. A compound name is followed by those of its parts that are names too."""
    found: dict[str, None] = {}
    for word in dict.fromkeys(_WORD.findall(TERMINAL_CODE.sub(" ", text) if "\x1b" in text else text)):
        if len(word) < 3 or (word.isalpha() and word[1:].islower()) or len(word) > 2 * LONGEST:
            continue
        if "." in word:
            found.update(dict.fromkeys(_SUFFIXED.findall(word)))
        elif "-" in word and _CODE.fullmatch(word := word.rstrip("(")) and not _RANGE_OR_STYLE.fullmatch(word):
            found[word] = None
        for part in _PART.findall(word):
            if _UNGUESSABLE.search(part) and len(part) <= LONGEST:
                found[part] = None
    return list(found)


def is_id(name: str) -> bool:
    """Whether a name is a number, a code or a hash, which unlike a function's or a file's does not explain itself."""
    return bool(_ID.search(name)) and not _FILE.fullmatch(name)


def files(text: str) -> list[str]:
    """The last parts of what look like paths of files."""
    return list(dict.fromkeys(_FILE.findall(text)))


def paths(text: str) -> list[str]:
    """What look like paths of files, with up to two of their directories."""
    words = (word.strip("\"'`,:;()").rstrip(".") for word in text.split())
    return list(
        dict.fromkeys("/".join(word.split("/")[-3:]) for word in words if _FILE.fullmatch(word.rpartition("/")[2]))
    )


# ----------------------------------------------------------------------------------------------------------------------
# Tells what is rare in a text from what it repeats.

ROUTINE = 0.5
"""A line or sentence that is less rare than this is mostly made of words that the text repeats."""

_LETTERS = re.compile(rf"[{UNSPACED}]|(?<![^\W_])[^\W\d_{UNSPACED}]++(?!\d)")  # no figure, hash or id
_READ_OF_A_LINE = 400  # characters


def rarities(units: Sequence[str]) -> list[float]:
    """For each line or sentence, 1 if its wording is its own, and about 1/n if n of them share it."""
    wordings = [tuple(_LETTERS.findall(unit[:_READ_OF_A_LINE].lower())) for unit in units]
    pairs = {words: set(pairwise(words)) or {words} for words in set(wordings)}
    spread = Counter(pair for words in wordings for pair in pairs[words])
    rarity = {words: fmean([1 / spread[pair] for pair in own]) for words, own in pairs.items()}
    return [rarity[words] for words in wordings]


class Rarity:
    """How rare each stretch of a message is within it."""

    def __init__(self, lines: Sequence["MessageLine"]) -> None:
        units = [
            (line.end - len(line.text) + start, line.text[start:end])
            for line in lines
            for start, end in (sentence_spans(line.text) if len(line.text) > _USUAL else [(0, len(line.text))])
        ]
        self._starts, self._values = [start for start, _ in units], rarities([text for _, text in units])
        steps = zip(self._starts[1:], pairwise(self._values), strict=True)
        self._turns = [start for start, (before, own) in steps if (before < ROUTINE) != (own < ROUTINE)]

    def turns(self, start: int, end: int) -> list[int]:
        """Where, between these offsets, routine text gives way to rare text or the reverse."""
        return self._turns[bisect_right(self._turns, start) : bisect_left(self._turns, end)]

    def of(self, span: "Span") -> float:
        first = max(bisect_right(self._starts, span.start) - 1, 0)
        return fmean(self._values[first : bisect_left(self._starts, span.end)] or [1])


# ----------------------------------------------------------------------------------------------------------------------
# Cuts a message into passages: the paragraphs and blocks of code that a fold keeps whole or not at all.

# Sizes in characters.
_LEAST = 130
"""A shorter block of code or output joins the next one."""
_USUAL = 260
"""Past this, a passage ends at the first line that starts something new."""
_MOST = 700
_BETWEEN_RECORDS = re.compile(r"\},(?: |(?=\{))")
_FILE_HEADERS = ("diff --git ", "*** Add File: ", "*** Update File: ", "*** Delete File: ")
_THREE_WORDS = re.compile(r"(?:(?<!\S)[^\W\d_]{1,20}[,.;:]? ){3}|[，。]")
_NOT_PROSE = re.compile(r"^[-+]?\s*(?://|/?\*[ *]*$|\* @)|[;{(]$|^\S+:\d+|^\S+\(\d+,\d+\)|^[0-9a-f]{7,} ")
_CONTINUES = re.compile(r"[)\]}]|end\b|else\b")


class Part(Enum):
    """Whose words a passage holds."""

    TYPED = auto()
    RESULT = auto()
    SAID = auto()
    THOUGHT = auto()
    WRITTEN = auto()
    """An argument of several lines, such as a script, a file or the new text of an edit."""
    UNCHANGED = auto()
    """Lines that an edit only repeats."""


class Sign:
    """Flags for what a passage tells. They are plain numbers, since a fold tests thousands of them."""

    FAILURE = 1
    SENTENCES = 2
    """A user's message has sentences there, and not a log or code."""
    KEY_LINE = 4
    """One line that can stand for a longer text: how a run ended, or what an edit added."""


class MessageLine(NamedTuple):
    number: int
    """Its index among all the lines."""
    start: int
    end: int
    part: Part
    text: str
    """Without the number that a file viewer put before it."""
    defines: bool
    """It opens a function, a class or a section."""
    comments: bool
    fails: bool
    follows: bool
    """Only blank lines stand between it and the last line that may be quoted."""


class Span(NamedTuple):
    """Some characters of a message's text, and the indexes of the first and last lines that they touch."""

    start: int
    end: int
    first: int
    last: int


class Passage(NamedTuple):
    span: Span
    part: Part
    size: int
    """In characters."""
    under: Span | None
    """The file, definition or heading that it stands under, unless it opens with its own."""
    signs: int = 0
    depth: int = 0
    """The characters before it that are not routine, from the start of its file where a diff or a patch has several."""
    rarity: float = 1


def cut(lines: Sequence[MessageLine], is_prose: bool, rarity: Rarity) -> list[Passage]:
    """`lines` are those that are not blank. `is_prose` says that sentences may run on from one to the next."""
    passages: list[Passage] = []
    definitions: list[MessageLine] = []
    file: MessageLine | None = None
    depth = 0
    for group in _groups(lines, is_prose, rarity):
        first, last = group[0], group[-1]
        if passages and passages[-1].part != first.part and Part.UNCHANGED not in (first.part, passages[-1].part):
            definitions, file = [], None
        if first.text.startswith(_FILE_HEADERS):
            file, under, depth = first, None, 0
        else:
            under = _span(file) if file else _under(first, definitions, is_prose)
        if len(group) == 1 and first.text:
            sized = [(span, span.end - span.start) for span in _sentences(first, rarity)]
        else:
            sized = [
                (Span(first.start, last.end, first.number, last.number), sum(len(line.text) + 1 for line in group))
            ]
        signs = Sign.FAILURE * any(line.fails for line in group)
        if first.part is Part.TYPED and (is_sentence(last.text[:_MOST]) or (len(group) == 1 and len(last.text) < 30)):
            signs |= Sign.SENTENCES
        for span, size in sized:
            passages.append(Passage(span, first.part, size, under, signs, depth, rarity.of(span)))
            depth += size if passages[-1].rarity >= ROUTINE else 0
        definitions += [line for line in group if line.defines]
    return passages


def is_sentence(line: str) -> bool:
    return bool(_THREE_WORDS.search(line)) and not _NOT_PROSE.search(line)


def _span(line: MessageLine) -> Span:
    return Span(line.start, min(line.end, line.start + _USUAL), line.number, line.number)


def _indent(line: MessageLine) -> int:
    text = line.text.lstrip("+")
    return len(text) - len(text.lstrip())


def _groups(lines: Sequence[MessageLine], is_prose: bool, rarity: Rarity) -> Iterator[list[MessageLine]]:
    group: list[MessageLine] = []
    size, fenced = 0, False
    for line in lines:
        in_prose = is_prose or line.part in (Part.SAID, Part.TYPED)
        is_apart = not line.follows or line.text.startswith(_FILE_HEADERS)
        is_apart = is_apart or bool(group and rarity.turns(group[0].end - len(group[0].text.lstrip()), line.end))
        must_end = bool(group) and (is_apart or line.part != group[-1].part or size + len(line.text) > _MOST)
        if must_end or (group and not (fenced and in_prose) and _ends_before(line, group, size, in_prose)):
            yield group
            group, size = [], 0
        fenced ^= line.text.lstrip().startswith("```")
        group.append(line)
        size += len(line.text) + 1
    if group:
        yield group


def _ends_before(line: MessageLine, group: Sequence[MessageLine], size: int, is_prose: bool) -> bool:
    last = group[-1]
    if is_prose and (last.defines or last.text.rstrip("* ").endswith(":")):
        return False  # a heading belongs to what follows it
    if line.number > last.number + 1:
        return size >= (_LEAST // 3 if is_prose else _LEAST)
    if size < _USUAL or _indent(line) > _indent(group[0]):
        return False
    text = line.text.lstrip()
    return not (text[0].islower() if is_prose else last.comments or _CONTINUES.match(text))


def _under(line: MessageLine, definitions: Sequence[MessageLine], is_prose: bool) -> Span | None:
    if line.defines or line.part in (Part.SAID, Part.TYPED):
        return None
    for above in reversed(definitions[-20:]):
        if len(above.text) < _USUAL and (above.text.startswith("#") if is_prose else _indent(above) < _indent(line)):
            return _span(above)
    return None


def _sentences(line: MessageLine, rarity: Rarity) -> Iterator[Span]:
    """A line in passages. It is cut around what is rare in it and, if it is too long, between sentences or records."""
    offset, start = line.end - len(line.text), 0
    for stop in [*(turn - offset for turn in rarity.turns(offset, line.end)), len(line.text)]:
        while start < stop:
            end = stop
            if end - start > _MOST:
                within = start + _USUAL, start + _MOST
                records = (found.end() for found in _BETWEEN_RECORDS.finditer(line.text, *within))
                end = next(chain(sentence_ends(line.text, *within), records), 0)
                end = end or line.text.rfind(" ", *within) + 1 or start + _MOST
                end += line.text.startswith(" ", end)
            yield Span(offset + start if start else line.start, offset + end, line.number, line.number)
            start = end


# ----------------------------------------------------------------------------------------------------------------------
# The layout of a message's body: which lines are the agent's words, a call's arguments, or text that it wrote.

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
    """The arguments that take one line, by the index of that line in the body."""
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
