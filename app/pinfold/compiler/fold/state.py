"""The state of the work: what the agent concluded, what it did, and how that went."""

import re
from collections import Counter
from collections.abc import Iterator

from pinfold.compiler.analysis.facts import Action
from pinfold.compiler.analysis.passages import Part, Passage
from pinfold.compiler.fold.history import History
from pinfold.compiler.fold.pieces import Piece, age, fading
from pinfold.compiler.shrink.priority import FAILURE

SAID = 6.5
SAID_LAST = 1.0  # a reply that ends the agent's turn reports on it
SAID_CONCLUDES = 0.7
SAID_ANNOUNCES = -1.0
SAID_DEPTH = 0.7
THOUGHT = 3.5

CALL = 6.0
CALL_WRITES = 0.7
CALL_READS = -0.3
CALL_ROUTINE = 0.8  # with later calls like it
CALL_LENGTH = 0.6

WRITTEN = 5.2
WRITTEN_SCRIPT = 0.5
WRITTEN_OPENS = 0.6  # it starts a definition, or stands under none
WRITTEN_DEPTH = 0.8
UNCHANGED = 1.5

OUTCOME = 5.8
OUTCOME_FAILS = 1.2
OUTCOME_VERDICT = 1.0
OUTCOME_NEWEST = 0.7
OUTCOME_DEPTH = 0.8
OUTCOME_LENGTH = 0.5

_ANNOUNCES = re.compile(r"\b(?:let me|let's|i['’](?:ll|m going to)|i will|now i)\b[^.!?]*[.:]?\s*\Z", re.I)
_CONCLUDES = re.compile(
    r"\b(?:because|cause|since|so|but|instead|however|means?|found|confirm\w*|issue|problem|bug|fail\w*|should|must"
    r"|needs?|decid\w+|plan|not)\b|n['’]t\b",
    re.I,
)
_VERDICT = re.compile(
    r"\b\d+ (?:pass|fail|error|issue|problem|test|file)|^\s*(?:ok|pass|fail)\b|\bsuccess", re.M | re.I
)
_SMALL_EDIT = 30  # lines. A longer one is kept for reference


def said(history: History, number: int, passage: Passage) -> float:
    """The worth of some of the agent's own words."""
    known, span = history.facts[number], passage.span
    if passage.part is Part.THOUGHT:  # reasoning ends in its conclusion
        return THOUGHT - age(history, number) - fading(len(known.text) - span.end, 300)
    is_last = history.following.get(number) in history.typed
    worth = SAID + SAID_LAST * is_last - age(history, number) - SAID_DEPTH * fading(span.start, 600)
    text = known.text[span.start : span.end]
    if _CONCLUDES.search(text):
        return worth + SAID_CONCLUDES
    return worth + SAID_ANNOUNCES * bool(not is_last and _ANNOUNCES.search(text[-200:]))


def call(history: History, number: int, action: Action) -> Piece:
    result = history.result_of(action)
    length = sum(map(len, history.own_arguments(action)))
    worth = CALL - age(history, number) - CALL_LENGTH * fading(length, 120) - _routine(history, action)
    if action.writes:
        worth += CALL_WRITES
    elif result is not None and history.facts[result].is_code:
        worth += CALL_READS
    return Piece(worth, number, action)


def _routine(history: History, action: Action) -> float:
    return CALL_ROUTINE * fading(history.later_alike[action.key], 2)


def written(history: History, number: int, action: Action) -> Iterator[Piece]:
    """What a call wrote or ran, where that takes several lines."""
    worth, depth = WRITTEN + WRITTEN_SCRIPT * (not action.files) - age(history, number), 0
    for passage in history.facts[number].passages:
        if passage.span.first not in action.lines:
            continue
        if passage.part is Part.UNCHANGED:
            yield Piece(UNCHANGED - age(history, number), number, passage, in_story=False)
        else:
            own = worth + WRITTEN_OPENS * (passage.under is None) - WRITTEN_DEPTH * fading(depth, 300)
            yield Piece(own, number, passage, in_story=len(action.lines) < _SMALL_EDIT)
            depth += passage.size


def outcome(history: History, number: int) -> Iterator[Piece]:
    """A result that says how something went. Its ends and its failures tell most, and the newest run of a command."""
    known, action, start = history.facts[number], history.asked.get(number), history.content_start(number)
    base = OUTCOME - age(history, number) - OUTCOME_LENGTH * fading(len(known.text) - start, 200)
    base -= _routine(history, action) if action else 0
    is_newest = action is None or action.writes or history.is_newest(action)
    signs: Counter[str] = Counter()
    for passage in known.passages:
        span = passage.span
        text = known.text[max(span.start, start) : span.end]
        depth = min(span.start - start, len(known.text) - span.end)
        sign = "failure" if FAILURE.search(text) else "verdict" if _VERDICT.search(text) else ""
        worth = base - OUTCOME_DEPTH * fading(depth, 300)
        if sign:
            signs[sign] += 1
            bonus = (OUTCOME_FAILS if sign == "failure" else OUTCOME_VERDICT) + OUTCOME_NEWEST * is_newest
            worth = max(worth, base - 1) + bonus / signs[sign] ** 0.5
        yield Piece(worth, number, passage)
