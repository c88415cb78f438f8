"""Guards: pins that bind the model's tool calls.

A call is first read into its effects, and each guard is matched against those. What cannot be read breaks every guard
that it could break.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from pinfold.core.guard_schema import looks_at
from pinfold.core.message import Call
from pinfold.core.pin import Guard, Pin
from pinfold.protect.call_names import covers
from pinfold.protect.effects import Effects, ToolUse, effects_of
from pinfold.wire.chat.reply import Reply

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
