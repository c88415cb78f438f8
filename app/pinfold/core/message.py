"""A chat message, its ref such as `m12`, and the markers by which the gateway speaks beside it."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import Struct

# ----------------------------------------------------------------------------------------------------------------------
# One chat message, parsed once and shared by every turn that resends it.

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
        """A call as text: its name, then each argument unescaped, so that code keeps its own lines."""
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
        """A message's searchable text. Line numbers in refs count its lines, from 1."""
        return self._joined_body if self.calls or self.reasoning else self.text

    @cached_property
    def _joined_body(self) -> str:
        return "\n".join(filter(None, [self.text, *(call.readable() for call in self.calls), self.reasoning]))


# ----------------------------------------------------------------------------------------------------------------------
# Refs: `m12` is message 12 of a branch's transcript, and `m12:40-60` is a range of its lines.

Runs = tuple[tuple[int, int], ...]
"""Message numbers as inclusive ranges."""

_REF = re.compile(r"m([0-9]{1,9})(?::([0-9]{1,9})(?:-([0-9]{1,9}))?)?")


class Ref(NamedTuple):
    number: int
    first: int | None = None
    last: int | None = None

    def __str__(self) -> str:
        if self.first is None:
            return f"m{self.number}"
        return f"m{self.number}:{self.first}" + ("" if self.last in (None, self.first) else f"-{self.last}")

    def cut(self, body: str) -> str:
        """The lines of a message's body that this ref names, byte for byte."""
        if self.first is None:
            return body
        return "\n".join(body.split("\n")[max(self.first - 1, 0) : self.last or self.first])


def parse_ref(text: str) -> Ref | None:
    match = _REF.fullmatch(text.strip())
    if not match:
        return None
    number, first, last = match.groups()
    return Ref(int(number), int(first) if first else None, int(last) if last else None)


def to_runs(numbers: Iterable[int]) -> Runs:
    runs: list[tuple[int, int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] >= number - 1:
            runs[-1] = (runs[-1][0], number)
        else:
            runs.append((number, number))
    return tuple(runs)


def from_runs(runs: Runs) -> list[int]:
    return [number for first, last in runs for number in range(first, last + 1)]


def name_runs(runs: Runs) -> str:
    """Runs of messages as refs, such as `m1-m19, m21`."""
    return ", ".join(f"m{first}" if first == last else f"m{first}-m{last}" for first, last in runs)


# ----------------------------------------------------------------------------------------------------------------------
# The gateway's own voice in a prompt, and the quoting that stops other text from borrowing it.

MARKER_START = "[pinfold: "
WITHDRAWN = "(withdrawn)"
"""All the text of a message that its client has taken back."""
_IMITATION = re.compile(
    r"(?<=[\[［【⟦])(?=[\s\u200b-\u200f\u2060/]{0,8}pinfold[\s\u200b-\u200f\u2060]{0,8}[:：])", re.I
)


def marker(text: str) -> str:
    return f"{MARKER_START}{text}]"


def imitates(text: str) -> bool:
    return "pinfold" in text.lower() and bool(_IMITATION.search(text))


def quote(text: str) -> str:
    """Defuses imitations of the gateway's markers. All history or model text needs it before it joins real ones."""
    return _IMITATION.sub("quoted, not from ", text) if imitates(text) else text
