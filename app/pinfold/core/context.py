"""What a policy plans from: the branch, its budget, and what a search of it found."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from typing import NamedTuple

from pinfold.core.message import SYSTEM_ROLES, Count, Message, Ref, quote
from pinfold.core.pin import Pin
from pinfold.core.user_text import is_nudge, is_observation
from pinfold.core.view import Item, View

# ----------------------------------------------------------------------------------------------------------------------
# What a search of the branch found for the newest request or step. Planning decides how much of it is shown.


class FoundPassage(NamedTuple):
    """A message, or a part of one."""

    ref: Ref
    text: str
    offset: int = 0
    """How far into its first line the text starts. One line can be longer than any prompt."""
    key: str = ""
    """The exact key that it was found by, as it is written there."""
    newest: "FoundPassage | None" = None
    """For an older mention of a key, a newer one. A stale value is never recalled without it."""
    is_current: bool = False
    """It is a row of data, and nothing has mentioned its key since. Prose can be overruled without naming the key."""
    corrections: "tuple[FoundPassage, ...]" = ()
    """Later sentences that may change or withdraw what it says. It is never recalled without them."""


class Evidence(NamedTuple):
    passages: tuple[FoundPassage, ...] = ()
    """Best first. Some may be in the prompt already."""
    tokens: int = 0
    """The most room that they are worth."""
    pointer: str = ""
    """What points at them: "request", "step" or "search"."""
    dated: tuple[int, ...] = ()
    """The messages that give their own date, by which a passage's date is told."""


NO_EVIDENCE = Evidence()


# ----------------------------------------------------------------------------------------------------------------------
# What a policy plans from.

PINNED = "(pinned)"
SEARCH_MARK = "PINFOLD_SEARCH:"
"""Opens the line with which a model that has no tools searches. It has no bracket, so it can stand in a marker."""
_OPENING_MESSAGES = 3
PIN_TOKENS = 6  # a carried pin's label
CARRIED_TOKENS = 50  # the heading above carried pins


