"""The input items of a Responses request as chat messages, and the ids by which they name earlier turns."""

import base64
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from pinfold.core.caches import Cache
from pinfold.core.json import Json, dump, load
from pinfold.core.message import SYSTEM_ROLES
from pinfold.wire.body import CompactionRefused, invalid, objects, optional, pick, present, required, without
from pinfold.wire.chat.message import calls_of, content_of
from pinfold.wire.opaque import ENVELOPE, REMOVED, RESPONSES, Parcel, native_fields, native_list, split_text
from pinfold.wire.responses.tools import BUILTINS, CALL_TYPES, DeclaredTools, chat_call

# ----------------------------------------------------------------------------------------------------------------------
# Response and item ids. Each holds its turn's id, so the log of turns is the only store that they need.

_ITEM = re.compile(r"[a-z]{2,4}_([\w-]{1,64})_[0-9]{1,6}", re.ASCII)
_RESPONSE = re.compile(r"resp_([\w-]{1,64})", re.ASCII)


def response_id(turn: str) -> str:
    return f"resp_{turn}"


def item_id(prefix: str, turn: str, ordinal: int) -> str:
    return f"{prefix}_{turn}_{ordinal}"


def turn_of_response(id: str) -> str | None:
    return match[1] if (match := _RESPONSE.fullmatch(id)) else None


def is_own_item(id: object) -> bool:
    """Whether the gateway made up this id, so that no provider would know it."""
    return isinstance(id, str) and (turn_of_item(id) or "").startswith("turn_")


def turn_of_item(id: str) -> str | None:
    return match[1] if (match := _ITEM.fullmatch(id)) else None


# ----------------------------------------------------------------------------------------------------------------------
# The content of input items, as a chat message holds it.

_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_PACKED = "pinfold:"


def chat_content(item: Json, name: str, path: str, *, native: bool = False) -> str | list[Json]:
    """A string wherever it can be, since some chat templates refuse a list of parts.

    `native` is for a Responses backend, which can have the parts and the cache breakpoints that chat has no form for.
    """
    value = item.get(name)
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise invalid(f"{path}.{name}", "must be a string or a list of parts.")
    parts = [(_native_part if native else _part)(part, where) for where, part in objects(item, name, path)]
    is_plain = all(part.keys() == {"type", "text"} for part in parts)
    return "\n".join(part["text"] for part in parts) if is_plain else parts


def text_content(item: Json, path: str) -> str:
    content = chat_content(item, "content", path)
    if not isinstance(content, str):
        raise invalid(f"{path}.content", f"must be text only, since the role is {item['role']}.")
    return content


def _native_part(part: Json, path: str) -> Json:
    is_text = required(part, "type", str, path) in _TEXT_FIELDS
    return _part(part, path) | present(**without(part, "type", "text", "refusal")) if is_text else part


def _part(part: Json, path: str) -> Json:
    kind = required(part, "type", str, path)
    if kind in _TEXT_FIELDS:
        return {"type": "text", "text": required(part, _TEXT_FIELDS[kind], str, path)}
    if part.get("file_id") or part.get("file_url"):
        raise invalid(path, "names a file, and pinfold neither keeps nor fetches files. Send its data.", "unsupported")
    if kind == "input_image":
        detail = pick(part, "detail") if part.get("detail") != "auto" else {}
        return {"type": "image_url", "image_url": {"url": required(part, "image_url", str, path), **detail}}
    if kind == "input_file":
        return {"type": "file", "file": {**pick(part, "filename"), "file_data": required(part, "file_data", str, path)}}
    if kind == "input_audio":
        return {"type": kind, kind: required(part, kind, dict, path)}
    raise invalid(path, f"has the type {kind[:100]!r}, which Chat Completions cannot carry.", "unsupported")


def pack_reasoning(text: str) -> str:
    """For `encrypted_content`, the one field that every stateless client sends back. It is not secret."""
    return _PACKED + base64.b64encode(text.encode(errors="surrogatepass")).decode()


def is_packed_reasoning(item: Json) -> bool:
    return str(item.get("encrypted_content")).startswith(_PACKED)


def reasoning_text(item: Json, path: str) -> str:
    """The fullest form that the client kept. Another provider's `encrypted_content` cannot be read."""
    content, summary = (
        [required(part, "text", str, where) for where, part in objects(item, name, path)]
        for name in ("content", "summary")
    )
    packed = optional(item, "encrypted_content", str, path) or ""
    if not content and packed.startswith(_PACKED):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_PACKED)).decode(errors="surrogatepass")
    return "".join(content) or "\n\n".join(summary)


