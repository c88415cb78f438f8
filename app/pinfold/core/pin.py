"""Protected items."""

from typing import Literal, get_args

from msgspec import Struct

Kind = Literal["authority", "policy", "state", "suppression", "commitment", "incident"]
Source = Literal["registry", "marked", "detected"]
Placement = Literal["system", "tail", "project"]
"""`project` is before the first message and in the user role, with no more authority than an instruction file."""
KINDS: tuple[Kind, ...] = get_args(Kind)
PLACEMENTS: tuple[Placement, ...] = get_args(Placement)


class Guard(Struct, frozen=True):
    tool: str
    """Names or globs, with `,` or `|` between them."""
    allow: str
    """A JSON Schema, as JSON text."""

    @property
    def globs(self) -> list[str]:
        return [glob for part in self.tool.replace("|", ",").split(",") if (glob := part.strip())]


class Pin(Struct, frozen=True, omit_defaults=True):
    id: str
    kind: Kind
    source: Source
    text: str
    version: int = 1
    placement: Placement = "system"
    guard: Guard | None = None
    number: int | None = None
    """For a marked or detected pin, the message that it came from."""
    role: str = "user"
    """That message's role."""
    capped: bool = False
    """Found in a message's text, so it counts against its source's share of the budget."""
    file: str = ""
    """For an instruction file, its path. Files keep no order among rules, since a client may resend one anywhere."""
