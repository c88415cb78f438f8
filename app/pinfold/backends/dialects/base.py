"""What sets one kind of model server apart from the others."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pinfold.backends.server import Backend, Headers
from pinfold.core.json import Json
from pinfold.wire.outgoing import Habits


class Listing(NamedTuple):
    """A backend's answer to `/v1/models`, as it bears on one model."""

    name: str
    entry: Json
    """The model's own, or empty if it is not listed."""
    entries: Mapping[str, Json]
    """By model name."""


ReadWindow = Callable[[Backend, Listing, Headers], Awaitable[int | None]]
CountPrompt = Callable[[Backend, bytes, Headers], Awaitable[int | None]]


@dataclass(frozen=True)
class Dialect:
    name: str
    hosts: Sequence[str] = ()
    """Globs for the host names of a hosted service."""
    path: str = ""
    """How its base URL ends, also on a company's own host for it."""
    listed_with: str = ""
    """A field of a listed model that only this kind of server has."""
    telltale: tuple[str, str] | None = None
    """A route that only this kind has, and a field of its answer. It is asked only if the listing does not tell."""
    read_window: ReadWindow | None = None
    """For a server whose window no table can know, such as one that its user starts with a window of their choosing."""
    lists_all_models: bool = False
    """Whether a model that it does not list is one that it does not serve."""
    counters: Sequence[CountPrompt] = ()
    """Ways to count a chat request, tried in order."""
    has_counting_route: bool = True
    """Whether the one that Messages or Responses defines is worth trying."""
    cuts_silently: bool = False
    """Whether it drops old messages from a prompt that is too long, instead of refusing it."""
    habits: Habits = field(default_factory=Habits)
    keeps_breakpoints: bool = False
    """Whether its chat route reads Anthropic's `cache_control`."""
    key_header: str = ""
    """The one header in which its Messages route takes a key. Others get it in both that are in use."""


def positive(value: Any, *path: str) -> int | None:
    """The number at this path in a JSON value, if there is one above zero."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, int) and value > 0 else None


def objects_in(value: Any) -> list[Json]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []
