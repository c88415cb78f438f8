"""`pinfold train policy`."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from pinfold.cli.options import AsJson, printable
from pinfold.cli.reading import print_json
from pinfold.cli.running import measuring_parser, progress_bars, refusing
from pinfold.compiler.ranking.weights import load_weights
from pinfold.lab.offline.recordings import read

if TYPE_CHECKING:
    from pinfold.lab.train_policy.fold_policy import HeldOutRow, Ratio

WINDOWS = (8192, 32_768)


def command(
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
        _print(rows)
    elif splits:
        print("Nothing was held out: that takes two such conversations, and --splits of 2 or more.\n")
    path = json.dumps(str(out.resolve()), ensure_ascii=False)
    print(printable(f"To use it, put this in pinfold.toml:\n\n[profiles.learned]\nweights = {path}"))


def _check(out: Path) -> None:
    """Before the training, which may take minutes."""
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


def _print(rows: list["HeldOutRow"]) -> None:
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
