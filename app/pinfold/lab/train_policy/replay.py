"""A quick replay that can be forked at any turn, for training. It runs the engine without a gateway around it."""

import asyncio
import atexit
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVarTuple

from pinfold.compiler.ranking.strategy import DEFAULT, Strategy
from pinfold.compiler.retrieval.search import Retriever
from pinfold.core.context import Context
from pinfold.core.errors import ApiError
from pinfold.core.message import Message
from pinfold.core.profile import Profile
from pinfold.core.snapshot import Snapshot
from pinfold.core.view import Edit, Fold
from pinfold.engine.carry_forward import Parent, carry
from pinfold.engine.inputs import Limits, OutsidePins, Resources, TurnInputs
from pinfold.engine.turn import TurnCompiler, compile_prompt
from pinfold.lab.offline.recordings import Recording, Reference
from pinfold.lab.offline.replay import Method, Tally, score_turn
from pinfold.policies.default import DefaultPolicy
from pinfold.wire.body import Body
from pinfold.wire.chat.request import ChatRequest, Parser, Tools

_Arguments = TypeVarTuple("_Arguments")
_WINDOW = 2**30  # so that only the budget binds
_PINS = OutsidePins(lambda text, _: text)


class _ExactModel:
    """A model that counts tokens as we do, and calls no tools."""

    name, scale, may_count = "", 1.0, True

    def learn_scale(self, counted: int, reported: int) -> None: ...

    def parses_tools(self, tenant: str) -> bool:
        return False

    def distrust_tools(self, tenant: str) -> None: ...


class _StrategyPolicy(DefaultPolicy):
    def __init__(self, profile: Profile, strategy: Strategy) -> None:
        super().__init__(profile)
        self.strategy = strategy


class _InPlaceLoop(asyncio.SelectorEventLoop):
    """Runs what the engine would give to a thread in place, since a replay holds nobody up."""

    def run_in_executor(self, executor: Any, func: Callable[[*_Arguments], Any], *args: *_Arguments) -> Any:
        done = self.create_future()
        done.set_result(func(*args))
        return done


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One event loop for all replays, since making one takes longer than most turns."""
    loop = _InPlaceLoop()
    atexit.register(loop.close)
    return loop


@dataclass
class EngineRun:
    """Gives a growing history to the engine, turn by turn, and keeps the branch. A shallow copy forks it."""

    parser: Parser
    profile: Profile
    strategy: Strategy = DEFAULT
    retriever: Retriever = field(default_factory=Retriever)
    branch: Snapshot = field(default_factory=Snapshot)
    context: Context | None = None
    edits: Sequence[Edit] = ()
    """The newest turn's edits."""

    @property
    def folded(self) -> bool:
        return any(isinstance(edit, Fold) for edit in self.edits)

    def __call__(self, history: Sequence[Message], budget: int) -> Sequence[Message]:
        """The prompt's messages. A history that the engine cannot fit comes back whole, and so scores as unfit."""
        compiler = TurnCompiler(self._inputs(tuple(history), budget))
        try:
            prompt, events, self.branch = _loop().run_until_complete(compile_prompt(compiler))
        except ApiError as error:
            if error.code != "protected_context_too_large":
                raise
            self.edits = ()
            return history
        if failure := next((event for event in events if event.type == "policy.failed"), None):
            raise RuntimeError(f"The policy failed with {failure.reason}.")  # or its fallback would be measured
        self.context, self.edits = compiler.branch.context, compiler.branch.applied
        return list(map(self.parser.message, prompt.body.items))

    def _inputs(self, history: tuple[Message, ...], budget: int) -> TurnInputs:
        body = Body.of({"messages": b""}, [message.raw for message in history])
        chat, parent = ChatRequest(body, {}, (), history, Tools(), 0), Parent(self.branch)
        carried = carry(parent, history, self.parser.message, self.profile.mode)
        resources = Resources(self.parser, _StrategyPolicy(self.profile, self.strategy), self.retriever)
        return TurnInputs(chat, self.profile, parent, carried, _PINS, Limits(_WINDOW, budget), _ExactModel(), resources)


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
    tally: Tally = field(default_factory=Tally)

    @property
    def finished(self) -> bool:
        return self.done == len(self.recording.turns)

    def fork(self) -> "Replay":
        return replace(self, method=copy(self.method))

    def step(self) -> None:
        recording, turn = self.recording, self.recording.turns[self.done]
        prompt = self.method(recording.messages[:turn], self.limit - recording.frame_tokens)
        previous = recording.prompt(self.prompt) if self.done else None
        tally, self.lost = score_turn(recording, self.done, previous, recording.prompt(prompt), self.limit)
        self.tally += tally
        self.prompt, self.done = prompt, self.done + 1


def replay(recording: Recording, method: Method, limit: int) -> Tally:
    playing = Replay(recording, method, limit)
    while not playing.finished:
        playing.step()
    return playing.tally