# ----------------------------------------------------------------------------------------------------------------------
# The results of a client's tools, from and to the content of a chat message.

RESULT_TYPES = {f"{kind}_output" for kind in CALL_TYPES - {"tool_search_call"}} | {"tool_search_output"}
_PLAIN = ("function_call_output", "custom_tool_call_output", "local_shell_call_output")


def result_content(item: Json, path: str, *, native: bool = False) -> str | list[Json]:
    if item["type"] == "tool_search_output":
        return dump({"tools_now_available": list(DeclaredTools(objects(item, "tools", path)).by_name)}).decode()
    if item["type"] == "shell_call_output":
        return "\n\n".join(_shell_result(result, where) for where, result in objects(item, "output", path))
    if item["type"] == "apply_patch_call_output":
        return "\n".join(filter(None, [required(item, "status", str, path), optional(item, "output", str, path)]))
    return chat_content(item, "output", path, native=native) if item["type"] in _PLAIN else ""


def _shell_result(result: Json, path: str) -> str:
    """Lines stay lines, unlike in JSON, so that they can be folded and searched."""
    outcome = required(result, "outcome", dict, path)
    ending = "timed out" if outcome.get("type") == "timeout" else f"exit code {outcome.get('exit_code')}"
    return "\n".join(filter(None, [*(optional(result, name, str, path) for name in ("stdout", "stderr")), ending]))


def kept_fields(item: Json) -> Json:
    """What a Responses backend needs, besides the chat content, to have the item back."""
    left_out = ("pinfold", "output") if item["type"] in _PLAIN else ("pinfold",)
    return {name: value for name, value in item.items() if name not in left_out and value is not None}


def result_item(kept: Json, output: str | list[Json]) -> Json | None:
    """The item with `output` as its content. None if that has been edited, and this kind of item holds no text."""
    if kept["type"] in _PLAIN:
        return kept | {"output": output}
    if output == result_content(kept, "input"):
        return kept
    if kept["type"] == "apply_patch_call_output":
        return kept | {"output": output}
    if kept["type"] == "shell_call_output" and kept["output"]:
        return kept | {"output": [{"stdout": output, "stderr": "", "outcome": kept["output"][-1]["outcome"]}]}
    return None


# ----------------------------------------------------------------------------------------------------------------------
# The output items of a Responses backend, from and to a chat message.
#
# Chat has one text and a list of calls, but encrypted reasoning must go back directly before the item that followed it.
# So the message keeps an outline: its items in order, with a message reduced to its length and a call to its id. Each
# call keeps the rest of its item.

_CALL = "call"
_PAYLOADS = {"function_call": "arguments", "custom_tool_call": "input"}
_PAYLOADS |= {f"{name}_call": builtin.field for name, builtin in BUILTINS.items()}
_NEVER_HOSTED = ("function_call", "custom_tool_call")
_OF_MESSAGE = ("type", "role", "status", "content", "pinfold")
_OF_PART = ("type", "text", "refusal", "annotations", "logprobs")
_IDENTITY = ("type", "id", "call_id", "status")


def is_call(item: Json) -> bool:
    """Whether a client might run it. That includes kinds which are not known here, so that guards see those too."""
    kind = str(item.get("type"))
    is_named = bool(item.get("call_id")) and kind.endswith("_call")
    return (kind in CALL_TYPES or is_named) and item.get("execution") != "server"


def native_call(item: Json, path: str) -> Json:
    """A chat call that remembers its item."""
    if payload := _PAYLOADS.get(item["type"]):
        return chat_call(item, path) | {
            RESPONSES: {name: v for name, v in item.items() if name != payload and v is not None}
        }
    arguments = {name: value for name, value in item.items() if name not in _IDENTITY}
    function = {"name": item["type"].removesuffix("_call"), "arguments": dump(arguments).decode()}
    id = required(item, "call_id", str, path)
    return {"id": id, "type": "function", "function": function, RESPONSES: pick(item, *_IDENTITY)}


def call_item(call: Json) -> Json:
    """The inverse of `native_call`. Any other call is a function's."""
    (parsed,), kept = calls_of({"tool_calls": [call]}), native_fields(call, RESPONSES)
    item = {"type": "custom_tool_call" if call.get("custom") else "function_call", "name": parsed.name}
    item = (kept if isinstance(kept.get("type"), str) else item) | {"call_id": parsed.id}
    if item["type"] == "function_call" or call.get("custom"):
        return item | {_PAYLOADS.get(item["type"], "input"): parsed.arguments or "{}"}
    try:
        values = dict(load(parsed.arguments.encode()))
    except (ValueError, TypeError):
        values = {}
    if item["type"] == "custom_tool_call":
        return item | {"input": values.get("input", parsed.arguments)}
    if builtin := BUILTINS.get(item["type"].removesuffix("_call")):
        return item | {builtin.field: builtin.constants | values}
    return values | item


