"""Reads stored bodies. A long conversation repeats its messages in every turn, so each is parsed once."""

import secrets
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

from pinfold.audit.originals import parse
from pinfold.core.errors import ApiError
from pinfold.core.json import load
from pinfold.core.message import SYSTEM_ROLES, Message, clean
from pinfold.store.records import Damaged
from pinfold.wire.body import Fragments, split
from pinfold.wire.chat.message import is_text_part

_HOLE = f'"{secrets.token_hex(6)}"'.encode()
_NO_LIMIT = 2**31


class StoredBody(NamedTuple):
    fields: dict[str, bytes]
    """All but the messages, as they were written."""
    messages: list[bytes]
    first: int | None = None
    """The fragment that is the first message. None if the body was not cut at its messages."""

    def fragment_of(self, message: int) -> int | None:
        return self.first + 2 * message if self.first and 0 <= message < len(self.messages) else None


def read_body(fragments: Fragments, history: str = "messages") -> StoredBody:
    """Every second fragment is a whole value, so only what lies between them needs parsing."""
    try:
        return _read_around(fragments, history) or _read(b"".join(fragments), history)
    except ApiError:
        raise Damaged("a stored body is not a chat request") from None


def _read(raw: bytes, history: str) -> StoredBody:
    body = split(raw, history, _NO_LIMIT)
    return StoredBody(dict(body.fields), body.items)


def _read_around(fragments: Fragments, history: str) -> StoredBody | None:
    """None if the fragments were not cut at values."""
    values = fragments[1::2]
    try:
        fields, holes, _ = _read(_HOLE.join(fragments[::2]), history)
    except ApiError:
        return None
    if holes.count(_HOLE) != len(holes) or len(holes) + list(fields.values()).count(_HOLE) != len(values):
        return None
    messages, first, at = [], None, 0
    for name, value in fields.items():
        if name == history:
            messages, first, at = list(values[at : at + len(holes)]), 2 * at + 1, at + len(holes)
        elif value == _HOLE:
            fields[name], at = values[at], at + 1
    return StoredBody(fields, messages, first)


@dataclass(frozen=True)
class Parsed:
    message: Message

    @cached_property
    def _json(self) -> dict[str, Any]:
        return dict(load(self.message.raw))

    @cached_property
    def texts(self) -> list[str]:
        """The runs of text, which only images divide."""
        if not self.message.images:
            return [self.message.text]
        parts = filter(is_text_part, self._json["content"])
        return [clean(part if isinstance(part, str) else part["text"]) for part in parts]

    @cached_property
    def media(self) -> list[Any]:
        return [part for part in self._json["content"] if not is_text_part(part)] if self.message.images else []

    @cached_property
    def envelope(self) -> dict[str, Any]:
        """Its role, calls and other fields."""
        return {name: value for name, value in self._json.items() if name != "content"}


class Reader:
    """Lives for one request, so it holds nothing that erasure would have to clear."""

    def __init__(self) -> None:
        self.parsed = parsed = cache(self._parse)
        self.is_system = cache(lambda raw: parsed(raw).message.role in SYSTEM_ROLES)

    @staticmethod
    def _parse(raw: bytes) -> Parsed:
        try:
            return Parsed(parse(raw))
        except ValueError:
            raise Damaged("a stored message is not a chat message") from None

    def message(self, raw: bytes) -> Message:
        return self.parsed(raw).message
