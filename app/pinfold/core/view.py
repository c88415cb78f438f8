"""The view, which is the optional tier as the model sees it, and the edits that change it."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from pinfold.core.message import Runs, from_runs

# ----------------------------------------------------------------------------------------------------------------------
# The optional tier as the model sees it.

Change = Literal["kept", "offloaded", "compressed", "folded", "summarized", "recalled", "rewritten", "asked"]
"""A block that is "asked" ends a side call, in a message of its own. No stored view has one."""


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
    """The messages that a block quotes or speaks of, besides any that it stands for."""
    images_left_out: int = 0
    """Where it shows only some of its images, how many of the first are gone."""

    @property
    def numbers(self) -> list[int]:
        return from_runs(self.covers) if self.number is None else [self.number]


View = tuple[Item, ...]


# ----------------------------------------------------------------------------------------------------------------------
# The changes that can be proposed to a view. Text in an edit is sent as it stands, so quote what goes in it.

MODEL = "model"
"""The actor of edits that the served model asked for."""


@dataclass(frozen=True, kw_only=True)
class _Edit:
    actor: str
    reason: str
    """Goes into an event that outlives erasure, so it never holds text from the conversation."""


@dataclass(frozen=True)
class Replace(_Edit):
    """Sends other text for one message. Its role and calls stay; its reasoning goes."""

    number: int
    text: str | None
    """None keeps the text, to drop only the reasoning or the images."""
    change: Change = "offloaded"
    images: bool = True
    images_left_out: int = 0
    """How many of its first images go, where the others stay."""


@dataclass(frozen=True)
class Fold(_Edit):
    """Sends one block for whole steps, where the first of them stood.

    It absorbs earlier folds whose messages it names, and added blocks that stood before its last message.
    """

    numbers: tuple[int, ...]
    text: str
    change: Change = "folded"
    quotes: tuple[int, ...] = ()
    """Later messages that it may speak of. It is undone if the client changes one."""


@dataclass(frozen=True)
class Insert(_Edit):
    """Adds a block: recalled originals, or a note to the model."""

    numbers: tuple[int, ...]
    """The messages that it quotes or speaks of; at least one."""
    text: str
    change: Change = "recalled"
    before: int | None = None
    """The message whose step it precedes. None is the end of the prompt, but ahead of a closing user message."""


@dataclass(frozen=True)
class Restore(_Edit):
    """Sends a message whole again. For a folded one, that undoes its fold."""

    number: int


@dataclass(frozen=True)
class Withdraw(_Edit):
    """Takes an added block out again."""

    block: Item


Edit = Replace | Fold | Insert | Restore | Withdraw


class Rejected(Exception):
    """An edit that the compiler refuses. The message is fit to show to a model and to log."""

    def __init__(self, message: str, *, protected: bool = False) -> None:
        super().__init__(message)
        self.protected = protected
        """Whether it was an attempt on protected text, rather than a slip."""