def message_entry(item: Json, text: str) -> Json:
    parts = [part for part in item["content"] if isinstance(part, dict)] if isinstance(item["content"], list) else []
    annotations = [note for part in parts for note in part.get("annotations") or []]
    rest = {name: value for part in parts for name, value in without(part, *_OF_PART).items()}
    entry = {"type": "message", **present(**without(item, *_OF_MESSAGE)), "length": len(text)}
    return entry | present(annotations=annotations or None, part=rest or None)


def call_entry(call: Json) -> Json:
    return {"type": _CALL, "call_id": call["id"]}


def is_placeholder(entry: Json) -> bool:
    return entry.get("type") in ("message", _CALL)


def message_item(entry: Json, text: str) -> Json:
    part = {"type": "output_text", "text": text, "annotations": entry.get("annotations") or [], "logprobs": []}
    rest, content = without(entry, "length", "annotations", "part"), [native_fields(entry, "part") | part]
    return rest | {"type": "message", "role": "assistant", "status": "completed", "content": content}


def items_of(message: Json) -> list[Json]:
    """The message's text and calls are what counts. Reasoning goes with the item after it, if that is gone."""
    outline = [entry for entry in native_list(message, RESPONSES) if entry != REMOVED]
    entries = [entry for entry in outline if entry.get("type") == "message"]
    text = content_of(message.get("content"))[0] or str(message.get("refusal") or "")
    pieces = split_text(text, entries)
    if pieces is None:  # edited, so it goes in the place of the last message
        pieces = [*[""] * (len(entries) - 1), text]
        entries = [{name: value for name, value in entry.items() if name != "annotations"} for entry in entries or [{}]]
    texts = [message_item(entry, piece) if piece else None for entry, piece in zip(entries, pieces, strict=True)]
    calls = [call_item(call) for call in message.get("tool_calls") or []]
    texts.reverse()
    calls.reverse()
    items: list[Json] = []
    reasoning: list[Json] = []
    for entry in outline:
        if entry.get("type") == "reasoning":
            reasoning.append(entry)
            continue
        item = None if entry.get("type") in _NEVER_HOSTED else entry  # a call counts only where guards see it
        if entry.get("type") == "message":
            item = texts.pop()
        elif entry.get("type") == _CALL:
            item = calls.pop() if calls and calls[-1]["call_id"] == entry.get("call_id") else None
        items += [*reasoning, item] if item else []
        reasoning = []
    return [*items, *filter(None, texts), *reasoning, *reversed(calls)]


# ----------------------------------------------------------------------------------------------------------------------
# Input items as chat messages. The same items always give the same messages, so a resent history keeps its prefix.

SETTING_TYPES = ("additional_tools", "configuration_update")
_GAP = "\n\n"
_RUN_ITEMS = 32
# The items whose chat form depends only on their own step, by type or else by role: the model's, and the client's.
_REPLIES = ("assistant", "reasoning", "function_call", "custom_tool_call")
_ANSWERS = ("user", "function_call_output", "custom_tool_call_output")


def item_type(item: Json, path: str) -> str:
    return optional(item, "type", str, path) or ("item_reference" if "id" in item and "role" not in item else "message")


class StepRun(NamedTuple):
    """Whole steps of a history with their chat form, kept so that a long history is not parsed again on every turn."""

    items: list[bytes]
    """With one more at each end, which show that it starts and ends between steps."""
    messages: list[bytes]
    called: frozenset[str]
    is_verbatim: bool


class Input(NamedTuple):
    items: list[tuple[str, Json]]
    """The items that are in no run, each after its path."""
    runs: dict[str, list[StepRun]]
    """By the path of the item that follows them."""


