"""The state of the work: what the agent concluded, what it did, and how that went. `pieces.py` explains the scale."""

import re
from collections.abc import Iterator

from pinfold.compiler.analysis.facts import PROSE
from pinfold.compiler.analysis.layout import Action
from pinfold.compiler.analysis.passages import Part, Passage, Sign
from pinfold.compiler.fold.history import History
from pinfold.compiler.fold.pieces import Piece, age, fading

SAID = 6.5
SAID_LAST = 1.0  # a reply that ends the agent's turn reports on it
SAID_CONCLUDES = 1.0
SAID_ANNOUNCES = -1.0
SAID_DEPTH = 0.7
THOUGHT = 3.5

CALL = 6.0
CALL_CHANGES = 1.0  # it wrote a file, or changed something else
CALL_READS = -0.3
CALL_ROUTINE = 0.8  # with later calls like it
CALL_LENGTH = 0.6

WRITTEN = 5.0
WRITTEN_SCRIPT = 0.5
WRITTEN_OPENS = 0.6  # it starts a definition, or stands under none
WRITTEN_DEPTH = 0.8
DEFINED = 6.3  # a line that stands for what an edit added
DEFINED_LATER = 0.6  # with each such line before it
UNCHANGED = 1.5

OUTCOME = 5.8
OUTCOME_FAILS = 1.0
OUTCOME_DEPTH = 0.8
OUTCOME_LENGTH = 0.5
KEY_LINE = 6.3
KEY_LINE_FAILED = 1.0  # its call failed, so this is a dead end
KEY_LINE_NEWEST = 0.7  # no later call was the same, so this is how things stand

_SMALL_EDIT = 30  # lines. A longer one is kept for reference
_CHANGES = re.compile(
    r"(?<![a-z-])(?:add|commit|push|merge|rebase|reset|restore|checkout|switch|stash|install|migrate|deploy|rm|mv|cp"
    r"|kill|create|update|modify|delete|remove|close|cancel|book|send|post|sed -i)(?![a-z./-])"
    r"|(?<![\d=&-])>>? ?(?!/dev|&)[\w/]"
)
_COMMAND_CHARACTERS = 300


def said(history: History, number: int, passage: Passage) -> float:
    """The worth of some of the agent's own words."""
    if passage.part is Part.THOUGHT:  # reasoning ends in its conclusion
        return THOUGHT - age(history, number) - fading(len(history.facts[number].text) - passage.span.end, 300)
    is_last = history.following.get(number) in history.typed
    worth = SAID + SAID_LAST * is_last - age(history, number) - SAID_DEPTH * fading(passage.span.start, 600)
    if passage.signs & Sign.CONCLUDES:
        return worth + SAID_CONCLUDES
    return worth + SAID_ANNOUNCES if passage.signs & Sign.ANNOUNCES and not is_last else worth


def call(history: History, number: int, action: Action) -> Piece:
    result, arguments = history.result_of(action), history.own_arguments(action)
    worth = (
        CALL - age(history, number) - CALL_LENGTH * fading(sum(map(len, arguments)), 120) - _routine(history, action)
    )
    if action.writes:
        worth += CALL_CHANGES
    elif result is not None and history.facts[result].is_code:
        worth += CALL_READS
    elif _CHANGES.search(" ".join([action.tool, *arguments[:1]])[:_COMMAND_CHARACTERS]):
        worth += CALL_CHANGES
    return Piece(worth, number, action)


def _routine(history: History, action: Action) -> float:
    return CALL_ROUTINE * fading(history.later_alike[action.key], 2)


def written(history: History, number: int, action: Action) -> Iterator[Piece]:
    """What a call wrote or ran, where that takes several lines. Of a long edit, the story tells what it defined."""
    known, lost, depth = history.facts[number], age(history, number), 0
    worth, is_small = WRITTEN + WRITTEN_SCRIPT * (not action.files) - lost, len(action.lines) < _SMALL_EDIT
    scale = 1000 if known.prose > PROSE else 300  # a plan or a report tells more of the work than code does
    for passage in known.passages:
        if passage.span.first not in action.lines:
            continue
        if passage.part is Part.UNCHANGED:
            yield Piece(UNCHANGED - lost, number, passage, in_story=False)
        else:
            depth = min(depth, passage.depth)
            own = worth + WRITTEN_OPENS * (passage.under is None) - WRITTEN_DEPTH * fading(depth, scale)
            yield Piece(own, number, passage, in_story=is_small)
            depth += passage.size
    if action.files and not history.has_failed(action):
        for before, line in enumerate(line for line in known.key_lines if line.span.first in action.lines):
            yield Piece(DEFINED - lost - DEFINED_LATER * fading(before, 2), number, line)


def outcome(history: History, number: int) -> Iterator[Piece]:
    """A result that says how something went. Its ends and its failures tell most."""
    known, start = history.facts[number], history.content_start(number)
    base = OUTCOME - _staleness(history, number) - OUTCOME_LENGTH * fading(len(known.text) - start, 200)
    failures = 0
    for passage in known.passages:
        worth = base - OUTCOME_DEPTH * fading(min(passage.span.start - start, len(known.text) - passage.span.end), 300)
        if passage.signs & Sign.FAILURE:
            failures += 1
            worth = max(worth, base - 1) + OUTCOME_FAILS * (1 + known.failed) / failures**0.5
        yield Piece(worth, number, passage)


def key_lines(history: History, number: int) -> Iterator[Piece]:
    """The lines that say how a call ended, so that no call is told without that for the sake of a few tokens."""
    known, action = history.facts[number], history.asked.get(number)
    is_newest = action is None or (not action.writes and history.is_newest(action))
    worth = KEY_LINE + KEY_LINE_FAILED * known.failed + KEY_LINE_NEWEST * is_newest - _staleness(history, number)
    return (Piece(worth, number, line) for line in known.key_lines)


def _staleness(history: History, number: int) -> float:
    action = history.asked.get(number)
    return age(history, number) + (_routine(history, action) if action else 0)
