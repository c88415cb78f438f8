"""Runs every problem through every profile and baseline, and scores the results."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean

import msgspec
import numpy

from pinfold.lab import lines
from pinfold.lab.tasks import Problem
from pinfold.lab.tasks.play import Bench, answered, in_order, play, prefill

# ----------------------------------------------------------------------------------------------------------------------
# What each episode scored and cost, and the means of those with 95% intervals.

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
    folds: int = 0
    noted_folds: int = 0
    """The folds that had a fresh note of the model's."""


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
    folds: int
    noted_folds: int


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
        sum(result.folds for result in cell),
        sum(result.noted_folds for result in cell),
    )


# ----------------------------------------------------------------------------------------------------------------------
# Runs every problem through every profile and baseline.


async def compare(
    bench: Bench,
    problems: Sequence[Problem],
    profiles: Sequence[str],
    pressure: float,
    *,
    out: Path | None = None,
    jobs: int = 1,
    progress: Callable[[str, int, int], None],
) -> list[Result]:
    """Adds each result to `out` as it comes, and does not repeat those that are there."""
    runs = {profile: bench.fingerprint(profile, pressure) for profile in profiles}
    results: dict[tuple[str, str, str], Result] = {}
    for result in lines.resume(out, Result) if out else ():
        if runs.get(result.profile, result.run) != result.run:
            raise ValueError(f"{out} holds results of {result.profile} under other settings. Choose another file.")
        results[result.task, result.episode, result.profile] = result
    wanted = {(problem.task, problem.id, profile): problem for problem in problems for profile in profiles}

    def take(result: Result) -> None:
        results[result.task, result.episode, result.profile] = result
        if out:
            lines.append(out, [result])
        progress("Episodes", len(wanted.keys() & results), len(wanted))

    progress("Episodes", len(wanted.keys() & results), len(wanted))
    pending = [(problem, key[2]) for key, problem in wanted.items() if key not in results]
    await in_order((_result(bench, problem, profile, runs[profile]) for problem, profile in pending), jobs, take)
    return [results[key] for key in wanted]


async def _result(bench: Bench, problem: Problem, profile: str, run: str) -> Result:
    outcome = await play(bench, problem.build(), profile, problem.name)
    calls = answered(outcome.exchanges)
    folds = [event for event in outcome.events if event.type in ("edit.folded", "edit.summarized")]
    return Result(
        run=run,
        task=problem.task,
        episode=problem.id,
        profile=profile,
        score=outcome.grade.score,
        violated=None if outcome.error else outcome.grade.violated,
        error=outcome.error,
        tokens=sum(call.prompt_tokens + call.reply_tokens for call in calls),
        prefill=prefill(calls),
        seconds=round(outcome.seconds, 3),
        rounds=len(calls),
        folds=len(folds),
        noted_folds=sum(bool(fold.data.get("note")) for fold in folds),
    )
