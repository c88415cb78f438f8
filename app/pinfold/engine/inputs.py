"""What a caller gives the engine for one turn. The parts that do I/O are protocols, and optional where they can be."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct, field

from pinfold.compiler.retrieval.search import Retriever
from pinfold.core.events import Event
from pinfold.core.hold import HeldReply, Hold, Status
from pinfold.core.pin import Pin
from pinfold.core.prices import Terms
from pinfold.core.profile import Profile
from pinfold.engine.carry_forward import CarriedBranch, Parent
from pinfold.policies.base import Compressor, LastingMemories, Policy
from pinfold.policies.prepared_cache import PreparedTextCache
from pinfold.wire.chat.request import ChatRequest, Parser, is_constrained

Limit = Literal["window", "media", "media_bytes", "budget"]
UndoRequests = Callable[[], Awaitable[Mapping[str, int]]]
"""Reads which batches of a model's edits an operator wants undone, each with the id of that request."""


class ServedModel(Protocol):
    """What the caller knows of the model, and where the engine leaves what it learns."""

    name: str
    scale: float
    """The model's tokens for one of ours."""

    @property
    def may_count(self) -> bool: ...

    def learn_scale(self, counted: int, reported: int) -> None: ...

    def parses_tools(self, tenant: str) -> bool: ...

    def distrust_tools(self, tenant: str) -> None: ...


class HoldStore(Protocol):
    """Where a conversation's held replies wait. `calls` is the same for replies that make the same calls."""

    async def get(self, names: Sequence[str]) -> list[Hold]:
        """The holds with these ids, oldest first."""

    async def of_calls(self, calls: bytes) -> Hold | None:
        """The newest hold of these calls, if its time is not up."""

    async def put(self, calls: bytes, held: HeldReply) -> Hold:
        """Makes a hold, or gives the newer reply to the one that waits with these calls."""

    async def end(self, hold: Hold, status: Status) -> bool:
        """False if the hold has changed since it was read, so that only one turn can release it."""


class OwnFiles(NamedTuple):
    """The gateway's own files and folders, which an agent on the same machine can reach."""

    changed: Sequence[str]
    """Those that it may read but not change."""
    secret: Sequence[str]


class Limits(Struct, frozen=True):
    window: int
    """0 where it is unknown and nothing depends on it."""
    budget: int | None = None
    """The request's own ceiling."""
    fold_at: int | None = None
    """A size at which to fold early. Unlike a ceiling, it gives way to a large protected tier."""
    cuts_silently: bool = False
    """Whether the backend cuts a long prompt instead of refusing it."""
    learnt: MutableMapping[tuple[str, Limit], int] = field(default_factory=dict)
    """By model, the limits that only a refusal has named."""


class OutsidePins(Struct, frozen=True):
    """What is known of pins besides the branch's own."""

    name: Callable[[str, int], str]
    """Gives the id of a pin that is found, from its text and how often that text has been released."""
    registry: tuple[Pin, ...] = ()
    guards: tuple[Pin, ...] = ()
    """The pins with a guard: the registry's, and those of conversations that this request may belong to."""
    released: frozenset[str] = frozenset()
    """The ids of marked and detected pins that an operator has released."""
    inherited: tuple[Pin, ...] = ()
    """The user's rules in the conversation that this new one was forked from."""


class Resources(Struct, frozen=True):
    """What outlasts the turn."""

    parser: Parser
    policy: Policy
    retriever: Retriever
    prepared: PreparedTextCache = field(default_factory=PreparedTextCache)
    compressor: Compressor | None = None
    memories: LastingMemories | None = None
    undo_requests: UndoRequests | None = None
    holds: HoldStore | None = None
    """Without it, a call that would be held is blocked."""
    own_files: OwnFiles | None = None
    """Given in a run, where a call that tampers with the gateway is held."""


class TurnInputs(Struct, frozen=True, eq=False):
    chat: ChatRequest
    profile: Profile
    parent: Parent
    carried: CarriedBranch
    """The parent's branch with this request's new messages, as `carry` gives it."""
    pins: OutsidePins
    limits: Limits
    model: ServedModel
    resources: Resources
    tenant: str = ""
    client: str | None = None
    """The coding agent, by our name for it."""
    purpose: str | None = None
    """Off the conversation's main thread: "subagent", "summary" or "aside"."""
    notices: Sequence[Event] = ()
    """The events that the turn starts with."""
    cache_salt: Mapping[str, str] = {}
    """The field to add to every upstream call, if any."""
    must_ask_for_usage: bool = False
    """Whether the backend reports a stream's usage only on request."""
    terms: Terms = field(default_factory=Terms)
    """The prices, and whether the backend's cache has expired."""
    heavy: bool = False
    """What `is_heavy` says of the request. If so, every pass over it runs in a thread."""

    @property
    def applies(self) -> bool:
        """False under `observe` and `off`, which send the request as it came."""
        return self.profile.mode == "apply"

    @property
    def policy_actor(self) -> str:
        return f"policy:{self.profile.policy}"

    @property
    def may_search_by_line(self) -> bool:
        """Whether the model is free to reply with a marked line, and can be asked again once it has."""
        profile, options = self.profile, self.chat.options
        is_free = not (is_constrained(options) or options.get("continue_final_message"))
        is_single = (options.get("n") or 1) == 1
        return profile.recall and profile.proxy_tools and profile.max_rounds > 1 and is_free and is_single

    def is_last_round(self, round: int) -> bool:
        return round + 1 >= self.profile.max_rounds
