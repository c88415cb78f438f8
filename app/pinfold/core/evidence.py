"""What a search of the branch found for the newest request or step. Planning decides how much of it is shown."""

from typing import NamedTuple

from pinfold.core.refs import Ref


class Passage(NamedTuple):
    """A message, or a part of one."""

    ref: Ref
    text: str
    offset: int = 0
    """How far into its first line the text starts. One line can be longer than any prompt."""
    key: str = ""
    """The exact key that it was found by, as it is written there."""
    newest: "Passage | None" = None
    """For an older mention of a key, a newer one. A stale value is never recalled without it."""
    is_current: bool = False
    """It is a row of data, and nothing has mentioned its key since. Prose can be overruled without naming the key."""


class Evidence(NamedTuple):
    passages: tuple[Passage, ...] = ()
    """Best first. Some may be in the prompt already."""
    tokens: int = 0
    """The most room that they are worth."""
    pointer: str = ""
    """What points at them: "request" or "step"."""
    dated: tuple[int, ...] = ()
    """The messages that give their own date, by which a passage's date is told."""


NO_EVIDENCE = Evidence()
