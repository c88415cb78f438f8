"""What a tool call does, as far as its text shows. Guards match this, and never the call itself."""

import json
import re
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from msgspec import Struct

from pinfold.core.json import Json
from pinfold.core.message import Call
from pinfold.core.pin import Guard

# ----------------------------------------------------------------------------------------------------------------------
# The tools that a client might take a call's name to mean, and the guards that cover them.

LONGEST_NAME = 1100
"""No client API allows a longer one. Reading every part of a name takes time that grows with its square."""

# Clients put a namespace or a server before a tool's name: `crm__purge`, `functions.purge`, `crm:purge`, `crm/purge`.
_SEPARATOR = re.compile(r"(?<=__)|(?<=[.:/])")
# Models can leave a template's tokens or a counter after it, which clients cut off: `purge<|channel|>`, `purge:0`.
_TRAILER = re.compile(r":\d+$|[^\w.:/-]")
_WORD_BREAK = re.compile(r"[_.:/-]+|(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def meanings(name: str) -> set[str]:
    """The name in lower case and in snake case, alone and without each prefix or trailer that a client may remove."""
    whole = name.strip()
    bare = _TRAILER.split(whole.strip("\"'`"), maxsplit=1)[0]
    spellings = {whole, bare, bare.replace("-", "_")}
    starts = {(spelling, 0) for spelling in spellings}
    starts |= {(spelling, found.end()) for spelling in spellings for found in _SEPARATOR.finditer(spelling)}
    names = {spelling[start:] for spelling, start in starts}
    return {form for name in names for form in _forms(name)}


def covers(guard: Guard, names: set[str]) -> bool:
    """Whether the guard is for a tool with these `meanings`."""
    return any(fnmatchcase(name, form) for glob in guard.globs for form in _forms(glob) for name in names)


def _forms(name: str) -> set[str]:
    """`deleteMail`, `delete-mail` and `Delete_Mail` have a form in common. A glob's `[a-z]` is no pair of words."""
    return {name.lower()} if "[" in name else {name.lower(), _WORD_BREAK.sub("_", name).lower()}


# ----------------------------------------------------------------------------------------------------------------------
# What a tool call does, as far as its text shows. Guards match this, and never the call itself.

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
