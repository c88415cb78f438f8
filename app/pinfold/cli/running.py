"""What the long-running commands share."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, TaskID

from pinfold.backends.tokens import counter
from pinfold.cli.options import fail
from pinfold.core.errors import ApiError
from pinfold.wire.chat.request import Parser


def measuring_parser() -> Parser:
    """A parser whose counts do not depend on how quickly the vocabulary loads. Says so if it counts from bytes."""
    counter().settle()
    if not counter().encoding:
        print("Waiting for tiktoken's vocabulary.", file=sys.stderr)
    if not counter().wait():
        advice = "Run once with a network, or set TIKTOKEN_CACHE_DIR to a folder that has it."
        print(f"Sizes are estimated from bytes, so these figures differ from tiktoken's. {advice}", file=sys.stderr)
    return Parser(counter())


@contextmanager
def refusing() -> Iterator[None]:
    """Ends the command with one line for bad input or a backend that fails."""
    try:
        yield
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except (ApiError, ValueError) as error:
        fail(str(error))


@contextmanager
def progress_bars(*, lines: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """A bar for each stage on a terminal; in a log, with `lines`, a line at each tenth."""
    console = Console(stderr=True)
    stages: dict[str, TaskID] = {}
    tenths: dict[str, int] = {}
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:

        def report(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages[stage] = bars.add_task(escape(stage))
            bars.update(stages[stage], completed=done, total=total)
            if lines and not console.is_terminal and total and done * 10 // total > tenths.get(stage, 0):
                tenths[stage] = done * 10 // total
                print(f"{stage}: {done}/{total}", file=sys.stderr)

        yield report


@contextmanager
def counting_turns(total: int, *, lines: bool = True) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each turn."""
    done = count(1)
    with progress_bars(lines=lines) as progress:
        progress("Turns", 0, total)
        yield lambda: progress("Turns", next(done), total)
