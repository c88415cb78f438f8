"""Finds the credentials in a request's fields, headers and query, so that they go upstream but not into the log."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from pinfold.core.json import dump, load
from pinfold.wire.body import Fragments
from pinfold.wire.chat.request import ChatRequest

NOT_STORED = "(not stored)"
_CREDENTIAL = re.compile(
    r"key|token|.*(?:apikeys?|secrets?|password|credentials?|authorization|authentication|headers|cookies?"
    r"|connectionstring|(?:access|secret|private|subscription|embedding|search|license|master|client)key(?:id)?"
    r"|(?:access|auth|api|bearer|refresh|session|authorization|oauth|ad|id|hf)token|auth)"
)
# These hold schemas or text for the model, in which such a name is only a name.
_FOR_THE_MODEL = {
    "function",
    "functions",
    "custom",
    "response_format",
    "structured_outputs",
    "guided_json",
    "documents",
}
_IN_A_TOOL = re.compile(rb'"type"\s*:\s*"(?!function"|custom"|string"|object"|array"|integer"|number"|boolean"|null")')
_LIST = msgspec.json.Decoder(list[msgspec.Raw])
LEAST_ECHOED = 8  # characters; a shorter value, such as "none", stands in other text by chance


class _Mask(NamedTuple):
    pattern: re.Pattern[bytes]
    masked: bytes


class Credentials:
    """Those of one request. They are told by their names, at any depth of its fields and of its hosted tools."""

    def __init__(self, request: ChatRequest) -> None:
        self._masks: list[_Mask] = []
        self._values: list[str] = []
        for name, raw, value in _places(request):
            found = len(self._values)
            masked = self._without(name, value, inside=False)
            if len(self._values) > found:
                spellings = b"|".join(map(re.escape, {raw, dump(value)}))
                # A long value is a fragment of its own, and a short one follows its name.
                before = rb"\A|" + re.escape(dump(name)) + rb"\s*:\s*" if isinstance(value, str) else b""
                self._masks.append(_Mask(re.compile(b"(%s)(?:%s)" % (before, spellings)), dump(masked)))

    def in_body(self, fragments: Fragments) -> Fragments:
        """The request, or a body made from it, as it may be stored."""
        for pattern, masked in self._masks:
            replacement = rb"\g<1>" + masked.replace(b"\\", rb"\\")
            fragments = tuple(pattern.sub(replacement, fragment) for fragment in fragments)
        return fragments

    def in_reply(self, reply: bytes) -> bytes:
        """A backend's error may repeat the request."""
        return _masked(reply, self._values)

    def _without(self, name: str, value: Any, *, inside: bool) -> Any:
        """`inside` says that the value is part of a credential, as a header is."""
        if name in _FOR_THE_MODEL:
            return value
        inside = inside or _is_credential(name)
        if isinstance(value, dict):
            return {key: self._without(key, item, inside=inside) for key, item in value.items()}
        if isinstance(value, list):
            return [self._without("", item, inside=inside) for item in value]
        if inside and value and isinstance(value, str) and name != "type":
            self._values.append(value)
            return NOT_STORED
        return value


def without_keys(error: bytes, sent: Iterable[tuple[str, str]]) -> bytes:
    """An error without the credentials among the headers and query parameters that were sent, which it may repeat."""
    keys = (value for name, value in sent if _is_credential(name) or _is_credential(name.rpartition("-")[2]))
    return _masked(error, (key.rpartition(" ")[2] for key in keys))  # less a scheme, such as `Bearer`


def _is_credential(name: str) -> bool:
    return bool(len(name) < 100 and _CREDENTIAL.fullmatch(re.sub(r"[^a-z]", "", name.lower())))


def _masked(text: bytes, values: Iterable[str]) -> bytes:
    for value in values:
        if len(value) >= LEAST_ECHOED:
            text = text.replace(dump(value)[1:-1], NOT_STORED.encode())
    return text


def _places(request: ChatRequest) -> Iterator[tuple[str, bytes, Any]]:
    """The name, the bytes and the value of each field, and of each tool if some are not the client's own functions."""
    for name, value in request.options.items():
        if isinstance(value, str | dict | list):
            yield name, request.body.fields[name], value
    if _IN_A_TOOL.search(request.tools.raw):
        try:
            tools = list(map(bytes, _LIST.decode(request.tools.raw)))
        except msgspec.DecodeError:  # half a surrogate pair
            tools = [request.tools.raw]
        yield from (("", raw, load(raw)) for raw in tools)
