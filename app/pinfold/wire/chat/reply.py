"""A chat backend's reply: its message, its usage, and the shapes that its calls can take."""

import json
import secrets
from collections.abc import Iterator
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

from msgspec import Struct

from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.json import Json, dump, load
from pinfold.core.message import Call, Message, clean
from pinfold.wire.body import pick
from pinfold.wire.chat.message import calls_of, content_of, message_from
from pinfold.wire.chat.text_calls import calls_in_text
from pinfold.wire.opaque import NATIVE_FIELDS, is_event_chunk, merge_extras, message_extras

# ----------------------------------------------------------------------------------------------------------------------
# The token counts of a reply, under one set of names whichever backend gave them.

# Where backends report each figure, OpenAI's place first.
_CACHED = (("prompt_tokens_details", "cached_tokens"), ("prompt_cache_hit_tokens",), ("cache_read_input_tokens",))
_CACHE_WRITTEN = (
    ("prompt_tokens_details", "cache_write_tokens"),
    ("prompt_tokens_details", "created_cache_tokens"),  # vLLM
    ("cache_creation_input_tokens",),  # LiteLLM
)


def figure(value: Any, *path: str) -> int | None:
    """A count inside a JSON object. Absent means unknown, not zero."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, int) and 0 <= value < 2**31 else None


class Usage(NamedTuple):
    prompt: int | None
    """The whole prompt, including what was read from a cache or written to one."""
    output: int = 0
    cached: int = 0
    cache_written: int = 0
    reasoning: int = 0
    """The part of the output that was reasoning."""

    @classmethod
    def of(cls, usage: Any) -> "Usage":
        """Reads the `usage` of a chat reply."""
        cached, written = (
            next(filter(None, (figure(usage, *path) for path in paths)), 0) for paths in (_CACHED, _CACHE_WRITTEN)
        )
        reasoning = figure(usage, "completion_tokens_details", "reasoning_tokens") or 0
        return cls(figure(usage, "prompt_tokens"), figure(usage, "completion_tokens") or 0, cached, written, reasoning)

    def as_chat(self) -> Json:
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.output,
            "total_tokens": (self.prompt or 0) + self.output,
            "prompt_tokens_details": {"cached_tokens": self.cached, "cache_write_tokens": self.cache_written},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning},
        }


# ----------------------------------------------------------------------------------------------------------------------
# A backend's reply: read whole, or put together from its chunks.

TEXT_FIELDS = ("content", "reasoning", "reasoning_content", "refusal")
_PLAIN_DELTA = frozenset({"role", "tool_calls", *TEXT_FIELDS})
REVEALING = ("logprobs", "token_ids")
"""A choice's fields that would spell out a withheld call."""


def new_call_id() -> str:
    return secrets.token_hex(5)[:9]  # the length that Mistral's templates demand


def malformed(cause: object) -> ApiError:
    return ApiError(502, "upstream_malformed", f"The backend's reply is not a chat completion: {cause}.")


def _objects(value: Any) -> bool:
    return isinstance(value, list) and all(map(isinstance, value, repeat(dict)))


def _is_call(call: Json) -> bool:
    function = call.get("function") or {}
    return isinstance(function, dict) and all(
        isinstance(text or "", str) for text in (call.get("id"), function.get("name"))
    )


def _read(raw: bytes, part: str) -> Json:
    """A completion or a chunk, whose choices each have `part` in a shape that the code below can rely on."""
    try:
        value = load(raw)
    except ValueError as error:
        raise malformed(error) from None
    return _checked(value, part)


def _checked(value: Any, part: str) -> Json:
    if isinstance(value, list) and value and isinstance(value[0], dict) and value[0].get("error"):
        raise UpstreamError(502, value)  # as Gemini gives it
    if isinstance(value, dict) and (value.get("error") or value.get("object") == "error"):
        raise UpstreamError(502, value)
    if not isinstance(value, dict) or not _objects(value.get("choices") or []):
        raise malformed("it has no list of choices")
    for choice in value.get("choices") or []:
        message = choice.get(part) or {}
        if not isinstance(message, dict) or not isinstance(choice.get("index", 0), int):
            raise malformed(f"a choice has no {part}")
        if not isinstance(choice.get("finish_reason") or "", str):
            raise malformed("its finish reason is not text")
        if (calls := message.get("tool_calls")) and not (_objects(calls) and all(map(_is_call, calls))):
            raise malformed("its tool calls are not in OpenAI's shape")
    return value


def read_chunk(data: bytes) -> Json:
    return _read(data, "delta")


def check_chunk(chunk: Json) -> None:
    """For a chunk that was translated from another API's event."""
    _checked(chunk, "delta")


