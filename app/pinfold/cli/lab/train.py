"""`pinfold rollout` and `pinfold train`: the commands that sample and learn."""

import asyncio
import json
import os
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from pinfold.cli.lab import eval_tasks as shared
from pinfold.cli.options import AsJson, Config, Upstream, Window, fail, printable, setting_up
from pinfold.cli.reading import print_json
from pinfold.cli.running import measuring_parser, progress_bars, refusing
from pinfold.compiler.ranking.weights import load_weights
from pinfold.lab import lines
from pinfold.lab.offline.recordings import read
from pinfold.lab.train_model.rollouts import Sample, Sampler
from pinfold.lab.train_model.snapshots import SnapshotRecord

# ----------------------------------------------------------------------------------------------------------------------
# `pinfold rollout`


def rollout_command(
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


# ----------------------------------------------------------------------------------------------------------------------
# `pinfold train policy`.

if TYPE_CHECKING:
    from pinfold.lab.train_policy.fold_policy import HeldOutRow, Ratio

WINDOWS = (8192, 32_768)


def train_policy(
    files: Annotated[list[Path], typer.Argument(help="Recorded conversations: chat JSON or JSON Lines.")],
    out: Annotated[Path, typer.Option(dir_okay=False, help="Where to write the weights.")] = Path("weights.json"),
    window: Annotated[
        list[int] | None, typer.Option(min=256, help="A window to train for; may be repeated. Default: 8192, 32768.")
    ] = None,
    splits: Annotated[int, typer.Option(min=0, max=20, help="For cross-validation by conversation; 0 skips it.")] = 4,
    seed: Annotated[int, typer.Option(min=0, max=2**31)] = 0,
    branching: Annotated[
        bool, typer.Option(help="Also learn when and how deeply to fold. It takes most of the time.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Train the learned profile on recorded conversations, and report on those held out."""
    with refusing(), progress_bars() as progress:
        _check(out)
        if not find_spec("sklearn"):
            raise ValueError("training a policy needs scikit-learn, which the learn extra installs")
        from pinfold.lab.train_policy.fold_policy import PolicyTrainer

        parser = measuring_parser()
        trainer = PolicyTrainer(read(files, parser), parser, window or WINDOWS, seed, progress, branching=branching)
        weights = trainer.train()
        out.write_bytes(msgspec.json.encode(weights) + b"\n")
        rows = trainer.validate(splits)
    if as_json:
        facts = {"weights": str(out), "version": weights.version, "conversations": len(trainer.recordings)}
        print_json({**facts, "rows": list(map(_fields, rows))})
        return
    print(f"Trained on {len(trainer.recordings)} that outgrow the window. Version {weights.version}.\n")
    if rows:
        _print_held_out(rows)
    elif splits:
        print("Nothing was held out: that takes two such conversations, and --splits of 2 or more.\n")
    path = json.dumps(str(out.resolve()), ensure_ascii=False)
    print(printable(f"To use it, put this in pinfold.toml:\n\n[profiles.learned]\nweights = {path}"))


def _check(out: Path) -> None:
    """Checks the output file before the training, which may take minutes."""
    out.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(out if out.exists() else out.parent, os.W_OK):
        raise ValueError(f"{out} cannot be written.")
    if out.exists() and out.stat().st_size:
        try:
            load_weights(out)
        except ValueError:
            raise ValueError(f"{out} holds something other than weights. Give another --out.") from None


def _fields(row: "HeldOutRow") -> dict[str, object]:
    ratios = {"blind_vs_default": row.blind, "prefill_vs_default": row.prefill}
    intervals = {name: ratio._asdict() if ratio else None for name, ratio in ratios.items()}
    return {"window": row.window, "variant": row.variant, **row.figures, **intervals}


def _print_held_out(rows: list["HeldOutRow"]) -> None:
    table = Table("window", "policy", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in ("blind turns %", "to default", "prefill", "to default"):
        table.add_column(heading, justify="right")
    for row in rows:
        figures, own = row.figures, row.variant != "default"
        blind, prefill = (_interval(ratio) if own else "" for ratio in (row.blind, row.prefill))
        name = f"+ {row.variant}" if own else row.variant
        table.add_row(
            f"{row.window:,}", name, f"{figures['blind_turns']:.2f}", blind, f"{figures['prefill']:.2f}", prefill
        )
    print("Each conversation under weights that were not trained on it, with 95% intervals:\n")
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)
    print()


def _interval(ratio: "Ratio | None") -> str:
    return f"{ratio.value:.2f} ({ratio.low:.2f}-{ratio.high:.2f})" if ratio else "-"


# ----------------------------------------------------------------------------------------------------------------------
# `pinfold train`.

if TYPE_CHECKING:
    from pinfold.lab.train_model.grpo import UpdateReport

TOLERABLE_GAP = 0.25  # nats a token; quantisation stays well below this

command = typer.Typer()
command.command("policy")(train_policy)


@command.command("model")
def train_model(
    files: Annotated[list[Path], typer.Argument(help="Snapshots from `pinfold rollout`.")],
    model: Annotated[str, typer.Option(help="The base model: a Hugging Face name or a folder.")],
    out: Annotated[Path, typer.Option(file_okay=False, help="A folder for the adapter. A run in it is resumed.")],
    adapter: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="The adapter that the snapshots came from.")
    ] = None,
    chat_template: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The backend's template, if not the model's own.")
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the snapshots.")] = 1,
    batch: Annotated[int, typer.Option(min=1, help="Snapshots in a step, over all processes.")] = 16,
    learning_rate: Annotated[float, typer.Option(min=0, max=1)] = 1e-5,
    rank: Annotated[int, typer.Option(min=1, help="The rank of a new adapter.")] = 16,
    kl: Annotated[float, typer.Option(min=0, help="The weight of staying close to the base model.")] = 0.001,
    save_every: Annotated[int, typer.Option(min=1, help="Steps between checkpoints.")] = 10,
    seed: Annotated[int, typer.Option(min=0, max=2**31)] = 0,
) -> None:
    """Apply the GRPO update to a LoRA adapter that vLLM can serve."""
    with refusing(), progress_bars() as progress:
        records = [record for file in files for record in lines.read(file, SnapshotRecord)]
        if not records:
            raise ValueError(f"there are no snapshots in {', '.join(map(str, files))}")
        if absent := [name for name in ("accelerate", "peft", "torch", "transformers") if not find_spec(name)]:
            raise ValueError(f"training a model needs {', '.join(absent)}, which the train extra installs")
        from pinfold.lab.train_model import grpo

        template = chat_template.read_text("utf-8-sig") if chat_template else None
        recipe = grpo.Recipe(model, str(adapter) if adapter else None, template, rank, learning_rate, batch, kl, seed)
        report = grpo.train(records, recipe, out, epochs=epochs, save_every=save_every, progress=progress)
    if report:
        _print(report, out)


def _print(report: "UpdateReport", out: Path) -> None:
    resumed = f", resumed at step {report.resumed_at}" if report.resumed_at else ""
    print(f"Trained on {len(report.snapshots)} snapshots for {report.steps} steps{resumed}.")
    for name, sign in (("Positive", 1), ("Negative", -1)):
        if changes := [moved.after - moved.before for moved in report.snapshots if moved.advantage * sign > 0]:
            print(
                f"{name} advantage: {sum(change > 0 for change in changes)} of {len(changes)} became likelier;"
                f" mean change in log-probability {fmean(changes):+.4f} a token."
            )
    if report.gap is not None:
        doubt = " Is this the model and chat template that it served?" * (report.gap > TOLERABLE_GAP)
        print(f"Before training, log-probabilities were {report.gap:.3f} a token from the backend's.{doubt}")
    print(f"The adapter is in {out}. Serve it with vLLM's --enable-lora --lora-modules NAME={out}")
