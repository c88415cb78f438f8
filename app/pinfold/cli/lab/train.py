"""`pinfold train`."""

from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer

from pinfold.cli.lab import train_policy
from pinfold.cli.running import progress_bars, refusing
from pinfold.lab import lines
from pinfold.lab.train_model.snapshots import SnapshotRecord

if TYPE_CHECKING:
    from pinfold.lab.train_model.grpo import UpdateReport

TOLERABLE_GAP = 0.25  # nats a token; quantisation stays well below this

command = typer.Typer()
command.command("policy")(train_policy.command)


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
