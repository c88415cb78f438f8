"""What a policy is, and all that it may see and do during a turn. Start with `Policy`, at the end."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

from msgspec import Struct, field

from pinfold.compiler.model_note import Frame, NoteSizes
from pinfold.compiler.retrieval.search import Retriever
from pinfold.core.context import Context, Evidence
from pinfold.core.errors import ToolError
from pinfold.core.json import Json, dump
from pinfold.core.memory import Memory
from pinfold.core.message import Count
from pinfold.core.prices import Terms
from pinfold.core.profile import Profile
from pinfold.core.view import Edit, Rejected
from pinfold.policies.prepared_cache import PreparedTextCache
from pinfold.wire.chat.reply import Reply

# ----------------------------------------------------------------------------------------------------------------------
# Limits the results of proxy tools to the room that the prompt has.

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


# ----------------------------------------------------------------------------------------------------------------------
# What a policy or a proxy tool may see and do during a turn. It has no way to set pins or to reach the database.


T = TypeVar("T")


class SideCalls(Protocol):
    """Extra model calls: logged, replayable, and counted in the turn's cost. They raise ApiError on any failure."""

    async def ask(self, purpose: str, messages: Sequence[Json], **fields: Any) -> Reply:
        """Sends these messages alone, to the profile's side model. Give it optional text only."""

    async def look_ahead(self, purpose: str, context: Context, question: str = "", **fields: Any) -> Reply:
        """Sends a view to the served model as a real round would, pins verified, with a question at its end."""

    async def ask_for_note(self, context: Context, question: str, tokens: int, *, may_call: bool = True) -> Reply:
        """Like `look_ahead`, but changes nothing that the backend's cache depends on. `tokens` is the note's size."""

    def room_for_view(self, tokens: int) -> int:
        """The largest view, with its question, that leaves room for an answer of this size."""

    def frame(self) -> Frame:
        """What the served model sees besides the history, to check its note against."""

    @property
    def turn(self) -> str:
        """The id under which this turn's calls are logged."""

    async def logged_note(self, turn: str) -> Reply | None:
        """The answer to an earlier turn's request for a note, which another process may have got."""

    async def wait(self, job: asyncio.Future[T]) -> T:
        """Awaits a note, and keeps a client's stream alive. Past `note_timeout` it raises TimeoutError."""

    async def window(self) -> int:
        """The side model's window, in the units of `Context.count`."""

    def spawn(self, job: Coroutine[Any, Any, None]) -> None:
        """Runs a job in the background, past the end of the turn."""


class LastingMemories(Protocol):
    """One named user's memories, which outlast a conversation."""

    async def get(self, key: str) -> Memory | None: ...

    async def newest(self, limit: int) -> list[Memory]: ...

    async def put(self, piece: Memory, number: int, *, append: bool, limit: int) -> bool: ...

    async def remove(self, key: str) -> None: ...


class Compressor(Protocol):
    """Cuts words out of prose. `compress` blocks, so call it through `compress_off_loop`."""

    @property
    def available(self) -> bool: ...

    def compress(self, text: str, rate: float) -> str | None: ...


# One thread, so that calls wait in its queue, where they can be cancelled, and occupy none that requests need.
_COMPRESSING = ThreadPoolExecutor(1, "compressor")


async def compress_off_loop(compressor: Compressor, text: str, rate: float) -> str | None:
    return await asyncio.wrap_future(_COMPRESSING.submit(compressor.compress, text, rate))


class EditableBranch(Protocol):
    """The part of the turn's `BranchEditor` that is open to policies."""

    @property
    def context(self) -> Context: ...

    @property
    def state(self) -> dict[str, str]: ...

    def apply_all(self, edits: Iterable[Edit], **facts: Any) -> None: ...

    def set_evidence(self, evidence: Evidence) -> None: ...

    def reject(self, actor: str, numbers: Sequence[int], refusal: Rejected) -> None: ...

    def report_failure(self, actor: str, reason: str) -> None: ...

    assumed_note: NoteSizes | None


