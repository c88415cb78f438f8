"""The optional tier as the model sees it."""

from typing import Literal

from msgspec import Struct

from pinfold.core.refs import Runs, from_runs

Change = Literal["kept", "offloaded", "compressed", "folded", "summarized", "recalled", "rewritten"]


class Item(Struct, frozen=True, omit_defaults=True, gc=False):
    """One message of the transcript, whole or edited, or else a block of text that the gateway wrote."""

    number: int | None = None
    """The message, or None for a block."""
    change: Change = "kept"
    text: str | None = None
    """What is sent instead of the message's text; None sends the text itself."""
    covers: Runs = ()
    """The messages that a block stands for. A block that only adds text covers none."""
    tokens: int = 0
    """The size once edited. It is 0 only for a kept message, which has its own."""
    images: bool = True
    """Whether an edited message still shows its images."""
    quotes: Runs = ()
    """The messages that an added block quotes or speaks of."""
    images_left_out: int = 0
    """Where it shows only some of its images, how many of the first are gone."""

    @property
    def numbers(self) -> list[int]:
        return from_runs(self.covers) if self.number is None else [self.number]


View = tuple[Item, ...]
