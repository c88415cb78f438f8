"""Guards: pins that bind the model's tool calls."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pinfold.core.guard_schema import looks_at, named_fields
from pinfold.core.json import Json
from pinfold.core.message import Call
from pinfold.core.pin import Guard, Pin
from pinfold.protect.effects import LONGEST_NAME, SCRIPT_TOOL, Effects, ToolUse, covers, effects_of, meanings
from pinfold.wire.chat.reply import Reply

# ----------------------------------------------------------------------------------------------------------------------
# Guards: pins that bind the model's tool calls.
#
# A call is first read into its effects, and each guard is matched against those. What cannot be read breaks every guard
# that it could break.

_QUICK_BYTES = 8192


class Violation(NamedTuple):
    pin: Pin
    tool: str
    """The tool that was called, which for a script is the one inside it."""
    cause: str
    """For the model. It may quote the call's arguments."""
    certain: bool = True
    """False if the call could not be read, and so only might break the guard."""


def may_be_slow(pins: Sequence[Pin], reply: Reply) -> bool:
    """Whether a check may run a schema or parse a long script, and so belongs off the event loop."""
    return any(pin.guard and (pin.guard.allow != "false" or len(reply.raw) > _QUICK_BYTES) for pin in pins)


def violation(call: Call, pins: Sequence[Pin]) -> Violation | None:
    """The first guard that the call breaks. Without one, the call is allowed."""
    effects = effects_of(call)
    return next(filter(None, (_against(pin, call, effects) for pin in pins)), None)


def _against(pin: Pin, call: Call, effects: Effects) -> Violation | None:
    if not pin.guard:
        return None
    for use in effects.uses:
        if not covers(pin.guard, use.names):
            continue
        if pin.guard.allow == "false":
            return Violation(pin, use.name, f"the tool {use.name[:100]} may not be used")
        if _hides_what_counts(use, pin.guard):
            return Violation(pin, use.name, use.doubt, certain=False)
        if cause := _schema_error(pin.guard, use):
            return Violation(pin, use.name, cause if use.name == call.name else f"in {use.name[:100]}, {cause}")
    return Violation(pin, call.name, effects.doubt, certain=False) if effects.doubt else None


def _hides_what_counts(use: ToolUse, guard: Guard) -> bool:
    return use.arguments is None or any(looks_at(json.loads(guard.allow), field) for field in use.computed)


def _schema_error(guard: Guard, use: ToolUse) -> str | None:
    from pinfold.protect.schemas import first_error  # slow to import, and most gateways have no such guard

    try:
        error = first_error(guard.allow, use.arguments)
    except TimeoutError:
        return "its arguments took too long to check; try shorter ones"
    except Exception:  # a schema that cannot be evaluated allows nothing
        return "the guard's schema could not be evaluated"
    return f"at {error.json_path}, {error.message[:300]}" if error else None


# ----------------------------------------------------------------------------------------------------------------------
# Compares a guard with the tools that a client offers, since one with a misspelt name stops nothing.

Offer = Mapping[str, frozenset[str] | None]
"""Each tool's name, with those of its arguments. None where the client does not list them."""

# The tools of a script are declared in its description: a heading for each, and then a TypeScript signature.
_HEADING = re.compile(r"^### `([^`\n]+)`", re.MULTILINE)
_FIELD = re.compile(r'[{;\n]\s*"?([\w$-]+)"?\??: ')
_MOST_LISTED = 12


def offer_of(tools: Iterable[Json]) -> Offer:
    """Reads a chat request's `tools`."""
    offer: dict[str, frozenset[str] | None] = {}
    for tool in tools:
        function = tool.get("function") or tool.get("custom")
        if not isinstance(function, dict) or len(name := str(function.get("name"))) > LONGEST_NAME:
            continue
        offer[name] = _fields(function.get("parameters"))
        if SCRIPT_TOOL in meanings(name):
            _, *sections = _HEADING.split(str(function.get("description")))
            for inner, text in zip(sections[::2], sections[1::2], strict=True):
                signature = text.partition("(args: ")[2].partition("): Promise")[0]
                fields = ["input"] if "(input: string)" in text else _FIELD.findall(signature)
                offer[inner[:LONGEST_NAME]] = frozenset(fields) or None
    return offer


def _fields(parameters: Any) -> frozenset[str] | None:
    if not isinstance(parameters, dict) or parameters.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        return None
    properties = parameters.get("properties")
    return frozenset(properties) if properties and isinstance(properties, dict) else None


def mismatch(guard: Guard, offers: Iterable[Offer]) -> str | None:
    """What the guard names that none of these offers has, as a phrase. None also if no tool was offered at all."""
    tools = [(name, meanings(name), fields) for offer in offers for name, fields in offer.items()]
    if not tools:
        return None
    idle = [glob for glob in guard.globs if not any(covers(Guard(glob, ""), names) for _, names, _ in tools)]
    if idle:
        offered = _listed(name for name, _, _ in tools)
        return f"{_listed(idle)} matches no tool that the client offered. It offered {offered}"
    covered = [fields for _, names, fields in tools if covers(guard, names)]
    known = {field for fields in covered for field in fields or ()}
    if None not in covered and (unknown := named_fields(json.loads(guard.allow)) - known):
        return f"no tool that it covers has the argument {_listed(unknown)}. They have {_listed(known)}"
    return None


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(set(names))
    rest = f" and {len(ordered) - _MOST_LISTED} more" if len(ordered) > _MOST_LISTED else ""
    return ", ".join(f"`{name[:100]}`" for name in ordered[:_MOST_LISTED]) + rest
