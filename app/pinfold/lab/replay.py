"""Plays a recorded conversation through a way of fitting it, with no backend, and scores the prompts.

The recorded next reply shows what the agent needed. This measures what a model could see, not whether it would succeed.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Protocol

from pinfold.compiler.edits import apply
from pinfold.compiler.facts import content
from pinfold.compiler.fit import force_fit
from pinfold.compiler.names import names
from pinfold.compiler.plan import plan
from pinfold.compiler.render import render
from pinfold.compiler.strategy import DEFAULT, Strategy
from pinfold.core.context import Context
from pinfold.core.edit import Edit
from pinfold.core.message import Message
from pinfold.core.profile import Profile
from pinfold.core.view import Item
from pinfold.protect.sources import add_pins, find_pins, over_cap
from pinfold.wire.chat import Parser

LINE_CHARACTERS = 30  # a shorter line could be guessed


class Reference(NamedTuple):
    """A name or a line that a reply uses, and that stands earlier in the conversation."""

    text: str
    is_name: bool


@dataclass(frozen=True, eq=False)
class Recording:
    name: str
    messages: Sequence[Message]
    """Without the leading system messages."""
    frame: str = ""
    """The system text and the tools, which are always sent."""
    frame_tokens: int = 0

    @cached_property
    def turns(self) -> list[int]:
        """The numbers of the replies."""
        roles = [message.role for message in self.messages]
        return [n for n in range(1, len(roles)) if roles[n] == "assistant" and roles[n - 1] != "assistant"]

    @cached_property
    def sizes(self) -> list[int]:
        """The size of the request that holds the first n messages."""
        return list(accumulate((message.tokens for message in self.messages), initial=self.frame_tokens))

    @cached_property
    def references(self) -> dict[int, list[Reference]]:
        known: set[str] = set()
        found = {}
        for number, message in enumerate(self.messages):
            if message.role == "assistant":
                action = "\n".join([message.text, *(call.readable() for call in message.calls)])
                used = [Reference(name, True) for name in names(action)]
                used += [Reference(line, False) for line in _lines(action)]
                found[number] = [reference for reference in used if reference.text in known]
            known.update(names(message.body), _lines(message.body))
        return found


def _lines(text: str) -> list[str]:
    return list(dict.fromkeys(line for line in map(content, text.split("\n")) if len(line) >= LINE_CHARACTERS))


class Method(Protocol):
    """A way of fitting one conversation. It is called with ever longer histories, and may keep state."""

    def __call__(self, history: Sequence[Message], budget: int) -> Sequence[Message]: ...


@dataclass
class Compiler:
    """The gateway's own steps between parsing and sending. A shallow copy forks it."""

    parser: Parser
    profile: Profile
    strategy: Strategy = DEFAULT
    context: Context | None = None
    edits: Sequence[Edit] = ()
    """Those of the newest turn."""

    def __call__(self, history: Sequence[Message], budget: int) -> Sequence[Message]:
        context = self._extended(history, budget)
        self.edits = []
        for propose in (lambda view: plan(view, self.profile, strategy=self.strategy), force_fit):
            for edit in propose(context):
                context = apply(context, edit)
                self.edits.append(edit)
        self.context = context
        return [self.parser.message(raw) for raw in render([], context)]

    def _extended(self, history: Sequence[Message], budget: int) -> Context:
        before = self.context or Context((), (), budget, self.parser.count)
        new = range(len(before.transcript), len(history))
        pins = before.pins
        for number in new:
            pins = add_pins(pins, find_pins(number, history[number], pins, self.profile, str))
        demoted = over_cap(pins, self.profile, budget, before.count) if pins != before.pins else []
        pins = tuple(pin for pin in pins if pin not in demoted)
        view = (*before.view, *map(Item, new))
        return replace(before, transcript=history, view=view, budget=budget, pins=pins, arrived=new.start)


@dataclass(frozen=True)
class Tally:
    turns: int = 0
    received: int = 0
    sent: int = 0
    prefill: int = 0
    """Tokens that miss the prefix cache."""
    floor: int = 0
    """The same, had the history never been edited."""
    pressed: int = 0
    """Turns whose history is over the window. Only these count below."""
    blind: int = 0
    names: int = 0
    lost_names: int = 0
    lines: int = 0
    lost_lines: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


def cached(previous: Sequence[Message], prompt: Sequence[Message]) -> int:
    """Tokens of a prompt that a prefix cache holding the previous one would serve."""
    total = 0
    for old, new in zip(previous, prompt, strict=False):
        if old.raw != new.raw:
            shared = len(os.path.commonprefix([old.body, new.body])) * (old.role == new.role)
            return total + new.tokens * shared // (len(new.body) + 1)
        total += new.tokens
    return total


def score(
    recording: Recording, turn: int, last: int, previous: Sequence[Message], prompt: Sequence[Message], limit: int
) -> Tally:
    """`last` is the turn before, or 0 at the first."""
    received, size = recording.sizes[turn], sum(message.tokens for message in prompt)
    opening = recording.frame_tokens * (not last)
    tally = Tally(
        1,
        received,
        recording.frame_tokens + size,
        opening + size - cached(previous, prompt),
        opening + received - recording.sizes[last],
    )
    if received <= limit:
        return tally
    seen = "\n".join([recording.frame, *(message.body for message in prompt)])
    used = recording.references[turn]
    lost = [reference for reference in used if reference.text not in seen]
    named, lost_names = sum(r.is_name for r in used), sum(r.is_name for r in lost)
    return replace(
        tally,
        pressed=1,
        blind=int(bool(lost)),
        names=named,
        lost_names=lost_names,
        lines=len(used) - named,
        lost_lines=len(lost) - lost_names,
    )


def replay(recording: Recording, method: Method, limit: int) -> Iterator[Tally]:
    """One tally for each turn. `limit` is the most that a prompt may be: the window, less room for the reply."""
    previous: Sequence[Message] = ()
    last = 0
    for turn in recording.turns:
        prompt = method(recording.messages[:turn], limit - recording.frame_tokens)
        yield score(recording, turn, last, previous, prompt, limit)
        previous, last = prompt, turn
