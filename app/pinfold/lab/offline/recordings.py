"""Recorded conversations, and the files that hold them."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump
from pinfold.core.message import SYSTEM_ROLES, Message
from pinfold.lab.offline.references import Reference, references
from pinfold.wire.chat.request import ChatRequest, Parser

MOST_BYTES = 2**29
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool", "function")
_SPACE = re.compile(r"[\s\ufeff]*")
_ROLE = re.compile(r'"role"\s*:\s*("(?:[^"\\]|\\.)*")')
_FORMATS = 'a list of chat messages, a {"messages": [...]} object, or JSON Lines of either messages or such objects'


class Prompt(NamedTuple):
    """What a backend is sent."""

    frame: str
    """The tools and the leading system text."""
    frame_tokens: int
    messages: Sequence[Message]

    @classmethod
    def of(cls, request: ChatRequest) -> "Prompt":
        frame = "\n".join([request.tools.raw.decode(), *(message.text for message in request.system)])
        return cls(frame, request.frame_tokens, request.history)

    @property
    def tokens(self) -> int:
        return self.frame_tokens + sum(message.tokens for message in self.messages)


@dataclass(frozen=True, eq=False)
class Recording:
    name: str
    messages: Sequence[Message]
    """Without the leading system messages."""
    frame: str = ""
    """The tools and the system text, which are always sent."""
    frame_tokens: int = 0
    system: Sequence[Message] = ()
    tools: bytes = b""
    """As JSON."""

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
        return references(self.frame, self.messages)

    def prompt(self, messages: Sequence[Message]) -> Prompt:
        """These messages after the recording's own frame."""
        return Prompt(self.frame, self.frame_tokens, messages)

    def request(self, turn: int, options: Json) -> bytes:
        """The body that the client sent for this reply."""
        messages = [msgspec.Raw(message.raw) for message in (*self.system, *self.messages[:turn])]
        tools = {"tools": msgspec.Raw(self.tools)} if self.tools else {}
        return msgspec.json.encode({**options, "messages": messages, **tools})


def recording(name: str, chat: Json, parser: Parser) -> Recording:
    """Raises ValueError, naming the cause, for anything but a chat body."""
    try:
        request = parser.request(parser.split(dump({"messages": chat["messages"], "tools": chat.get("tools")})))
    except ApiError as error:
        raise ValueError(f"{name}: {error}") from None
    frame, frame_tokens, messages = Prompt.of(request)
    return Recording(name, messages, frame, frame_tokens, request.system, request.tools.raw)


def read(paths: Sequence[Path], parser: Parser) -> list[Recording]:
    """The conversations that have a reply in them. Raises ValueError, naming the file and the cause."""
    return [each for path in paths for each in _read_file(path, parser)]


def _read_file(path: Path, parser: Parser) -> list[Recording]:
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is over {MOST_BYTES // 2**20} MB. Split it into several files.")
    try:
        text = path.read_text("utf-8-sig")
        found = [recording(name, chat, parser) for name, chat in _chats(path, text)]
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not JSON or JSON Lines: {error}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply.") from None
    _check_roles(path, text, found)
    if not any(each.turns for each in found):
        raise ValueError(f"{path} has no assistant reply to replay.")
    return [each for each in found if each.turns]


def _check_roles(path: Path, text: str, found: Sequence[Recording]) -> None:
    """The gateway passes on any role, as some backends have their own. Here a misspelt one would lose a turn."""
    roles = (message.role for each in found for message in each.messages)
    if (unknown := next((role for role in roles if role not in ROLES), None)) is not None:
        place = next((match.start() for match in _ROLE.finditer(text) if json.loads(match[1]) == unknown), 0)
        line = text.count("\n", 0, place) + 1
        raise ValueError(f"{path}, line {line}: {unknown[:40]!r} is not a role. The roles are {', '.join(ROLES)}.")


def _chats(path: Path, text: str) -> list[tuple[str, Json]]:
    """Each conversation in a file, with its name."""
    entries = list(_entries(text))
    if len(entries) == 1 and isinstance(entries[0][1], list):
        entries = [(f"entry {number}", value) for number, value in enumerate(entries[0][1], 1)]
    if not entries:
        raise ValueError(f"{path} is empty.")
    values = [{"messages": value} if isinstance(value, list) else value for _, value in entries]
    key = "messages" if isinstance(values[0], dict) and "messages" in values[0] else "role"
    for (place, _), value in zip(entries, values, strict=True):
        if not (isinstance(value, dict) and key in value):
            raise ValueError(f"{path}, {place}: there is no `{key}`. The file must hold {_FORMATS}.")
    if key == "role":
        return [(str(path), {"messages": values})]
    return [(f"{path}#{number}" if len(values) > 1 else str(path), chat) for number, chat in enumerate(values, 1)]


def _entries(text: str) -> Iterator[tuple[str, Any]]:
    """The JSON values in a text, one after another, each with the line where it starts."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (gap := _SPACE.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        value, end = decoder.raw_decode(text, start)
        yield f"line {line}", value
