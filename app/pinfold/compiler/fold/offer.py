"""Lists all that a fold could keep: the brief, the state of the work, and passages for reference."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from pinfold.compiler.analysis.facts import LINE, NAME, PASSAGE, PROSE, TRAITS
from pinfold.compiler.analysis.layout import Action, Trait
from pinfold.compiler.analysis.passages import Passage, Sign
from pinfold.compiler.fold import state
from pinfold.compiler.fold.brief import Brief
from pinfold.compiler.fold.history import History
from pinfold.compiler.fold.pieces import Piece, age, fading
from pinfold.compiler.ranking.candidates import Candidates
from pinfold.compiler.ranking.features import Floats

# Code that a result shows.
CODE = 2.5
CODE_NAMED = 1.5  # a request names it
CODE_EXPLAINED = 0.8
CODE_ADDED = 1.0  # the new lines of a diff
CODE_DEPTH = 0.3
CODE_AGE = 0.5

TRUST = 0.5
"""The ranking's odds are too sure of themselves: at face value, one likely line would outweigh a likely function."""
NAME_IN_A_PASSAGE = 0.03
"""A name counts for little there, since the index can hold it more cheaply."""

_LABEL_CHARACTERS = 60
_SHORT_RESULT = 1200  # characters. Whatever it looks like, it says how something stands
_MOST_PASSAGES = 2**20  # of a message, for packing its number and a passage's index into one integer


def pieces(history: History, offer: Candidates, odds: Floats) -> list[Piece]:
    """`odds` are the strategy's log-odds that the agent will use each line and name of `offer` again."""
    likely = np.exp(TRUST * np.clip(odds, -30, 30)) * np.where(offer.mentions[:, NAME] < 0, 1, NAME_IN_A_PASSAGE)
    of_passage = {(number, passage.span): value for number, passage, value in by_passage(history, offer, likely)}
    is_argument = (offer.mentions[:, TRAITS] & Trait.ARGUMENT.value != 0) & (offer.mentions[:, NAME] < 0)
    places = zip(offer.numbers[is_argument].tolist(), offer.mentions[is_argument, LINE].tolist(), strict=True)
    of_argument = dict(zip(places, likely[is_argument].tolist(), strict=True))
    brief, found = Brief(history), []
    for number in reversed(history.numbers):
        for piece in _pieces_of(history, brief, number):
            if isinstance(what := piece.what, Passage):
                value, size = of_passage.get((number, what.span), 0), what.size
            else:
                value = sum(of_argument.get((number, line), 0) for line in what.arguments)
                size = sum(map(len, what.arguments.values()))
            reuse = value / (size + _LABEL_CHARACTERS)
            found.append(Piece(piece.worth, number, what, piece.in_story, reuse) if value else piece)
    return found


def best_first(pieces: Iterable[Piece], for_reuse: float) -> list[Piece]:
    """`for_reuse` is the worth of a piece that the agent is sure to use again."""
    weight = math.exp(for_reuse)
    return sorted(pieces, key=lambda piece: -math.exp(piece.worth) - weight * piece.reuse)


def by_passage(history: History, offer: Candidates, values: Floats) -> Iterator[tuple[int, Passage, float]]:
    """Sums the values of lines and names over the passages that hold them. Each comes with its message's number."""
    held = offer.mentions[:, PASSAGE] >= 0
    places, groups = np.unique(
        offer.numbers[held] * _MOST_PASSAGES + offer.mentions[held, PASSAGE], return_inverse=True
    )
    for place, total in zip(places.tolist(), np.bincount(groups, values[held]).tolist(), strict=True):
        number, index = divmod(place, _MOST_PASSAGES)
        yield number, history.facts[number].passages[index], total


def _pieces_of(history: History, brief: Brief, number: int) -> Iterator[Piece]:
    if number in history.typed:
        yield from brief.request(number)
    elif history.role(number) == "assistant":
        yield from _reply(history, brief, number)
    elif not _is_told_elsewhere(history, history.asked.get(number)):
        start = history.content_start(number)
        found = _result(history, brief, number)
        yield from (each for each in found if isinstance(each.what, Passage) and each.what.span.end >= start)


def _result(history: History, brief: Brief, number: int) -> list[Piece]:
    known = history.facts[number]
    if answer := brief.answer(number):
        return answer
    if known.failed:
        content = []
    else:
        content = brief.document(number) or list(_code(history, brief, number) if known.is_code else ())
    if not content:
        return [*state.outcome(history, number), *state.key_lines(history, number)]
    if number in history.superseded:
        return []
    if known.is_viewed or len(known.text) > _SHORT_RESULT:
        return content if known.prose > PROSE else [*content, *state.key_lines(history, number)]
    as_outcome = state.outcome(history, number)
    return [max(pair, key=lambda piece: piece.worth) for pair in zip(content, as_outcome, strict=True)]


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
                yield from brief.approved(action) or state.written(history, number, action)


def _code(history: History, brief: Brief, number: int) -> Iterator[Piece]:
    known = history.facts[number]
    base = CODE + CODE_NAMED * brief.named(number) - CODE_AGE * age(history, number)
    for passage in known.passages:
        worth = base - CODE_DEPTH * fading(passage.depth, 1000)
        worth += CODE_EXPLAINED * bool(passage.signs & Sign.EXPLAINED) + CODE_ADDED * bool(passage.signs & Sign.ADDS)
        yield Piece(worth, number, passage, in_story=False)
