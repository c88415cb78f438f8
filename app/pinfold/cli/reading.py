"""What the commands that read the log share: naming a turn, and printing text that anyone may have written."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import islice
from typing import Annotated, Any

import typer

from pinfold.cli.client import ManagementClient, segment
from pinfold.cli.options import fail, printable
from pinfold.core.message import name_runs, parse_ref, to_runs

Target = Annotated[str | None, typer.Argument(help="A turn's id, or a conversation's. Default: the newest one.")]
TurnNumber = Annotated[int | None, typer.Argument(min=1, help="A turn of it, counting from 1. Default: the last.")]
Round = Annotated[int | None, typer.Option("--round", min=0, help="Counting from 0. Default: the turn's last.")]
Conversations = Annotated[list[str] | None, typer.Argument(help="Their ids. Default: all of them.")]

NOTHING_LOGGED = "No conversations yet. Point a client at the gateway, or try `pinfold demo`."
_MOST_RUNS = 4


def find_turn(client: ManagementClient, target: str | None, number: int | None) -> dict[str, Any]:
    if target and target.startswith("turn_") and number is None:
        return dict(client.get(f"/turns/{segment(target)}"))
    if not target:
        newest = client.get("/conversations", limit=1)["data"]
        target = newest[0]["id"] if newest else fail(NOTHING_LOGGED)
    turns = list(islice(client.every(f"/conversations/{segment(target)}/turns"), number))
    if len(turns) < (number or 1):
        fail(f"There is no turn {number or 1}. The conversation has {len(turns)}.")
    return dict(turns[-1])


def turn_numbers(client: ManagementClient, conversation: str) -> dict[str, int]:
    turns = client.every(f"/conversations/{segment(conversation)}/turns")
    return {turn["id"]: number for number, turn in enumerate(turns, 1)}


def heading(turn: dict[str, Any], round: int | None) -> str:
    about = f"{turn['id']} of {turn['conversation']}, {turn['status']}"
    if turn["rounds"] > 1:
        about += f", round {turn['rounds'] - 1 if round is None else round} of 0-{turn['rounds'] - 1}"
    return f"{about}: {size(turn['tokens_received'])} tokens received, {size(turn['tokens_sent'])} sent"


def size(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def local_time(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M:%S}"


def short_refs(refs: Iterable[str]) -> str:
    runs = to_runs(ref.number for name in refs if (ref := parse_ref(name)))
    return name_runs(runs[:_MOST_RUNS]) + ", ..." * (len(runs) > _MOST_RUNS)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", " ")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints one line a row, never cut, to suit grep. A heading that starts with `>` aligns its column right."""
    lines = [[name.removeprefix(">") for name in header], *([one_line(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, header, strict=True)
        print("  ".join(cell.rjust(w) if name[:1] == ">" else cell.ljust(w) for cell, w, name in cells).rstrip())


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def money(amount: float | None) -> str:
    """An amount as text. It has no currency, since that is whichever the operator's prices are in."""
    if amount is None:
        return "-"
    return "<0.0001" if 0 < amount < 0.00005 else f"{amount:,.{4 if amount < 100 else 2}f}"
