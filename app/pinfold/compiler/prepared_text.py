"""Text prepared in the background, which the next fold may use."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple


class Digest(NamedTuple):
    """A compressor's output for one prose message, or a checked summary of a run of messages."""

    numbers: tuple[int, ...]
    text: str
    """Made from `Context.text` or `Context.body`, so it holds no pin. It is quoted before it is sent."""
    change: Literal["compressed", "summarized"]
    actor: str


Digests = Mapping[int, Digest]
"""By first message number."""

NO_DIGESTS: Digests = MappingProxyType({})
