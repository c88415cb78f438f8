"""A request as the gateway takes it, whichever API its client spoke."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct, field

from pinfold.core.events import Event
from pinfold.gateway.settings import DEFAULT_TENANT
from pinfold.store.keys import Role
from pinfold.wire.api import ApiName
from pinfold.wire.body import Fragments
from pinfold.wire.chat.request import ChatRequest
from pinfold.wire.outgoing import Change, NativeRequest


class Caller(Struct, frozen=True):
    tenant: str = DEFAULT_TENANT
    role: Role = "admin"
    user: str | None = None
    """The user that the key is bound to."""
    keyed: bool = False
    """False on a gateway that has no keys."""


Purpose = Literal["subagent", "summary", "aside"]
"""An aside is a request that an agent makes for itself, such as for a title. No later turn builds on it."""


class ClientHints(Struct, frozen=True):
    """What a request says of the program that sent it. Like an id, it is a hint."""

    client: str | None = None
    """The coding agent, by our name for it."""
    purpose: Purpose | None = None
    """None on the conversation's main thread."""
    run: str | None = None
    """The id of the `pinfold run` that it came through."""
    fold_at: int | None = None
    """The size at which it would have compacted, had `pinfold run` not switched that off."""
    fold_percent: int | None = None
    """That size as a share of the window, for an agent that goes by one. The lower of the two holds."""


class TurnRequest(Struct, frozen=True):
    chat: ChatRequest
    caller: Caller = field(default_factory=Caller)
    conversation: str | None = None
    user: str | None = None
    project: str | None = None
    sender: ClientHints = field(default_factory=ClientHints)
    profile: str | None = None
    budget: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    """The client's headers that go upstream."""

    wire: ApiName = "chat"
    received: Fragments | None = None
    """The client's own body, if `chat` is a translation of it."""
    notices: Sequence[Event] = ()
    """`request.*` events for what the translation changed, which every turn logs."""
    changes: Sequence[Change] = ()
    """Changes to the request that are logged only when they start or differ."""
    original: NativeRequest | None = None
    """The client's own request, if `chat` is a translation of it and the backend speaks the client's API."""
