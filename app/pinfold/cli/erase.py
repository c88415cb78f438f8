"""`pinfold erase`"""

from typing import Annotated

import typer

from pinfold.cli.client import connect, segment
from pinfold.cli.options import DatabaseUrl, Key, OwnConfig, Url, fail, printable


def command(
    conversation: Annotated[str | None, typer.Argument(help="A conversation's id.")] = None,
    user: Annotated[str | None, typer.Option(help="Erase this user's conversations, memories and pins.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
) -> None:
    """Erase the text of a conversation or a user, for good. The events remain."""
    if bool(conversation) == bool(user):
        fail("Name a conversation, or give --user.")
    kind, name = ("user", user) if user else ("conversation", conversation or "")
    if not yes:
        typer.confirm(printable(f"Erase {kind} {name}? This cannot be undone."), abort=True)
    result = connect(url, key, database, config).send("DELETE", f"/{kind}s/{segment(name)}").json()
    print(f"Erased the user's pins, memories and conversations ({result['conversations']})." if user else "Erased.")
