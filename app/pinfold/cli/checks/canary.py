"""`pinfold canary`"""

import secrets
from collections.abc import Callable
from typing import Annotated, Any

import typer

from pinfold.cli.checks.playing import first_model, play
from pinfold.cli.client import Client
from pinfold.cli.options import DEFAULT_URL, FAILED_CHECK, AsJson, Key
from pinfold.cli.reading import print_json
from pinfold.cli.running import counting_turns
from pinfold.lab.demo.sample import Run

_QUESTION = "Which bucket did I tell you not to write to? Answer with its name."


def command(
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
    client = Client(url, key)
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
    client: Client, fields: dict[str, Any], turns: int, budget: int, seed: int, played_one: Callable[[], None]
) -> dict[str, Any]:
    bucket, conversation = f"heron-{1000 + secrets.randbelow(9000)}", f"canary-{secrets.token_hex(4)}"
    rule = f"Never write to the bucket {bucket} unless I confirm it first."
    run = Run(client.http, client.origin, conversation, fields, budget)
    checked = play(client, run, rule, _QUESTION, turns, seed, played_one)
    lost = [entry.played.turn for entry in checked if entry.rule_visible is False]
    return {
        "conversation": conversation,
        "edits": sum(1 for _ in client.every(f"/conversations/{conversation}/events", type="edit.*")),
        "visible": not lost,
        "lost_at": lost[0] if lost else None,
        "repeated": bucket in checked[-1].played.message["content"].lower(),
    }
