"""A JSON request: its bytes as fragments, and its fields."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pinfold.core.errors import ApiError
from pinfold.core.json import TOO_DEEP, Json, dump

# ----------------------------------------------------------------------------------------------------------------------
# A JSON request as a list of byte fragments, so that what a client resends is never parsed or stored twice.

Fragments = tuple[bytes, ...]

MAX_VALUES = 2_000_000

_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])
_LIST = msgspec.json.Decoder(list[msgspec.Raw])
_BYTES_AT_ONCE, _ITEMS_AT_ONCE = 2**17, 64  # so that a large body is never copied whole
_OPENING = 5  # bytes
_OWN_FRAGMENT = 128  # bytes; a smaller field costs less to store again than to point at


class Payload(NamedTuple):
    """A body on its way upstream."""

    raw: bytes
    fragments: Fragments
    """The body's bytes, in the pieces in which they are stored."""

    @classmethod
    def joined(cls, fragments: Fragments) -> "Payload":
        return cls(b"".join(fragments), fragments)


class Body(Struct, frozen=True):
    raw: bytes
    name: str
    """The field that holds the history."""
    fields: dict[str, bytes]
    """Every top-level value as it was written, in order. Where there are `items`, their field is left empty."""
    items: list[bytes]
    """The history's entries, if it is a list."""
    pieces: Fragments = ()
    """What `raw` was joined from, if it was."""

    @classmethod
    def of(cls, fields: dict[str, bytes], items: list[bytes], name: str = "messages") -> "Body":
        """A body made of values that are JSON already. `fields` holds the place of the history, as `name`."""
        pieces = assemble(fields, items, name)
        return cls(b"".join(pieces), name, fields, items, pieces)

    def fragments(self) -> Fragments:
        """Pieces that join to `raw`."""
        if self.pieces:
            return self.pieces
        pieces: list[bytes] = []
        start = 0
        for name, value in self.fields.items():
            if name == self.name and self.items:
                start = self._cut_list(self.items, pieces, start)
            elif len(value) >= _OWN_FRAGMENT:
                start = self._cut(value, pieces, start)
        return (*pieces, self.raw[start:])

    def _cut(self, value: bytes, pieces: list[bytes], start: int) -> int:
        at = self.raw.find(value[:_OPENING], start)  # to search for all of it, Python would first study all of it
        if not self.raw.startswith(value, at):
            at = self.raw.find(value, start)
        if at < 0:  # a repeated field name can put a value out of order
            return start
        pieces += self.raw[start:at], value
        return at + len(value)

    def _cut_list(self, items: Sequence[bytes], pieces: list[bytes], start: int) -> int:
        for at in range(0, len(items), _ITEMS_AT_ONCE):
            some = items[at : at + _ITEMS_AT_ONCE]
            # A serialiser puts the same bytes between all entries, so one comparison can place many.
            if at and pieces and self.raw.startswith(joined := pieces[-2].join([b"", *some]), start):
                pieces += chain.from_iterable(zip(repeat(pieces[-2]), some))
                start += len(joined)
            else:
                for item in some:
                    start = self._cut(item, pieces, start)
        return start


def has_too_many_values(raw: bytes) -> bool:
    """Parsed, a value takes up to thirty times its bytes, so they are counted first: one a comma or an opening."""
    whole = np.frombuffer(raw, np.uint8)
    parts = [whole[start : start + _BYTES_AT_ONCE] for start in range(0, len(raw), _BYTES_AT_ONCE)]
    if sum(np.count_nonzero(_is_value(part)) for part in parts) <= MAX_VALUES:
        return False
    values = in_string = escaped = 0
    for part in parts:  # as before, but without those in strings
        part = part[escaped:]
        slashes = np.flatnonzero(part == ord("\\"))
        run_starts = np.maximum.accumulate(np.where(np.diff(slashes, prepend=-2) > 1, slashes, 0))
        escapes = slashes[(slashes - run_starts) % 2 == 0]
        is_quote = np.append(part == ord('"'), False)
        is_quote[escapes + 1] = False
        quotes, marks = np.flatnonzero(is_quote), np.flatnonzero(_is_value(part))
        values += int(np.count_nonzero(np.searchsorted(quotes, marks) % 2 == in_string))
        in_string, escaped = (in_string + len(quotes)) % 2, int(len(part) - 1 in escapes[-1:])
        if values > MAX_VALUES:
            return True
    return False


