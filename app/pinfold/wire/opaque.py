"""What a provider needs back and the gateway cannot read: signatures, encrypted reasoning and fields of its own.

In chat form these are extra fields of a message or a call. A chat backend's keep their names, such as Gemini's
`extra_content`. Those of another API stand in the one field that is named after it, which no other API is sent.

A client whose API has no place for them gets them packed into a string that it will send back unread.
"""

import base64
from dataclasses import dataclass, field

from pinfold.core.json import Json, dump, load

MESSAGES = "native_messages"
RESPONSES = "native_responses"
NATIVE_FIELDS = (MESSAGES, RESPONSES)

_KNOWN_OF_MESSAGE = {
    *("role", "content", "refusal", "reasoning", "reasoning_content"),
    *("tool_calls", "function_call", "tool_call_id", "pinfold"),
}
_KNOWN_OF_CALL = {"id", "index", "type", "function", "custom"}
_PACKED = "pinfold-opaque:"


def message_extras(message: Json) -> Json:
    return {name: value for name, value in message.items() if value and name not in _KNOWN_OF_MESSAGE}


def call_extras(call: Json) -> Json:
    return {name: value for name, value in call.items() if value and name not in _KNOWN_OF_CALL}


def merge_extras(target: Json, extras: Json) -> None:
    """Lists arrive in pieces, and are joined. Any other value arrives whole."""
    for name, value in extras.items():
        if isinstance(value, list) and isinstance(target.get(name), list):
            target[name] += value
        else:
            target[name] = list(value) if isinstance(value, list) else value


def native_list(message: Json, name: str) -> list[Json]:
    """An assistant message's blocks or items. A client or a backend may have put anything in that field."""
    value = message.get(name)
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def native_fields(source: Json, name: str) -> Json:
    """The fields of a call, a part or a result that chat has no place for."""
    value = source.get(name)
    return value if isinstance(value, dict) else {}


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
        packed = _PACKED + base64.b64encode(dump([self.fields, self.calls])).decode()
        self.fields, self.calls = {}, {}
        return packed

    def add_packed(self, packed: str) -> bool:
        """False if the string is not one of ours. Only extra fields are taken from it, whatever a client put there."""
        if not packed.startswith(_PACKED):
            return False
        try:
            fields, calls = load(base64.b64decode(packed.removeprefix(_PACKED)))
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
