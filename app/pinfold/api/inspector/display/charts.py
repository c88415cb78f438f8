"""The geometry of the inspector's charts."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from sqlalchemy import Row

from pinfold.gateway.costs.report import ReportLine

# ----------------------------------------------------------------------------------------------------------------------
# The geometry of the token chart and of the strips under it. Places are in per cent, so that they scale by CSS.

_BELOW = 68  # the share of the height under the window, when far more was received
_HEADROOM = 1.06
_MARK_STEP = 0.7  # marks closer than this would be one smear


class Tick(NamedTuple):
    at: float
    value: int


class StripSegment(NamedTuple):
    x: float
    width: float
    state: str
    first: Row[Any]
    last: Row[Any]


@dataclass(frozen=True)
class Chart:
    turns: Sequence[Row[Any]]
    numbers: Mapping[str, int]
    edits: Mapping[str, Counter[str]]
    """How many of each kind, by turn."""

    @cached_property
    def peak(self) -> int:
        return max(1, *(max(turn.tokens_received, turn.tokens_sent or 0) for turn in self.turns))

    @cached_property
    def window(self) -> int | None:
        return next((turn.window for turn in reversed(self.turns) if turn.window), None)

    @cached_property
    def shows_window(self) -> bool:
        return bool(self.window and self.window < 4 * self.peak)

    @cached_property
    def squeezed(self) -> bool:
        """On one scale, a history of thirty windows would flatten the prompt into the axis."""
        return bool(self.window and self.peak * _HEADROOM * _BELOW > self.window * 100)

    @cached_property
    def _top(self) -> float:
        return max(self.peak, (self.window or 0) * self.shows_window) * _HEADROOM

    def y(self, tokens: float) -> float:
        if not (self.squeezed and self.window):
            return round(100 - 100 * tokens / self._top, 2)
        above = max(tokens - self.window, 0) / (self._top - self.window)
        return round(100 - _BELOW * min(tokens / self.window, 1) - (100 - _BELOW) * above, 2)

    def x(self, place: float) -> float:
        return round(100 * place / len(self.turns), 3)

    def line(self, column: str) -> str:
        """Each turn is a level step, so one turn still draws."""
        values = [self.y(getattr(turn, column) or 0) for turn in self.turns]
        return f"M0,{values[0]}" + "".join(f"V{y}H{self.x(place)}" for place, y in enumerate(values, 1))

    @property
    def levels(self) -> list[Tick]:
        end = self.window if self.squeezed and self.window else self._top
        values = [*range(0, int(end), _round_step(end / 5)), *([self.peak] if self.squeezed else [])]
        clear = self.y(self.window) if self.window and self.shows_window else -100
        return [Tick(self.y(value), value) for value in values if abs(self.y(value) - clear) > 6]

    @property
    def ticks(self) -> list[Tick]:
        count = len(self.turns)
        step = _round_step(count / 8)
        places = sorted({0, *range(step - 1, count, step)})
        return [Tick(self.x(place + 0.5), self.numbers[self.turns[place].id]) for place in places]

    @property
    def marks(self) -> list[tuple[float, str]]:
        """Where edits were made, as folds and as others. A fold's mark stands for the edits that came with it."""
        found = {
            (round(self.x(place + 0.5) / _MARK_STEP), "folded" in kinds or "summarized" in kinds): self.x(place + 0.5)
            for place, turn in enumerate(self.turns)
            if (kinds := self.edits.get(turn.id)) and not all(kind.startswith("would be") for kind in kinds)
        }
        return [(x, "fold" if fold else "edit") for (_, fold), x in found.items()]

    @property
    def failures(self) -> list[float]:
        return [self.x(place + 0.5) for place, turn in enumerate(self.turns) if turn.status == "failed"]

    @property
    def points(self) -> str:
        """For the script: where each turn leads, and its read-out."""

        def point(turn: Row[Any]) -> tuple[str, str]:
            sizes = {"received": turn.tokens_received, "sent": turn.tokens_sent, "cached": turn.tokens_cached}
            if not turn.rounds:
                sizes = {"received": turn.tokens_received}
            lines = [f"Turn {self.numbers[turn.id]}" + ("" if turn.status == "completed" else f" ({turn.status})")]
            lines += [f"{size:,} {name}" for name, size in sizes.items() if size is not None]
            lines += [f"{kind} ×{count}" for kind, count in self.edits.get(turn.id, Counter()).items()]
            return f"/ui/turns/{turn.id}", "\n".join(lines)

        return json.dumps(list(map(point, self.turns)), separators=(",", ":"))

    def strip(self, states: Mapping[str, str]) -> list[StripSegment]:
        runs, start = [], 0
        for state, group in groupby(self.turns, lambda turn: states.get(turn.id)):
            turns = list(group)
            if state:
                runs.append(StripSegment(self.x(start), self.x(len(turns)), state, turns[0], turns[-1]))
            start += len(turns)
        return runs


