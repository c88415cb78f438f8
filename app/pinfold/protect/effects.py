"""What a tool call does, as far as its text shows. Guards match this, and never the call itself."""

import json
from functools import cached_property
from typing import Any

from msgspec import Struct

from pinfold.core.json import Json
from pinfold.core.message import Call
from pinfold.protect.call_names import LONGEST_NAME, meanings

SCRIPT_TOOL = "exec"
_WRITE_PLAINLY = 'Write each call plainly, as `await tools.NAME({field: "value"})`, with its values spelt out'


class ToolUse(Struct, frozen=True, dict=True):
    """One use of a tool: the call itself, or one that its script makes."""

    name: str
    arguments: Json | None
    """None if they cannot be read."""
    doubt: str = ""
    """Why its arguments, or those in `computed`, cannot be read. For the model."""
    computed: frozenset[str] = frozenset()
    """The arguments that are there, but whose values are known only when a script runs."""

    @cached_property
    def names(self) -> set[str]:
        return meanings(self.name)


class Effects(Struct, frozen=True):
    uses: tuple[ToolUse, ...] = ()
    doubt: str = ""
    """Why the call might also do anything else. For the model."""


def effects_of(call: Call) -> Effects:
    if not 0 < len(call.name) <= LONGEST_NAME:
        return Effects(doubt="its name is missing or too long, so it cannot be checked")
    use = _direct_use(call)
    # A custom tool's text comes bare from a chat backend, and as `input` from the others.
    script = call.arguments if use.arguments is None else use.arguments.get("input")
    if SCRIPT_TOOL not in use.names or not isinstance(script, str):
        return Effects((use,))
    from pinfold.protect.scripts import Unreadable, calls_in  # most gateways never see a script

    try:
        calls = calls_in(script)
        if any(len(inner.name) > LONGEST_NAME for inner in calls):
            raise Unreadable("a tool's name is too long")
    except Unreadable as why:
        return Effects((use,), f"the script's calls cannot be read, since {why}. {_WRITE_PLAINLY}")
    uses = [use]
    for name, arguments, computed in calls:
        what = ", ".join(f"`{field[:100]}`" for field in sorted(computed)[:5]) or "the arguments"
        doubt = f"the script computes {what}, so the call cannot be checked. {_WRITE_PLAINLY}"
        uses.append(ToolUse(name, arguments, doubt if computed or arguments is None else "", computed))
    return Effects(tuple(uses))


def _direct_use(call: Call) -> ToolUse:
    try:
        arguments = json.loads(call.arguments or "{}", object_pairs_hook=_no_repeats, parse_constant=_no_constant)
    except (ValueError, RecursionError):
        return ToolUse(call.name, None, "its arguments are not valid JSON")
    if not isinstance(arguments, dict):
        return ToolUse(call.name, None, "its arguments are not a JSON object")
    return ToolUse(call.name, arguments)


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on which of two equal keys wins, so the client might run what the guard did not see."""
    if len(dict(pairs)) != len(pairs):
        raise ValueError("a repeated key")
    return dict(pairs)


def _no_constant(name: str) -> None:
    raise ValueError(name)  # NaN is below no ceiling and above none
