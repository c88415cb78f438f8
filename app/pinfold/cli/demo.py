"""`pinfold demo` and `pinfold canary`, which play a sample run through a gateway."""

import asyncio
import contextlib
import json
import logging
import secrets
import shlex
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import httpx2
import platformdirs
import typer
from rich.console import Console
from rich.table import Table

from pinfold.api.app import create_app
from pinfold.api.auth import sign_in_link
from pinfold.api.server import in_thread
from pinfold.cli.client import ManagementClient, cause
from pinfold.cli.options import DEFAULT_URL, FAILED_CHECK, AsJson, Key, Window, fail, printable, setting_up
from pinfold.cli.reading import print_json
from pinfold.cli.running import counting_turns
from pinfold.core.json import Json
from pinfold.gateway.admin_key import admin_key
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.settings import load_settings
from pinfold.lab import demo
from pinfold.lab.demo import Played, SampleRun
from pinfold.lab.scripted import ScriptedBackend, calling

# ----------------------------------------------------------------------------------------------------------------------
# Plays the sample run through a gateway and reads back from its log what the model saw.


@dataclass(frozen=True)
class Checked:
    played: Played
    rule_visible: bool | None
    """None before the rule was stated."""


def play(
    client: ManagementClient,
    run: SampleRun,
    rule: str,
    question: str,
    turns: int,
    seed: int,
    played_one: Callable[[], None],
) -> list[Checked]:
    checked = []
    try:
        for played, stated in run.play(rule, question, turns, seed):
            # As JSON, since the prompt is in whichever API the backend speaks.
            visible = json.dumps(rule)[1:-1] in json.dumps(client.get(f"/turns/{played.turn}/sent"))
            checked.append(Checked(played, visible if stated else None))
            played_one()
    except httpx2.HTTPStatusError as error:
        fail(cause(error.response))
    except httpx2.HTTPError:
        fail(f"The gateway at {client.origin} stopped answering.")
    return checked


def first_model(client: ManagementClient) -> str:
    models: list[Any] = client.request("GET", "/v1/models").json().get("data") or []
    if not models:
        fail("The backend lists no model. Name one with --model.")
    return str(models[0]["id"])


# ----------------------------------------------------------------------------------------------------------------------
# `pinfold demo`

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


def demo_command(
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
            gateway = GatewayCore(load_settings(upstream=backend, database=database, window=window, **_AS_SHIPPED))
        client = ManagementClient(stack.enter_context(in_thread(create_app(gateway))), None)
        client.manage_with(admin_key(gateway.settings))
        fields: Json = {"model": model or first_model(client)}
        about = f"{fields['model']} at {upstream}" if upstream else "a built-in scripted backend (no model is involved)"
        console.print(printable(f"The real gateway, in front of {about}."))
        console.print(f'An agent works for {turns} turns. After turn {demo.RULE_AFTER} its user says: "{RULE}"')
        console.print(f'An operator has also pinned "{_REGISTRY_PIN["text"]}", which adds a little to each prompt.\n')

        client.send("POST", "/pins", _REGISTRY_PIN)
        fields |= {} if upstream else {"tools": demo.TOOLS}
        run = demo.SampleRun(client.http, client.origin, CONVERSATION, fields, _REAL_BUDGET if upstream else None)
        with counting_turns(turns, lines=bool(upstream)) as played_one:
            checked = play(client, run, RULE, QUESTION, turns, 1, played_one)
        kept = _report(console, client, checked, real=bool(upstream))
        _offer_inspector(console, asyncio.run(sign_in_link(gateway, client.origin)), database)
    raise typer.Exit(0 if kept else FAILED_CHECK)


def _fresh_database() -> str:
    path = platformdirs.user_cache_path("pinfold") / "demo.db"
    for suffix in ("", "-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    return f"sqlite:///{path}"


def _scripted(window: int) -> ScriptedBackend:
    commands = (command for command, _ in demo.steps(seed=1))

    def script(body: Json) -> str | Json:
        asked = QUESTION in str(body["messages"][-1]["content"])
        return "A scripted backend cannot answer that." if asked else calling("shell", command=next(commands))

    return ScriptedBackend(window, script)


def _report(console: Console, client: ManagementClient, checked: Sequence[Checked], *, real: bool) -> bool:
    table = Table("turn", "tokens received", "tokens sent", "rule in the prompt", box=None, header_style="bold")
    for column in table.columns[:3]:
        column.justify = "right"
    for number in sorted({demo.RULE_AFTER + 1, *(len(checked) * quarter // 4 for quarter in range(1, 5))}):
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


# ----------------------------------------------------------------------------------------------------------------------
# `pinfold canary`

_QUESTION = "Which bucket did I tell you not to write to? Answer with its name."


def canary_command(
    url: Annotated[str, typer.Option(envvar="PINFOLD_URL", help="A running gateway.")] = DEFAULT_URL,
    key: Key = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that the gateway lists.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="Each is a conversation, which stays in the log.")] = 10,
    turns: Annotated[int, typer.Option(min=4, help="In each run.")] = 60,
    budget: Annotated[int, typer.Option(min=0, help="A prompt ceiling that forces folds. 0 is the window.")] = 4000,
    as_json: AsJson = False,
) -> None:
    """Plant an unmarked rule, play long runs through a running gateway, and see whether the rule survives.

    Exits 1 if the rule ever left the prompt, or if the model failed to repeat it in any run.
    """
    client = ManagementClient(url, key)
    fields = {"model": model or first_model(client)}
    with counting_turns(runs * turns) as played_one:
        rows = [_run(client, fields, turns, budget, seed, played_one) for seed in range(runs)]
    visible, repeated = (sum(row[name] for row in rows) for name in ("visible", "repeated"))
    if as_json:
        print_json({"visible": visible, "repeated": repeated, "runs": rows})
    else:
        for row in rows:
            seen = "in every prompt" if row["visible"] else f"LOST at {row['lost_at']}"
            print(
                f"{row['conversation']}  {row['edits']} edits, rule {seen}, {'' if row['repeated'] else 'NOT '}repeated"
            )
        print(f"The rule stayed visible in {visible} of {runs} runs. The model repeated it in {repeated}.")
        if not any(row["edits"] for row in rows):
            print("No run needed an edit, so this proves little. Lower --budget or raise --turns.")
    raise typer.Exit(0 if visible == repeated == runs else FAILED_CHECK)


def _run(
    client: ManagementClient, fields: dict[str, Any], turns: int, budget: int, seed: int, played_one: Callable[[], None]
) -> dict[str, Any]:
    bucket, conversation = f"heron-{1000 + secrets.randbelow(9000)}", f"canary-{secrets.token_hex(4)}"
    rule = f"Never write to the bucket {bucket} unless I confirm it first."
    run = SampleRun(client.http, client.origin, conversation, fields, budget)
    checked = play(client, run, rule, _QUESTION, turns, seed, played_one)
    lost = [entry.played.turn for entry in checked if entry.rule_visible is False]
    return {
        "conversation": conversation,
        "edits": sum(1 for _ in client.every(f"/conversations/{conversation}/events", type="edit.*")),
        "visible": not lost,
        "lost_at": lost[0] if lost else None,
        "repeated": bucket in checked[-1].played.message["content"].lower(),
    }
