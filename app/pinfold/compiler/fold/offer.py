"""Lists all that a fold could keep, best first: the brief, the state of the work, and passages for reference."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from pinfold.compiler.analysis.facts import LINE, NAME, Action
from pinfold.compiler.analysis.passages import Passage
from pinfold.compiler.fold import state
from pinfold.compiler.fold.brief import Brief
from pinfold.compiler.fold.history import History
from pinfold.compiler.fold.pieces import Piece, age, fading
from pinfold.compiler.ranking.candidates import Candidates
from pinfold.compiler.ranking.features import Floats

CODE = 2.5
CODE_NAMED = 1.5
CODE_EXPLAINED = 0.8
CODE_DEPTH = 0.3
CODE_AGE = 0.5

# From the odds that the agent uses a passage's lines again, for each character, to its worth.
REUSE = 7.5
REUSE_SLOPE = 0.8
NAME_IN_A_PASSAGE = 0.1
"""A name counts for little there, since the index can hold it more cheaply."""

_EXPLAINED = re.compile(r"(?://|#|\*|\"\"\") ?[A-Za-z]+ \w+ \w+ \w+")
_LABEL_CHARACTERS = 60

PassageValues = dict[tuple[int, Passage], float]


def pieces(history: History, offer: Candidates, odds: Floats) -> list[Piece]:
    """`odds` are the strategy's log-odds that the agent will use each line and name of `offer` again."""
    likely = np.exp(np.clip(odds, -30, 30)) * np.where(offer.mentions[:, NAME] < 0, 1, NAME_IN_A_PASSAGE)
    reuse, brief, found = by_passage(history, offer, likely), Brief(history), []
    for number in reversed(history.numbers):
        for piece in _pieces_of(history, brief, number):
            if isinstance(piece.what, Passage) and (value := reuse.get((number, piece.what))):
                worth = REUSE + REUSE_SLOPE * math.log(value / (piece.what.size + _LABEL_CHARACTERS))
                piece = piece._replace(worth=math.log(math.exp(worth) + math.exp(piece.worth)))
            found.append(piece)
    return sorted(found, key=lambda piece: -piece.worth)


def by_passage(history: History, offer: Candidates, values: Floats) -> PassageValues:
    """Sums the values of lines and names over the passages that hold them."""
    sums: PassageValues = defaultdict(float)
    firsts = {number: [each.span.first for each in known.passages] for number, known in history.facts.items()}
    lines = offer.mentions[:, LINE].tolist()
    for number, line, value in zip(offer.numbers.tolist(), lines, values.tolist(), strict=True):
        if (at := bisect_right(firsts[number], line) - 1) >= 0:
            passage = history.facts[number].passages[at]
            if line <= passage.span.last:
                sums[number, passage] += value
    return sums


def _pieces_of(history: History, brief: Brief, number: int) -> Iterator[Piece]:
    if number in history.typed:
        yield from brief.request(number)
    elif history.role(number) == "assistant":
        yield from _reply(history, brief, number)
    elif not _is_told_elsewhere(history, history.asked.get(number)):
        found = brief.answer(number) or brief.document(number)
        if not found:
            found = list(
                _code(history, brief, number) if history.facts[number].is_code else state.outcome(history, number)
            )
        start = history.content_start(number)
        yield from (each for each in found if isinstance(each.what, Passage) and each.what.span.end >= start)


def _is_told_elsewhere(history: History, action: Action | None) -> bool:
    return history.writes_todos(action) or history.is_repeated(action)


def _reply(history: History, brief: Brief, number: int) -> Iterator[Piece]:
    actions = history.actions(number)
    for passage in history.facts[number].passages:
        if not any(passage.span.first in action.lines for action in actions):
            yield Piece(state.said(history, number, passage) + brief.proposal(number), number, passage)
    for action in actions:
        if not _is_told_elsewhere(history, action):
            yield state.call(history, number, action)
            if action.tool or action.writes:  # a fenced command of one line is all in its call's row
                yield from state.written(history, number, action)


def _code(history: History, brief: Brief, number: int) -> Iterator[Piece]:
    known = history.facts[number]
    base = CODE + CODE_NAMED * brief.named(number) - CODE_AGE * age(history, number)
    for passage in known.passages:
        explained = bool(_EXPLAINED.search(known.text, passage.span.start, passage.span.end))
        worth = base + CODE_EXPLAINED * explained - CODE_DEPTH * fading(passage.span.start, 1000)
        yield Piece(worth, number, passage, in_story=False)