class Reply(Struct, frozen=True, dict=True):
    completion: Json
    whole: bytes | None = None
    """The backend's own bytes, if it did not stream."""

    @classmethod
    def read(cls, raw: bytes) -> "Reply":
        completion = _read(raw, "message")
        if not completion.get("choices") or not all(choice.get("message") for choice in completion["choices"]):
            raise malformed("it has no message")
        try:
            for choice in completion["choices"]:
                calls_of(choice["message"])
                content_of(choice["message"].get("content"))
        except ValueError as error:
            raise malformed(error) from None
        return cls(completion, raw)

    @cached_property
    def raw(self) -> bytes:
        return self.whole or dump(self.completion)

    @property
    def choices(self) -> list[Json]:
        return list(self.completion["choices"])

    @property
    def message(self) -> Json:
        return dict(self.choices[0]["message"])

    @property
    def text(self) -> str:
        content = self.message.get("content")
        return content if isinstance(content, str) else ""

    @property
    def reasoning(self) -> str:
        return str(self.message.get("reasoning") or self.message.get("reasoning_content") or "")

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        return calls_of(self.message)

    def resent(self) -> Message | None:
        """The message as a client would send it back, uncounted and without its bytes. None if no client could."""
        try:
            return message_from({**self.message, "role": "assistant", "pinfold": None}, b"", lambda _: 0)
        except ValueError:
            return None

    def usage(self, *path: str) -> int | None:
        """A figure from `usage`. Absent means unknown, not zero."""
        return figure(self.completion, "usage", *path)


class Draft:
    """One choice, as far as it has been streamed."""

    def __init__(self) -> None:
        self.texts: dict[str, list[str]] = {}
        self.calls: dict[int, Json] = {}
        self.function_call: Json = {}
        """The call in the field that came before `tool_calls`. Some servers fill both."""
        self.extras: Json = {}
        """The fields that are not known here, which the provider may need back."""
        self.finish_reason: str | None = None
        self.ending: Json = {}
        """What a backend of another API said of the reply as a whole, such as its verdict on the calls."""
        self._places: dict[int, int] = {}
        """For each index that the backend has used, the call that it now stands for."""

    def add_text(self, delta: Json) -> None:
        for name in TEXT_FIELDS:
            if name in delta and isinstance(piece := delta[name], str) and piece:
                self.texts.setdefault(name, []).append(piece)
        if not _PLAIN_DELTA.issuperset(delta):
            merge_extras(self.extras, message_extras(delta))

    def add_call(self, piece: Json) -> int:
        """Returns the call's index."""
        index = self._place(piece)
        call = self.calls.setdefault(index, {"id": "", "type": "function", "function": {"name": "", "arguments": ""}})
        call.update(
            {name: value for name, value in piece.items() if value and name not in ("index", "function", "custom")}
        )
        _extend(call["function"], piece.get("function") or {}, "arguments")
        if isinstance(custom := piece.get("custom"), dict):
            _extend(call.setdefault("custom", {"name": "", "input": ""}), custom, "input")
        return index

    def _place(self, piece: Json) -> int:
        """Some servers leave the index out, and some give every call the index 0."""
        given = piece["index"] if isinstance(piece.get("index"), int) else -1
        place = self._places.get(given, max(self.calls, default=None) if given < 0 else None)
        if place is None or _starts_another(piece, self.calls[place]):
            place = given if given >= 0 and given not in self.calls else max(self.calls, default=-1) + 1
        if given >= 0:
            self._places[given] = place
        return place

    def add_function_call(self, piece: Json) -> None:
        self.function_call = self.function_call or {"name": "", "arguments": ""}
        _extend(self.function_call, piece, "arguments")

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": None if self.calls or self.function_call else ""}
        message |= {name: "".join(pieces) for name, pieces in self.texts.items()} | self.extras
        if self.calls:
            message["tool_calls"] = list(self.calls.values())
        if self.function_call:
            message["function_call"] = self.function_call
        return message


def _extend(call: Json, piece: Json, arguments: str) -> None:
    """Adds a streamed piece to a call's name and arguments. Some servers repeat the whole name in every piece."""
    if (name := str(piece.get("name") or "")) != call["name"]:
        call["name"] += name
    if value := piece.get(arguments):
        call[arguments] += value if isinstance(value, str) else dump(value).decode()


def _starts_another(piece: Json, call: Json) -> bool:
    """A new id and a name do, unless the call so far is unfinished: some servers give every piece a new id."""
    new, current = piece.get("function") or {}, call["function"]
    if not (new.get("name") and current["name"] and piece.get("id") and piece["id"] != call["id"]):
        return False
    if current["arguments"]:
        return _is_json(current["arguments"])
    return "arguments" in new and new["name"] != current["name"]


