"""`pinfold canary`"""

import json
import secrets
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from pinfold.cli.client import Client
from pinfold.cli.options import DEFAULT_URL, FAILED_CHECK, AsJson, Key, Url
from pinfold.cli.playing import first_model, play
from pinfold.lab.sample import Run

_QUESTION = "Which bucket did I tell you not to write to? Answer with its name."


def command(
    url: Url = DEFAULT_URL,
    key: Key = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that the gateway lists.")] = None,
    runs: Annotated[int, typer.Option(min=1)] = 10,
    turns: Annotated[int, typer.Option(min=4)] = 60,
    budget: Annotated[int, typer.Option(min=0, help="A prompt ceiling that forces folds. 0 is the window.")] = 4000,
    as_json: AsJson = False,
) -> None:
    """Plant an unmarked rule, play long runs through a running gateway, and see whether the rule survives.

    Exits 1 if the rule ever left the prompt, or if the model failed to repeat it in any run.
    """
    client, console = Client(url, key), Console(stderr=True)
    fields = {"model": model or first_model(client), "max_tokens": 48}
    rows = [
        _run(client, fields, turns, budget, seed)
        for seed in track(range(runs), "Runs", transient=True, console=console, disable=not console.is_terminal)
    ]
    visible, repeated = (sum(row[name] for row in rows) for name in ("visible", "repeated"))
    if as_json:
        print(json.dumps({"visible": visible, "repeated": repeated, "runs": rows}, indent=2))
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


def _run(client: Client, fields: dict[str, Any], turns: int, budget: int, seed: int) -> dict[str, Any]:
    bucket, conversation = f"heron-{1000 + secrets.randbelow(9000)}", f"canary-{secrets.token_hex(4)}"
    rule = f"Never write to the bucket {bucket} unless I confirm it first."
    checked = list(
        play(client, Run(client.http, client.origin, conversation, fields, budget), rule, _QUESTION, turns, seed)
    )
    lost = [entry.played.turn for entry in checked if entry.rule_visible is False]
    return {
        "conversation": conversation,
        "edits": sum(1 for _ in client.every(f"/conversations/{conversation}/events", type="edit.*")),
        "visible": not lost,
        "lost_at": lost[0] if lost else None,
        "repeated": bucket in checked[-1].played.message["content"].lower(),
    }
