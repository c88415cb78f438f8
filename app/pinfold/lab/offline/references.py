"""What each reply of a recording needed from its past.

This shares no code with the fold. A fold that was scored by its own idea of a name would be marking its own work.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pinfold.core.message import Message

LINE_CHARACTERS = 30  # a shorter line could be guessed
_NAME_CHARACTERS = 5
_WORD = re.compile(r"\w+")
_NOT_PROSE = re.compile(r"\d|_|[a-z][A-Z]")
_FILE_NAME = re.compile(r"(?<![\w-])[\w-]+\.[a-z]{1,4}(?![\w(])")


class Reference(NamedTuple):
    """A name or a line that a reply uses, and that stands earlier in the conversation."""

    text: str
    is_name: bool


def references(frame: str, messages: Sequence[Message]) -> dict[int, list[Reference]]:
    """By the number of each assistant message. `frame` is the text that stands before the messages."""
    bodies = [frame, *(message.body for message in messages)]
    everything, past_end, past_names = "\n".join(bodies), len(frame), set(_names(frame))
    found = {}
    for number, message in enumerate(messages):
        if message.role == "assistant":
            action = "\n".join([message.text, *(call.readable() for call in message.calls)])
            names = [name for name in _names(action) if name in past_names]
            # Anywhere in the past, since a viewer or grep puts a number before each line that it shows.
            lines = [line for line in _lines(action) if everything.find(line, 0, past_end) >= 0]
            found[number] = [Reference(name, True) for name in names] + [Reference(line, False) for line in lines]
        past_end += 1 + len(message.body)
        past_names.update(_names(message.body))
    return found


def _names(text: str) -> list[str]:
    """File names, and words that a model could not guess: identifiers, codes and long numbers."""
    words = [word for word in _WORD.findall(text) if len(word) >= _NAME_CHARACTERS and _NOT_PROSE.search(word)]
    return list(dict.fromkeys(_FILE_NAME.findall(text) + words))


def _lines(text: str) -> list[str]:
    return list(dict.fromkeys(line for line in map(str.strip, text.split("\n")) if len(line) >= LINE_CHARACTERS))
