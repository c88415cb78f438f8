"""The geometry of the overview's plots, which have a bar or a pair of bars for each hour or day."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pinfold.gateway.costs.report import Line

_FILLED = 0.76  # the share of a period's width that its bars take
_THINNEST = 1.5  # per cent of the height, so that one failure beside a thousand still shows


class Period(NamedTuple):
    label: str
    """For the axis."""
    name: str
    query: str
    """Narrows the list of conversations to it."""
    line: Line


class Bar(NamedTuple):
    series: str
    x: float
    width: float
    height: float


@dataclass(frozen=True)
class Bars:
    """Places are in per cent, so that they scale by CSS."""

    periods: Sequence[Period]
    series: Mapping[str, str]
    """The fields of `Line` to draw, each with its name."""
    spell: Callable[[float], str]
    trouble: str = ""
    """The filter that a bar's link adds."""
    is_share: bool = False

    def _values(self, period: Period) -> dict[str, float | None]:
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

        def point(period: Period) -> tuple[str, str]:
            values = self._values(period).items()
            lines = [f"{self.series[field]}: {self.spell(value)}" for field, value in values if value is not None]
            url = f"/ui/?{period.query}" + (f"&trouble={self.trouble}" if self.trouble else "")
            return url, "\n".join([period.name, *(lines if period.line.turns else ["No turns"])])

        return json.dumps(list(map(point, self.periods)), separators=(",", ":"))
