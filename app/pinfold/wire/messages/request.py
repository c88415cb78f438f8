"""A Messages request, as the body of a chat request."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from pinfold.core.caches import Cache
from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump, load
from pinfold.wire.body import Body, Fragments, Payload
from pinfold.wire.fields import invalid, required
from pinfold.wire.messages import history, options
from pinfold.wire.messages.history import Entry
from pinfold.wire.outgoing import Original, secrets_in, without_secrets
from pinfold.wire.target import Target

_LARGE_FIELDS = ("messages", "system", "tools")
_ENTRY_BYTES = 400


@dataclass(frozen=True)
class Translation:
    chat: Body
    fields: Json
    """The request's own top-level fields, other than the messages, the system prompt and the tools."""
    dropped: list[str]
    """The names of what the target cannot take. They are the API's words, never the client's."""


class MessagesParser:
    """Translates each distinct message, system prompt and list of tools once. Raises ApiError, naming the field."""

    def __init__(self, cache: Cache[bytes, Entry], max_messages: int) -> None:
        self._cache, self._max_messages = cache, max_messages

    def unseen_bytes(self, body: Body) -> int:
        return sum(map(len, self._cache.missing((*body.items, *body.fields.values()))))

    def translate(self, body: Body, target: Target, *, counting: bool = False) -> Translation:
        """A request to count tokens has no `max_tokens`."""
        if not body.items:
            raise invalid("messages", "must be a list with at least one message.")
        fields = {name: _load(raw, name) for name, raw in body.fields.items() if name not in _LARGE_FIELDS}
        required(fields, "model", str)
        if not counting:
            required(fields, "max_tokens", int)
        # Unlike a message, these two may both be lists, so their names are part of their keys in the cache.
        system = self._field(body, "system", options.translate_system, target)
        tools = self._field(body, "tools", options.translate_tools, target)
        entries = self._entries(body, target)
        dropped = set().union(system.dropped, tools.dropped, *[entry.dropped for entry in entries if entry.dropped])
        messages = list(chain(system.messages, *[entry.messages for entry in entries]))
        if len(messages) > self._max_messages:
            cause = f"`messages` has {len(messages)} messages and tool results; the limit is {self._max_messages}."
            raise ApiError(400, "too_many_messages", cause)
        functions = options.tools_in_prompt(tools, entries, fields)
        chat = options.chat_options(fields, target, dropped, has_tools=bool(functions))
        if target.api == "chat" and messages and messages[-1].startswith(b'{"role":"assistant"'):
            chat |= {"continue_final_message": True, "add_generation_prompt": False}
        written = {"messages": b"", **{name: dump(value) for name, value in chat.items()}}
        if functions:
            written["tools"] = b"[%s]" % b",".join(functions)
        return Translation(Body.of(written, messages), fields, sorted(dropped))

    def _entries(self, body: Body, target: Target) -> list[Entry]:
        entries = [
            entry
            if entry and entry.target == target
            else self._entry(raw, raw, f"messages[{index}]", history.translate, target)
            for index, (raw, entry) in enumerate(zip(body.items, self._cache.get_all(body.items), strict=True))
        ]
        body.items[:] = [entry.raw for entry in entries]  # the same bytes, but not a copy for each request
        return entries

    def _field(self, body: Body, name: str, translate: "_Translate", target: Target) -> Entry:
        raw = body.fields.get(name, b"null")
        key = name.encode() + raw
        entry = self._cache.get(key)
        return entry if entry and entry.target == target else self._entry(key, raw, name, translate, target)

    def _entry(self, key: bytes, raw: bytes, path: str, translate: "_Translate", target: Target) -> Entry:
        entry = translate(key, _load(raw, path), path, target)
        return self._cache.put(key, entry, _ENTRY_BYTES + len(key))  # the chat parser counts its messages


_Translate = Callable[[bytes, Any, str, Target], Entry]


def _load(raw: bytes, path: str) -> Any:
    try:
        return load(raw)
    except ValueError as error:
        raise invalid(path, f"is invalid: {error}.") from None


def model_of(body: Body) -> object:
    return _load(body.fields.get("model", b"null"), "model")


def originals(body: Body, translation: Translation) -> tuple[Fragments, Original]:
    """The request as it is stored, without the tokens of its MCP servers, and as a Messages backend is to have it."""
    servers = translation.fields.get("mcp_servers")
    if secrets := secrets_in(servers, ["authorization_token"]):
        body = Body.of(body.fields | {"mcp_servers": dump(servers)}, body.items)
    payload = Payload(body.raw, body.fragments())
    verbatim = None if translation.dropped else payload  # for such a backend, only what is pinfold's own is dropped
    return without_secrets(payload.fragments, secrets), Original(body.fields, verbatim, body.items, secrets)
