"""Shrinks one text by its kind of content. What stays is byte-exact, and what goes is marked with its ref."""

from collections import Counter
from collections.abc import Callable, Collection

from pinfold.compiler.analysis.names import names
from pinfold.compiler.analysis.plain_text import unwrapped, without_base64, without_escapes
from pinfold.compiler.shrink.kinds import is_prose
from pinfold.compiler.shrink.lines import Lines
from pinfold.compiler.shrink.records import JsonRecords, as_json
from pinfold.core.markers import marker
from pinfold.core.message import Count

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
    """The names in a text's two ends: wanted ones, then those that recur. A bare number says nothing alone."""
    ends = text if len(text) <= 2 * _NAMES_FROM else f"{text[:_NAMES_FROM]}\n{text[-_NAMES_FROM:]}"
    ends = without_escapes(ends) if escaped else ends
    lines = Counter(name for line in ends.split("\n") for name in names(line) if not name[0].isdigit())
    return sorted(lines, key=lambda name: (name not in wanted, -min(lines[name], 3)))


def _missing(ranked: list[str], kept: str, characters: int) -> list[str]:
    shown, listed = set(names(kept)), []
    for name in ranked:
        if name not in shown and (characters := characters - len(name) - 2) > 50:
            listed.append(name)
            shown.update(names(name))
    return [marker("names in the omitted parts"), " ".join(listed)] if listed else []


def excerpt(text: str, number: int, tokens: int, count: Count) -> str:
    """As `shrink`, without the opening note, for a text that is quoted under a heading."""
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
