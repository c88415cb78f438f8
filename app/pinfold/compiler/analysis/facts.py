"""What is known about one message by itself: its signs of failure or success, its names and its files."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from pinfold.compiler.analysis.passages import (
    LONGEST_LINE,
    Action,
    MessageLine,
    Part,
    Passage,
    Rarity,
    Sign,
    Span,
    actions_in,
    cut,
    is_id,
    is_sentence,
    names,
    parts_of,
    places_of,
    with_opening,
)
from pinfold.compiler.analysis.passages import Trait as Trait
from pinfold.compiler.analysis.passages import is_typed as is_typed
from pinfold.compiler.analysis.plain_text import as_shown, media_of, unwrapped, without_base64
from pinfold.compiler.line_choice import DEFINITION, FAILURE, GUTTER, MATCH, kind_of, shape
from pinfold.core.context import Context
from pinfold.core.message import Message, marker, quote

# ----------------------------------------------------------------------------------------------------------------------
# Signs in a passage or a result of what it tells: a failure or a verdict. They are English only.

_VERDICT = re.compile(
    r"\b\d+ (?:pass|fail|error|issue|problem|test|example|warning|files? changed)"
    r"|^\s*(?:ok|pass|fail|done)\b|\bsuccess|\b(?:completed|finished|migrated|built) in\b",
    re.M | re.I,
)
BAD_EXIT = re.compile(r"(?i)(?:exit|return)[\w ]{0,16}(?:code|status)\W{0,3}-?[1-9]|\bis_?error\W{1,4}true")
_REFUSED = re.compile(
    r"(?i)\A\s*[^\n]{0,120}\b(?:error|failed|rejected|refused|denied|timed out|could not|nothing was)\b(?![./_-]\w)"
)
_WORDS = re.compile(r"[^\W\d_]{2}\W{1,3}[^\W\d_]{2}")
# In characters.
_RESULT_ENDS = 300
_LONGEST_KEY_LINE = 300
_SHORT_LINE = 20

_OPENING_LINES = 6
_CLOSING_LINES = 30
_MOST_DEFINITIONS = 40


def reports_failure(text: str, is_content: bool) -> bool:
    """Whether a result says that its call failed. The `is_content` of a file may open with any words."""
    exits_badly = BAD_EXIT.search(text[:_RESULT_ENDS]) or BAD_EXIT.search(text[-_RESULT_ENDS:])
    return bool(exits_badly or (not is_content and _REFUSED.match(text[:_RESULT_ENDS])))


def find_key_lines(lines: list[MessageLine], failed: bool) -> list[Passage]:
    """The few lines of a result that say how it went: its first and last failure, and its last verdict."""
    failures = [line for line in lines if line.fails]
    if failed and not failures:  # a program that fails says why as it ends
        failures = [line for line in lines[-3:] if _WORDS.search(line.text[:_LONGEST_KEY_LINE])][-1:]
    verdict = next(
        (line for line in reversed(lines[-_CLOSING_LINES:]) if _VERDICT.search(line.text[:_LONGEST_KEY_LINE])), None
    )
    found = {verdict: 0} if verdict else {}
    found |= dict.fromkeys([*failures[:1], *failures[-1:]], Sign.FAILURE)
    return [_alone(line, sign) for line, sign in found.items()]


def key_changes(new_lines: list[MessageLine]) -> list[Passage]:
    """Of the lines that an edit adds, those that open a function, a class or a section, or else the first long one."""
    found = [line for line in new_lines if line.defines][:_MOST_DEFINITIONS]
    found = found or [line for line in new_lines if len(line.text.strip()) > _SHORT_LINE][:1]
    return [_alone(line, 0) for line in found]


def _alone(line: MessageLine, signs: int) -> Passage:
    end = min(line.end, line.start + _LONGEST_KEY_LINE)
    return Passage(
        Span(line.start, end, line.number, line.number), line.part, end - line.start, None, signs | Sign.KEY_LINE
    )


def opening_shapes(text: str) -> tuple[str, ...]:
    """A result's first lines without their figures, as far as they could be what its tool always writes."""
    lines = text[: 2 * _RESULT_ENDS].split("\n")[:_OPENING_LINES]
    shapes = []
    for line in lines[:-1] if len(lines) > 2 else ():
        if not line.strip() or FAILURE.search(line) or _VERDICT.search(line):
            break
        shapes.append(shape(line))
    return tuple(shapes)


