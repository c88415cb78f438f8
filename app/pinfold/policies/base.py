"""The interface between the turn loop and a policy: `Policy`, and the `Offer` of tools that it makes."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import Struct

from pinfold.core.errors import ToolError
from pinfold.core.json import Json, dump
from pinfold.core.profile import Profile
from pinfold.policies.context import PolicyContext
from pinfold.wire.chat.reply import Reply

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

    async def call(self, work: PolicyContext, arguments: Json) -> str | Json:
        from jsonschema import Draft202012Validator  # slow to import, and not needed at start-up

        given = {name: value for name, value in arguments.items() if value is not None}
        if fault := next(Draft202012Validator(self.parameters).iter_errors(given), None):
            raise ToolError(f"bad arguments at {fault.json_path}: {fault.message[:200]}")
        return await self.run(work, given)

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
    """One instance serves every turn of its profile, so what a branch must remember goes in `work.state`."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    def offer(self, work: PolicyContext) -> Offer:
        """Called before `propose`, to reserve room, and again after it. It must change nothing."""
        return Offer()

    async def propose(self, work: PolicyContext) -> None:
        """Applies edits before a round. If it fails or leaves too much, the default plan takes over."""

    async def review(self, work: PolicyContext, reply: Reply) -> None:
        """Sees the final reply before it is stored: the place to start work ahead of need."""
