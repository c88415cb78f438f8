"""What is known about one message by itself. Worked out once, and kept for as long as the message is."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from pinfold.compiler.analysis import signs
from pinfold.compiler.analysis.layout import LONGEST_LINE, Action, actions_in, parts_of, places_of, with_opening
from pinfold.compiler.analysis.layout import Trait as Trait
from pinfold.compiler.analysis.layout import is_typed as is_typed
from pinfold.compiler.analysis.names import names
from pinfold.compiler.analysis.passages import Line, Part, Passage, cut
from pinfold.compiler.analysis.plain_text import media_of, unwrapped, without_base64, without_colours
from pinfold.compiler.shrink.kinds import GUTTER, MATCH, kind_of
from pinfold.compiler.shrink.priority import DEFINITION, FAILURE
from pinfold.core.context import Context
from pinfold.core.message import Message

Ints = NDArray[np.int64]
_Mention = tuple[int, int, int, int, int]

SHORTEST_LINE = 24  # a shorter line is easy to guess, and is kept only to join its neighbours
PROSE = 0.4
"""A text with a larger share of sentences is a document."""
# Read from each end of a longer message.
_MOST_CHARACTERS = 60_000
_MOST_LINES = 2000
_PASSING = re.compile(r"::\S+ +PASSED\b|^(?:PASSED \S+::|--- PASS|=== RUN)|\.\.\. ok$")  # its name is enough
_COMMENT = re.compile(r"#|//|/?\*|--")
_SENTENCE = re.compile(r"(?:(?<!\S)[^\W\d_]{1,20}[,.;:]? ){3}|[，。]")
_NOT_PROSE = re.compile(r"^[-+]?\s*(?://|/?\*[ *]*$|\* @)|[;{(]$|^\S+:\d+|^\S+\(\d+,\d+\)|^[0-9a-f]{7,} ")
_NUMBER = re.compile(r"\d+")
_LIKE_AN_ID = re.compile(r"^\d|\d\d|\d[a-z]+\d")
_SAMPLED_LINES = 60
_IMPORT = re.compile(r"(?:import|from|use|alias|require|#include)\b")
# As plain numbers, for the loop over lines.
_OPENING, _WRITTEN, _REPLACED = Trait.OPENING.value, Trait.WRITTEN.value, Trait.REPLACED.value
_DEFINITION, _FAILURE, _NUMBERED = Trait.DEFINITION.value, Trait.FAILURE.value, Trait.NUMBERED.value
_COMMENTED, _IMPORTS, _PATH = Trait.COMMENT.value, Trait.IMPORT.value, Trait.PATH.value
_DOTTED, _NUMERIC, _CAPITAL = Trait.DOTTED.value, Trait.NUMERIC.value, Trait.CAPITAL.value


@dataclass(frozen=True, slots=True)
class Facts:
    text: str
    """The message's body without its packaging."""
    same_lines: bool
    """Whether the lines of `text` have the numbers that they have in the body, so that a ref can name them."""
    passages: list[Passage]
    key_lines: list[Passage]
    """Single lines that say how a run ended, or what an edit added."""
    mentions: Ints
    """A row for each line and each name: key, line, traits, characters, and indexes in `names` and `passages`."""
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
    failed: bool
    """Whether a result says that its call failed."""
    opening: tuple[str, ...]
    """The shapes of a result's first lines, by which to tell what its tool always writes there."""
    media: tuple[str, ...]
    """What each part that is not text was, such as "an image"."""


COLUMNS = 6
KEY, LINE, TRAITS, CHARACTERS, NAME, PASSAGE = range(COLUMNS)

_known: WeakKeyDictionary[Message, tuple[int, Facts]] = WeakKeyDictionary()


def facts(context: Context, number: int) -> Facts:
    message = context.transcript[number]
    masked = hash(context.body(number)) if message.role == "user" or number in context.fixed else 0  # pins come and go
    known = _known.get(message)
    if known is None or known[0] != masked:
        known = _known[message] = masked, _study(message, context.body(number))
    return known[1]


def is_studied(message: Message) -> bool:
    return message in _known


def content(line: str) -> str:
    """A line without its indentation, a diff's sign, or the number that a viewer or grep put before it."""
    prefix = GUTTER.match(line) or MATCH.match(line)
    return (line[prefix.end() :] if prefix else line).lstrip("+- \t").strip()


def keys(text: str) -> list[int]:
    """The keys of the names and lines that a text shows. They only tell things apart, so may differ by process."""
    return [*map(hash, names(text)), *(line_key(content(line)) for line in text.split("\n"))]


def line_key(text: str) -> int:
    """A name's key is its plain hash."""
    return ~hash(text)


