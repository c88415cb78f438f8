"""`pinfold eval --tasks`, and the options that it shares with `pinfold rollout`."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import httpx2
import msgspec
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pinfold.backends.server import trusted_certificates
from pinfold.cli.options import printable, setting_up
from pinfold.cli.running import progress_bars, refusing
from pinfold.gateway.settings import load_settings
from pinfold.lab.offline.replay import BASELINES
from pinfold.lab.tasks import TASKS, Problem, problems
from pinfold.lab.tasks.compare import Estimate, Result, Row, compare, summarize
from pinfold.lab.tasks.episode import Load
from pinfold.lab.tasks.play import MAX_TOKENS, Bench

PRESSURE = 4.0
EPISODES = 10
PLOT_FORMATS = (".svg", ".png", ".pdf")
_MOST_TOKENS = 50_000_000  # in an episode
_OWN_FIELDS = ("model", "messages", "tools", "max_tokens", "max_completion_tokens", "seed", "stream", "n")


def _option(text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Tasks", **limits)


Tasks = Annotated[list[str] | None, _option(f"all, a LongMemEval file, or some of {', '.join(TASKS)}.")]
Model = Annotated[str | None, _option("The served model. Default: the backend's only one.")]
Pressure = Annotated[float, _option("The size of an episode, in windows.", min=0.01, max=100)]
Episodes = Annotated[int, _option("For each task.", min=1, max=10_000)]
Seed = Annotated[int, _option("Fixes the episodes and the sampling.")]
MaxTokens = Annotated[int | None, _option(f"For a reply. Default: {MAX_TOKENS}, or an eighth of the window.", min=1)]
Tools = Annotated[bool, _option("Without tools, answers come as text and the rules tasks cannot run.")]
ExtraBody = Annotated[str | None, _option("More request fields, as a JSON object.")]
Jobs = Annotated[int, _option("How many episodes to play at once.", min=1, max=64)]
Out = Annotated[Path | None, _option("Keep each episode's result in this file, and resume from it.", dir_okay=False)]
Plot = Annotated[Path | None, _option("Draw the table as an SVG, PNG or PDF file.", dir_okay=False)]


class Setup(NamedTuple):
    config: Path | None
    upstream: str | None
    window: int | None
    model: str | None
    max_tokens: int | None
    tools: bool
    extra_body: str | None

    @asynccontextmanager
    async def bench(self, profiles: Iterable[str], also: Iterable[str] = ()) -> AsyncIterator[Bench]:
        settings, extra = load_settings(self.config, upstream=self.upstream, window=self.window), self._extra()
        known = [*settings.profiles, *also]
        if unknown := [name for name in profiles if name not in known]:
            raise ValueError(f"There is no profile {unknown[0]!r}. Choose from {', '.join(known)}.")
        # Backends close idle connections, and a request on one that is closing would end the run.
        limits = httpx2.Limits(max_keepalive_connections=0)
        async with httpx2.AsyncHTTPTransport(verify=trusted_certificates(), limits=limits) as network:
            yield await Bench(settings, network, self.model or "", 0, self.max_tokens or 0, self.tools, extra).ready()

    def _extra(self) -> dict[str, Any]:
        try:
            extra = msgspec.json.decode(self.extra_body or "{}", type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"--extra-body must be a JSON object. {error}") from None
        if taken := [name for name in _OWN_FIELDS if name in extra]:
            raise ValueError(f"--extra-body may not set {', '.join(taken)}.")
        return extra


def listed(values: Iterable[str]) -> list[str]:
    """The values of an option that may be repeated, or hold several with commas between them."""
    parts = (part for value in values for part in ([value] if os.path.exists(value) else value.split(",")))
    return list(dict.fromkeys(filter(None, map(str.strip, parts))))


def choose(bench: Bench, tasks: Sequence[str], episodes: int, seed: int, pressure: float) -> list[Problem]:
    if not bench.window * pressure <= _MOST_TOKENS:
        raise ValueError(f"An episode may have at most {_MOST_TOKENS:,} tokens. Lower --pressure or --window.")
    chosen = problems(listed(tasks), episodes, seed, Load(bench.window, pressure), tools=bench.tools)
    if not chosen:
        raise ValueError(f"Give --tasks: all, a LongMemEval file, or some of {', '.join(TASKS)}.")
    return chosen


def run(
    setup: Setup,
    tasks: Sequence[str],
    profiles: Sequence[str],
    *,
    pressure: float,
    episodes: int,
    seed: int,
    jobs: int,
    out: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    names = listed(profiles) or ["default", *BASELINES]

    async def measure() -> tuple[Bench, list[Result]]:
        async with setup.bench(names, BASELINES) as bench:
            chosen = choose(bench, tasks, episodes, seed, pressure)
            with progress_bars() as progress:
                return bench, await compare(bench, chosen, names, pressure, out=out, jobs=jobs, progress=progress)

    with setting_up(), refusing():
        if plot:
            _check_plot(plot)
        bench, results = asyncio.run(measure())
        rows, facts = summarize(results), {"model": bench.model, "window": bench.window, "pressure": pressure}
        if as_json:
            print(msgspec.json.format(msgspec.json.encode({**facts, "seed": seed, "rows": rows})).decode())
        else:
            _print(rows, f"{bench.model}, window {bench.window:,}, pressure {pressure:g}")
        report_errors(f"{result.profile}: {result.error}" for result in results if result.error)
        if plot:
            from pinfold.lab.tasks.plot import plot as draw

            draw(rows, plot)


def _check_plot(path: Path) -> None:
    """Checks that the plot can be made before the run, which may take hours."""
    if path.suffix.lower() not in PLOT_FORMATS:
        raise ValueError(f"--plot must end in one of {', '.join(PLOT_FORMATS)}.")
    if not find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib, which the plot extra installs")
    path.parent.mkdir(parents=True, exist_ok=True)


def report_errors(errors: Iterable[str]) -> None:
    for error, times in Counter(errors).most_common(5):
        typer.echo(printable(f"{times} ended early. {error}"), err=True)


def _print(rows: Sequence[Row], title: str) -> None:
    table = Table("task", "profile", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in ("n", "failed", "accuracy %", "violations %", "tokens", "prefill", "seconds"):
        table.add_column(heading, justify="right")
    for row in rows:
        measures = map(_cell, (row.accuracy, row.violations, row.tokens, row.prefill, row.seconds))
        table.add_row(*(Text(printable(str(c))) for c in (row.task, row.profile, row.episodes, row.failed, *measures)))
    print(printable(f"{title}. Means per episode, with 95% intervals.\n"))
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)
    for row in filter(lambda row: row.folds, rows):
        print(printable(f"{row.task}, {row.profile}: {row.noted_folds} of {row.folds} folds had the model's note."))


def _cell(estimate: Estimate | None) -> str:
    if not estimate:
        return "-"
    if estimate.low is None or estimate.high is None:
        return _short(estimate.mean)
    return f"{_short(estimate.mean)} ({_short(estimate.low)}-{_short(estimate.high)})"


def _short(value: float) -> str:
    scale, unit = (1e6, "M") if value >= 999_500 else (1e3, "k") if value >= 999.5 else (1, "")
    return f"{value / scale:.3g}{unit}"
