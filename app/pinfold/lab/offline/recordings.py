"""Recorded conversations, the files that hold them, and what each reply needed from its past."""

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
from pinfold.core.json import Json, dump, load
from pinfold.core.message import SYSTEM_ROLES, Message
from pinfold.wire.api import Target
from pinfold.wire.body import required
from pinfold.wire.chat.request import ChatRequest, Parser
from pinfold.wire.chat.upstream import CHAT_API
from pinfold.wire.messages import history
from pinfold.wire.messages.request import translate_system, translate_tools
from pinfold.wire.responses.request import ResponsesRequest

# ----------------------------------------------------------------------------------------------------------------------
# What each reply of a recording needed from its past.
#
# This shares no code with the fold. A fold that was scored by its own idea of a name would be marking its own work.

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


# ----------------------------------------------------------------------------------------------------------------------
# Recorded conversations, and the files that hold them.

MOST_BYTES = 2**29
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool", "function")
_SPACE = re.compile(r"[\s\ufeff]*")
_ROLE = re.compile(r'"role"\s*:\s*("(?:[^"\\]|\\.)*")')
_FORMATS = "a list of messages, a request with `messages` or `input`, or JSON Lines of either messages or requests"
_REPLAY_TARGET = Target(CHAT_API, drops_hosted_tools=True)
_MESSAGES_BLOCKS = {"tool_use", "tool_result", "server_tool_use", "thinking", "redacted_thinking", "image", "document"}
_RESPONSES_PARTS = {"input_text", "output_text", "input_image", "input_file"}


class ReplayedPrompt(NamedTuple):
    """What a backend is sent."""

    frame: str
    """The tools and the leading system text."""
    frame_tokens: int
    messages: Sequence[Message]

    @classmethod
    def of(cls, request: ChatRequest) -> "ReplayedPrompt":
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

    def prompt(self, messages: Sequence[Message]) -> ReplayedPrompt:
        """These messages after the recording's own frame."""
        return ReplayedPrompt(self.frame, self.frame_tokens, messages)

    def request(self, turn: int, options: Json) -> bytes:
        """The body that the client sent for this reply."""
        messages = [msgspec.Raw(message.raw) for message in (*self.system, *self.messages[:turn])]
        tools = {"tools": msgspec.Raw(self.tools)} if self.tools else {}
        return msgspec.json.encode({**options, "messages": messages, **tools})


def recording(name: str, body: Json, parser: Parser) -> Recording:
    """A recording from a chat, Messages or Responses request. Raises ValueError, naming the cause."""
    try:
        chat = _in_chat_form(body)
        request = parser.request(parser.split(dump({"messages": chat["messages"], "tools": chat.get("tools")})))
    except ApiError as error:
        raise ValueError(f"{name}: {error}") from None
    frame, frame_tokens, messages = ReplayedPrompt.of(request)
    return Recording(name, messages, frame, frame_tokens, request.system, request.tools.raw)


def _in_chat_form(body: Json) -> Json:
    """A file does not name its API, so this goes by the fields and the blocks that only one API has."""
    items = _objects(body.get("messages"))
    parts = {str(part.get("type")) for item in items for part in _objects(item.get("content"))}
    if "input" in body or parts & _RESPONSES_PARTS or any("role" not in item and "type" in item for item in items):
        fields = {name: body.get(name) for name in ("instructions", "tools")}
        request = ResponsesRequest(fields | {"input": body.get("input", body.get("messages"))})
        chat: Json = load(request.to_chat(target=_REPLAY_TARGET).chat)
        return chat
    if "system" in body or parts & _MESSAGES_BLOCKS or any("input_schema" in t for t in _objects(body.get("tools"))):
        entries = [translate_system(b"", body.get("system"), "system", _REPLAY_TARGET)]
        for number, message in enumerate(required(body, "messages", list)):
            entries.append(history.translate(b"", message, f"messages[{number}]", _REPLAY_TARGET))
        tools = translate_tools(b"", body.get("tools"), "tools", _REPLAY_TARGET).messages
        messages = [load(message) for entry in entries for message in entry.messages]
        return {"messages": messages, "tools": list(map(load, tools)) or None}
    return body


def _objects(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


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
    are_requests = isinstance(values[0], dict) and _is_request(values[0])
    for (place, _), value in zip(entries, values, strict=True):
        if not (isinstance(value, dict) and (_is_request(value) if are_requests else _is_message(value))):
            key = "messages" if are_requests else "role"
            raise ValueError(f"{path}, {place}: there is no `{key}`. The file must hold {_FORMATS}.")
    if not are_requests:
        return [(str(path), {"messages": values})]
    return [(f"{path}#{number}" if len(values) > 1 else str(path), chat) for number, chat in enumerate(values, 1)]


def _is_request(value: Json) -> bool:
    return "messages" in value or ("input" in value and "type" not in value)


def _is_message(value: Json) -> bool:
    """Responses' calls, results and reasoning are items of their own, with no role."""
    return "role" in value or str(value.get("type")).endswith(("_call", "_output", "reasoning"))


def _entries(text: str) -> Iterator[tuple[str, Any]]:
    """The JSON values in a text, one after another, each with the line where it starts."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (gap := _SPACE.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        value, end = decoder.raw_decode(text, start)
        yield f"line {line}", value
