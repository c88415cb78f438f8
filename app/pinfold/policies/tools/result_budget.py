"""How long a tool's result may be."""

from weakref import WeakKeyDictionary

from pinfold.core.context import Context
from pinfold.core.message import Count
from pinfold.policies.base import ToolError
from pinfold.policies.context import PolicyContext

RESULT_SHARE = 0.3
ROUND_SHARE = 0.5
"""The results of one reply may take this much, even if older steps must be folded for them."""
STEP_TOKENS = 48  # the call, and the frames of its two messages
_LEAST = 64

# The results of a reply join the context together, so until then only this knows of the earlier ones.
_promised: WeakKeyDictionary[PolicyContext, tuple[int, int]] = WeakKeyDictionary()


def promised(work: PolicyContext) -> int:
    """Tokens given to earlier calls of the same reply."""
    round, tokens = _promised.get(work, (0, 0))
    return tokens if round == work.round else 0


def spend(work: PolicyContext, result: str) -> str:
    _promised[work] = work.round, promised(work) + work.context.count(result) + STEP_TOKENS
    return result


def room(work: PolicyContext, most: int) -> int:
    context, taken = work.context, promised(work)
    movable = context.budget - _protected(context)
    free = context.budget - context.size - STEP_TOKENS
    wanted = min(most, max(int(RESULT_SHARE * movable), _LEAST))
    if not taken:
        # A shorter page costs less than the fold that a full one would force.
        return min(wanted, free) if free * 2 >= wanted and free >= _LEAST else wanted
    left = max(free, int(ROUND_SHARE * movable)) - taken
    if left < _LEAST:
        raise ToolError("The other results of this reply fill the room. Make this call again after reading them.")
    return min(wanted, left)


def _protected(context: Context) -> int:
    return sum(context.transcript[number].tokens for number in context.fixed) + context.carried_tokens(context.pins)


def head(text: str, tokens: int, count: Count) -> str:
    """The start of a text: whole lines if they fill half of the room, and never nothing."""
    part = text[: max(tokens, 1) * 8]
    while len(part) > 1 and (size := count(part)) > tokens:
        part = part[: max(len(part) * tokens * 49 // (size * 50), 1)]
    end = text.rfind("\n", len(part) // 2 + 1, len(part) + 1)
    return part[:end] if end > 0 and len(part) < len(text) else part
