"""Plays the sample run through a gateway and reads back from its log what the model saw."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx2

from pinfold.cli.client import Client, cause
from pinfold.cli.options import fail
from pinfold.lab.demo.sample import Played, Run


@dataclass(frozen=True)
class Checked:
    played: Played
    rule_visible: bool | None
    """None before the rule was stated."""


def play(
    client: Client, run: Run, rule: str, question: str, turns: int, seed: int, played_one: Callable[[], None]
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


def first_model(client: Client) -> str:
    models: list[Any] = client.request("GET", "/v1/models").json().get("data") or []
    if not models:
        fail("The backend lists no model. Name one with --model.")
    return str(models[0]["id"])