# ----------------------------------------------------------------------------------------------------------------------
# What is known about one message by itself. Worked out once, and kept for as long as the message is.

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
_NUMBER = re.compile(r"\d+")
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
    masked = _with_rules(context, number) if message.role == "user" else number in context.fixed  # pins come and go
    known = _known.get(message)
    if known is None or known[0] != hash(masked):
        body = masked if isinstance(masked, str) else context.body(number)
        known = _known[message] = hash(masked), _study(message, body)
    return known[1]


def _with_rules(context: Context, number: int) -> str:
    """A user's message with its rules in place. A long pin, which the prompt holds anyway, is named by its opening."""
    text = quote(context.transcript[number].body)
    for pin in context.pins:
        if len(pin.text) > LONGEST_LINE and pin.text in text:
            opening = " ".join(pin.text[:60].replace("]", ")").split())
            mark = marker(f"pinned, and shown whole elsewhere in this prompt: {opening} …")
            text = text.replace(pin.text, mark + "\n" * pin.text.count("\n"))
    return text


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
    plain = without_base64(as_shown(body))
    is_result = message.role != "assistant" and not is_typed(message)
    whole = unwrapped(plain) if is_result else plain
    lines = whole.split("\n")
    places, viewed = places_of(message, lines), _is_viewed(lines)
    parts = parts_of(message, lines, places)
    actions = actions_in(message, lines, places) if message.role == "assistant" else ()
    rows, found, quotable = _read(lines, places, parts, viewed, has_patch=any(action.patched for action in actions))
    prose, media = _prose_share(quotable), media_of(message)
    looks_like_code = prose <= PROSE and (viewed or kind_of(whole[:3000]) not in ("log", "prose"))
    failed = is_result and not viewed and reports_failure(whole, looks_like_code)
    is_code = looks_like_code and not failed
    if is_result:
        key_lines = [] if is_code or viewed else find_key_lines(quotable, failed)
    else:
        key_lines = [key for action in actions for key in key_changes(_added(action, quotable, lines, places))]
    if media and not quotable:  # an empty passage stands for the message, so that it leaves a trace
        quotable.append(MessageLine(0, 0, 0, parts[0] or Part.RESULT, "", False, False, False, False))
    rarity = Rarity(quotable if message.role != "assistant" and not (is_result and is_code) else [])
    passages = cut(quotable, prose > PROSE, rarity)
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
        opening=opening_shapes(whole) if is_result else (),
        media=media,
    )


def _read(
    lines: list[str], places: list[int], parts: list[Part | None], viewed: bool, *, has_patch: bool
) -> tuple[list[_Mention], list[str], list[MessageLine]]:
    """The mentions of lines and names, the distinct names, and the lines that a passage may hold."""
    rows: list[_Mention] = []
    found: dict[str, int] = {}
    quotable: list[MessageLine] = []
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
            quotable.append(MessageLine(index, start, start + len(line), part, shown, *looks, follows))
            is_interrupted = False
        elif not part:
            is_interrupted = True
    return rows, list(found), quotable


def _added(action: Action, quotable: list[MessageLine], lines: list[str], places: list[int]) -> list[MessageLine]:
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


def _prose_share(lines: Sequence[MessageLine]) -> float:
    sample = [line.text[:LONGEST_LINE].strip() for line in lines[:: 1 + len(lines) // _SAMPLED_LINES]]
    prose = sum(len(text) for text in sample if is_sentence(text))
    return prose / (sum(map(len, sample)) + 1)


def _name_looks(name: str) -> int:
    return (_DOTTED if "." in name else 0) | (_NUMERIC if is_id(name) else 0) | (_CAPITAL if name[:1].isupper() else 0)


def _looks(line: str, text: str) -> int:
    return (
        (_DEFINITION if DEFINITION.match(text) else 0)
        | (_FAILURE if FAILURE.search(text) else 0)
        | (_NUMBERED if GUTTER.match(line) else 0)
        | (_COMMENTED if _COMMENT.match(text) else 0)
        | (_IMPORTS if _IMPORT.match(text) else 0)
        | (_PATH if text.count("/") > 1 else 0)
    )
