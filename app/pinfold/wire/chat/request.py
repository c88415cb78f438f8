"""A Chat Completions request."""

import json
import sys
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec import Struct

from pinfold.core.caches import Cache, Caches
from pinfold.core.errors import ApiError
from pinfold.core.json import Json, load
from pinfold.core.message import SYSTEM_ROLES, Count, Message, clean
from pinfold.wire.body import Body, Fragments, split
from pinfold.wire.chat.message import parse_message

_TYPES: dict[str, tuple[type, str]] = {
    "model": (str, "a string"),
    "stream": (bool, "true or false"),
    "stream_options": (dict, "an object"),
    "max_tokens": (int, "a whole number"),
    "max_completion_tokens": (int, "a whole number"),
    "n": (int, "a whole number"),
}
# Fields besides the messages and tools that a chat template may render.
_RENDERED = ("documents", "functions")
_MESSAGE_BYTES = 2000  # of memory for a message, however short


class Tools(NamedTuple):
    raw: bytes = b""
    names: frozenset[str] = frozenset()
    tokens: int = 0


class ChatRequest(Struct, frozen=True, dict=True):
    body: Body
    options: Json
    """The top-level fields other than the messages and tools."""
    system: tuple[Message, ...]
    """The leading system and developer messages."""
    history: tuple[Message, ...]
    tools: Tools
    frame_tokens: int
    """The size of everything but the history."""

    @cached_property
    def fragments(self) -> Fragments:
        return self.body.fragments()

    @cached_property
    def tokens(self) -> int:
        return self.frame_tokens + sum([message.tokens for message in self.history])

    @cached_property
    def has_late_system(self) -> bool:
        """Whether a system message follows the start of the conversation."""
        return not {message.role for message in self.history}.isdisjoint(SYSTEM_ROLES)

    @property
    def model(self) -> str:
        return clean(self.options.get("model") or "")

    @property
    def stream(self) -> bool:
        return bool(self.options.get("stream"))

    @property
    def wants_usage(self) -> bool:
        return bool((self.options.get("stream_options") or {}).get("include_usage"))

    @property
    def output_limit(self) -> int | None:
        limit: int = self.options.get("max_completion_tokens") or self.options.get("max_tokens") or 0
        return limit if limit > 0 else None


class Parser:
    """Parses and counts each distinct message once."""

    def __init__(self, count: Count, caches: Caches | None = None, *, max_messages: int = 100_000) -> None:
        self.count, self.max_messages = count, max_messages
        caches = caches or Caches()
        self._messages: Cache[bytes, Message] = caches.new()
        self._tools: Cache[bytes, Tools] = caches.new()
        self.translations: Cache[Any, Any] = caches.new()
        """For a client format to keep the chat form of its own messages in."""
        self.encodings: Cache[bytes, Any] = caches.new()
        """Messages as the backends' APIs write them, so that each is encoded once."""

    def message(self, raw: bytes) -> Message:
        if known := self._messages.get(raw):
            return known
        message = parse_message(raw, self.count)
        return self._messages.put(raw, message, _memory(message))

    def unseen_bytes(self, body: Body) -> int:
        return sum(map(len, self._messages.missing(body.items)))

    def split(self, raw: bytes) -> Body:
        return split(raw, "messages", self.max_messages)

    def request(self, body: Body) -> ChatRequest:
        if not body.items:
            raise _invalid("messages", "it must be a list with at least one message")
        known = self._messages.get_all(body.items)
        messages = [message or self._entry(index, body.items[index]) for index, message in enumerate(known)]
        body.items[:] = [message.raw for message in messages]  # the same bytes, but not a copy for each request
        options = {name: _option(name, raw) for name, raw in body.fields.items() if name not in ("messages", "tools")}
        system = tuple(takewhile(lambda message: message.role in SYSTEM_ROLES, messages))
        tools = self.tools(body.fields.get("tools", b"null"))
        frame = sum(message.tokens for message in system) + tools.tokens
        frame += sum(self._count_value(options[name]) for name in _RENDERED if options.get(name))
        return ChatRequest(body, options, system, tuple(messages[len(system) :]), tools, frame)

    def _entry(self, index: int, raw: bytes) -> Message:
        try:
            return self.message(raw)
        except ValueError as error:
            raise _invalid(f"messages[{index}]", error) from None

    def tools(self, raw: bytes) -> Tools:
        """Parses and counts a JSON list of tool definitions."""
        if known := self._tools.get(raw):
            return known
        tools = _option("tools", raw) or []
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise _invalid("tools", "it must be a list of objects")
        functions = [tool.get("function") or tool.get("custom") for tool in tools]
        names = frozenset(str(function.get("name")) for function in functions if isinstance(function, dict))
        return self._tools.put(raw, Tools(raw, names, self._count_value(tools)) if tools else Tools(), 2 * len(raw))

    def _count_value(self, value: Any) -> int:
        """As chat templates write it, whatever spacing and escapes the client chose."""
        return self.count(clean(json.dumps(value, ensure_ascii=False)))


def _memory(message: Message) -> int:
    """The bytes that a message holds: its JSON, its texts, and about as much again for what a fold finds in them."""
    texts = [message.text, message.reasoning, *(call.arguments for call in message.calls)]
    copies = 2 if message.calls or message.reasoning else 1  # `body` joins them
    return _MESSAGE_BYTES + len(message.raw) + copies * sum(map(sys.getsizeof, texts)) + sum(map(len, texts))


def is_constrained(options: Json) -> bool:
    """Whether the reply is held to a format, which stops most backends from calling any tool."""
    return bool(options.get("structured_outputs")) or options.get("response_format") not in (None, {}, {"type": "text"})


def _option(name: str, raw: bytes) -> Any:
    try:
        value = load(raw)
    except ValueError as error:
        raise _invalid(name, error) from None
    kind, words = _TYPES.get(name, (object, ""))
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if value is not None and not isinstance(value, kind):
        raise _invalid(name, f"it must be {words}")
    return value


def _invalid(param: str, cause: object) -> ApiError:
    return ApiError(400, "invalid_request", f"`{param}` is invalid: {cause}.", param=param)
