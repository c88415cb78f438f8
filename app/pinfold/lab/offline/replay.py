"""Replays a recorded conversation through a gateway or a baseline, and scores its prompts."""

import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

import httpx2

from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump, load
from pinfold.core.message import SYSTEM_ROLES, Message
from pinfold.core.prices import USUAL_PRICE
from pinfold.core.profile import Profile
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.request import TurnRequest
from pinfold.gateway.settings import Settings
from pinfold.lab.offline.recordings import Recording, Reference, ReplayedPrompt
from pinfold.policies.tools.deferred import LOADER
from pinfold.wire.chat.message import calls_of
from pinfold.wire.chat.request import Parser

# ----------------------------------------------------------------------------------------------------------------------
# The usual ways to fit a history to a window, which `pinfold eval` compares profiles with.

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


# ----------------------------------------------------------------------------------------------------------------------
# Scores the prompts that were made for a recorded conversation.
#
# The recorded next reply shows what the agent needed. This measures what a model could see, not whether it would
# succeed.


@dataclass(frozen=True)
class Tally:
    turns: int = 0
    received: int = 0
    sent: int = 0
    prefill: int = 0
    """Tokens that miss the prefix cache."""
    floor: int = 0
    """The tokens that would miss the cache, had the history never been edited."""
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


def _cached(previous: ReplayedPrompt | None, prompt: ReplayedPrompt) -> int:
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
    recording: Recording, done: int, previous: ReplayedPrompt | None, prompt: ReplayedPrompt, limit: int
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


def score_loading_round(previous: ReplayedPrompt | None, prompt: ReplayedPrompt) -> Tally:
    """What a round costs in which the model only loads deferred tools."""
    return Tally(sent=prompt.tokens, prefill=prompt.tokens - _cached(previous, prompt))


def _losses(used: Sequence[Reference], lost: Sequence[Reference]) -> Tally:
    names, lost_names = (sum(reference.is_name for reference in each) for each in (used, lost))
    lines, lost_lines = len(used) - names, len(lost) - lost_names
    return Tally(pressed=1, blind=bool(lost), names=names, lost_names=lost_names, lines=lines, lost_lines=lost_lines)


# ----------------------------------------------------------------------------------------------------------------------
# Makes the prompt for each turn of a recorded conversation, through a real gateway or through a baseline.

WINDOW = 32_768
"""Where none is given."""
_MODEL = "recorded"
_NO_RECORDED_REPLY = {"role": "assistant", "content": "Done."}