@dataclass(frozen=True, eq=False)
class Context:
    """What a prompt is compiled from. Sizes are in the units of `count`, to which `budget` is already scaled."""

    transcript: Sequence[Message]
    """Every message of the branch, by number. The leading system messages are not part of it."""
    view: View
    budget: int
    """The most that `size` may be."""
    count: Count
    pins: tuple[Pin, ...] = ()
    """The marked and detected pins, in order."""
    arrived: int = 0
    """Messages from this number on have not been sent upstream yet, so editing them costs no cache."""
    held: frozenset[int] = frozenset()
    """Results of proxy tools that the model is working with. Only the last resort may shrink them."""
    readable: bool = False
    """Whether the model has `searchContext` and `readChunk`."""
    hidden: frozenset[int] = frozenset()
    """The messages of hidden rounds, which the client has never seen."""
    order: Sequence[int] = ()
    """The messages that the view stands for, in their true order. It differs from their numbers' after a trim."""
    evidence: Evidence = NO_EVIDENCE
    """What the newest request or step points at, found before planning."""
    may_ask: bool = False
    """Whether a model without those tools can search by replying with a marked line."""
    sought: tuple[str, ...] = ()
    """What the model has searched for in that way during this turn, in order."""

    @property
    def way_back(self) -> str:
        """For a fold's heading: how the model can get at the originals. Empty if it cannot."""
        if self.readable:
            return "searchContext and readChunk reach the originals"
        if self.may_ask:
            return (
                f"For an earlier detail that is not shown, reply with only the line `{SEARCH_MARK} words; other words`."
                " The user will not see it, and you will get the original lines that match"
            )
        return ""

    def rank(self, number: int) -> int:
        return self._ranks.get(number, number)

    @cached_property
    def _ranks(self) -> dict[int, int]:
        """The ranks that differ from their message's number, as few do."""
        return {number: rank for rank, number in enumerate(self.order) if rank != number}

    def tokens(self, item: Item) -> int:
        return item.tokens or self.transcript[item.number or 0].tokens

    def text(self, number: int) -> str:
        """A message's optional text: what an optimiser may work on. Its lines keep their numbers."""
        return self._optional(number, self.transcript[number].text)

    def body(self, number: int) -> str:
        """A message's text as a policy sees it, with its calls and reasoning after it."""
        return self._optional(number, self.transcript[number].body)

    def is_own(self, number: int) -> bool:
        """Whether the gateway wrote this message, as the result of a hidden call, so that its markers are real."""
        return number in self.hidden and self.transcript[number].role == "tool"

    def imitates(self, number: int) -> bool:
        message = self.transcript[number]
        return message.imitates and message.role not in SYSTEM_ROLES and not self.is_own(number)

    def _optional(self, number: int, text: str) -> str:
        text = text if self.is_own(number) else quote(text)
        if self.transcript[number].role == "user" or number in self.fixed:
            # Every pin, since a duplicate counts once but may stand in several messages.
            for pin in sorted(self.pins, key=lambda pin: -len(pin.text)):
                if pin.number == number or len(pin.text) > 2 * len(PINNED):
                    text = text.replace(pin.text, PINNED + "\n" * pin.text.count("\n"))
        return text

    @cached_property
    def size(self) -> int:
        """The view, and the pins that the renderer must carry because their message is not whole."""
        transcript = self.transcript  # `tokens`, written out: this runs over the whole view on every turn
        size = sum([item.tokens or transcript[item.number or 0].tokens for item in self.view])
        if self.pins:
            whole = {item.number for item in self.view if item.text is None}
            size += self.carried_tokens([pin for pin in self.pins if pin.number not in whole])
        return size

    def budgeted(self, budget: int, readable: bool) -> "Context":
        """A copy with another budget. It keeps the cached properties, which depend on neither argument."""
        other = copy(self)
        other.__dict__.update(budget=budget, readable=readable)
        return other

    @property
    def is_pressed(self) -> bool:
        """Whether planning may have real work to do: the view is filling up, or something has left it."""
        return self.size * 2 > self.budget or len(self.view) < len(self.transcript)

    def carried_tokens(self, pins: Sequence[Pin]) -> int:
        return sum(self.count(pin.text) + PIN_TOKENS for pin in pins) + CARRIED_TOKENS * bool(pins)

    @cached_property
    def steps(self) -> list[View]:
        """The view in the units that are never split: a message with its tool results, or a block."""
        steps, start = [], 0
        for at, item in enumerate(self.view):
            if at and (self.view[start].number is None or self.role(item) != "tool"):
                steps.append(self.view[start:at])
                start = at
        return [*steps, self.view[start:]] if self.view else []

    def outside(self, numbers: Iterable[int]) -> list[Item]:
        """The items that stand for none of these messages."""
        taken = set(numbers)
        return [item for item in self.view if taken.isdisjoint(item.numbers)]

    def role(self, item: Item) -> str | None:
        return None if item.number is None else self.transcript[item.number].role

    @cached_property
    def fixed(self) -> frozenset[int]:
        """Messages that no edit may touch: later system messages, and pinned ones that cannot be carried as text."""
        pinned = {pin.number for pin in self.pins if not (pin.capped or pin.file)}
        shown = ((item.number, self.transcript[item.number]) for item in self.view if item.number is not None)
        return frozenset(
            number
            for number, message in shown
            if message.role in SYSTEM_ROLES or (number in pinned and (message.role != "user" or message.images))
        )

    @cached_property
    def must_stay(self) -> frozenset[int]:
        """The fixed messages, less the older copies of a system message that the client repeats."""
        newest: dict[tuple[str, str], int] = {}
        others = set()
        for number in sorted(self.fixed, key=self.rank):
            message = self.transcript[number]
            if message.role in SYSTEM_ROLES:
                newest[message.role, message.text] = number
            else:
                others.add(number)
        pinned = {pin.number for pin in self.pins if pin.number is not None} & self.fixed
        return frozenset({*newest.values(), *others, *pinned})

    @cached_property
    def task(self) -> int | None:
        """The opening user message."""
        return next((item.number for item in self.view if self.role(item) == "user"), None)

    @property
    def _typed_task(self) -> int | None:
        """The first message that a user typed. Codex sends its instruction files in a message before it."""
        opening = (item.numbers[0] for item in takewhile(lambda item: self.role(item) == "user", self.view))
        return next(
            (n for n in islice(opening, _OPENING_MESSAGES) if not is_observation(self.transcript[n].text)), None
        )

    @cached_property
    def request(self) -> int | None:
        """The newest message that a user typed, as opposed to an observation sent in the user role."""
        for item in reversed(self.view):
            message = None if item.number is None else self.transcript[item.number]
            if message and message.role == "user" and not is_observation(message.text):
                return item.number
        return self.task

    @cached_property
    def standing_requests(self) -> frozenset[int]:
        """The task, the newest request and, where that only says to go on, the request that is still at work."""
        found = {self.task, self.request, self._typed_task}
        if self.request is not None and is_nudge(self.transcript[self.request].text):
            users = (item.numbers[0] for item in reversed(self.view) if self.role(item) == "user")
            texts = ((number, self.transcript[number].text) for number in users)
            found.add(next((number for number, text in texts if not is_nudge(text) and not is_observation(text)), None))
        return frozenset(number for number in found if number is not None)

    @cached_property
    def unfoldable(self) -> frozenset[int]:
        """The standing requests and every step with a fixed message. A fold leaves them standing after it."""
        anchors = self.standing_requests | self.must_stay
        steps = (step for step in self.steps if any(item.number in anchors for item in step))
        return frozenset(item.number for step in steps for item in step if item.number is not None)
