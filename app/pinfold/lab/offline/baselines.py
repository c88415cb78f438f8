"""The usual ways to fit a history to a window, which `pinfold eval` compares profiles with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from pinfold.core.json import dump, load
from pinfold.core.message import SYSTEM_ROLES, Message
from pinfold.wire.chat.request import Parser

UNMASKED_STEPS = 10
_SHORTEST_CLIP = 64  # characters


class Method(Protocol):
    """A way of fitting one conversation. It is called with ever longer histories, and may keep state."""

    def __call__(self, history: Sequence[Message], budget: int) -> Sequence[Message]: ...


def _rewritten(parser: Parser, message: Message, text: str) -> Message:
    return parser.message(dump(load(message.raw) | {"content": text}))


def _size(messages: Sequence[Message]) -> int:
    return sum(message.tokens for message in messages)


@dataclass
class Dropping:
    """Keeps the opening and the newest steps. On overflow, old steps go until `refill` of the room is in use."""

    parser: Parser
    refill: float
    start: int = 0

    def __call__(self, history: Sequence[Message], budget: int) -> Sequence[Message]:
        opening = next((number + 1 for number, message in enumerate(history) if message.role == "user"), 0)
        self.start = max(self.start, opening)
        if self.start == opening and _size(history) <= budget:
            return history
        # Cut to the same length on every turn, about a quarter of the budget, so that the prefix cache holds.
        head = [self._clip(message, budget) for message in history[:opening]]
        rest = [self._clip(message, budget) for message in history[self.start :]]
        room, size, dropped = budget - _size(head), _size(rest), 0
        if size > room:
            for index, message in enumerate(rest):
                if message.role != "tool":
                    dropped = index
                    if size <= room * self.refill:
                        break
                size -= message.tokens
        self.start += dropped
        return self._clipped([*head, *rest[dropped:]], budget)

    def _clipped(self, messages: list[Message], budget: int) -> list[Message]:
        """Cuts the middle out of long messages, ever harder, until all fit."""
        longest, fitted = budget, messages
        while _size(fitted) > budget and longest >= _SHORTEST_CLIP:
            fitted = [self._clip(message, longest) for message in messages]
            longest = longest * 3 // 4
        return fitted

    def _clip(self, message: Message, longest: int) -> Message:
        if len(message.text) <= longest or message.role in SYSTEM_ROLES:
            return message
        return _rewritten(
            self.parser, message, f"{message.text[: longest // 2]}\n[cut]\n{message.text[-longest // 2 :]}"
        )


@dataclass
class Masking:
    """Observation masking (arXiv 2508.21433): older results become a placeholder, then old steps go if need be."""

    parser: Parser

    def __call__(self, history: Sequence[Message], budget: int) -> Sequence[Message]:
        replies = [number for number, message in enumerate(history) if message.role == "assistant"]
        observed = "tool" if any(message.role == "tool" for message in history) else "user"
        masked = list(history)
        for number in range(replies[0], replies[-UNMASKED_STEPS]) if len(replies) >= UNMASKED_STEPS else ():
            if history[number].role == observed:
                stub = {"role": observed, "content": "[output omitted]"}
                call = {"tool_call_id": history[number].call_id} if observed == "tool" else {}
                masked[number] = self.parser.message(dump(stub | call))
        return Dropping(self.parser, 1)(masked, budget)


BASELINES: dict[str, Callable[[Parser], Method]] = {
    "sliding": lambda parser: Dropping(parser, 1),
    "halving": lambda parser: Dropping(parser, 0.5),
    "masking": Masking,
}
"""Each makes a fresh method, for one conversation."""
