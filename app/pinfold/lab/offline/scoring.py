"""Scores the prompts that were made for a recorded conversation.

The recorded next reply shows what the agent needed. This measures what a model could see, not whether it would succeed.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from pinfold.core.prices import USUAL_PRICE
from pinfold.lab.offline.recordings import Prompt, Recording
from pinfold.lab.offline.references import Reference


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
    blind_within: int = 0
    """Blind turns whose history would have fitted. Only a profile that edits before it must has any."""

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def weighted_prefill(self) -> float:
        """The prefill ratio times the turns, so that in a sum one giant message cannot decide it."""
        return self.turns * self.prefill / self.floor if self.floor else 0

    @property
    def cost(self) -> float | None:
        """The bill for the prompts over that of the unedited history, at the usual prices of hosted APIs."""
        unedited = _bill(self.received, self.floor)
        return round(_bill(self.sent, self.prefill) / unedited, 2) if unedited else None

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
            "cost": self.cost,
            "blind_turns": ratio(self.blind, self.pressed),
            "blind_of_all": ratio(self.blind + self.blind_within, self.turns),
            "names_lost": ratio(self.lost_names, self.names),
            "lines_lost": ratio(self.lost_lines, self.lines),
        }


def summary(tallies: Sequence[Tally]) -> dict[str, float | None]:
    """Over conversations."""
    total = sum(tallies, Tally())
    weighted = sum(tally.weighted_prefill for tally in tallies)
    prefill = round(weighted / total.turns, 2) if total.turns else None
    worst_cost = max((tally.cost for tally in tallies if tally.cost is not None), default=None)
    return total.figures() | {"prefill": prefill, "worst_cost": worst_cost}


def _bill(tokens: int, missed: int) -> float:
    return USUAL_PRICE.miss * missed + USUAL_PRICE.hit * (tokens - missed)


def _cached(previous: Prompt | None, prompt: Prompt) -> int:
    """Tokens of a prompt that a prefix cache holding the previous one would serve."""
    if previous is None:
        return 0
    if previous.frame != prompt.frame:
        return _shared(previous.frame, prompt.frame, prompt.frame_tokens)
    total = prompt.frame_tokens
    for old, new in zip(previous.messages, prompt.messages, strict=False):
        if old.raw != new.raw:
            return total + (_shared(old.body, new.body, new.tokens) if old.role == new.role else 0)
        total += new.tokens
    return total


def _shared(old: str, new: str, new_tokens: int) -> int:
    """An estimate of the tokens in the start that two texts share."""
    characters = len(os.path.commonprefix([old, new]))  # noqa: RUF071 (these are not paths)
    return new_tokens * characters // (len(new) + 1)


def score_turn(
    recording: Recording, done: int, previous: Prompt | None, prompt: Prompt, limit: int
) -> tuple[Tally, Sequence[Reference]]:
    """Scores the turn that follows `done` others. Also gives what its reply used and its prompt lacked."""
    turn = recording.turns[done]
    received, sent = recording.sizes[turn], prompt.tokens
    known = recording.sizes[recording.turns[done - 1]] if done else 0
    tally = Tally(1, received, sent, sent - _cached(previous, prompt), received - known, unfit=sent > limit)
    if received == sent <= limit:
        return tally, ()
    used = recording.references[turn]
    seen = "\n".join([prompt.frame, *(message.body for message in prompt.messages)]) if used else ""
    lost = [reference for reference in used if reference.text not in seen]
    if received <= limit:
        return tally + Tally(blind_within=bool(lost)), ()
    return tally + _losses(used, lost), lost


def score_loading_round(previous: Prompt | None, prompt: Prompt) -> Tally:
    """What a round costs in which the model only loads deferred tools."""
    return Tally(sent=prompt.tokens, prefill=prompt.tokens - _cached(previous, prompt))


def _losses(used: Sequence[Reference], lost: Sequence[Reference]) -> Tally:
    names, lost_names = (sum(reference.is_name for reference in each) for each in (used, lost))
    lines, lost_lines = len(used) - names, len(lost) - lost_names
    return Tally(pressed=1, blind=bool(lost), names=names, lost_names=lost_names, lines=lines, lost_lines=lost_lines)
