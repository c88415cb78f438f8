"""Recorded conversations, and what each reply in them needed from its past."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from pinfold.compiler.analysis.facts import content
from pinfold.compiler.analysis.names import names
from pinfold.core.errors import ApiError
from pinfold.core.json import dump
from pinfold.core.message import Message
from pinfold.wire.chat.request import Parser

LINE_CHARACTERS = 30  # a shorter line could be guessed
MOST_BYTES = 2**29
_SPACE = re.compile(r"[\s\ufeff]*")
_FORMATS = 'a list of chat messages, a {"messages": [...]} object, or JSON Lines of either messages or such objects'


class Reference(NamedTuple):
    """A name or a line that a reply uses, and that stands earlier in the conversation."""

    text: str
    is_name: bool


@dataclass(frozen=True, eq=False)
class Recording:
    name: str
    messages: Sequence[Message]
    """Without the leading system messages."""
    frame: str = ""
    """The system text and the tools, which are always sent."""
    frame_tokens: int = 0

    @cached_property
    def turns(self) -> list[int]:
        """The numbers of the replies."""
        roles = [message.role for message in self.messages]
        return [n for n in range(1, len(roles)) if roles[n] == "assistant" and roles[n - 1] != "assistant"]

    @cached_property
    def sizes(self) -> list[int]:
        """The size of the request that holds the first n messages."""
        return list(accumulate((message.tokens for message in self.messages), initial=self.frame_tokens))

    @cached_property
    def references(self) -> dict[int, list[Reference]]:
        known: set[str] = set()
        found = {}
        for number, message in enumerate(self.messages):
            if message.role == "assistant":
                action = "\n".join([message.text, *(call.readable() for call in message.calls)])
                used = [Reference(name, True) for name in names(action)]
                used += [Reference(line, False) for line in _lines(action)]
                found[number] = [reference for reference in used if reference.text in known]
            known.update(names(message.body), _lines(message.body))
        return found


def _lines(text: str) -> list[str]:
    return list(dict.fromkeys(line for line in map(content, text.split("\n")) if len(line) >= LINE_CHARACTERS))


def recording(name: str, chat: dict[str, Any], parser: Parser) -> Recording:
    """Raises ValueError, naming the cause, for anything but a chat body."""
    try:
        request = parser.request(parser.split(dump({"messages": chat["messages"], "tools": chat.get("tools")})))
    except ApiError as error:
        raise ValueError(f"{name}: {error}") from None
    frame = "\n".join([*(message.text for message in request.system), request.tools.raw.decode()])
    return Recording(name, request.history, frame, request.frame_tokens)


def read(paths: Sequence[Path], parser: Parser) -> list[Recording]:
    """The conversations that have a reply in them."""
    found = []
    for path in paths:
        try:
            own = [recording(name, chat, parser) for name, chat in _chats(path)]
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} is not JSON or JSON Lines: {error}") from None
        except RecursionError:
            raise ValueError(f"{path} is nested too deeply.") from None
        if not any(each.turns for each in own):
            raise ValueError(f"{path} has no assistant reply to replay.")
        found += [each for each in own if each.turns]
    return found


def _chats(path: Path) -> list[tuple[str, dict[str, Any]]]:
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is over {MOST_BYTES // 2**20} MB. Split it into several files.")
    values = list(_values(path.read_text("utf-8-sig")))
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    if values and all(isinstance(value, dict) and "role" in value for value in values):
        return [(str(path), {"messages": values})]
    chats = [{"messages": value} if isinstance(value, list) else value for value in values]
    if not chats:
        raise ValueError(f"{path} is empty.")
    if not any(isinstance(chat, dict) and "messages" in chat for chat in chats[:1]):
        at = next(at for at, value in enumerate(values, 1) if not (isinstance(value, dict) and "role" in value))
        raise ValueError(f"{path} must hold {_FORMATS}; entry {at} is not a message with a `role`.")
    for at, chat in enumerate(chats, 1):
        if not (isinstance(chat, dict) and "messages" in chat):
            raise ValueError(f"{path} must hold {_FORMATS}; entry {at} has no `messages`.")
    return [(f"{path}#{at}" if len(chats) > 1 else str(path), chat) for at, chat in enumerate(chats, 1)]


def _values(text: str) -> Iterator[Any]:
    decoder, at = json.JSONDecoder(), 0
    while (gap := _SPACE.match(text, at)) and gap.end() < len(text):
        value, at = decoder.raw_decode(text, gap.end())
        yield value
