"""The task scores as a picture. Needs the `plot` extra."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from pinfold.lab.tasks.compare import Estimate, Row

SHARES = {"accuracy": "Accuracy, %", "violations": "Violations, %"}
COSTS = {"tokens": "Tokens", "prefill": "Uncached prefill, tokens", "seconds": "Seconds"}
MARKERS = "osD^vP*"  # so that profiles differ by more than colour


@rc_context({"text.parse_math": False})
def plot(rows: Sequence[Row], path: Path) -> None:
    """A panel for each measure, a band for each task, and in it a point with its interval for each profile."""
    tasks = list(dict.fromkeys(row.task for row in rows))
    profiles = list(dict.fromkeys(row.profile for row in rows))
    measures = {name: title for name, title in (SHARES | COSTS).items() if any(getattr(row, name) for row in rows)}
    height = 1.4 + len(tasks) * (0.3 + 0.13 * len(profiles))
    figure = Figure(figsize=(1 + 2.6 * len(measures), height), layout="constrained")
    panels = figure.subplots(1, len(measures), sharey=True)
    for axes, (name, title) in zip(panels, measures.items(), strict=True):
        for row in rows:
            index = profiles.index(row.profile)
            if estimate := getattr(row, name):
                _point(axes, estimate, tasks.index(row.task) + (index + 1) / (len(profiles) + 1) - 0.5, index)
        _frame(axes, title, tasks, percent=name in SHARES)
    figure.legend(panels[0].containers[: len(profiles)], profiles, loc="outside upper center", ncols=6, frameon=False)
    figure.supxlabel("Means per episode, with 95% intervals", fontsize="small")
    figure.savefig(path, dpi=150)


def _point(axes: Axes, estimate: Estimate, height: float, profile: int) -> None:
    mean, low, high = estimate.mean, estimate.low, estimate.high
    spread = None if low is None or high is None else [[max(mean - low, 0)], [max(high - mean, 0)]]
    axes.errorbar(mean, height, xerr=spread, fmt=MARKERS[profile % len(MARKERS)], color=f"C{profile}", markersize=4)


def _frame(axes: Axes, title: str, tasks: Sequence[str], percent: bool) -> None:
    axes.set_title(title, fontsize="medium")
    axes.set_yticks(range(len(tasks)), tasks)
    axes.set_ylim(len(tasks) - 0.5, -0.5)
    for band in range(0, len(tasks), 2):
        axes.axhspan(band - 0.5, band + 0.5, color="0.95", zorder=0)
    if percent:
        axes.set_xlim(-4, 104)
    else:
        axes.set_xlim(0, axes.get_xlim()[1] * 1.05)
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if axes.get_xlim()[1] > 1000 else "{x:g}")
