"""Text prepared in the background, which the next fold may use."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple


class PreparedText(NamedTuple):
    """A compressor's output for one prose message, or a model's checked account of several messages."""

    numbers: tuple[int, ...]
    text: str
    """Made from `Context.text` or `Context.body`, so it holds no pin. It is quoted before it is sent."""
    change: Literal["compressed", "summarized"]
    actor: str


PreparedTexts = Mapping[int, PreparedText]
"""By first message number."""

NOTHING_PREPARED: PreparedTexts = MappingProxyType({})
