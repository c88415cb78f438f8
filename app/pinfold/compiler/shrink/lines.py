"""Shrinks a text by keeping whole lines, and says which are missing."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import accumulate, islice

from pinfold.compiler.analysis.names import names
from pinfold.compiler.shrink.kinds import kind_of
from pinfold.compiler.shrink.priority import FAILURE, PRIORITIES, shape
from pinfold.core.markers import marker
from pinfold.core.refs import Ref

_GAP = 50  # characters that an omission note costs, roughly
_HEAD, _END = 0.15, 0.15  # shares kept for a text's two ends, whatever they hold
# Each line that is weighed takes some hundred bytes, so their number is bounded.
_END_LINES = 8000
_MOST_FAILURES = 1000
_AROUND_A_FAILURE = 3
_LOOKED_AT = 300  # characters of a line
_HUGE_LINE, _RUN = 200_000, 80  # characters
_BREAK = re.compile(r"(?<=[.!?] )|(?<=[。！？])|(?<=>)(?=<)")


class Lines:
    """A text in parts: its lines, with any that could never fit cut at sentence ends or between tags."""

    def __init__(self, text: str, number: int | None, longest: int, wanted: Collection[str] = ()) -> None:
        self.number = number
        self.parts: list[str] = []
        self.places: list[tuple[int, int]] = []  # line and column
        for line_number, line in _worth_reading(text.split("\n"), number):
            pieces = [line] if len(line) <= longest else _pieces(line, min(longest // 4, 400))
            self.parts += pieces
            self.places += [(line_number, column) for column in accumulate(map(len, pieces[:-1]), initial=0)]
        self.kind = kind_of(text)
        worth = PRIORITIES[self.kind](self.parts)
        if wanted:
            _favour(self.parts, worth, wanted)
        self.order = sorted((at for at, value in enumerate(worth) if value), key=lambda at: -worth[at])

    def cut(self, characters: int) -> str:
        kept = self._choose(characters)
        out, start = [], 0
        for at in [*sorted(kept), len(self.parts)]:
            if at > start:
                out.append("\n" * (start > 0) + self._gap(start, at - 1))
            if at < len(self.parts):
                continues = at == start and self.places[at][1] > 0
                out.append("\n" * (at > 0 and not continues) + self.parts[at])
            start = at + 1
        return "".join(out)

    def _choose(self, characters: int) -> set[int]:
        count = len(self.parts)
        kept: set[int] = set()
        spent = _GAP

        def take(at: int, limit: float) -> bool:
            nonlocal spent
            gaps = 1 - (at == 0 or at - 1 in kept) - (at == count - 1 or at + 1 in kept)
            cost = 0 if at in kept else len(self.parts[at]) + 1 + _GAP * gaps
            if spent + cost > limit:
                return False
            kept.add(at)
            spent += cost
            return True

        scale = 0.1 if self.kind == "html" else 1  # a page's ends are mostly markup
        for side, share in ((range(count), _HEAD), (range(count - 1, -1, -1), _END)):
            limit = spent + share * scale * characters
            for position, at in enumerate(side):
                if not take(at, limit if position else max(limit, spent + (characters - spent) * scale / 2)):
                    break
        for at in self.order:
            if not take(at, characters) and characters - spent < _GAP:
                break
        return kept

    def _gap(self, first: int, last: int) -> str:
        (line, column), (last_line, last_column) = self.places[first], self.places[last]
        if last + 1 < len(self.places):  # the last part may stand for several lines
            last_line = max(last_line, self.places[last + 1][0] - 1)
        where = _where(self.number, line, last_line)
        if column or (last + 1 < len(self.places) and self.places[last + 1][1]):
            if line == last_line:
                return marker(f"characters {column + 1}-{last_column + len(self.parts[last])} of {where} omitted")
            return marker(f"part of {where} omitted")
        if self.kind == "log" and first and last - first >= 2:
            repeats = Counter(map(shape, self.parts[first : last + 1]))[shape(self.parts[first - 1])]
            if repeats > 2 and self.parts[first - 1].strip():
                return marker(f"{where} omitted, {repeats} of them like the line above")
        return marker(f"{where} omitted")


def _where(number: int | None, first: int, last: int) -> str:
    return f"lines {first}-{last}" if number is None else str(Ref(number, first, last))


def _worth_reading(lines: list[str], number: int | None) -> Iterator[tuple[int, str]]:
    """Lines with their numbers. In the middle of a huge text, a note stands for those that are far from a failure."""
    if len(lines) <= 3 * _END_LINES:
        yield from enumerate(lines, 1)
        return
    middle = range(_END_LINES, len(lines) - _END_LINES)
    failures = islice((at for at in middle if FAILURE.search(lines[at], 0, _LOOKED_AT)), _MOST_FAILURES)
    around = {near for at in failures for near in range(at - _AROUND_A_FAILURE, at + _AROUND_A_FAILURE + 1)}
    previous = -1
    for at in sorted({*range(middle.start), *around, *range(middle.stop, len(lines))}):
        if at > previous + 1:
            yield previous + 2, marker(f"{_where(number, previous + 2, at)} omitted")
        yield at + 1, lines[at]
        previous = at


def _pieces(line: str, longest: int) -> list[str]:
    longest = max(longest, 20)
    pieces: list[str] = []
    for sentence in _sentences(line):
        start = 0
        while start < len(sentence):
            end = start + longest
            if end < len(sentence):
                end = sentence.rfind(" ", start + longest // 2, end) + 1 or end
            pieces.append(sentence[start:end])
            start = end
    return pieces


def _sentences(line: str) -> Iterator[str]:
    """A line's sentences. In a huge line, short ones come in runs, to bound their number."""
    least = _RUN if len(line) > _HUGE_LINE else 1
    start = 0
    while start + least < len(line) and (found := _BREAK.search(line, start + least)):
        yield line[start : found.end()]
        start = found.end()
    yield line[start:]


def _favour(parts: list[str], worth: list[float], wanted: Collection[str]) -> None:
    """Raises the lines that hold a wanted name, by its rarity, and the lines just after them."""
    held = [[name for name in names(part) if name in wanted] for part in parts]
    spread = Counter(name for found in held for name in found)
    glow = 0.0
    for at, found in enumerate(held):
        glow = max([glow * 0.85, *(5 / spread[name] ** 0.5 for name in found)])
        worth[at] += glow if glow > 0.5 else 0
