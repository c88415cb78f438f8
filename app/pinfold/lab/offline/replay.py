"""Makes the prompt for each turn of a recorded conversation, through a real gateway or through a baseline."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2

from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump, load
from pinfold.core.profile import Profile
from pinfold.gateway.gateway import Gateway
from pinfold.gateway.request import TurnRequest
from pinfold.gateway.settings import Settings
from pinfold.lab.offline.baselines import BASELINES
from pinfold.lab.offline.recordings import Prompt, Recording
from pinfold.lab.offline.scoring import Tally, score_loading_round, score_turn
from pinfold.policies.tools.deferred import LOADER
from pinfold.wire.chat.message import calls_of
from pinfold.wire.chat.request import Parser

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

    async def _by_baseline(self, recording: Recording, name: str, limit: int) -> AsyncIterator[list[Prompt]]:
        fit = BASELINES[name](self.parser)
        for turn in recording.turns:
            yield [recording.prompt(fit(recording.messages[:turn], limit - recording.frame_tokens))]

    async def _by_gateway(self, recording: Recording, profile: str) -> AsyncIterator[list[Prompt]]:
        backend = _RecordedBackend(self.parser, self.window)
        options = {"model": _MODEL} | ({"max_tokens": self.max_tokens} if self.max_tokens else {})
        with TemporaryDirectory() as folder:
            settings = self._isolated(profile, Path(folder, "log.db"))
            async with Gateway(settings, httpx2.MockTransport(backend.answer)) as gateway:
                gateway.apply_configured_pins()
                for turn in recording.turns:
                    backend.expect(load(recording.messages[turn].raw))
                    request = await gateway.parse(recording.request(turn, options))
                    # A turn that the gateway refuses is scored as its whole history, which does not fit.
                    with suppress(ApiError):
                        await (await gateway.open(TurnRequest(request, conversation="replay"))).complete()
                    yield backend.prompts or [recording.prompt(recording.messages[:turn])]

    def _isolated(self, profile: str, database: Path) -> Settings:
        """The user's profile, with none of the user's backends, log, pins or background work."""
        own = Settings.model_construct(profile=profile, profiles={profile: self.settings.profiles[profile]})
        return own.model_copy(update={"database": f"sqlite:///{database}", "max_messages": self.parser.max_messages})


class _RecordedBackend:
    """Stands in for a server that has a window and counts tokens. It answers each turn with the recorded reply."""

    def __init__(self, parser: Parser, window: int) -> None:
        self._parser, self._window = parser, window
        self._reply: Json | None = None
        self.prompts: list[Prompt] = []
        """The turn's rounds, up to the one that got the recorded reply."""

    def expect(self, reply: Json) -> None:
        self._reply, self.prompts = reply, []

    def answer(self, request: httpx2.Request) -> httpx2.Response:
        if request.url.path == "/v1/models":
            return httpx2.Response(200, json={"data": [{"id": _MODEL, "max_model_len": self._window}]})
        if request.url.path not in ("/tokenize", "/v1/chat/completions"):
            return httpx2.Response(404)
        chat = self._parser.request(self._parser.split(request.content))
        prompt = Prompt.of(chat)
        if request.url.path == "/tokenize":
            return httpx2.Response(200, json={"count": prompt.tokens, "max_model_len": self._window})
        reply = self._next_reply(prompt, chat.tools.names)
        choice = {"index": 0, "message": reply, "finish_reason": "tool_calls" if reply.get("tool_calls") else "stop"}
        usage = {"prompt_tokens": prompt.tokens, "completion_tokens": self._parser.message(dump(reply)).tokens}
        return httpx2.Response(200, content=dump({"model": _MODEL, "choices": [choice], "usage": usage}))

    def _next_reply(self, prompt: Prompt, tools: frozenset[str]) -> Json:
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