def read_input(raws: list[bytes], cache: Cache[tuple[bytes, bytes, bool], StepRun], *, native: bool) -> Input:
    """Parses the items that no known run holds, and makes runs of them. `raws` gets the cache's copies of its bytes."""
    found, runs, at = Input([], {}), list[StepRun](), 0
    opened: int | None = None  # how many of `found.items` come before the run that is being gathered
    side: tuple[str, ...] | None = None
    while at < len(raws):
        known = cache.get((raws[at - 1], raws[at], native)) if at else None
        if known and raws[at - 1 : at - 1 + len(known.items)] == known.items:
            raws[at - 1 : at - 1 + len(known.items)] = known.items
            runs.append(known)
            at, opened, side = at + len(known.items) - 2, None, _ANSWERS
            continue
        item = _item(raws[at], path := f"input[{at}]")
        before, side = side, _side(item, path)
        if side is None:
            opened = None
        elif (before, side) == (_ANSWERS, _REPLIES):
            if opened is not None and len(found.items) - opened >= _RUN_ITEMS:
                steps = found.items[opened:]
                run = _run(steps, raws[at - len(steps) - 1 : at + 1], native)
                cache.put((run.items[0], run.items[1], native), run, sum(map(len, run.items)))
                runs = [*found.runs.pop(steps[0][0], []), run]
                del found.items[opened:]
            opened = len(found.items) if runs or opened is None else opened
        if runs:
            found.runs[path], runs = runs, []
        found.items.append((path, item))
        at += 1
    return found


def _item(raw: bytes, path: str) -> Json:
    try:
        item = load(raw)
    except ValueError as error:
        raise invalid(path, f"is invalid: {error}.") from None
    if not isinstance(item, dict):
        raise invalid(path, "must be an object.")
    return item


def _side(item: Json, path: str) -> tuple[str, ...] | None:
    kind = item.get("role") if (kind_given := item_type(item, path)) == "message" else kind_given
    return next((side for side in (_REPLIES, _ANSWERS) if kind in side), None)


def _run(steps: Sequence[tuple[str, Json]], raws: list[bytes], native: bool) -> StepRun:
    history = InputReader(native=native)
    for path, item in steps:
        history.add(item, path)
    return StepRun(raws, history.messages(None), frozenset(history.called()), history.is_verbatim)


