"""`pinfold eval`"""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pinfold.backends.tokens import counter
from pinfold.cli.client import ManagementClient, connect, segment
from pinfold.cli.lab import eval_tasks as generated
from pinfold.cli.options import AsJson, Config, Key, Upstream, Url, fail, printable, setting_up
from pinfold.cli.reading import print_json
from pinfold.cli.running import counting_turns, measuring_parser, refusing
from pinfold.gateway.settings import load_settings
from pinfold.lab.offline.recordings import Recording, read, recording
from pinfold.lab.offline.replay import BASELINES, WINDOW, Replayer, Tally, summary
from pinfold.wire.chat.request import Parser

_COLUMNS = {
    "tokens_sent": "tokens sent",
    "sent": "sent %",
    "prefill": "prefill",
    "cost": "cost",
    "worst_cost": "worst cost",
    "blind_turns": "blind turns %",
    "blind_of_all": "of all %",
    "names_lost": "names lost %",
    "lines_lost": "lines lost %",
}
_LEGEND = (
    "This is the fold with no model, as under `note = false`. To measure it with your model's notes, use --tasks.\n"
    "prefill: tokens that miss the prefix cache, where a history that is never edited has 1.\n"
    "cost: the input bill over that history's, with a miss at 1.25 and a hit at 0.1; then the worst conversation's.\n"
    "blind: over-window turns whose recorded reply uses an earlier name or line that the prompt lacks; then all turns."
)

Files = Annotated[list[Path] | None, typer.Argument(help="Recorded conversations: JSON or JSON Lines.")]
Profiles = Annotated[list[str] | None, typer.Option(help=f"Profiles to compare, or {', '.join(BASELINES)}.")]
Conversations = Annotated[list[str] | None, typer.Option(help="A conversation from a running gateway's log.")]
Window = Annotated[
    int | None, typer.Option(min=256, help=f"The window in tokens. Default: {WINDOW}; with --tasks, the backend's.")
]


def command(
    files: Files = None,
    profile: Profiles = None,
    window: Window = None,
    conversation: Conversations = None,
    url: Url = None,
    key: Key = None,
    config: Config = None,
    as_json: AsJson = False,
    tasks: generated.Tasks = None,
    upstream: Upstream = None,
    model: generated.Model = None,
    pressure: generated.Pressure = generated.PRESSURE,
    episodes: generated.Episodes = generated.EPISODES,
    seed: generated.Seed = 0,
    max_tokens: generated.MaxTokens = None,
    tools: generated.Tools = True,
    extra_body: generated.ExtraBody = None,
    jobs: generated.Jobs = 1,
    out: generated.Out = None,
    plot: generated.Plot = None,
) -> None:
    """Compare profiles and baselines: on recorded conversations with no backend, or on generated tasks with one."""
    if bool(tasks) == bool(files or conversation):
        fail("Give recorded conversations (FILE... or --conversation ID), or else --tasks.")
    if tasks:
        setup = generated.Setup(config, upstream, window, model, max_tokens, tools, extra_body)
        return generated.run(
            setup,
            tasks,
            profile or [],
            pressure=pressure,
            episodes=episodes,
            seed=seed,
            jobs=jobs,
            out=out,
            plot=plot,
            as_json=as_json,
        )
    if out or plot:
        fail("--out and --plot are for --tasks. For recorded conversations, use --json.")
    if upstream or model:
        fail("--upstream and --model are for --tasks. Recorded conversations are replayed without a model.")
    with setting_up(), refusing():
        settings = load_settings(config)
        parser = measuring_parser()
        window = window or settings.window or WINDOW
        names = generated.listed(profile or [])
        names = list(dict.fromkeys([*(names or ["default", "learned"]), *BASELINES]))
        replayer = Replayer(settings, parser, window, max_tokens)
        for name in names:
            replayer.check(name)
        recordings = read(files or [], parser) + [
            _logged(connect(url, key), name, parser) for name in conversation or []
        ]
        tallies = asyncio.run(_measure(replayer, recordings, names))
    return _print_json(window, recordings, tallies) if as_json else _print(window, recordings, tallies)


def _logged(client: ManagementClient, name: str, parser: Parser) -> Recording:
    """The conversation's longest branch."""
    turns = [turn for turn in client.every(f"/conversations/{segment(name)}/turns") if turn["status"] == "completed"]
    if not turns:
        raise ValueError(f"Conversation {name!r} has no completed turn.")
    longest = max(reversed(turns), key=lambda turn: turn["messages"])
    return recording(name, client.get(f"/turns/{longest['id']}/export"), parser)


async def _measure(replayer: Replayer, recordings: Sequence[Recording], names: Sequence[str]) -> dict[str, list[Tally]]:
    with counting_turns(len(names) * sum(len(each.turns) for each in recordings)) as after_turn:
        return {name: [await replayer.score(each, name, after_turn) for each in recordings] for name in names}


def _print_json(window: int, recordings: Sequence[Recording], tallies: dict[str, list[Tally]]) -> None:
    rows = [
        {
            "profile": name,
            **summary(own),
            "conversations": [
                {"name": each.name, **tally.figures()} for each, tally in zip(recordings, own, strict=True)
            ],
        }
        for name, own in tallies.items()
    ]
    counted_by = "tiktoken" if counter().encoding else "bytes"
    print_json({"window": window, "counted_by": counted_by, "fold": "without a model", "rows": rows})


def _print(window: int, recordings: Sequence[Recording], tallies: dict[str, list[Tally]]) -> None:
    totals = {name: sum(own, Tally()) for name, own in tallies.items()}
    table = Table("profile", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in _COLUMNS.values():
        table.add_column(heading, justify="right")
    for name, own in tallies.items():
        figures = [summary(own)[column] for column in _COLUMNS]
        cells = [
            "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2f}" for value in figures
        ]
        table.add_row(Text(printable(name)), *cells)
    first = next(iter(totals.values()))
    print(
        f"Conversations: {len(recordings):,}. Turns: {first.turns:,}. Over a window of {window:,}: {first.pressed:,}.\n"
    )
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)
    edited = any(total.sent != total.received for total in totals.values())
    print(
        f"\n{_LEGEND}"
        if first.pressed or edited
        else "\nEvery turn fits, so nothing could be lost. Try a smaller --window."
    )
    for name, total in totals.items():
        if total.unfit:
            print(printable(f"{name}: {total.unfit:,} turns did not fit, and a backend would refuse them."))
