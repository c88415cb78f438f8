"""Options that several commands take, and how a command stops on an error."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

Config = Annotated[Path | None, typer.Option(help="A TOML file of settings. Default: ./pinfold.toml, if it exists.")]
DatabaseUrl = Annotated[str | None, typer.Option("--database", help="sqlite:///FILE or postgresql://USER@HOST/NAME.")]
Upstream = Annotated[str | None, typer.Option(help="The backend's base URL. Default: http://127.0.0.1:8000/v1.")]
UpstreamApi = Annotated[
    str | None,
    typer.Option(help="Its API: chat, messages, responses, or client for the client's own. Default: chat."),
]
Window = Annotated[int | None, typer.Option(help="The model's window in tokens. Default: as the backend reports it.")]
OwnConfig = Annotated[Path | None, typer.Option("--config", help="A TOML file of settings that names the database.")]
Url = Annotated[
    str | None,
    typer.Option(envvar="PINFOLD_URL", help="A running gateway. Default: your own, if it runs; else your database."),
]
Key = Annotated[str | None, typer.Option(envvar="PINFOLD_KEY", help="An admin key. Default: your own.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

DEFAULT_URL = "http://127.0.0.1:8700"
FAILED_CHECK = 1
"""The exit code when a command ran and what it checks does not hold."""
COULD_NOT_RUN = 2

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out the characters that a terminal would act on."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def note(message: str) -> None:
    print(f"pinfold: {printable(message)}", file=sys.stderr)


def fail(message: str) -> NoReturn:
    note(message)
    raise typer.Exit(COULD_NOT_RUN)


@contextmanager
def setting_up() -> Iterator[None]:
    """Turns a bad setting or a database that cannot be used into one line."""
    from pinfold.core.errors import Unavailable
    from pinfold.gateway.settings import SettingsError
    from pinfold.store.pins import TooManyPins

    try:
        yield
    except (SettingsError, TooManyPins) as error:
        fail(str(error))
    except Unavailable as error:
        fail(f"The database cannot be used: {error}")
