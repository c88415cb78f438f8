"""Guards: pins that bind the model's tool calls."""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from pinfold.core.message import Call
from pinfold.core.pin import Guard, Pin
from pinfold.protect.call_names import LONGEST_NAME, meanings


class Violation(NamedTuple):
    pin: Pin
    cause: str
    """For the model. It may quote the call's arguments."""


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
    from pinfold.protect.schemas import first_error  # slow to import, and most gateways have no such guard

    try:
        error = first_error(guard.allow, arguments)
    except TimeoutError:
        return "its arguments took too long to check; try shorter ones"
    except Exception:  # a schema that cannot be evaluated allows nothing
        return "the guard's schema could not be evaluated"
    return f"at {error.json_path}, {error.message[:300]}" if error else None


def may_be_slow(pins: Sequence[Pin]) -> bool:
    """Whether a check may take up to its time limit, and so belongs off the event loop."""
    return any(pin.guard and pin.guard.allow != "false" for pin in pins)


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