class PolicyContext(Struct, frozen=True, eq=False):
    """All that a policy sees of a turn, and its means to edit the view. Its `context` is the branch itself.

    One is made for each call to a policy, and for each reply's tool calls.
    """

    _branch: EditableBranch
    round: int
    """How many hidden rounds this turn has had."""
    client_tools: frozenset[str]
    tool_choice: Any
    """The client's own."""
    may_call_tools: bool
    """Whether the model is free to call a proxy tool. They may be listed, for the cache's sake, when it is not."""
    prepared: PreparedTextCache
    retriever: Retriever
    compressor: Compressor | None
    memories: LastingMemories | None
    """None if the conversation has no named user."""
    terms: Terms
    frame_tokens: int
    """The size of what stands before the view: the client's tools, the system messages and the registry's pins."""
    side: SideCalls | None = None
    """None in a dry run and under `observe`, which call no model and store nothing of a policy's."""
    results: ResultBudget = field(default_factory=ResultBudget)

    @property
    def context(self) -> Context:
        """The branch with the edits made so far."""
        return self._branch.context

    @property
    def state(self) -> dict[str, str]:
        """What a policy keeps from turn to turn. It lasts for the branch, and is erased with it."""
        return self._branch.state

    def apply(self, edit: Edit, **facts: Any) -> None:
        """Changes the view, and logs that with `facts` as the event's data. A refusal is logged, then raised."""
        self._branch.apply_all([edit], **facts)

    def apply_all(self, edits: Iterable[Edit], **facts: Any) -> None:
        """Applies all of the edits or, if one is refused, none."""
        self._branch.apply_all(edits, **facts)

    def set_evidence(self, evidence: Evidence) -> None:
        """Says what every plan of this round is to recall."""
        self._branch.set_evidence(evidence)

    def reject(self, actor: str, numbers: Sequence[int], refusal: Rejected) -> None:
        """Logs an edit that was refused before it reached `apply`."""
        self._branch.reject(actor, numbers, refusal)

    def assume_note(self, sizes: NoteSizes) -> None:
        """Under `observe`, adds to the turn's estimate the note that its fold would have had."""
        self._branch.assumed_note = sizes

    def report_rejected_texts(self) -> None:
        """Logs the summaries that were refused in the background."""
        for actor, numbers, refusal in self.prepared.take_rejections(self.context):
            self.reject(actor, numbers, refusal)

    def report_failure(self, actor: str, reason: str) -> None:
        """Logs `policy.failed`. The reason must quote nothing from the conversation."""
        self._branch.report_failure(actor, reason)


# ----------------------------------------------------------------------------------------------------------------------
# The interface between the engine and a policy: `Policy`, and the `Offer` of tools that it makes.

# Other fields could change what the backend makes of a pin, as `truncate_prompt_tokens` does.
_STEERING_FIELDS = frozenset({"tool_choice", "parallel_tool_calls"})


@dataclass(frozen=True)
class Tool:
    """A tool that the gateway runs for the model, hidden from the client."""

    name: str
    description: str
    parameters: Json
    """A JSON Schema. Arguments are checked against it before `run`."""
    run: Callable[[PolicyContext, Json], Awaitable[str | Json]]
    """Gives the result: an object, or text in which everything from the history has been quoted."""

    async def call(self, turn: PolicyContext, arguments: Json) -> str | Json:
        from jsonschema import Draft202012Validator  # slow to import, and not needed at start-up

        given = {name: value for name, value in arguments.items() if value is not None}
        if fault := next(Draft202012Validator(self.parameters).iter_errors(given), None):
            raise ToolError(f"bad arguments at {fault.json_path}: {fault.message[:200]}")
        return await self.run(turn, given)

    @property
    def definition(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    @cached_property
    def written(self) -> bytes:
        """`definition` as JSON."""
        return dump(self.definition)


class Deferral(NamedTuple):
    """The client's tools that `defer_tools` leaves out of a round's request."""

    places: tuple[int, ...]
    """In the client's list, from 0. Events outlive erasure, so they cannot hold the names."""
    tokens: int
    sent: tuple[bytes, ...]
    """The definitions of the others, as the client wrote them."""


class Offer(Struct, frozen=True):
    """What a policy adds to a round's request. Keep it the same from round to round: it is part of the prefix."""

    tools: Sequence[Tool] = ()
    unlisted: Sequence[Tool] = ()
    """No longer in the request. Earlier text names them, so a call to one is still the gateway's to run."""
    once_edited: bool = False
    """Add the tools only from the branch's first edit on, and only if they leave room."""
    instructions: str = ""
    """For the system message, ahead of the pins. Left out when the tools are."""
    labels: bool = False
    """Show the ref of each user and tool message."""
    fields: Mapping[str, Any] = {}
    """Request fields to set."""
    deferral: Deferral | None = None
    """The gateway sets this. A policy's own is ignored, so that it cannot take a client's tool away."""

    @property
    def deferred_tokens(self) -> int:
        return self.deferral.tokens if self.deferral else 0

    def __post_init__(self) -> None:
        if not _STEERING_FIELDS.issuperset(self.fields):
            raise ValueError(f"A policy may set only these fields: {', '.join(sorted(_STEERING_FIELDS))}.")


class Policy:
    """Proposes edits to the view, and offers the model tools. This base class does neither.

    Subclass `DefaultPolicy` to keep the fold's note, recall and the tools that read offloaded text. One instance serves
    every turn of its profile, so what a branch must remember goes in `turn.state`.
    """

    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    def offer(self, turn: PolicyContext) -> Offer:
        """Called before `propose`, to reserve room, and again after it. It must change nothing."""
        return Offer()

    async def propose(self, turn: PolicyContext) -> None:
        """Applies edits before a round. If it fails or leaves too much, the default plan takes over."""

    async def refit(self, turn: PolicyContext) -> None:
        """Gets a second try if the prompt is still too large after `propose`. Only called if `note` is on."""

    async def review(self, turn: PolicyContext, reply: Reply) -> None:
        """Sees the final reply before it is stored: the place to start work ahead of need."""
