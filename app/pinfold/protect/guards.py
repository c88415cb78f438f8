"""Guards: pins that bind the model's tool calls."""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from pinfold.core.caches import erasable
from pinfold.core.message import Call
from pinfold.core.pin import Guard, Pin
from pinfold.protect.call_names import LONGEST_NAME, meanings

if TYPE_CHECKING:
    from jsonschema.protocols import Validator


class Violation(NamedTuple):
    pin: Pin
    cause: str
    """For the model. It may quote the call's arguments."""


@lru_cache(maxsize=256)
def _validator(allow: str) -> "Validator":
    from jsonschema import Draft202012Validator  # slow to import, and most gateways have no guard
    from jsonschema.validators import validator_for
    from referencing import Registry

    schema = json.loads(allow)
    # An empty registry, because by default a `$ref` to a URL is fetched.
    return validator_for(schema, Draft202012Validator)(schema, registry=Registry())


erasable(_validator.cache_clear)


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on which of two equal keys wins, so the client might run what the guard did not see."""
    if len(dict(pairs)) != len(pairs):
        raise ValueError("a repeated key")
    return dict(pairs)


def _no_constant(name: str) -> None:
    raise ValueError(name)  # NaN is below no ceiling and above none


def _cause(guard: Guard, call: Call) -> str | None:
    if guard.allow == "false":
        return "this tool may not be used"
    try:
        arguments = json.loads(call.arguments or "{}", object_pairs_hook=_no_repeats, parse_constant=_no_constant)
    except (ValueError, RecursionError):
        return "its arguments are not valid JSON"
    if not isinstance(arguments, dict):
        return "its arguments are not a JSON object"
    try:
        error = next(iter(_validator(guard.allow).iter_errors(arguments)), None)
    except Exception:  # a schema that cannot be evaluated allows nothing
        return "the guard's schema could not be evaluated"
    return f"at {error.json_path}, {error.message[:300]}" if error else None


def violation(call: Call, pins: Sequence[Pin]) -> Violation | None:
    """The first guard that the call breaks, under any meaning of its name."""
    names = meanings(call.name) if 0 < len(call.name) <= LONGEST_NAME else None
    for pin in pins:
        if not pin.guard:
            continue
        if names is None:
            return Violation(pin, "its name is missing or too long, so it cannot be checked")
        if any(fnmatchcase(name, pin.guard.tool.lower()) for name in names) and (cause := _cause(pin.guard, call)):
            return Violation(pin, cause)
    return None
