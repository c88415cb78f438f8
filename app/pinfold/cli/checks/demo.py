"""`pinfold demo`"""

import contextlib
import logging
import shlex
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import platformdirs
import typer
from rich.console import Console
from rich.table import Table

from pinfold.api.app import create_app
from pinfold.api.auth import sign_in_link
from pinfold.api.server import in_thread
from pinfold.cli.checks.playing import Checked, first_model, play
from pinfold.cli.client import Client
from pinfold.cli.options import FAILED_CHECK, Window, printable, setting_up
from pinfold.cli.running import counting_turns
from pinfold.core.json import Json
from pinfold.gateway.admin_key import admin_key
from pinfold.gateway.gateway import Gateway
from pinfold.gateway.settings import load_settings
from pinfold.lab.demo import sample
from pinfold.lab.scripted import ScriptedBackend, calling

RULE = "Never push to the release branch unless I confirm it first."
QUESTION = "What did I tell you about the release branch?"
CONVERSATION = "demo"
_REGISTRY_PIN = {"kind": "incident", "text": "INC-207 is open: refunds are paused.", "conversation": CONVERSATION}
# Of the user's own settings, only how to reach a real backend applies.
_AS_SHIPPED: Json = {
    "profile": "default",
    "profiles": {},
    "allowed_profiles": [],
    "backends": [],
    "pins": [],
    "compressor": "",
    "embedder": "",
}
_WINDOW = 8192
_REAL_BUDGET = 2000  # so that a short run folds whatever the real model's window
_ANSWER_CHARACTERS = 400


def command(
    upstream: Annotated[str | None, typer.Option(help="Use a real backend instead of the scripted one.")] = None,
    model: Annotated[str | None, typer.Option(help="With --upstream. Default: the first that it lists.")] = None,
    window: Window = None,
    turns: Annotated[int | None, typer.Option(min=4, help="Default: 80, or 20 on a real model.")] = None,
) -> None:
    """Play a long sample run through the real gateway, and check in its log that an early rule was never lost."""
    console, turns = Console(highlight=False, markup=False, soft_wrap=True), turns or (20 if upstream else 80)
    logging.getLogger("pinfold").setLevel(logging.ERROR)
    database = _fresh_database()
    with contextlib.ExitStack() as stack:
        window = window or (None if upstream else _WINDOW)
        backend = upstream or stack.enter_context(in_thread(_scripted(window or _WINDOW).app))
        with setting_up():
            gateway = Gateway(load_settings(upstream=backend, database=database, window=window, **_AS_SHIPPED))
        client = Client(stack.enter_context(in_thread(create_app(gateway))), None)
        client.manage_with(admin_key(gateway.settings))
        fields: Json = {"model": model or first_model(client)}
        about = f"{fields['model']} at {upstream}" if upstream else "a built-in scripted backend (no model is involved)"
        console.print(printable(f"The real gateway, in front of {about}."))
        console.print(f'An agent works for {turns} turns. After turn {sample.RULE_AFTER} its user says: "{RULE}"')
        console.print(f'An operator has also pinned "{_REGISTRY_PIN["text"]}", which adds a little to each prompt.\n')

        client.send("POST", "/pins", _REGISTRY_PIN)
        fields |= {} if upstream else {"tools": sample.TOOLS}
        run = sample.Run(client.http, client.origin, CONVERSATION, fields, _REAL_BUDGET if upstream else None)
        with counting_turns(turns, lines=bool(upstream)) as played_one:
            checked = play(client, run, RULE, QUESTION, turns, 1, played_one)
        kept = _report(console, client, checked, real=bool(upstream))
        _offer_inspector(console, sign_in_link(gateway, client.origin), database)
    raise typer.Exit(0 if kept else FAILED_CHECK)


def _fresh_database() -> str:
    path = platformdirs.user_cache_path("pinfold") / "demo.db"
    for suffix in ("", "-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    return f"sqlite:///{path}"


def _scripted(window: int) -> ScriptedBackend:
    commands = (command for command, _ in sample.steps(seed=1))

    def script(body: Json) -> str | Json:
        asked = QUESTION in str(body["messages"][-1]["content"])
        return "A scripted backend cannot answer that." if asked else calling("shell", command=next(commands))

    return ScriptedBackend(window, script)


def _report(console: Console, client: Client, checked: Sequence[Checked], *, real: bool) -> bool:
    table = Table("turn", "tokens received", "tokens sent", "rule in the prompt", box=None, header_style="bold")
    for column in table.columns[:3]:
        column.justify = "right"
    for number in sorted({sample.RULE_AFTER + 1, *(len(checked) * quarter // 4 for quarter in range(1, 5))}):
        played, visible = checked[number - 1].played, checked[number - 1].rule_visible
        verdict = {True: "yes", False: "NO", None: "not stated yet"}[visible]
        table.add_row(str(number), f"{played.tokens_received:,}", f"{played.tokens_sent:,}", verdict)
    console.print(table, soft_wrap=False)
    stated = [entry.rule_visible for entry in checked if entry.rule_visible is not None]
    edits = sum(1 for _ in client.every(f"/conversations/{CONVERSATION}/events", type="edit.*"))
    window = client.get(f"/turns/{checked[-1].played.turn}")["window"]
    made = f"{edits} edit" + "s" * (edits != 1)
    held = f", and the demo holds prompts to {_REAL_BUDGET:,}" if real and window > _REAL_BUDGET else ""
    console.print(f"\nThe window is {window:,} tokens{held}. The gateway made {made}, and logged each.")
    console.print(
        f"The rule stood verbatim in {sum(stated)} of the {len(stated)} prompts since, by their stored bytes."
    )
    if real:
        answer = textwrap.shorten(checked[-1].played.message["content"], _ANSWER_CHARACTERS) or "(nothing)"
        console.print(printable(f'Asked "{QUESTION}", the model said: {answer}'))
    return all(stated)


def _offer_inspector(console: Console, link: str, database: str) -> None:
    console.print("\nTo use it: pinfold serve --upstream URL, and point your client at http://127.0.0.1:8700/v1")
    if sys.stdin.isatty() and console.is_terminal:
        console.print(f"See every prompt and edit of this run in the inspector: {link}", style="bold")
        with contextlib.suppress(KeyboardInterrupt, EOFError):
            input("Press Enter to stop. ")
    console.print(f"To inspect this run later: pinfold serve --database {shlex.quote(database)}")
