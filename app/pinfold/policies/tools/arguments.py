"""Builds the schemas of the proxy's tools, which every prompt pays for, and reads the refs that models write."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from pinfold.core.context import Context
from pinfold.core.errors import ToolError
from pinfold.core.json import Json
from pinfold.core.message import Ref, clean

TEXT: Json = {"type": "string"}
TEXTS: Json = {"type": "array", "items": TEXT}
INTEGER: Json = {"type": "integer"}

_NUMBER = "([0-9]{1,9})"
_LINES = re.compile(f"m?{_NUMBER}(?::{_NUMBER}(?:-{_NUMBER})?)?(?:@{_NUMBER})?")
_MESSAGES = re.compile(f"m{_NUMBER}-m?{_NUMBER}")


def takes(optional: Collection[str] = (), **properties: Json) -> Json:
    """The schema of an object with these properties. All but the `optional` ones are required."""
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, **({"required": required} if required else {})}


class TextPosition(NamedTuple):
    """A ref, less its first `offset` characters: `m12:40@1600`. One line can be longer than any prompt."""

    ref: Ref
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.ref}@{self.offset}" if self.offset else str(self.ref)


def places(context: Context, written: str) -> list[TextPosition]:
    """One place, or one for each message of a range such as `m3-m9`."""
    text, newest = written.strip().lower().replace("–", "-"), len(context.transcript) - 1
    found = []
    if match := _MESSAGES.fullmatch(text):
        found = [TextPosition(Ref(number)) for number in range(int(match[1]), min(int(match[2]), newest) + 1)]
    elif (match := _LINES.fullmatch(text)) and int(match[1]) <= newest:
        first, last = (max(int(line), 1) if line else None for line in (match[2], match[3]))
        found = [TextPosition(Ref(int(match[1]), first, last), int(match[4] or 0))]
    if not found:
        raise ToolError(
            f"No such ref, so do not try it again. This conversation has m0 to m{newest}, and m0:5-9 names lines. "
            "searchContext finds the ref of a text."
        )
    return found


def message(context: Context, written: str) -> int:
    first, *others = places(context, written)
    if others or first.ref.first or first.offset:
        raise ToolError("This takes one whole message, such as m12. Each one's ref stands at its top.")
    return first.ref.number


def cleaned(value: Any) -> Any:
    """Arguments without half surrogate pairs, which cannot be stored."""
    if isinstance(value, dict):
        return {name: cleaned(item) for name, item in value.items()}
    if isinstance(value, list):
        return [cleaned(item) for item in value]
    return clean(value) if isinstance(value, str) else value