def prompt_limit(window: int, profile: Profile, max_tokens: int | None) -> int:
    """The window, less the room for a reply. Baselines fit to this, and a longer history counts as over the window."""
    return window - min(max_tokens or window, profile.reply_tokens, window // 4)


@dataclass(frozen=True)
class Replayer:
    """Replays recordings at one window, by any of the settings' profiles or the baselines."""

    settings: Settings
    parser: Parser
    """Its count stands in for the served model's tokenizer."""
    window: int
    max_tokens: int | None = None

    def check(self, name: str) -> None:
        """Raises ValueError for a name that cannot be replayed."""
        profiles = self.settings.profiles
        if name not in profiles and name not in BASELINES:
            raise ValueError(f"There is no profile {name!r}. Choose from {', '.join([*profiles, *BASELINES])}.")
        profile = profiles.get(name, Profile())
        if profile.policy not in ("default", "learned", "economy") or profile.summarize or profile.extract_rules:
            raise ValueError(f"Profile {name!r} needs a model, so it cannot be replayed. Compare it with --tasks.")

    async def score(self, recording: Recording, name: str, after_turn: Callable[[], object] = lambda: None) -> Tally:
        profiles = self.settings.profiles
        limit = prompt_limit(self.window, profiles.get(name, profiles["default"]), self.max_tokens)
        prompts = self._by_gateway(recording, name) if name in profiles else self._by_baseline(recording, name, limit)
        tally, previous = Tally(), None
        async for *loading, prompt in prompts:
            for each in loading:
                tally += score_loading_round(previous, each)
                previous = each
            tally += score_turn(recording, tally.turns, previous, prompt, limit)[0]
            previous = prompt
            after_turn()
        return tally

    async def _by_baseline(self, recording: Recording, name: str, limit: int) -> AsyncIterator[list[ReplayedPrompt]]:
        fit = BASELINES[name](self.parser)
        for turn in recording.turns:
            yield [recording.prompt(fit(recording.messages[:turn], limit - recording.frame_tokens))]

    async def _by_gateway(self, recording: Recording, profile: str) -> AsyncIterator[list[ReplayedPrompt]]:
        backend = _RecordedBackend(self.parser, self.window)
        options = {"model": _MODEL} | ({"max_tokens": self.max_tokens} if self.max_tokens else {})
        with TemporaryDirectory() as folder:
            settings = self._isolated(profile, Path(folder, "log.db"))
            async with GatewayCore(settings, httpx2.MockTransport(backend.answer)) as gateway:
                await gateway.apply_configured_pins()
                for turn in recording.turns:
                    backend.expect(load(recording.messages[turn].raw))
                    request = await gateway.parse(recording.request(turn, options))
                    # A turn that the gateway refuses is scored as its whole history, which does not fit.
                    with suppress(ApiError):
                        await (await gateway.open(TurnRequest(request, conversation="replay"))).complete()
                    yield backend.prompts or [recording.prompt(recording.messages[:turn])]

    def _isolated(self, profile: str, database: Path) -> Settings:
        """The user's profile, with none of the user's backends, log or pins, and no model to write notes."""
        without_notes = self.settings.profiles[profile].model_copy(update={"note": False})
        own = Settings.model_construct(profile=profile, profiles={profile: without_notes})
        return own.model_copy(update={"database": f"sqlite:///{database}", "max_messages": self.parser.max_messages})


class _RecordedBackend:
    """Stands in for a server that has a window and counts tokens. It answers each turn with the recorded reply."""

    def __init__(self, parser: Parser, window: int) -> None:
        self._parser, self._window = parser, window
        self._reply: Json | None = None
        self.prompts: list[ReplayedPrompt] = []
        """The turn's rounds, up to the one that got the recorded reply."""

    def expect(self, reply: Json) -> None:
        self._reply, self.prompts = reply, []

    def answer(self, request: httpx2.Request) -> httpx2.Response:
        if request.url.path == "/v1/models":
            return httpx2.Response(200, json={"data": [{"id": _MODEL, "max_model_len": self._window}]})
        if request.url.path not in ("/tokenize", "/v1/chat/completions"):
            return httpx2.Response(404)
        chat = self._parser.request(self._parser.split(request.content))
        prompt = ReplayedPrompt.of(chat)
        if request.url.path == "/tokenize":
            return httpx2.Response(200, json={"count": prompt.tokens, "max_model_len": self._window})
        reply = self._next_reply(prompt, chat.tools.names)
        choice = {"index": 0, "message": reply, "finish_reason": "tool_calls" if reply.get("tool_calls") else "stop"}
        usage = {"prompt_tokens": prompt.tokens, "completion_tokens": self._parser.message(dump(reply)).tokens}
        return httpx2.Response(200, content=dump({"model": _MODEL, "choices": [choice], "usage": usage}))

    def _next_reply(self, prompt: ReplayedPrompt, tools: frozenset[str]) -> Json:
        """Under `defer_tools`, a model would first load the tools that its recorded reply calls."""
        if self._reply is None:  # the recorded reply called one of the gateway's own tools
            return _NO_RECORDED_REPLY
        self.prompts.append(prompt)
        unloaded = sorted({call.name for call in calls_of(self._reply)} - tools)
        if LOADER in tools and unloaded and len(self.prompts) == 1:
            function = {"name": LOADER, "arguments": dump({"names": unloaded}).decode()}
            return {"role": "assistant", "tool_calls": [{"id": "load", "type": "function", "function": function}]}
        reply, self._reply = self._reply, None
        return reply
