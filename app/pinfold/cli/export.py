"""`pinfold export`"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from pinfold.cli.client import Client, connect, segment
from pinfold.cli.options import DatabaseUrl, Key, OwnConfig, Url, fail
from pinfold.cli.reading import Conversations, one_line


def command(
    conversations: Conversations = None,
    branches: Annotated[
        bool, typer.Option("--branches", help="A line for every branch, not just the longest.")
    ] = False,
    out: Annotated[Path | None, typer.Option(help="A file to write. Default: standard output.")] = None,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
    _: Annotated[bool, typer.Option("--json", help="Changes nothing: the output is always JSON Lines.")] = False,
) -> None:
    """Write conversations as their clients had them, one to a line, for `pinfold eval`."""
    client = connect(url, key, database, config)
    names = conversations or [entry["id"] for entry in client.every("/conversations") if not entry["erased"]][::-1]
    # Everything that can be refused is settled first, so that a failure leaves an earlier file as it was.
    turns = [turn for name in names for turn in _last_turns(client, name, branches)]
    if not turns:
        fail("There is no completed turn to export.")
    lines = (json.dumps(client.get(f"/turns/{turn}/export")) + "\n" for turn in turns)
    if not out:
        sys.stdout.writelines(lines)
        return
    try:
        out.touch(mode=0o600)
        with out.open("w", encoding="utf-8") as file:
            file.writelines(lines)
    except OSError as error:
        fail(f"{out} cannot be written: {error.strerror}.")
    print(one_line(f"Wrote {len(turns)} line{'s' * (len(turns) > 1)} to {out}."), file=sys.stderr)


def _last_turns(client: Client, name: str, every_branch: bool) -> Iterator[str]:
    """A turn's request holds its whole history, so a branch's last turn is the branch."""
    path = f"/conversations/{segment(name)}"
    if client.get(path)["erased"]:
        fail(f"The text of {name} has been erased.")
    turns: list[Any] = [turn for turn in client.every(f"{path}/turns") if turn["status"] == "completed"]
    sizes = {turn["id"]: turn["messages"] for turn in turns}
    # A shorter successor has been trimmed by its client, and so does not stand for its parent.
    continued = {turn["parent"] for turn in turns if turn["messages"] > sizes.get(turn["parent"], 0)}
    tips = [turn["id"] for turn in turns if turn["id"] not in continued]
    yield from tips if every_branch else sorted(tips, key=sizes.__getitem__)[-1:]
