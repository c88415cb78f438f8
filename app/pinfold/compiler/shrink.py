"""Shrinks one text by its kind of content. What stays is byte-exact, and what goes is named."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from statistics import fmean, pstdev

import msgspec
from msgspec import Raw

from pinfold.compiler.analysis.passages import is_id, names
from pinfold.compiler.analysis.plain_text import unwrapped, without_base64, without_escapes
from pinfold.compiler.line_choice import Lines, is_prose
from pinfold.core.message import Count, marker, quote

# ----------------------------------------------------------------------------------------------------------------------
# Shrinks JSON to its shape and a sample of records, with errors and outliers first. Values stay as written.

Record = dict[str, str]
"""Each value's JSON text, by its dotted path."""

_OBJECT, _ARRAY = msgspec.json.Decoder(dict[str, Raw]), msgspec.json.Decoder(list[Raw])
_DEEPEST = 6
_FEWEST_ROWS = 6  # wide records lose keys until this many fit
_MOST_RECORDS = 20_000  # of a longer array, only the two ends and the failures are looked at
_SMALLEST_RECORD = 12  # characters between commas, on average
_FAILED = re.compile(r'"(?:error|err|fail(?:ed|ure)?|fatal|critical|exception|denied|timeout)\b[^"]*"(?!\s*:)', re.I)
_ERROR_KEY = re.compile(r'"(?:errors?|exception|failure)"\s*:\s*(?!\s|null|false|0|""|\[\]|\{\})', re.I)
_NUMBER = re.compile(r"-?\d{1,30}(?:\.\d{1,30})?")
_NOTE = 70  # characters that a note costs, roughly


def as_json(text: str) -> str | None:
    """The text if it is a JSON object or array, an array of its lines if it is JSON Lines, else None."""
    text = text.strip()
    if not text.startswith(("{", "[")):
        return None
    for candidate in (text, "[" + ",".join(filter(str.strip, text.split("\n"))) + "]"):
        try:
            msgspec.json.decode(candidate, type=Raw)
        except (msgspec.DecodeError, RecursionError):
            continue
        return candidate
    return None


def _fields(value: str) -> Record:
    return {quote(key): bytes(raw).decode() for key, raw in _OBJECT.decode(value).items()}


def _flat(value: str, path: str = "", depth: int = 0) -> Record:
    if not value.startswith("{") or depth == 3 or not (fields := _fields(value)):
        return {path: value}
    parts = (_flat(item, f"{path}.{key}" if path else key, depth + 1) for key, item in fields.items())
    return {key: item for part in parts for key, item in part.items()}


