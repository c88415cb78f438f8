"""Leaves out of a new tool result the passages that an earlier result still shows. The prompt loses no text by it."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from pinfold.compiler.edits import apply
from pinfold.core.context import Context
from pinfold.core.edit import Edit, Fold, Replace, Restore
from pinfold.core.markers import marker
from pinfold.core.refs import Ref
from pinfold.core.view import Item

_HEADING = marker("lines that repeat an earlier result are left out of this one")
_LEAST_CHARACTERS = 400  # a shorter passage saves too little to be worth a look back
_MOST_CHARACTERS = 400_000  # of results to search, newest first. It bounds a turn's time and memory.


def is_repeat(item: Item) -> bool:
    return item.text is not None and item.text.startswith(_HEADING)


def cut_repeats(context: Context, numbers: Sequence[int], actor: str) -> list[Replace]:
    """Edits for these new results. Each passage keeps its first and last line, so that the model can find it above."""
    texts = {n: context.text(n) for n in numbers if len(context.transcript[n].text) > _LEAST_CHARACTERS}
    if not texts or sum(map(len, texts.values())) > _MOST_CHARACTERS:
        return []
    earlier, edits = _EarlierResults(context), []
    for number, text in texts.items():
        shorter = "\n".join([_HEADING, *_without_repeats(number, text.split("\n"), earlier)])
        if len(shorter) < len(text):
            edits.append(
                Replace(number, shorter, actor=actor, reason="an earlier result in the prompt has these lines")
            )
    return edits


def with_repeats_restored(context: Context, actor: str, plan: Callable[[Context], list[Edit]]) -> list[Edit]:
    """Plans a fold as if no repeat had been cut, because it may take the results that they point to."""
    reason = "a fold may take the earlier result that has its lines"
    restores = [Restore(item.numbers[0], actor=actor, reason=reason) for item in context.view if is_repeat(item)]
    edits = plan(reduce(apply, restores, context))
    folded = {number for edit in edits if isinstance(edit, Fold) for number in edit.numbers}
    return [*(restore for restore in restores if restore.number not in folded), *edits]


class _EarlierResults:
    """The tool results that were sent before and stand whole in the view, by their lines."""

    def __init__(self, context: Context) -> None:
        self._lines: dict[int, list[str]] = {}
        self._places: dict[str, tuple[int, int]] = {}
        room = _MOST_CHARACTERS
        for item in reversed(context.view):
            number = item.number
            if number is None or number >= context.arrived or item.text is not None or context.role(item) != "tool":
                continue
            if number not in context.hidden and len(context.transcript[number].text) <= room:
                room -= len(context.transcript[number].text)
                self._lines[number] = lines = context.text(number).split("\n")
                for index, line in enumerate(lines):
                    self._places.setdefault(line, (number, index))

    def match(self, lines: Sequence[str], start: int) -> tuple[int, int, int]:
        """A result, an index into its lines, and how many of them equal `lines` from `start` on."""
        if not (place := self._places.get(lines[start])):
            return 0, 0, 0
        number, index = place
        theirs, length = self._lines[number], 1
        most = min(len(lines) - start, len(theirs) - index)
        while length < most and lines[start + length] == theirs[index + length]:
            length += 1
        return number, index, length


def _without_repeats(number: int, lines: Sequence[str], earlier: _EarlierResults) -> Iterator[str]:
    start = 0
    while start < len(lines):
        source, index, length = earlier.match(lines, start)
        passage = lines[start : start + max(length, 1)]
        if sum(map(len, passage[1:-1])) >= _LEAST_CHARACTERS:
            # Refs count from 1, and these leave out the passage's two ends.
            own, theirs = Ref(number, start + 2, start + length - 1), Ref(source, index + 2, index + length - 1)
            yield from (passage[0], marker(f"{own} omitted: the same as {theirs}"), passage[-1])
        else:
            yield from passage
        start += len(passage)
