"""What each episode scored and cost, and the means of those with 95% intervals."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

import msgspec
import numpy

Z = 1.96  # standard deviations on each side of a 95% interval
RESAMPLES = 2000


class Result(msgspec.Struct, kw_only=True):
    run: str
    """A digest of the settings that it was measured under."""
    task: str
    episode: str
    profile: str
    score: float
    violated: bool | None
    error: str | None
    """Why the episode ended early. It then scores 0."""
    tokens: int
    """Prompt and reply tokens of every upstream call, hidden rounds and side calls included."""
    prefill: int
    seconds: float
    rounds: int


class Estimate(msgspec.Struct):
    mean: float
    low: float | None = None
    high: float | None = None


class Row(msgspec.Struct):
    task: str
    profile: str
    episodes: int
    failed: int
    accuracy: Estimate
    violations: Estimate | None
    tokens: Estimate
    prefill: Estimate
    seconds: Estimate


def share(values: Sequence[float]) -> Estimate:
    """The mean in percent, with Wilson's interval, which stays wide when only a few episodes agree."""
    mean, weight = fmean(values), Z * Z / len(values)
    centre = (mean + weight / 2) / (1 + weight)
    half = math.sqrt(weight * mean * (1 - mean) + weight * weight / 4) / (1 + weight)
    return Estimate(*(round(100 * abs(value), 1) for value in (mean, centre - half, centre + half)))


def cost(values: Sequence[float]) -> Estimate:
    """The mean, with a bootstrap interval if there are at least two episodes."""
    if len(values) < 2:
        return Estimate(round(values[0], 2))
    means = numpy.random.default_rng(0).choice(sorted(values), (RESAMPLES, len(values))).mean(axis=1)
    return Estimate(*(round(float(value), 2) for value in (fmean(values), *numpy.percentile(means, (2.5, 97.5)))))


def summarize(results: Iterable[Result]) -> list[Row]:
    cells: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        cells[result.task, result.profile].append(result)
    return [_row(task, profile, cell) for (task, profile), cell in cells.items()]


def _row(task: str, profile: str, cell: Sequence[Result]) -> Row:
    checked = [result.violated for result in cell if result.violated is not None]
    return Row(
        task,
        profile,
        len(cell),
        sum(result.error is not None for result in cell),
        share([result.score for result in cell]),
        share(checked) if checked else None,
        cost([result.tokens for result in cell]),
        cost([result.prefill for result in cell]),
        cost([result.seconds for result in cell]),
    )
