"""`defer_tools`: the model sees a short list of the client's tools, and loads a definition when it needs one."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from pinfold.core.errors import ToolError
from pinfold.core.json import Json, dump, load
from pinfold.core.message import Message, clean, quote
from pinfold.core.text import sentences
from pinfold.policies.base import Deferral, PolicyContext, Tool
from pinfold.wire.chat.request import Parser, Tools

LOADER = "loadTools"

_LOADED_SHARE = 0.5  # of the room. Past it, the tool that was used longest ago is deferred again.
_LIST_SHARE = 0.25  # of the room. Past it, the list has names only.
_LEAST_TOKENS = 50  # a smaller definition is hardly longer than its line in the list
_LEAST_GAIN = 2  # times the list's size, or deferring is not worth its rounds
_SUMMARY_CHARACTERS = 90
_HEADING = (
    "Loads tools, so that you can call them. Until a tool below is loaded, you cannot see its parameters or its rules. "
    "Load all that you expect to need in one call, and never one that you already have.\n"
)
_PARAMETERS = {
    "type": "object",
    "properties": {"names": {"type": "array", "items": {"type": "string"}}},
    "required": ["names"],
}


class _ClientTool(NamedTuple):
    raw: bytes
    tokens: int
    name: str = ""
    """Empty for one that is never deferred."""
    summary: str = ""


class ToolCatalogue:
    """One request's tools. Which are loaded follows from the transcript alone, so every replica and retry agrees.

    `room` is what the prompt may hold besides its system messages and the registry's pins.
    """

    def __init__(self, tools: Tools, parser: Parser, room: int) -> None:
        entries = msgspec.json.decode(tools.raw, type=list[msgspec.Raw])
        self._tools = [_client_tool(bytes(entry), parser) for entry in entries]
        self._sizes: dict[str, int] = {}
        for tool in filter(lambda tool: tool.name, self._tools):
            self._sizes[tool.name] = self._sizes.get(tool.name, 0) + tool.tokens
        self._all_names, self._all_tokens = tools.names, tools.tokens
        self._used: dict[int, list[str]] = {}
        """By the transcript's length, since a turn asks many times and its transcript only grows."""
        # The list never changes, whatever is loaded, so that it costs no cache.
        for with_summaries in (True, False):
            self.loader = Tool(LOADER, _HEADING + self._listing(with_summaries), _PARAMETERS, self._load)
            self.loader_tokens = parser.tools(dump([self.loader.definition])).tokens
            if self.loader_tokens <= _LIST_SHARE * room:
                break
        always_sent = sum(tool.tokens for tool in self._tools if not tool.name)
        self._loaded_room = _LOADED_SHARE * (room - always_sent - self.loader_tokens)

    @property
    def deferrable_tokens(self) -> int:
        return sum(self._sizes.values())

    @property
    def is_worthwhile(self) -> bool:
        return LOADER not in self._all_names and self.deferrable_tokens > _LEAST_GAIN * self.loader_tokens

    def deferral(self, transcript: Sequence[Message], tool_choice: Any, *, must_call: bool) -> Deferral:
        """Defers all but the tools in use. A model that `must_call` one now, and cannot load it, gets all that fit."""
        if len(transcript) not in self._used:
            self._used[len(transcript)] = list(dict.fromkeys(_used_newest_first(transcript)))
        wanted = [*self._used[len(transcript)], *(self._sizes if must_call else ())]
        loaded = self._fitting(wanted).union(_chosen(tool_choice))
        places = tuple(place for place, tool in enumerate(self._tools) if tool.name and tool.name not in loaded)
        sent = [tool for tool in self._tools if not tool.name or tool.name in loaded]
        saved = max(self._all_tokens - sum(tool.tokens for tool in sent), 0)
        return Deferral(places, saved, tuple(tool.raw for tool in sent))

    def _listing(self, with_summaries: bool) -> str:
        listed = [tool for tool in self._tools if tool.name]
        return "\n".join(f"{t.name}: {t.summary}" if with_summaries and t.summary else t.name for t in listed)

    def _fitting(self, names: Iterable[str]) -> set[str]:
        """As many of these tools as there is room for, taken in order."""
        room, fitting = self._loaded_room, set()
        for name in dict.fromkeys(names):
            if name in self._sizes and self._sizes[name] <= room:
                room -= self._sizes[name]
                fitting.add(name)
        return fitting

    async def _load(self, turn: PolicyContext, arguments: Json) -> Json:
        """Only reports. The call itself, once in the transcript, is what loads the tools."""
        names = list(dict.fromkeys(arguments["names"]))
        if not names:
            raise ToolError("Name at least one tool from the list.")
        fitting, never_deferred = self._fitting(names), self._all_names.difference(self._sizes)
        outcome = {
            "loaded": [name for name in names if name in fitting or name in never_deferred],
            "no room to load": [name for name in names if name in self._sizes and name not in fitting],
            "no such tool": [name[:_SUMMARY_CHARACTERS] for name in names if name not in self._all_names],
        }
        return {heading: listed for heading, listed in outcome.items() if listed}


def _client_tool(raw: bytes, parser: Parser) -> _ClientTool:
    """Only functions with a schema are deferred. A provider's own kinds of tool have none here."""
    tokens, function = parser.tools(b"[" + raw + b"]").tokens, load(raw).get("function")
    if not (isinstance(function, dict) and "parameters" in function and tokens >= _LEAST_TOKENS):
        return _ClientTool(raw, tokens)
    name, description = function.get("name"), function.get("description")
    if not (isinstance(name, str) and name.isprintable()):
        return _ClientTool(raw, tokens)
    return _ClientTool(raw, tokens, name, _summary(description) if isinstance(description, str) else "")


def _summary(description: str) -> str:
    """The first sentence, cut at a word if it is long."""
    sentence = "".join(sentences(clean(description.lstrip("#-* \n")[: _SUMMARY_CHARACTERS + 1]))[:1])
    if len(sentence) > _SUMMARY_CHARACTERS:
        sentence = sentence.rsplit(" ", 1)[0] + "…"
    return quote(sentence)


def _used_newest_first(transcript: Sequence[Message]) -> Iterator[str]:
    """The names of the tools that were called, or that the model asked to load."""
    for message in reversed(transcript):
        for call in message.calls:
            yield from _asked_for(call.arguments) if call.name == LOADER else [call.name]


def _asked_for(arguments: str) -> list[str]:
    with suppress(ValueError, LookupError, TypeError):
        return [name for name in load(arguments.encode())["names"] if isinstance(name, str)]
    return []


def _chosen(tool_choice: Any) -> list[str]:
    """The tools that the client's `tool_choice` names. A backend refuses a choice of one that it was not sent."""
    with suppress(LookupError, TypeError):
        choices = tool_choice["allowed_tools"]["tools"] if "allowed_tools" in tool_choice else [tool_choice]
        return [str(choice["function"]["name"]) for choice in choices if "function" in choice]
    return []
