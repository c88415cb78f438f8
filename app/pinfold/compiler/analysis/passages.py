"""Cuts a message into passages: the paragraphs and blocks of code that a fold keeps whole or not at all."""

import re
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

# Sizes in characters.
_LEAST = 130
"""A shorter block of code or output joins the next one."""
_USUAL = 260
"""Past this, a passage ends at the first line that starts something new."""
_MOST = 700
_SENTENCE_END = re.compile(r"(?<=[.!?] )|(?<=[。！？])|(?<=\}, )|(?<=\},)(?=\{)")
_FILE_HEADERS = ("diff --git ", "*** Add File: ", "*** Update File: ", "*** Delete File: ")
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
    VERDICT = 2
    """How a check ended, such as "12 passed"."""
    CONCLUDES = 4
    ANNOUNCES = 8
    """It only says what the agent will do next."""
    EXPLAINED = 16
    """Code with a comment in words."""
    ADDS = 32
    """Part of a diff, with new lines."""
    KEY_LINE = 64
    """One line that can stand for a longer text: how a run ended, or what an edit added."""


class Line(NamedTuple):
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
    """The characters before it, counted from the start of its file where a diff or a patch has several."""


def cut(lines: Sequence[Line], is_prose: bool, signs: Callable[[Span, Part], int]) -> list[Passage]:
    """`lines` are those that are not blank. `is_prose` says that sentences may run on from one to the next."""
    passages: list[Passage] = []
    definitions: list[Line] = []
    file: Line | None = None
    for group in _groups(lines, is_prose):
        first, last = group[0], group[-1]
        if passages and passages[-1].part != first.part and Part.UNCHANGED not in (first.part, passages[-1].part):
            definitions, file = [], None
        if first.text.startswith(_FILE_HEADERS):
            file, under = first, None
        else:
            under = _span(file) if file else _under(first, definitions, is_prose)
        if len(first.text) > _MOST:
            sized = [(span, span.end - span.start) for span in _sentences(first)]
        else:
            sized = [
                (Span(first.start, last.end, first.number, last.number), sum(len(line.text) + 1 for line in group))
            ]
        fails = Sign.FAILURE if any(line.fails for line in group) else 0
        for span, size in sized:
            depth = span.start - (file.start if file else 0)
            passages.append(Passage(span, first.part, size, under, signs(span, first.part) | fails, depth))
        definitions += [line for line in group if line.defines]
    return passages


def _span(line: Line) -> Span:
    return Span(line.start, min(line.end, line.start + _USUAL), line.number, line.number)


def _indent(line: Line) -> int:
    text = line.text.lstrip("+")
    return len(text) - len(text.lstrip())


def _groups(lines: Sequence[Line], is_prose: bool) -> Iterator[list[Line]]:
    group: list[Line] = []
    size, fenced = 0, False
    for line in lines:
        in_prose = is_prose or line.part in (Part.SAID, Part.TYPED)
        is_apart = not line.follows or line.text.startswith(_FILE_HEADERS)
        must_end = bool(group) and (is_apart or line.part != group[-1].part or size + len(line.text) > _MOST)
        if must_end or (group and not (fenced and in_prose) and _ends_before(line, group, size, in_prose)):
            yield group
            group, size = [], 0
        fenced ^= line.text.lstrip().startswith("```")
        group.append(line)
        size += len(line.text) + 1
    if group:
        yield group


def _ends_before(line: Line, group: Sequence[Line], size: int, is_prose: bool) -> bool:
    last = group[-1]
    if is_prose and (last.defines or last.text.rstrip("* ").endswith(":")):
        return False  # a heading belongs to what follows it
    if line.number > last.number + 1:
        return size >= (_LEAST // 3 if is_prose else _LEAST)
    if size < _USUAL or _indent(line) > _indent(group[0]):
        return False
    text = line.text.lstrip()
    return not (text[0].islower() if is_prose else last.comments or _CONTINUES.match(text))


def _under(line: Line, definitions: Sequence[Line], is_prose: bool) -> Span | None:
    if line.defines or line.part in (Part.SAID, Part.TYPED):
        return None
    for above in reversed(definitions[-20:]):
        if len(above.text) < _USUAL and (above.text.startswith("#") if is_prose else _indent(above) < _indent(line)):
            return _span(above)
    return None


def _sentences(line: Line) -> Iterator[Span]:
    """A line that is too long for one passage, cut between sentences or records where it has any."""
    offset, start = line.end - len(line.text), 0
    while start < len(line.text):
        end = len(line.text)
        if end - start > _MOST:
            found = _SENTENCE_END.search(line.text, start + _USUAL, start + _MOST)
            end = found.start() if found else line.text.rfind(" ", start + _USUAL, start + _MOST) + 1 or start + _MOST
        yield Span(offset + start, offset + end, line.number, line.number)
        start = end