@dataclass
class _OpenReply:
    """An assistant message that further items may still join."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    marks: Json = field(default_factory=dict)
    outline: list[Json] = field(default_factory=list)
    """For a Responses backend."""
    parcel: Parcel = field(default_factory=Parcel)

    def message(self) -> Json:
        thought = "".join(self.thoughts) or None
        # Ollama reads only the first name for reasoning, and llama.cpp only the second.
        rest = present(reasoning=thought, reasoning_content=thought, tool_calls=self.calls or None)
        if self.outline:
            rest = present(reasoning_content=thought, tool_calls=self.calls or None) | {RESPONSES: self.outline}
        return self.parcel.restore({"role": "assistant", "content": "".join(self.texts), **rest, **self.marks})


class InputReader:
    def __init__(
        self, messages: list[Json] | None = None, instructions: str | None = None, *, native: bool = False
    ) -> None:
        """Continues an earlier request's chat messages, without the `instructions` that it had.

        `native` is for a Responses backend, which is to get back the items that chat has no form for.
        """
        self._native = native
        self.is_verbatim = True
        """False once an item holds something that only the gateway understands."""
        self._rest = list(messages or [])
        self._system: list[str] = []
        self._system_fields: Json = {}
        self._reply: _OpenReply | None = None
        self._waiting: set[str] = set()  # the ids of the last reply's calls
        self._results_end = 0
        self._runs: list[tuple[int, StepRun]] = []  # each after its place among the other messages
        self.hosted: list[tuple[str, str]] = []
        """The path and type of each item that has no chat form."""
        if self._rest and self._rest[0]["role"] == "system":
            system = self._rest.pop(0)["content"]
            self._system.append(system.removeprefix(instructions).removeprefix(_GAP) if instructions else system)

    def messages(self, instructions: str | None) -> list[bytes]:
        """Strict chat templates take one leading system message, and know no developer role."""
        self.end_reply()
        system = _GAP.join(filter(None, [instructions, *self._system]))
        written = [dump({"role": "system", "content": system, **self._envelope(self._system_fields)})] if system else []
        done = 0
        for at, run in self._runs:
            written += [*map(dump, self._rest[done:at]), *run.messages]
            done = at
        return [*written, *map(dump, self._rest[done:])]

    def called(self) -> set[str]:
        """The chat names of the tools that the finished replies call."""
        calls = (call for message in self._rest for call in message.get("tool_calls") or [])
        return {call["function"]["name"] for call in calls}.union(*(run.called for _, run in self._runs))

    def add_run(self, run: StepRun) -> None:
        self._runs.append((len(self._rest), run))
        self._waiting = set()
        self.is_verbatim &= run.is_verbatim

    def _envelope(self, item: Json) -> Json:
        rest = without(item, "type", "id", "status", "role", "content", "pinfold")
        return {ENVELOPE: rest} if rest and self._native else {}

    def end_reply(self) -> None:
        if self._reply:
            self._rest.append(self._reply.message())
            self._waiting, self._results_end = {call["id"] for call in self._reply.calls}, len(self._rest)
        self._reply = None

    def add(self, item: Json, path: str) -> None:
        kind = item_type(item, path)
        if "pinfold" in item or is_own_item(item.get("id")):
            self.is_verbatim = False
        if is_own_item(item.get("id")) and (kind != "reasoning" or item.get("encrypted_content")):
            item = {name: value for name, value in item.items() if name != "id"}
        if kind == "message":
            self._add_message(item, path)
        elif kind == "reasoning":
            self._add_reasoning(item, path)
        elif kind.startswith("compaction"):
            raise CompactionRefused(path)
        elif self._native and kind not in SETTING_TYPES:
            self._add_native(item, path)
        elif kind.startswith("tool_search") and item.get("execution") == "server":
            return  # the tools that it found are offered, which is all that it did
        elif kind in CALL_TYPES:
            self._assistant().calls.append(chat_call(item, path))
        elif kind in RESULT_TYPES:
            self._add_result(item, path)
        elif kind not in SETTING_TYPES:
            self.hosted.append((path, kind))

    def _assistant(self) -> _OpenReply:
        self._reply = self._reply or _OpenReply()
        return self._reply

    def _add_reasoning(self, item: Json, path: str) -> None:
        if Parcel().add_packed(packed := optional(item, "encrypted_content", str, path) or ""):
            self.is_verbatim = False
            self._assistant().parcel.add_packed(packed)
            return
        if text := reasoning_text(item, path):
            self._assistant().thoughts.append(text)
        if is_packed_reasoning(item) or (is_own_item(item.get("id")) and not item.get("content")):
            self.is_verbatim = False
        elif self._native:
            self._assistant().outline.append(item)

    def _add_native(self, item: Json, path: str) -> None:
        """A call, a result, or an item of a tool that the provider runs, which stays with the reply that it is in."""
        is_result = item["type"] in RESULT_TYPES or (item["type"].endswith("_call_output") and "call_id" in item)
        if is_call(item):
            self._assistant().calls.append(call := native_call(item, path))
            self._assistant().outline.append(call_entry(call))
        elif is_result and item.get("execution") != "server":
            self._add_result(item, path)
        else:
            self._assistant().outline.append(item)

    def _add_message(self, item: Json, path: str) -> None:
        role = item.get("role")
        if role == "assistant":
            if self._reply and self._reply.texts and not (self._reply.calls or self._native):
                self.end_reply()
            self._assistant().texts.append(text := text_content(item, path))
            self._assistant().outline += [message_entry(item, text)] if self._native else []
            self._assistant().marks |= pick(item, "pinfold")
        elif role in SYSTEM_ROLES and not (self._rest or self._reply):
            self._system.append(text_content(item, path))
            self._system_fields |= item
        elif role in ("user", *SYSTEM_ROLES):
            self.end_reply()
            content = chat_content(item, "content", path, native=self._native)
            if role == "user" or not self._restates_system(content):
                self._rest.append({"role": role, "content": content, **pick(item, "pinfold"), **self._envelope(item)})
        else:
            raise invalid(f"{path}.role", 'must be "user", "assistant", "system" or "developer".')

    def _restates_system(self, content: str | list[Json]) -> bool:
        """Applications send theirs with every link of a chain, and strict chat templates refuse a second one."""
        known = isinstance(content, str) and f"{_GAP}{content}{_GAP}" in _GAP.join(["", *self._system, ""])
        return known and not any(message["role"] in SYSTEM_ROLES for message in self._rest)

    def _add_result(self, item: Json, path: str) -> None:
        self.end_reply()
        by_id = item["type"] == "local_shell_call_output" and "call_id" not in item
        call_id = required(item, "id" if by_id else "call_id", str, path)
        content = result_content(item, path, native=self._native)
        result = {"role": "tool", "tool_call_id": call_id, "content": content, **pick(item, "pinfold")}
        result |= {RESPONSES: kept_fields(item)} if self._native else {}
        if call_id in self._waiting:
            # Responses lets messages stand between a call and its result. Chat does not, so the result moves up.
            self._rest.insert(self._results_end, result)
            self._results_end += 1
        else:
            self._rest.append(result)
