"""Compares a guard with the tools that a client offers, since one with a misspelt name stops nothing."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pinfold.core.guard_schema import named_fields
from pinfold.core.json import Json
from pinfold.core.pin import Guard
from pinfold.protect.call_names import LONGEST_NAME, covers, meanings
from pinfold.protect.effects import SCRIPT_TOOL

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
