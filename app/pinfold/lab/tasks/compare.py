"""Runs every problem through every profile and baseline."""

from collections.abc import Callable, Sequence
from pathlib import Path

from pinfold.lab import lines
from pinfold.lab.tasks import Problem
from pinfold.lab.tasks.play import Bench, in_order, play
from pinfold.lab.tasks.scores import Result
from pinfold.lab.tasks.tap import answered, prefill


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
    )
