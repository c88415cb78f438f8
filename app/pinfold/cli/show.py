"""`pinfold show`"""

import sys
from textwrap import indent
from typing import Annotated

import typer

from pinfold.cli.client import connect
from pinfold.cli.options import DatabaseUrl, Key, OwnConfig, Url, fail, printable
from pinfold.cli.reading import Round, Target, TurnNumber, find_turn, heading, one_line
from pinfold.core.json import Json, dump
from pinfold.wire.chat.message import parse_message


def command(
    target: Target = None,
    number: TurnNumber = None,
    round: Round = None,
    received: Annotated[bool, typer.Option("--received", help="Show what the client sent instead.")] = False,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
    as_json: Annotated[bool, typer.Option("--json", help="Write the exact bytes of the body.")] = False,
) -> None:
    """Show what the model saw at a turn, as in `pinfold show my-conversation 7`."""
    client = connect(url, key, database, config)
    turn = find_turn(client, target, number)
    if not (received or turn["rounds"]):
        fail("Nothing was sent to the model in this turn. --received shows the request.")
    response = client.send("GET", f"/turns/{turn['id']}/{'received' if received else 'sent'}", round=round)
    if as_json and not sys.stdout.isatty():
        sys.stdout.buffer.write(response.content)
    elif as_json:
        print(printable(response.text))
    else:
        print(one_line(heading(turn, round)))
        translated = received and turn["wire"] != "chat"
        _print_body(client.get(f"/turns/{turn['id']}/export", reply=False) if translated else response.json())


def _print_body(body: Json) -> None:
    functions = [tool.get("function") or tool.get("custom") for tool in body.get("tools") or []]
    if names := [str(function.get("name")) for function in functions if isinstance(function, dict)]:
        print(one_line(f"tools: {', '.join(names)}"))
    for index, written in enumerate(body["messages"]):
        message = parse_message(dump(written), lambda _: 0)
        print(f"\n[{index}] {one_line(message.role)}" + f" (images: {message.images})" * bool(message.images))
        parts = [message.reasoning and f"(reasoning) {message.reasoning}", message.text]
        parts += [f"(call) {call.readable()}" for call in message.calls]
        # Indented, so that no text can pass for the heading of another message.
        print(indent(printable("\n".join(filter(None, parts)).replace("\r\n", "\n")), "    "))
