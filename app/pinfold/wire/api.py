"""The record that describes an API. Each API's package has one, and `wire/registry.py` lists them.

Code outside that package asks the record what the API can do, and never compares its name.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from pinfold.core.errors import ApiError
from pinfold.core.json import Json, load
from pinfold.wire.chat.reply import Reply, check_chunk

if TYPE_CHECKING:
    from pinfold.wire.outgoing import Encoded, Outgoing

ApiName = Literal["chat", "messages", "responses"]
ApiSetting = Literal[ApiName, "client"]
"""A backend's setting, where `client` stands for whichever API the client spoke."""

ReadEvent = Callable[[bytes], list[Json]]
"""Turns the data of each event of one stream into chat chunks."""


@dataclass(frozen=True, eq=False)
class Api:
    name: ApiName
    """As settings and the log have it."""
    title: str
    """Its name for people."""
    path: str
    """The route that generates."""

    encode: "Callable[[Outgoing], Encoded]"
    """Gives the bytes that are verified, logged and sent. Raises ApiError for a field with no translation."""
    read_reply: Callable[[bytes], Reply]
    event_reader: Callable[[], ReadEvent]
    """Both readers raise LookupError, TypeError, AttributeError or ValueError for what is not in the API's shape."""
    signatures: Callable[[Sequence[Json]], list[str]] = lambda _: []
    """Gives a fingerprint of each piece of signed thinking that the API would be sent of these chat messages."""

    counting_path: str = ""
    """The route that counts a request's tokens. Without one, counting is a matter of the server's dialect."""
    counted_fields: Sequence[str] = ()
    """The fields that this route takes. It refuses the others."""
    models_path: str = "/v1/models"
    resolves_aliases: bool = False
    """Whether a model that is not listed can still be looked up by its name."""
    key_header: str = ""
    """The header that takes a key, if that is not `authorization`."""
    required_headers: Mapping[str, str] = field(default_factory=dict)
    """With the values to send where a client gave none. They also show that a client speaks this API."""

    is_stored_form: bool = False
    """Whether the gateway compiles and stores prompts in this API's form, so that they need no translation."""
    reads_breakpoints: bool = False
    """Whether every backend of it reads `cache_control`."""
    streams_usage_unasked: bool = True
    continue_fields: Json = field(default_factory=dict)
    """The fields that make a backend continue a last message of the assistant's."""
    may_stream_unasked: bool = False
    """Whether a stream can come where a whole reply is expected."""
    sends_late_system: bool = False
    """Whether its clients send system messages after the start, which many chat templates drop without a word."""
    stop_field: str = "stop"
    shows_event: Callable[[Json], bool] = lambda _: False
    """Whether a chunk with a backend's own event, and no delta, starts a part of the reply for this API's clients."""


class Target(NamedTuple):
    """The backend that will get a request. Its own API's parts are kept as they are, and another's are translated."""

    api: Api
    keeps_breakpoints: bool = False
    """Whether it reads `cache_control`, as Anthropic does and some chat services do."""
    drops_hosted_tools: bool = False
    """Whether a tool that it cannot run is left out instead of refused."""


class EventReader(ABC):
    """Turns the events of one backend stream into chat chunks."""

    def __init__(self) -> None:
        self._head: Json = {}
        """The fields that every chunk has."""

    def __call__(self, data: bytes) -> list[Json]:
        chunks = self.feed(load(data))
        for chunk in chunks:
            for choice in chunk["choices"]:
                if choice.get("finish_reason") or "tool_calls" in choice["delta"]:  # the rest has its shape from here
                    check_chunk(chunk)
        return chunks

    @abstractmethod
    def feed(self, event: Json) -> list[Json]: ...

    def _chunks(self, delta: Json, **more: object) -> list[Json]:
        choice = {"index": 0, "delta": delta, "finish_reason": None, **more}
        return [{**self._head, "choices": [choice]}] if delta else []


class EventWriter(ABC):
    """Turns chat chunks into the events of one client stream.

    Call `start`, `feed` for each chunk, then `finish` or `fail`. Each returns the events to send.
    """

    def start(self) -> list[Json]:
        return []

    @abstractmethod
    def feed(self, chunk: Json) -> list[Json]: ...

    @abstractmethod
    def still_running(self) -> list[Json]:
        """Events that change nothing, for a stream that has been quiet for a while."""

    @abstractmethod
    def finish(self) -> list[Json]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> list[Json]: ...
