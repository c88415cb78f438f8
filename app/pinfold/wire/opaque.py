"""What a provider needs back and the gateway cannot read: signatures, encrypted reasoning and fields of its own.

In chat form these are extra fields of a message or a call. A chat backend's keep their names, such as Gemini's
`extra_content`. Those of another API stand in the one field that is named after it, which no other API is sent.

A client whose API has no place for them gets them packed into a string that it will send back unread.

In a stream, such a backend's own events travel beside their translation, each in a chunk with no choices. A client of
the same API gets from them whatever the translation has no place for. They are not stored.
"""

import base64
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from pinfold.core.json import Json, dump, load

MESSAGES = "native_messages"
RESPONSES = "native_responses"
NATIVE_FIELDS = (MESSAGES, RESPONSES)
ENVELOPE = "native_envelope"
"""Holds the fields of a client's own message, beside its role and content, that are not known here."""
REMOVED = {"type": "removed"}
"""Stands in an outline where an edit has taken out the reasoning."""

_KNOWN_OF_MESSAGE = {
    *("role", "content", "refusal", "reasoning", "reasoning_content"),
    *("tool_calls", "function_call", "tool_call_id", "pinfold"),
}
_KNOWN_OF_CALL = {"id", "index", "type", "function", "custom"}
_STREAMED_DETAILS = {"reasoning.text": "text", "reasoning.summary": "summary"}
_THINKING = ("thinking", "reasoning")
_REASONING_LEFT_OUT = "(left out)"
PACKED = "pinfold-opaque:"


def message_extras(message: Json) -> Json:
    return {name: value for name, value in message.items() if value and name not in _KNOWN_OF_MESSAGE}


def call_extras(call: Json) -> Json:
    return {name: value for name, value in call.items() if value and name not in _KNOWN_OF_CALL}


def signed_like(some: list[Json], calls: list[Json]) -> list[Json]:
    """Some of a reply's calls, to stand as a step of their own. Gemini signs a step on its first call alone."""
    signature = calls[0].get("extra_content") if calls else None
    if not signature or not some or some[0].get("extra_content"):
        return some
    return [{**some[0], "extra_content": signature}, *some[1:]]


def merge_extras(target: Json, extras: Json) -> None:
    """Lists arrive in pieces, and are joined. Any other value arrives whole."""
    for name, value in extras.items():
        if isinstance(value, list) and isinstance(target.get(name), list):
            for entry in value:
                _append(target[name], entry)
        else:
            target[name] = list(value) if isinstance(value, list) else value


def _append(entries: list[Any], entry: Any) -> None:
    """OpenRouter streams the text of one of its `reasoning_details` as many entries, and the signature after them."""
    last, kind = entries[-1] if entries else None, entry.get("type") if isinstance(entry, dict) else None
    name = _STREAMED_DETAILS.get(kind) if isinstance(kind, str) else None
    if name and isinstance(last, dict) and (last.get("type"), last.get("index")) == (kind, entry.get("index")):
        entries[-1] = last | {key: value for key, value in entry.items() if value}
        entries[-1][name] = f"{last.get(name) or ''}{entry.get(name) or ''}"
    else:
        entries.append(entry)


def without_reasoning(message: Json) -> Json:
    """An assistant message whose reasoning an edit has left out. What a provider insists on beside a call stays."""
    kept = {name: value for name, value in message.items() if not name.startswith("reasoning")}
    if message.get("tool_calls"):
        kept |= {"reasoning_content": _REASONING_LEFT_OUT} if message.get("reasoning_content") else {}  # DeepSeek
        kept |= {"reasoning_details": message["reasoning_details"]} if "reasoning_details" in message else {}
    for name in kept.keys() & NATIVE_FIELDS:
        kept[name] = [REMOVED if entry.get("type") in _THINKING else entry for entry in native_list(message, name)]
    return kept


def event_chunk(name: str, event: Json) -> Json:
    """A backend's own event, as a chunk. `name` is the native field of its API."""
    return {"choices": [], name: event}


def is_event_chunk(chunk: Json) -> bool:
    return not chunk.get("choices") and (MESSAGES in chunk or RESPONSES in chunk)


def native_list(message: Json, name: str) -> list[Json]:
    """An assistant message's blocks or items. A client or a backend may have put anything in that field."""
    value = message.get(name)
    entries = [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []
    return [{k: v for k, v in entry.items() if k != "index"} if "index" in entry else entry for entry in entries]


def numbered(chunk: Json, given: Counter[tuple[int, str]]) -> Json:
    """A chunk for a chat client, with an `index` on each block or item, by which OpenAI's SDK joins a stream's lists.

    `given` counts those of the stream so far. `native_list` takes the index off again.
    """
    choices = chunk.get("choices") or ()
    for at, choice in enumerate(choices):
        for name in NATIVE_FIELDS:
            if entries := native_list(choice.get("delta") or {}, name):
                key = choice.get("index", 0), name
                entries = [{**entry, "index": index} for index, entry in enumerate(entries, given[key])]
                given[key] += len(entries)
                choice = {**choice, "delta": {**choice["delta"], name: entries}}
                chunk = {**chunk, "choices": [*chunk["choices"][:at], choice, *choices[at + 1 :]]}
    return chunk


def native_fields(source: Json, name: str) -> Json:
    """The fields of a call, a part or a result that chat has no place for."""
    value = source.get(name)
    return value if isinstance(value, dict) else {}


def split_text(text: str, entries: list[Json]) -> list[str] | None:
    """Cuts a message's text at the `length` of each entry in its outline. None if the text has been edited since."""
    lengths = [length for entry in entries if isinstance(length := entry.get("length"), int) and length >= 0]
    if len(lengths) < len(entries) or sum(lengths) != len(text):
        return None
    return [text[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


@dataclass
class Parcel:
    """The extra fields of one assistant message and of its calls, on their way through a client."""

    fields: Json = field(default_factory=dict)
    calls: dict[str, Json] = field(default_factory=dict)
    """By call id."""

    def __bool__(self) -> bool:
        return bool(self.fields or self.calls)

    def add_message(self, message: Json, *, without: str = "") -> None:
        """`without` names the native field that the client's own API can carry as it is."""
        merge_extras(self.fields, {name: value for name, value in message_extras(message).items() if name != without})

    def add_call(self, id: str, call: Json, *, without: str = "") -> None:
        if extras := {name: value for name, value in call_extras(call).items() if name != without}:
            merge_extras(self.calls.setdefault(id, {}), extras)

    def take_packed(self) -> str:
        """Empties the parcel into a string. It is not secret."""
        packed = PACKED + base64.b64encode(dump([self.fields, self.calls])).decode()
        self.fields, self.calls = {}, {}
        return packed

    def add_packed(self, packed: str) -> bool:
        """False if the string is not one of ours. Only extra fields are taken from it, whatever a client put there."""
        if not packed.startswith(PACKED):
            return False
        try:
            fields, calls = load(base64.b64decode(packed.removeprefix(PACKED)))
            self.add_message(fields)
            for id, call in calls.items():
                self.add_call(id, call)
        except (ValueError, TypeError, AttributeError):
            return False
        return True

    def restore(self, message: Json) -> Json:
        """The chat message, with the extra fields back in their places."""
        if not self:
            return message
        restored = {**self.fields, **message}
        if calls := message.get("tool_calls"):
            restored["tool_calls"] = [{**self.calls.get(call["id"], {}), **call} for call in calls]
        return restored
