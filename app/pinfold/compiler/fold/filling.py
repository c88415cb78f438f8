"""Spends a fold's room: on the brief and the state of the work, then on passages, then on an index of names."""

from collections.abc import Container, Sequence

from pinfold.compiler.analysis.facts import NAME
from pinfold.compiler.analysis.names import names
from pinfold.compiler.analysis.timeline import horizon
from pinfold.compiler.fold.choice import Chooser, index
from pinfold.compiler.fold.history import History
from pinfold.compiler.fold.notes import Notes
from pinfold.compiler.fold.offer import best_first, pieces
from pinfold.compiler.ranking.candidates import candidates
from pinfold.compiler.ranking.strategy import Strategy
from pinfold.core.context import Context

STATE_SHARE = 0.4
"""The most that the to-do list and the files written take."""
HAND_OVER_TOKENS = 5500
"""About what it takes to tell a job and how it stands. Room beyond this goes to what the agent may quote."""
# The worth of a piece that the agent is sure to quote, within that room and beyond it.
REUSE_WITHIN = 7.8
REUSE_BEYOND = 13.0
# The index's shares of the two.
INDEX_WITHIN = 0.15
INDEX_BEYOND = 0.45

_TOLERANCE = 0.05
"""The share of the room by which the index may miss its size before the choice is made again."""
_OVERDRAWN = 1.4  # names are listed by an estimate, then cut to size
_LEAST_INDEX = 40  # tokens


def fill(
    context: Context, numbers: Sequence[int], tokens: int, told: Container[int], strategy: Strategy, note: Sequence[str]
) -> str:
    """`told` are the messages that a compressor's text stands for. `note` is a model's, and follows the story."""
    staying = context.outside(numbers)
    history = History(context, horizon(context, numbers), staying)
    offer = candidates(history, strategy.features)
    notes, odds = Notes(history), strategy.odds(offer)
    state = notes.state(int(STATE_SHARE * tokens))
    within = min(tokens, HAND_OVER_TOKENS)
    half_the_names = offer.tokens[offer.mentions[:, NAME] >= 0].sum() / 2
    for_index = min(INDEX_WITHIN * within + INDEX_BEYOND * (tokens - within), half_the_names)
    room = int(tokens - for_index - context.count("\n".join(state)))

    chooser = Chooser(
        notes, [item.text or history.facts[item.number].text for item in staying if item.number is not None]
    )
    offered = [piece for piece in pieces(history, offer, odds) if piece.number not in told]
    left = chooser.take(best_first(offered, REUSE_WITHIN), min(room, int(within * (1 - INDEX_WITHIN))))
    left = best_first(left, REUSE_BEYOND) if tokens > within else left
    left = chooser.take(left, room - chooser.spent)

    def written() -> tuple[list[str], list[str], int]:
        story, rest = notes.story(chooser.kept), [*state, *notes.reference(chooser.kept)]
        return story, rest, tokens - context.count("\n".join([*story, *rest])) - 2

    # The chooser goes by estimates, which an exact count now corrects.
    story, rest, spare = written()
    if left and spare - for_index > _TOLERANCE * tokens:
        chooser.take(left, int(spare - for_index))
        story, rest, spare = written()
    while spare < max(for_index - _TOLERANCE * tokens, 0) and chooser.taken:
        chooser.give_up(int(for_index - spare) + 1)
        story, rest, spare = written()
    shown = names("\n".join([*story, *rest]))
    listed = index(history, offer, odds, _OVERDRAWN * spare, shown) if spare > _LEAST_INDEX else []
    return "\n".join([*(story if spare >= 0 else ()), *note, *rest, *_cut_to(spare, listed, notes)])


def _cut_to(tokens: int, listed: Sequence[tuple[int, str]], notes: Notes) -> list[str]:
    """The index, with as many of the first names as fit."""
    while listed:
        rows = notes.names(listed)
        if (size := notes.history.context.count("\n".join(rows))) <= tokens:
            return rows
        listed = listed[: len(listed) * tokens // size * 99 // 100]
    return []
