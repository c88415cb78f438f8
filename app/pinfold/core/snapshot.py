"""The state of a branch, as a turn stores it at every commit."""

from typing import Literal, NamedTuple

from msgspec import Struct

from pinfold.core.pin import Pin
from pinfold.core.view import View

Mode = Literal["apply", "observe", "off"]

USUAL_SCALE = 1.15
"""A model's tokens for one of ours, until it has shown its own. It allows for a small vocabulary."""
LEAST_TELLING = 500
"""In a prompt of fewer tokens, the template's own distort the scale."""


class Gauge(NamedTuple):
    """A prompt's size, by our own count and in the served model's tokens."""

    counted: int
    size: int
    doubt: int
    """How far off `size` may be. 0 once the backend has told us."""
    media: int = 0
    """How many images its images, sounds and files are worth."""
    media_size: int = 0
    """The served model's tokens for each of them."""
    surplus: int = 0
    """How many more tokens than `counted` a wasteful tokenizer would need, where that was worked out."""


class CacheState(NamedTuple):
    """What the next turn needs to judge how much of this prompt the backend still has in its cache."""

    used_at: int
    """In seconds since the epoch."""
    frame: int
    """A checksum of the model's name, the client's tools and its system messages."""
    added: int
    """The size of all that the prompt holds beside the view."""
    seen: bool
    """Whether the backend has reported a cache read or write on this branch."""


class Snapshot(Struct, frozen=True):
    """A branch at one moment. Bodies are lists of fragments that join to their exact bytes."""

    request: tuple[bytes, ...] = ()
    """The request in chat form."""
    received: tuple[bytes, ...] = ()
    """The client's own body, which differs from `request` for other wire formats."""
    sent: tuple[bytes, ...] = ()
    prompt: tuple[bytes, ...] = ()
    """What `sent` was written from, in chat form. Empty where that is `sent` itself."""
    reply: tuple[bytes, ...] = ()
    """The backend's completion, or its error."""
    answer: tuple[bytes, ...] = ()
    """The completion that the client got."""

    transcript: tuple[bytes, ...] = ()
    """Every message of the branch, by number. It only grows, which keeps refs stable."""
    history: tuple[int, ...] = ()
    """The messages that the client sent, after its leading system messages."""
    order: tuple[int, ...] = ()
    """`history` with the hidden rounds spliced in: what the view stands for."""
    view: View = ()
    pins: tuple[Pin, ...] = ()
    """Marked and detected."""
    registry: tuple[Pin, ...] = ()
    state: tuple[tuple[str, str], ...] = ()
    """What policies keep for the branch, such as notes."""
    standing: tuple[tuple[str, str], ...] = ()
    """The `request.*` changes in force, each with a fingerprint. One is logged when it starts or changes."""
    lookalikes: tuple[str, ...] = ()
    """Other conversations that this branch may really continue. Their guards apply to it."""

    mode: Mode = "apply"
    """Under `observe` and `off`, the view and pins say what would have been sent."""
    edited: bool = False
    gauge: Gauge | None = None
    cache: CacheState | None = None
