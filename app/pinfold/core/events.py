"""An entry in the append-only log."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace


class Event(Struct, frozen=True):
    """Outlives erasure, so no field holds text from a conversation or an id that a client chose."""

    type: str
    actor: str
    reason: str
    refs: tuple[str, ...] = ()
    tokens_before: int | None = None
    tokens_after: int | None = None
    data: dict[str, Any] = {}

    def observed(self) -> "Event":
        """The same, flagged as only what would have been done."""
        return replace(self, data={**self.data, "observed": True})
