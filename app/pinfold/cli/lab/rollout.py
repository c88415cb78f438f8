"""`pinfold rollout`"""

import asyncio
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from pinfold.cli.lab import eval_tasks as shared
from pinfold.cli.options import Config, Upstream, Window, fail, setting_up
from pinfold.cli.running import progress_bars, refusing
from pinfold.lab.train_model.rollouts import Sample, Sampler


def command(
    out: Annotated[Path, typer.Option(dir_okay=False, help="The snapshots, as JSON Lines. A run in it is resumed.")],
    profile: Annotated[str, typer.Option(help="The profile whose decisions the model is to learn.")] = "agentic",
    rollouts: Annotated[int, typer.Option(min=2, help="Whole rollouts of each episode.")] = 8,
    budget: Annotated[int, typer.Option(min=0, help="Branch until an episode has this many snapshots.")] = 128,
    upstream: Upstream = None,
    window: Window = None,
    config: Config = None,
    tasks: shared.Tasks = None,
    model: shared.Model = None,
    pressure: shared.Pressure = shared.PRESSURE,
    episodes: shared.Episodes = shared.EPISODES,
    seed: shared.Seed = 0,
    max_tokens: shared.MaxTokens = None,
    tools: shared.Tools = True,
    extra_body: shared.ExtraBody = None,
    jobs: shared.Jobs = 1,
) -> None:
    """Play tasks through a profile, branch where the model's edits matter most, and write snapshots with advantages."""

    async def sample() -> list[Sample]:
        setup = shared.Setup(config, upstream, window, model, max_tokens, tools, extra_body)
        async with setup.bench([profile]) as bench:
            problems = shared.choose(bench, tasks or ["all"], episodes, seed, pressure)
            sampler = Sampler(bench, profile, rollouts, budget, bench.fingerprint(profile, pressure, rollouts, budget))
            with progress_bars() as progress:
                return await sampler.write(problems, out, jobs, progress)

    with setting_up(), refusing():
        samples = asyncio.run(sample())
    if not samples:
        print(f"{out} already holds every group.")
        return
    shared.report_errors(error for sample in samples for error in sample.errors)
    if not (snapshots := sum(sample.snapshots for sample in samples)):
        fail("No rollout reached the model, so there are no snapshots.")
    rewards = [reward for sample in samples for reward in sample.rewards]
    branches, mixed = sum(sample.branches for sample in samples), sum(len(set(s.rewards)) > 1 for s in samples)
    print(f"Wrote {snapshots} snapshots to {out}, from {len(rewards) - branches} rollouts and {branches} branches.")
    print(f"Mean reward {fmean(rewards):.2f}. Groups with mixed rewards, which alone teach: {mixed} of {len(samples)}.")
