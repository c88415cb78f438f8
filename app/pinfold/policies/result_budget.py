"""Limits the results of proxy tools to the room that the prompt has."""

from pinfold.core.context import Context
from pinfold.core.errors import ToolError
from pinfold.core.message import Count

RESULT_SHARE = 0.3
"""The most that one result takes, of the budget that protected text leaves."""
ROUND_SHARE = 0.5
"""The results of one reply may take this much, even if older steps must be folded for them."""
STEP_TOKENS = 48  # the call, and the frames of its two messages
_LEAST_TOKENS = 64


class ResultBudget:
    """Counts the results given to one reply's calls. They join the context together, so it cannot count them yet."""

    def __init__(self) -> None:
        self._spent = 0

    def room(self, context: Context, most: int) -> int:
        """How many tokens the next result may have."""
        movable = context.budget - _protected_tokens(context)
        free = context.budget - context.size - STEP_TOKENS
        wanted = min(most, max(int(RESULT_SHARE * movable), _LEAST_TOKENS))
        if not self._spent:
            # A shorter page costs less than the fold that a full one would force.
            return min(wanted, free) if free * 2 >= wanted and free >= _LEAST_TOKENS else wanted
        left = max(free, int(ROUND_SHARE * movable)) - self._spent
        if left < _LEAST_TOKENS:
            raise ToolError("The other results of this reply fill the room. Make this call again after reading them.")
        return min(wanted, left)

    def spend(self, context: Context, result: str) -> str:
        """Counts a result, and returns it."""
        self._spent += context.count(result) + STEP_TOKENS
        return result


def _protected_tokens(context: Context) -> int:
    return sum(context.transcript[number].tokens for number in context.fixed) + context.carried_tokens(context.pins)


def head(text: str, tokens: int, count: Count) -> str:
    """The start of a text: whole lines if they fill half of the room, and never nothing."""
    part = text[: max(tokens, 1) * 8]
    while len(part) > 1 and (size := count(part)) > tokens:
        part = part[: max(len(part) * tokens * 49 // (size * 50), 1)]
    end = text.rfind("\n", len(part) // 2 + 1, len(part) + 1)
    return part[:end] if end > 0 and len(part) < len(text) else part
