"""Plays a recorded conversation through a way of fitting it, with no backend, and scores the prompts.

The recorded next reply shows what the agent needed. This measures what a model could see, not whether it would succeed.
"""

import os
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Protocol

from pinfold.compiler.edits import apply
from pinfold.compiler.last_resort import force_fit
from pinfold.compiler.plan import plan
from pinfold.compiler.ranking.strategy import DEFAULT, Strategy
from pinfold.compiler.ranking.weights import Learned, load_weights
from pinfold.compiler.render import render
from pinfold.core.context import Context
from pinfold.core.edit import Edit, Fold
from pinfold.core.message import Message
from pinfold.core.profile import Profile
from pinfold.core.view import Item
from pinfold.lab.offline.recordings import Recording, Reference
from pinfold.protect.find_pins import add_pins, find_pins, over_cap
from pinfold.wire.chat.request import Parser

WINDOW = 32_768
"""Where none is given."""


class Method(Protocol):
    """A way of fitting one conversation. It is called with ever longer histories, and may keep state."""

    def __call__(self, history: Sequence[Message], budget: int) -> Sequence[Message]: ...


@dataclass
class Compiler:
    """The gateway's own steps between parsing and sending. A shallow copy forks it."""

    parser: Parser
    profile: Profile
    strategy: Strategy = DEFAULT
    ceiling: int | None = None
    context: Context | None = None
    edits: Sequence[Edit] = ()
    """Those of the newest turn."""

    @property
    def folded(self) -> bool:
        return any(isinstance(edit, Fold) for edit in self.edits)

    def __call__(self, history: Sequence[Message], budget: int) -> Sequence[Message]:
        if self.profile.mode != "apply":
            return history
        context = self._extended(history, min(budget, budget if self.ceiling is None else self.ceiling))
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
    unfit: int = 0
    """Turns whose prompt a backend would refuse as too long."""
    pressed: int = 0
    """Turns whose history is over the window. Only these count below."""
    blind: int = 0
    names: int = 0
    lost_names: int = 0
    lines: int = 0
    lost_lines: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def weighted_prefill(self) -> float:
        """The prefill ratio times the turns, so that in a sum one giant message cannot decide it."""
        return self.turns * self.prefill / self.floor if self.floor else 0

    def figures(self) -> dict[str, float | None]:
        def ratio(part: int, whole: int, scale: int = 100) -> float | None:
            return round(scale * part / whole, 2) if whole else None

        return {
            "turns": self.turns,
            "over_window_turns": self.pressed,
            "unfit_turns": self.unfit,
            "tokens_sent": self.sent,
            "sent": ratio(self.sent, self.received),
            "prefill_tokens": self.prefill,
            "prefill": ratio(self.prefill, self.floor, 1),
            "blind_turns": ratio(self.blind, self.pressed),
            "names_lost": ratio(self.lost_names, self.names),
            "lines_lost": ratio(self.lost_lines, self.lines),
        }


def summary(tallies: Sequence[Tally]) -> dict[str, float | None]:
    """Over conversations."""
    total = sum(tallies, Tally())
    weighted = sum(tally.weighted_prefill for tally in tallies)
    return total.figures() | {"prefill": round(weighted / total.turns, 2) if total.turns else None}


def cached(previous: Sequence[Message], prompt: Sequence[Message]) -> int:
    """Tokens of a prompt that a prefix cache holding the previous one would serve."""
    total = 0
    for old, new in zip(previous, prompt, strict=False):
        if old.raw != new.raw:
            shared = len(os.path.commonprefix([old.body, new.body]))  # noqa: RUF071 (these are not paths)
            return total + (old.role == new.role) * new.tokens * shared // (len(new.body) + 1)
        total += new.tokens
    return total


@dataclass
class Replay:
    """A conversation part of the way through. `limit` is the window, less the room for a reply."""

    recording: Recording
    method: Method
    limit: int
    done: int = 0
    """How many turns."""
    prompt: Sequence[Message] = ()
    lost: Sequence[Reference] = ()
    """What the newest reply used, and its prompt lacked."""
    tally: Tally = Tally()

    @property
    def finished(self) -> bool:
        return self.done == len(self.recording.turns)

    def fork(self) -> "Replay":
        return replace(self, method=copy(self.method))

    def step(self) -> None:
        recording, turn = self.recording, self.recording.turns[self.done]
        prompt = self.method(recording.messages[:turn], self.limit - recording.frame_tokens)
        received, sent = recording.sizes[turn], recording.frame_tokens + sum(message.tokens for message in prompt)
        known = recording.sizes[recording.turns[self.done - 1]] if self.done else 0
        served = recording.frame_tokens + cached(self.prompt, prompt) if self.done else 0
        self.tally += Tally(1, received, sent, sent - served, received - known, unfit=sent > self.limit)
        self.lost = ()
        if received > self.limit:
            used = recording.references[turn]
            seen = "\n".join([recording.frame, *(message.body for message in prompt)]) if used else ""
            self.lost = [reference for reference in used if reference.text not in seen]
            self.tally += _losses(used, self.lost)
        self.prompt, self.done = prompt, self.done + 1


def _losses(used: Sequence[Reference], lost: Sequence[Reference]) -> Tally:
    names, lost_names = (sum(reference.is_name for reference in each) for each in (used, lost))
    lines, lost_lines = len(used) - names, len(lost) - lost_names
    return Tally(pressed=1, blind=bool(lost), names=names, lost_names=lost_names, lines=lines, lost_lines=lost_lines)


def replay(recording: Recording, method: Method, limit: int, stepped: Callable[[], object] = bool) -> Tally:
    playing = Replay(recording, method, limit)
    while not playing.finished:
        playing.step()
        stepped()
    return playing.tally


def method_for(name: str, profile: Profile, parser: Parser) -> Callable[[Recording], Method]:
    """Raises ValueError for a profile in which a model edits the prompt, since no model runs here."""
    if profile.policy not in ("default", "learned") or profile.summarize or profile.extract_rules:
        raise ValueError(f"Profile {name!r} needs a model, so it cannot be replayed. Compare it with --tasks.")
    strategy = Learned(load_weights(profile.weights)) if profile.policy == "learned" else DEFAULT

    def make(recording: Recording) -> Method:
        ceiling = profile.budget - recording.frame_tokens if profile.budget else None
        return Compiler(parser, profile, strategy, ceiling)

    return make


def prompt_limit(window: int, profile: Profile, max_tokens: int | None) -> int:
    """As the gateway sets it."""
    return window - min(max_tokens or window, profile.reply_tokens, window // 4)
