"""Fills a fold's room with the pieces that are worth most, and then with an index of names."""

from collections.abc import Iterable, Sequence

import numpy as np

from pinfold.compiler.analysis.facts import LINE, NAME, SHORTEST_LINE, content
from pinfold.compiler.analysis.layout import Action
from pinfold.compiler.analysis.names import names
from pinfold.compiler.analysis.passages import Passage, Sign
from pinfold.compiler.fold.history import History
from pinfold.compiler.fold.notes import Kept, Notes, told_arguments
from pinfold.compiler.fold.pieces import Piece
from pinfold.compiler.ranking.candidates import Candidates
from pinfold.compiler.ranking.features import Floats

_GAP_TOKENS = 2
_LABEL_TOKENS = 7
_REFERENCE_LABEL_TOKENS = 14
_MOST_MISFITS = 20  # after which only scraps would fit
_BRIEF_RESULT = 200  # characters. It says how its own call ended, even if another ended alike
_REPEATED = 0.7
"""A passage is left out if the prompt shows this share of it already."""


def _long_lines(text: str) -> list[str]:
    return [line for line in map(content, text.split("\n")) if len(line) >= SHORTEST_LINE]


class Chooser:
    def __init__(self, notes: Notes, shown: Iterable[str]) -> None:
        """`shown` are the texts that the prompt holds besides."""
        self.notes, self.history, self.kept = notes, notes.history, Kept()
        self._shown = {line for text in shown for line in _long_lines(text)}
        self._told: set[str] = set()
        self._headings: set[tuple[int, int]] = set()
        self.taken: list[tuple[Piece, int]] = []
        """With the tokens that each took."""

    @property
    def spent(self) -> int:
        return sum(cost for _, cost in self.taken)

    def take(self, pieces: Sequence[Piece], tokens: int) -> list[Piece]:
        """Takes pieces in order, by an estimate of their size, and returns those that it had no room for."""
        misfits: list[Piece] = []
        for at, piece in enumerate(pieces):
            if len(misfits) > _MOST_MISFITS:
                return [*misfits, *pieces[at:]]
            if (cost := self._take(piece, tokens)) is None:
                misfits.append(piece)
            else:
                tokens -= cost
        return misfits

    def give_up(self, tokens: int) -> None:
        """Takes back the pieces that were worth least, until about this much is freed."""
        while tokens > 0 and self.taken:
            piece, cost = self.taken.pop()
            tokens -= cost
            if isinstance(piece.what, Action):
                self.kept.calls.discard(piece.what.key)
            else:
                (self.kept.story if piece.in_story else self.kept.reference)[piece.number].remove(piece.what)

    def _take(self, piece: Piece, room: int) -> int | None:
        """The tokens that it took, or None if it does not fit."""
        number, what = piece.number, piece.what
        if isinstance(what, Action):
            if (cost := self._call_tokens(what)) > room:
                return None
            self._tell(number, what, cost)
            return cost
        known = self.history.facts[number]
        target = (self.kept.story if piece.in_story else self.kept.reference)[number]
        is_key_line = bool(what.signs & Sign.KEY_LINE)
        if is_key_line and any(each.span.first <= what.span.first <= each.span.last for each in target):
            return 0
        lines = _long_lines(known.text[what.span.start : what.span.end])
        repeated = sum(len(line) for line in lines if line in self._shown)
        action = self._action(number, what) if piece.in_story else None
        is_brief = is_key_line or len(known.text) - self.history.content_start(number) < _BRIEF_RESULT
        if repeated > _REPEATED * sum(map(len, lines)) and not (is_brief and number in self.history.asked):
            return 0
        characters = what.size
        if what.under and (number, what.under.start) not in self._headings:
            characters += what.under.end - what.under.start
        cost = round(characters * known.density) + _GAP_TOKENS
        if not target and not action:
            cost += _LABEL_TOKENS if piece.in_story else _REFERENCE_LABEL_TOKENS
        for_call = self._call_tokens(action) if action else 0
        if cost + for_call > room:
            return None
        if action:
            self._tell(number, action, for_call)
        target.append(what)
        self._headings.update((number, span.start) for span in (what.span, what.under) if span)
        if not is_key_line:
            self._shown.update(lines)
        self.taken.append((piece, cost))
        return cost + for_call

    def _action(self, number: int, passage: Passage) -> Action | None:
        """The call that a passage is the result or an argument of."""
        own = (action for action in self.history.actions(number) if passage.span.first in action.lines)
        return self.history.asked.get(number) or next(own, None)

    def _call_tokens(self, action: Action) -> int:
        if action.key in self.kept.calls:
            return 0
        row = " | ".join([action.tool, *told_arguments(action, self._told), self.notes.short_result(action)])
        return self.history.context.count(row) + _LABEL_TOKENS

    def _tell(self, number: int, action: Action, cost: int) -> None:
        if action.key not in self.kept.calls:
            self.kept.calls.add(action.key)
            self._told.update(action.arguments.values())
            self.taken.append((Piece(0, number, action, True), cost))


def index(
    history: History, offer: Candidates, odds: Floats, tokens: float, shown: Iterable[str]
) -> list[tuple[int, str]]:
    """The likeliest names that fit and are not `shown`, best first. Each has the message in which it first stood."""
    rows = np.flatnonzero(offer.mentions[:, NAME] >= 0)
    rows = rows[np.argsort(np.log(offer.tokens[rows]) - odds[rows], kind="stable")]
    columns = offer.numbers[rows], offer.mentions[rows, LINE], offer.mentions[rows, NAME], offer.tokens[rows]
    covered, listed = set(shown), []
    for number, line, which, cost in zip(*(column.tolist() for column in columns), strict=True):
        if tokens < cost:
            break
        name = history.facts[number].names[which]
        if name not in covered and line >= history.envelopes.get(number, 0):
            covered.update([name] if name.isidentifier() else names(name))
            listed.append((number, name))
            tokens -= cost
    return listed
