"""One chat message, parsed once and shared by every turn that resends it."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import Struct

Count = Callable[[str], int]

MESSAGE_TOKENS = 5  # what a chat template adds around each message
IMAGE_TOKENS = 800
MAX_PARSED_ARGUMENTS = 4_000_000  # characters; longer ones are treated as plain text, to bound memory
SYSTEM_ROLES = ("system", "developer")


def clean(text: str) -> str:
    """Replaces half surrogate pairs, which are legal in JSON but cannot be encoded."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _values(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _values(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _values(item, name)
    else:
        text = value if isinstance(value, str) else json.dumps(value)
        yield f"{name}:\n{text}" if "\n" in text else f"{name}: {text}"


class Call(NamedTuple):
    id: str
    name: str
    arguments: str

    def readable(self) -> str:
        """The name, then each argument unescaped, so that code in it keeps its own lines."""
        if len(self.arguments) <= MAX_PARSED_ARGUMENTS:
            with suppress(ValueError, RecursionError):
                return clean("\n".join([self.name, *_values(json.loads(self.arguments))]))
        return f"{self.name}\n{self.arguments}"


class Message(Struct, frozen=True, eq=False, dict=True, weakref=True):
    raw: bytes
    """The JSON object exactly as it was written."""
    role: str
    text: str
    calls: tuple[Call, ...]
    call_id: str
    reasoning: str
    images: int
    pin: str | None
    """The kind named by the message's `pinfold` field."""
    key: bytes
    """Equal for messages that differ only in ways that clients change when they resend them."""
    imitates: bool
    """Whether it holds text that looks like one of the gateway's own markers."""
    tokens: int
    name: str = ""
    """The speaker, where the client names one."""
    media_weights: tuple[int, ...] = ()
    """How many images each media part is worth. Empty where each is worth one."""
    call_ids: str = ""
    """The ids of `calls`, with spaces between them."""

    def shown_weights(self, left_out: int = 0) -> tuple[int, ...]:
        """`media_weights`, without the first `left_out` parts."""
        return self.media_weights[left_out:] if self.media_weights else (1,) * (self.images - left_out)

    @property
    def body(self) -> str:
        """All that can be searched and read. Line numbers in refs count its lines, from 1."""
        return self._joined_body if self.calls or self.reasoning else self.text

    @cached_property
    def _joined_body(self) -> str:
        return "\n".join(filter(None, [self.text, *(call.readable() for call in self.calls), self.reasoning]))