def _round_step(least: float) -> int:
    power = 10 ** math.floor(math.log10(max(least, 1)))
    return int(next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least))


# ----------------------------------------------------------------------------------------------------------------------
# The geometry of the overview's plots, which have a bar or a pair of bars for each hour or day.

_FILLED = 0.76  # the share of a period's width that its bars take
_THINNEST = 1.5  # per cent of the height, so that one failure beside a thousand still shows


class BarPeriod(NamedTuple):
    label: str
    """For the axis."""
    name: str
    query: str
    """Narrows the list of conversations to it."""
    line: ReportLine


class Bar(NamedTuple):
    series: str
    x: float
    width: float
    height: float


@dataclass(frozen=True)
class Bars:
    """Places are in per cent, so that they scale by CSS."""

    periods: Sequence[BarPeriod]
    series: Mapping[str, str]
    """The fields of `ReportLine` to draw, each with its name."""
    spell: Callable[[float], str]
    trouble: str = ""
    """The filter that a bar's link adds."""
    is_share: bool = False

    def _values(self, period: BarPeriod) -> dict[str, float | None]:
        return {field: getattr(period.line, field) for field in self.series}

    @cached_property
    def top(self) -> float:
        """A round number, whose half is round too."""
        values = [value for period in self.periods for value in self._values(period).values() if value]
        if self.is_share:
            return 1
        if not values:
            return 2
        power = 10.0 ** math.floor(math.log10(max(values)))
        top = next(factor * power for factor in (1, 2, 4, 6, 8, 10) if factor * power >= max(values))
        return max(top, 2) if isinstance(values[0], int) else top

    @property
    def levels(self) -> list[tuple[int, str]]:
        """Without a fraction's trailing zeros."""
        labels = {100 - share: self.spell(self.top * share / 100) for share in (0, 50, 100)}
        return [(at, label.rstrip("0").removesuffix(".") if "." in label else label) for at, label in labels.items()]

    @property
    def bars(self) -> list[Bar]:
        slot = 100 / len(self.periods)
        width = slot * _FILLED / len(self.series)
        found = []
        for place, period in enumerate(self.periods):
            for index, (field, value) in enumerate(self._values(period).items()):
                if value:
                    x = slot * (place + (1 - _FILLED) / 2) + index * width
                    height = max(100 * value / self.top, _THINNEST)
                    found.append(Bar(field, round(x, 2), round(width, 2), round(height, 2)))
        return found

    def ticks(self, most: int) -> list[tuple[float, str]]:
        count = len(self.periods)
        step = math.ceil(count / most)
        return [(round(100 * (at + 0.5) / count, 2), self.periods[at].label) for at in range(step // 2, count, step)]

    @property
    def points(self) -> str:
        """For the script: where each period leads, and its read-out."""

        def point(period: BarPeriod) -> tuple[str, str]:
            values = self._values(period).items()
            lines = [f"{self.series[field]}: {self.spell(value)}" for field, value in values if value is not None]
            url = f"/ui/?{period.query}" + (f"&trouble={self.trouble}" if self.trouble else "")
            return url, "\n".join([period.name, *(lines if period.line.turns else ["No turns"])])

        return json.dumps(list(map(point, self.periods)), separators=(",", ":"))