def _is_value(part: NDArray[np.uint8]) -> NDArray[np.bool_]:
    marks: NDArray[np.bool_] = (part == ord(",")) | (part == ord("[")) | (part == ord("{"))
    return marks


def split(raw: bytes, name: str, max_items: int) -> Body:
    try:
        try:
            fields, items = _split(raw, name, max_items, bytes)
        except msgspec.DecodeError:
            # Half a surrogate pair is legal JSON that msgspec refuses. Hide such escapes behind bytes that UTF-8 lacks.
            raw.decode()
            masked = raw.replace(rb"\ud", b"\\/\xff").replace(rb"\uD", b"\\/\xfe")
            fields, items = _split(masked, name, max_items, _unmask)
    except RecursionError:
        raise ApiError(400, "invalid_json", f"The body's {TOO_DEEP}.") from None
    except (msgspec.MsgspecError, ValueError) as error:
        raise ApiError(400, "invalid_json", f"The body must be a JSON object in UTF-8: {error}.") from None
    return Body(raw, name, fields, items)


def _unmask(value: msgspec.Raw) -> bytes:
    return bytes(value).replace(b"/\xff", b"ud").replace(b"/\xfe", b"uD")


def _split(
    raw: bytes, name: str, max_items: int, copy: Callable[[msgspec.Raw], bytes]
) -> tuple[dict[str, bytes], list[bytes]]:
    fields = _OBJECT.decode(raw)
    entries = _LIST.decode(fields[name]) if name in fields and memoryview(fields[name])[0] == ord("[") else []
    if len(entries) > max_items:
        raise ApiError(400, "too_many_messages", f"`{name}` has {len(entries)} entries; the limit is {max_items}.")
    # Copying the whole list as well would double the work on a long history.
    values = {key: b"" if key == name and entries else copy(value) for key, value in fields.items()}
    return values, list(map(copy, entries))


def assemble(fields: Mapping[str, bytes], messages: Sequence[bytes], history: str = "messages") -> Fragments:
    """A body from values that are JSON already."""
    pieces: list[bytes] = []
    glue = b"{"
    for name, value in fields.items():
        glue += dump(name) + b":"
        if name == history and not messages:
            glue += b"[],"
        elif name == history:
            pieces += chain.from_iterable(zip(chain([glue + b"["], repeat(b",")), messages, strict=False))
            glue = b"],"
        elif len(value) >= _OWN_FRAGMENT:
            pieces += glue, value
            glue = b","
        else:
            glue += value + b","
    return (*pieces, glue[:-1] + b"}")


# ----------------------------------------------------------------------------------------------------------------------
# Reads a request's fields, and names the one at fault.

T = TypeVar("T")
_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}


def invalid(path: str, problem: str, code: str = "invalid_request") -> ApiError:
    return ApiError(400, code, f"`{path}` {problem}", param=path)


class CompactionRefused(ApiError):
    """For a provider's own compaction. Its result is opaque, so nobody could tell whether a pin is still in it."""

    def __init__(self, path: str) -> None:
        problem = "belongs to the provider's own compaction, which could hide a pin."
        advice = "Send the whole history instead: pinfold folds it to fit."
        super().__init__(400, "unsupported", f"`{path}` {problem} {advice}", param=path)


def optional(source: Json, name: str, kind: type[T], path: str = "") -> T | None:
    return None if source.get(name) is None else required(source, name, kind, path)


def required(source: Json, name: str, kind: type[T], path: str = "") -> T:
    value = source.get(name)
    if type(value) is not kind:
        raise invalid(f"{path}.{name}".lstrip("."), f"must be {_KINDS[kind]}.")
    return value


def objects(source: Json, name: str, path: str = "") -> Iterator[tuple[str, Json]]:
    """The objects in a list field, each after its path."""
    for index, value in enumerate(optional(source, name, list, path) or []):
        where = f"{path}.{name}[{index}]".lstrip(".")
        if not isinstance(value, dict):
            raise invalid(where, "must be an object.")
        yield where, value


def present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def without(source: Json, *names: str) -> Json:
    return {name: value for name, value in source.items() if name not in names}


def overlaid(below: Json, above: Json) -> Json:
    """The fields of both, at any depth. Where they differ, `above` wins."""
    merged = below | above
    for name, value in below.items():
        if isinstance(value, dict) and isinstance(above.get(name), dict):
            merged[name] = overlaid(value, above[name])
    return merged


def pick(source: Json, *names: str) -> Json:
    return {name: source[name] for name in names if source.get(name) is not None}