class JsonRecords:
    def __init__(self, value: str, wanted: Collection[str] = ()) -> None:
        self.value, self.wanted = value, wanted
        self._tables: dict[str, _Table] = {}

    def cut(self, characters: int) -> str:
        return "\n".join(self._value("$", self.value, characters, 0))

    def _value(self, path: str, value: str, room: int, depth: int) -> Iterator[str]:
        if len(path) + len(value) + 2 <= max(room, _NOTE):
            yield f"{path}: {value}"
        elif room < 3 * _NOTE or depth == _DEEPEST or value[0] not in '{["':
            yield marker(f"{path} omitted, {len(value)} characters")
        elif value[0] == "{":
            yield from self._object(path, value, room, depth)
        elif value[0] == "[":
            yield from self._array(path, value, room, depth)
        else:
            text = unwrapped(quote(msgspec.json.decode(value, type=str)))
            yield marker(f"{path} is this text")
            yield Lines(text, None, room // 2, self.wanted).cut(room - _NOTE)

    def _object(self, path: str, value: str, room: int, depth: int) -> Iterator[str]:
        fields = list(_fields(value).items())
        if len(fields) * _NOTE > room:  # a map of records, not a record
            yield from self._table(path, fields, room)
            return
        shares = {}
        for left, (key, item) in zip(range(len(fields), 0, -1), sorted(fields, key=lambda f: len(f[1])), strict=True):
            shares[key] = min(len(path) + len(key) + len(item) + 3, room // left)
            room -= shares[key]
        for key, item in fields:
            yield from self._value(f"{path}.{key}", item, shares[key], depth + 1)

    def _array(self, path: str, value: str, room: int, depth: int) -> Iterator[str]:
        if value.count(",") > max(_MOST_RECORDS, len(value) // _SMALLEST_RECORD):
            # So many tiny items would take far more memory than their text does.
            yield marker(f"{path} is this list")
            yield Lines(value, None, room // 2, self.wanted).cut(room - _NOTE)
            return
        items = [bytes(raw).decode() for raw in _ARRAY.decode(value)]
        if len(items) <= 3:
            for index, item in enumerate(items):
                yield from self._value(f"{path}[{index}]", item, room // len(items), depth + 1)
        elif len(rows := self._table(path, [(str(i), item) for i, item in enumerate(items)], room)) > 1:
            yield from rows
        else:
            yield marker(f"{path} has {len(items)} items; all but the first are omitted")
            yield from self._value(f"{path}[0]", items[0], room - _NOTE, depth + 1)

    def _table(self, path: str, items: list[tuple[str, str]], room: int) -> list[str]:
        if path not in self._tables:
            self._tables[path] = _Table(items, self.wanted)
        return self._tables[path].cut(path, room)


class _Table:
    """Records as rows under one list of keys."""

    def __init__(self, items: list[tuple[str, str]], wanted: Collection[str]) -> None:
        self.total = len(items)
        failed = {label for label, item in items if _FAILED.search(item) or _ERROR_KEY.search(item)}
        ends = _MOST_RECORDS // 2
        items = [item for at, item in enumerate(items) if at < ends or at >= len(items) - ends or item[0] in failed]
        self.labels = [label for label, _ in items]
        self.records = [_flat(item) for _, item in items]
        columns: dict[str, Counter[str]] = {}
        for record in self.records:
            for key, value in record.items():
                columns.setdefault(key, Counter())[value] += 1
        common = {key: values for key, values in columns.items() if values.total() * 2 > len(items)}
        self.same = {key: next(iter(values)) for key, values in common.items() if [*values.values()] == [self.total]}
        self.keys = [key for key in common if key not in self.same]
        self.widths = {key: fmean(map(len, values)) for key, values in common.items()}
        worth = _oddness(self.records, common)
        for at, (label, item) in enumerate(items):
            worth[at] += 20 * (at in (0, len(items) - 1)) + 10 * (label in failed)
            worth[at] += 8 * bool(wanted and any(name in wanted for name in names(f"{label} {item}")))
        self.order = sorted(range(len(items)), key=lambda at: -worth[at])

    def _row(self, at: int, keys: list[str]) -> str:
        record = self.records[at]
        others = [f"{key}: {value}" for key, value in record.items() if key not in self.widths]
        return f"[{self.labels[at]}] " + " | ".join([*(record.get(key, "-") for key in keys), *others])

    def _narrowest(self, keys: Collection[str], room: float) -> list[str]:
        """As many of these keys as fit, in their own order. Plain values come before nested ones and links."""
        chosen: set[str] = set()
        for key in sorted(keys, key=lambda key: self.widths[key] * (1 + key.count(".")) + len(key)):
            if (room := room - self.widths[key] - 3 - len(key) / _FEWEST_ROWS) >= 0 or not chosen:
                chosen.add(key)
        return [key for key in keys if key in chosen]

    def cut(self, path: str, room: int) -> list[str]:
        keys = self._narrowest(self.keys, room * 0.7 / min(self.total, _FEWEST_ROWS))
        same = self._narrowest(self.same, room / 12)
        head = ["in every item: " + " | ".join(f"{key}: {self.same[key]}" for key in same)] * bool(same)
        if left := len(self.widths) - len(keys) - len(same):
            head.append(marker(f"{left} more keys omitted"))
        head += ["keys: " + " | ".join(keys)] * any(keys)
        room -= sum(map(len, head)) + len(path) + _NOTE
        rows = {}
        for at in self.order:
            if room < 10:
                break
            if len(row := self._row(at, keys)) < room:
                rows[at] = row
                room -= len(row) + 1
        note = f"{path} has {self.total} items" + "; those not listed are omitted" * (len(rows) < self.total)
        return [marker(note), *(head if rows else []), *(rows[at] for at in sorted(rows))]


def _oddness(records: list[Record], common: dict[str, Counter[str]]) -> list[float]:
    """High for a record with a rare key, a rare value of a key that has few, or a number far from the others."""
    worth = [3.0 * any(key not in common for key in record) for record in records]
    for key, values in common.items():
        odd: dict[str, float] = {}
        if len(values) * 5 <= values.total() and len(values) <= 12:
            odd = {value: 3 + 3 / times for value, times in values.items() if times * 20 <= values.total()}
        elif all(map(_NUMBER.fullmatch, values)):
            numbers = [float(value) for value in values.elements()]
            mean, spread = fmean(numbers), pstdev(numbers) or 1
            odd = {value: min(far, 7) for value in values if (far := abs(float(value) - mean) / spread) > 3}
        for at, record in enumerate(records if odd else ()):
            worth[at] = max(worth[at], odd.get(record.get(key, ""), 0))
    return worth


# ----------------------------------------------------------------------------------------------------------------------
# Shrinks one text by its kind of content. What stays is byte-exact, and what goes is marked with its ref.

__all__ = ["excerpt", "is_prose", "shrink", "within"]

NAME_SHARE = 0.2
_NAMES_FROM = 60_000  # characters


def shrink(
    text: str, number: int, tokens: int, count: Count, *, readable: bool = False, wanted: Collection[str] = ()
) -> str:
    """At most `tokens` long, unless even a bare note is longer. Lines with `wanted` names are kept first."""
    size = count(text)
    if size <= max(tokens, 0):
        return text
    note = f"m{number} is shown in part; the original is intact" + ("; readChunk reads any ref" if readable else "")
    value = as_json(text)
    if value:
        readable_text = without_base64(text)
        value = value if readable_text == text else as_json(readable_text)
    else:
        readable_text = unwrapped(without_base64(text))
    has_refs = readable_text.count("\n") == text.count("\n")
    if readable_text != text:
        text, size = readable_text, count(readable_text)
        if size + count(marker(note)) < tokens:
            return f"{marker(note)}\n{text}"
    density = len(text) / max(size, 1)
    longest = int(tokens * density / 3)
    cutter = JsonRecords(value, wanted) if value else Lines(text, number if has_refs else None, longest, wanted)
    rarity = _names(text, wanted, escaped=bool(value))

    def write(room: int) -> str:
        listing = min(int(room * NAME_SHARE), 4 * len(rarity))
        kept = cutter.cut(int((room - listing) * density) - len(note))
        return "\n".join([marker(note), kept, *_missing(rarity, kept, 4 * listing)])

    shrunk = within(tokens, count, write)
    return marker(f"m{number} omitted") if shrunk is None else shrunk


def _names(text: str, wanted: Collection[str], *, escaped: bool) -> list[str]:
    """The names in a text's two ends: wanted ones, then those that recur. An id says nothing without its line."""
    ends = text if len(text) <= 2 * _NAMES_FROM else f"{text[:_NAMES_FROM]}\n{text[-_NAMES_FROM:]}"
    ends = without_escapes(ends) if escaped else ends
    lines = Counter(name for line in ends.split("\n") for name in names(line) if not is_id(name))
    return sorted(lines, key=lambda name: (name not in wanted, -min(lines[name], 3)))


def _missing(ranked: list[str], kept: str, characters: int) -> list[str]:
    shown, listed = set(names(kept)), []
    for name in ranked:
        if name not in shown and (characters := characters - len(name) - 2) > 50:
            listed.append(name)
            shown.update(names(name))
    return [marker("names in the omitted parts"), " ".join(listed)] if listed else []


def excerpt(text: str, number: int, tokens: int, count: Count) -> str:
    """Shrinks a text that is quoted under a heading, and so needs no opening note."""
    size = count(text)
    if size <= max(tokens, 0):
        return text
    density = len(text) / size
    lines = Lines(text, number, int(tokens * density / 2))
    return within(tokens, count, lambda room: lines.cut(int(room * density))) or "…"


def within(tokens: int, count: Count, write: Callable[[int], str]) -> str | None:
    """Calls `write`, which can only estimate sizes, with more or less room until its text just fits."""
    best, best_size = None, -1
    room, too_much = tokens, 2 * tokens + 1
    for attempt in range(8):
        text = write(room)
        size = count(text)
        if size > tokens:
            too_much = room
        elif size > best_size:
            best, best_size = text, size
        if best is not None and (attempt >= 2 or best_size >= 0.96 * tokens):
            break
        room = min(int(room * tokens / max(size, 1) * (0.985 - 0.02 * attempt**2)), too_much - 1)
    return best
