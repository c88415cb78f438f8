"""Shrinks one text by its kind of content. What stays is byte-exact, and what goes is marked with its ref."""

from collections.abc import Callable, Collection

from pinfold.compiler.shrink.kinds import is_prose
from pinfold.compiler.shrink.lines import Lines
from pinfold.compiler.shrink.records import Records, as_json
from pinfold.core.markers import marker
from pinfold.core.message import Count

__all__ = ["excerpt", "is_prose", "shrink", "within"]


def shrink(
    text: str, number: int, tokens: int, count: Count, *, readable: bool = False, wanted: Collection[str] = ()
) -> str:
    """At most `tokens` long, unless even a bare note is longer. Lines with `wanted` names are kept first."""
    size = count(text)
    if size <= tokens:
        return text
    density = len(text) / size
    value = as_json(text)
    cutter = Records(value, wanted) if value else Lines(text, number, int(tokens * density / 3), wanted)
    note = f"m{number} is shown in part; the original is intact" + "; readChunk reads any ref" * readable
    shrunk = within(tokens, count, lambda room: f"{marker(note)}\n{cutter.cut(int(room * density) - len(note))}")
    return marker(f"m{number} omitted") if shrunk is None else shrunk


def excerpt(text: str, number: int, tokens: int, count: Count) -> str:
    """As `shrink`, without the opening note, for a text that is quoted under a heading."""
    size = count(text)
    if size <= tokens:
        return text
    density = len(text) / size
    lines = Lines(text, number, int(tokens * density / 2))
    return within(tokens, count, lambda room: lines.cut(int(room * density))) or "…"


def within(tokens: int, count: Count, write: Callable[[int], str]) -> str | None:
    """Calls `write`, which can only estimate sizes, with less and less room until its text fits."""
    room = tokens
    for attempt in range(8):
        text = write(room)
        if (size := count(text)) <= tokens:
            return text
        room = int(room * tokens / size * (0.99 - 0.04 * attempt**1.5))
    return None