def _study(message: Message, body: str) -> Facts:
    plain = without_base64(without_colours(body))
    is_result = message.role != "assistant" and not is_typed(message)
    whole = unwrapped(plain) if is_result else plain
    lines = whole.split("\n")
    places, viewed = places_of(message, lines), _is_viewed(lines)
    parts = parts_of(message, lines, places)
    actions = actions_in(message, lines, places) if message.role == "assistant" else ()
    rows, found, quotable = _read(lines, places, parts, viewed, has_patch=any(action.patched for action in actions))
    prose, media = _prose_share(quotable), media_of(message)
    looks_like_code = prose <= PROSE and (viewed or kind_of(whole[:3000]) not in ("log", "prose"))
    failed = is_result and not viewed and signs.reports_failure(whole, looks_like_code)
    is_code = looks_like_code and not failed
    if is_result:
        key_lines = [] if is_code or viewed else signs.key_lines(quotable, failed)
    else:
        key_lines = [key for action in actions for key in signs.key_changes(_added(action, quotable, lines, places))]
    if media and not quotable:  # an empty passage stands for the message, so that it leaves a trace
        quotable.append(Line(0, 0, 0, parts[0] or Part.RESULT, "", False, False, False, False))
    passages = cut(
        quotable, prose > PROSE, lambda span, part: signs.signs_of(whole[span.start : span.end], part, is_code)
    )
    return Facts(
        text=whole,
        same_lines=len(whole) == len(plain) and len(lines) == body.count("\n") + 1,
        passages=passages,
        key_lines=key_lines,
        mentions=_placed(rows, passages),
        names=found,
        actions=actions,
        density=min(message.tokens / (len(body) + 20), 0.3 if message.images or len(plain) < len(body) / 2 else 2),
        prose=prose,
        is_code=is_code,
        is_viewed=viewed,
        failed=failed,
        opening=signs.opening_shapes(whole) if is_result else (),
        media=media,
    )


def _read(
    lines: list[str], places: list[int], parts: list[Part | None], viewed: bool, *, has_patch: bool
) -> tuple[list[_Mention], list[str], list[Line]]:
    """The mentions of lines and names, the distinct names, and the lines that a passage may hold."""
    rows: list[_Mention] = []
    found: dict[str, int] = {}
    quotable: list[Line] = []
    is_interrupted = False
    for index, start in _studied_lines(lines):
        place, part = places[index], parts[index]
        line = with_opening(lines, index) if place & _OPENING else lines[index][:_MOST_CHARACTERS]
        text = content(line)
        traits = place | _looks(line, text[:LONGEST_LINE])
        if has_patch and place & _WRITTEN and line.startswith("-"):
            traits |= _REPLACED
        for name in names(line):
            rows.append((hash(name), index, traits | _name_looks(name), len(name), found.setdefault(name, len(found))))
        if len(text) >= SHORTEST_LINE and len(line) <= LONGEST_LINE and not _PASSING.search(text):
            rows.append((line_key(text), index, traits, len(text) + 4, -1))
        shown = GUTTER.sub("", line, 1) if viewed else line
        if part and shown.strip():
            looks = bool(traits & _DEFINITION), bool(traits & _COMMENTED), bool(traits & _FAILURE)
            follows = not is_interrupted and (not quotable or start - quotable[-1].end < LONGEST_LINE)
            quotable.append(Line(index, start, start + len(line), part, shown, *looks, follows))
            is_interrupted = False
        elif not part:
            is_interrupted = True
    return rows, list(found), quotable


def _added(action: Action, quotable: list[Line], lines: list[str], places: list[int]) -> list[Line]:
    """The lines that a call writes and that its old text, if any, does not have."""
    first, end = (
        bisect_left(quotable, at, key=lambda line: line.number) for at in (action.lines.start, action.lines.stop)
    )
    written = [line for line in quotable[first:end] if line.part is Part.WRITTEN]
    if action.patched:
        return [line for line in written if line.text.startswith("+") and not line.text.startswith("+++")]
    old = {lines[index] for index in action.lines if places[index] & _REPLACED}
    return [line for line in written if line.text not in old]


def _studied_lines(lines: list[str]) -> Iterator[tuple[int, int]]:
    """The index and the offset of each line that is not empty, nor deep inside a huge message."""
    end, characters = 0, sum(map(len, lines)) + len(lines)
    for index, line in enumerate(lines):
        start, end = end, end + len(line) + 1
        near_start = start <= _MOST_CHARACTERS and index < _MOST_LINES
        if line and (near_start or (characters - end <= _MOST_CHARACTERS and len(lines) - index <= _MOST_LINES)):
            yield index, start


def _placed(rows: list[_Mention], passages: list[Passage]) -> Ints:
    """Adds to each row the passage that holds its line, or -1."""
    firsts = [passage.span.first for passage in passages]

    def holder(line: int) -> int:
        at = bisect_right(firsts, line) - 1
        return at if at >= 0 and line <= passages[at].span.last else -1

    return np.array([(*row, holder(row[LINE])) for row in rows], np.int64).reshape(-1, COLUMNS)


def _is_viewed(lines: list[str]) -> bool:
    """A viewer's numbers run on without gaps, where those of a search are worth keeping."""
    numbers = [int(_NUMBER.findall(gutter[0])[0]) for line in lines[:16] if (gutter := GUTTER.match(line))]
    return len(numbers) > 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def _prose_share(lines: Sequence[Line]) -> float:
    sample = [line.text[:LONGEST_LINE].strip() for line in lines[:: 1 + len(lines) // _SAMPLED_LINES]]
    prose = sum(len(text) for text in sample if _SENTENCE.search(text) and not _NOT_PROSE.search(text))
    return prose / (sum(map(len, sample)) + 1)


def _name_looks(name: str) -> int:
    return (
        (_DOTTED if "." in name else 0)
        | (_NUMERIC if _LIKE_AN_ID.search(name) else 0)
        | (_CAPITAL if name[:1].isupper() else 0)
    )


def _looks(line: str, text: str) -> int:
    return (
        (_DEFINITION if DEFINITION.match(text) else 0)
        | (_FAILURE if FAILURE.search(text) else 0)
        | (_NUMBERED if GUTTER.match(line) else 0)
        | (_COMMENTED if _COMMENT.match(text) else 0)
        | (_IMPORTS if _IMPORT.match(text) else 0)
        | (_PATH if text.count("/") > 1 else 0)
    )