def _is_json(text: str) -> bool:
    try:
        load(text.encode(errors="replace"))
    except ValueError:
        return False
    return True


class Assembler:
    """Collects a stream into the completion that it amounts to."""

    def __init__(self) -> None:
        self.head: Json = {}
        self.drafts: dict[int, Draft] = {}

    def add(self, chunk: Json) -> None:
        if not self.head and not is_event_chunk(chunk):
            self.head = {name: value for name, value in chunk.items() if name != "choices"}
        if chunk.get("usage"):
            self.head["usage"] = chunk["usage"]
        for choice in chunk.get("choices") or []:
            draft, delta = self.draft(choice), choice.get("delta") or {}
            draft.add_text(delta)
            for piece in delta.get("tool_calls") or []:
                piece["index"] = draft.add_call(piece)
            if isinstance(old_form := delta.get("function_call"), dict):
                draft.add_function_call(old_form)
            if choice.get("finish_reason"):
                draft.finish_reason, draft.ending = choice["finish_reason"], pick(choice, *NATIVE_FIELDS)

    def draft(self, choice: Json) -> Draft:
        index = choice.get("index", 0)
        return self.drafts.get(index) or self.drafts.setdefault(index, Draft())

    @property
    def finished(self) -> bool:
        return bool(self.drafts) and all(draft.finish_reason for draft in self.drafts.values())

    def reply(self) -> Reply:
        choices = [
            {"index": index, "message": draft.message(), "finish_reason": draft.finish_reason, **draft.ending}
            for index, draft in sorted(self.drafts.items())
        ]
        return Reply({**self.head, "object": "chat.completion", "choices": choices})


# ----------------------------------------------------------------------------------------------------------------------
# Every way in which a reply can hold a tool call, for guards. Clients differ in which of them they run.

CALL_PARTS = ("tool_use", "tool_call", "function_call")
"""The types of content part that some clients run."""


class CallReading(NamedTuple):
    call: Call
    place: int | None
    """Its entry in `tool_calls`, or None for a call that stands elsewhere."""


def readings(choice: Json) -> Iterator[CallReading]:
    """All that a client might run of a choice. One entry of `tool_calls` can be read in several ways."""
    message = choice.get("message") or {}
    for place, entry in enumerate(message.get("tool_calls") or []):
        yield from (CallReading(call, place) for call in list(_calls_in(entry)) or calls_of({"tool_calls": [entry]}))
    yield from (CallReading(call, None) for call in _calls_elsewhere(message))
    if isinstance(delta := choice.get("delta"), dict):
        entries = delta.get("tool_calls")
        for entry in entries if isinstance(entries, list) else [entries]:
            yield from (CallReading(call, None) for call in _calls_in(entry))
        yield from (CallReading(call, None) for call in _calls_elsewhere(delta))
    yield from (CallReading(call, None) for call in calls_in_text(content_of(message.get("content"))[0]))


def in_one_reading(reply: Reply) -> Reply:
    """The reply written anew, so that a client cannot read a repeated key or a repeated id otherwise than a guard did.

    Some clients join streamed pieces by id, and would give one call's name the arguments of another that shares it.
    """
    choices = []
    for choice in reply.choices:
        entries: dict[str, Json] = {}
        for entry in choice["message"].get("tool_calls") or []:
            id = entry["id"] if entry.get("id") and entry["id"] not in entries else new_call_id()
            entries[id] = {**entry, "id": id}
        message = {**choice["message"], "tool_calls": list(entries.values())} if entries else choice["message"]
        choices.append({**choice, "message": message})
    return Reply({**reply.completion, "choices": choices})


def is_call_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in CALL_PARTS


def _calls_elsewhere(message: Json) -> Iterator[Call]:
    yield from _calls_in(message.get("function_call"))
    if isinstance(content := message.get("content"), list):
        for part in filter(is_call_part, content):
            yield from _calls_in(part)


def _calls_in(entry: Any) -> Iterator[Call]:
    if not isinstance(entry, dict):
        return
    for holder in (entry.get("function"), entry.get("custom"), entry):
        if isinstance(holder, dict) and holder.get("name"):
            given = [holder[field] for field in ("arguments", "input", "args") if holder.get(field) not in (None, "")]
            for arguments in given or [""]:
                text = arguments if isinstance(arguments, str) else json.dumps(arguments)
                yield Call(str(entry.get("id") or ""), clean(str(holder["name"])), clean(text))
