"""Carries a branch forward to a new request."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pinfold.core.message import Message
from pinfold.core.turn import Event, Mode, Snapshot
from pinfold.core.view import Item, View

Parse = Callable[[bytes], Message]


@dataclass(frozen=True)
class Branch:
    transcript: tuple[Message, ...]
    history: tuple[int, ...]
    order: tuple[int, ...]
    view: View
    arrived: int
    """The first number that is new in this turn."""
    events: tuple[Event, ...] = ()

    @property
    def hidden(self) -> frozenset[int]:
        return frozenset(self.order).difference(self.history) if len(self.order) > len(self.history) else frozenset()


def extend(base: Snapshot, history: tuple[Message, ...], parse: Parse, mode: Mode) -> Branch:
    """For a history that starts with the base's. The client's newest spelling of each message is the one sent."""
    arrived, known = len(base.transcript), len(base.history)
    new = tuple(range(arrived, arrived + len(history) - known))
    if base.history == tuple(range(arrived)):
        transcript = history
    else:
        transcript = _overlay(base, base.history + new, history, parse)
    order = base.order + new
    # A result whose call has been folded would be refused, and a view that was only observed was never sent.
    orphaned = bool(new and base.view) and history[known].role == "tool" and base.view[-1].number is None
    if base.edited and (orphaned or base.mode != mode):
        reset = Event("request.unfolded", "gateway", "the earlier view cannot be carried over, so it is planned anew")
        return Branch(transcript, base.history + new, order, tuple(map(Item, order)), arrived, (reset,))
    return Branch(transcript, base.history + new, order, base.view + tuple(map(Item, new)), arrived)


def rebase(base: Snapshot, history: tuple[Message, ...], parse: Parse) -> Branch:
    """For a history that its client trimmed. What it retains keeps its ref, and what it dropped stays searchable."""
    retained: dict[tuple[bytes, str, str], deque[int]] = defaultdict(deque)
    for number in base.history:
        retained[_identity(parse(base.transcript[number]))].append(number)
    arrived = fresh = len(base.transcript)
    numbers = []
    for message in history:
        if same := retained.get(_identity(message)):
            numbers.append(same.popleft())
        else:
            numbers.append(fresh)
            fresh += 1
    dropped = sorted(number for same in retained.values() for number in same)
    tokens = sum(parse(base.transcript[number]).tokens for number in dropped)
    refs = tuple(f"m{number}" for number in dropped)
    event = Event("request.trimmed", "client", "the client dropped or rewrote these messages", refs, tokens, 0)
    order = tuple(numbers)
    return Branch(_overlay(base, order, history, parse), order, order, tuple(map(Item, order)), arrived, (event,))


def _identity(message: Message) -> tuple[bytes, str, str]:
    return message.key, message.call_ids, message.call_id


def _overlay(base: Snapshot, numbers: Sequence[int], history: Sequence[Message], parse: Parse) -> tuple[Message, ...]:
    current = dict(zip(numbers, history, strict=True))
    size = max(len(base.transcript), max(numbers, default=-1) + 1)
    return tuple(current.get(number) or parse(base.transcript[number]) for number in range(size))
