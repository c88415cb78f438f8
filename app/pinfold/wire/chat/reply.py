"""A backend's reply: read whole, or put together from its chunks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.json import Json, dump, load
from pinfold.core.message import Call, Message
from pinfold.wire.chat.message import calls_of, content_of, parse_message

TEXT_FIELDS = ("content", "reasoning", "reasoning_content", "refusal")
REVEALING = ("logprobs", "token_ids")
"""A choice's fields that would spell out a withheld call."""


def malformed(cause: object) -> ApiError:
    return ApiError(502, "upstream_malformed", f"The backend's reply is not a chat completion: {cause}.")


def _objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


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
        if not _objects(calls := message.get("tool_calls") or []) or not all(map(_is_call, calls)):
            raise malformed("its tool calls are not in OpenAI's shape")
    return value


def read_chunk(data: bytes) -> Json:
    return _read(data, "delta")


@dataclass(frozen=True)
class Reply:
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

    @property
    def calls(self) -> tuple[Call, ...]:
        return calls_of(self.message)

    def resent(self) -> Message | None:
        """The message as a client would send it back, uncounted. None if no client could."""
        try:
            return parse_message(dump({**self.message, "role": "assistant", "pinfold": None}), lambda _: 0)
        except ValueError:
            return None

    def usage(self, *path: str) -> int | None:
        """A figure from `usage`. Absent means unknown, not zero."""
        value: Any = self.completion.get("usage")
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        return value if isinstance(value, int) and 0 <= value < 2**31 else None


class Draft:
    """One choice, as far as it has been streamed."""

    def __init__(self) -> None:
        self.texts: dict[str, list[str]] = {}
        self.calls: dict[int, Json] = {}
        self.finish_reason: str | None = None

    def add_text(self, delta: Json) -> None:
        for name in TEXT_FIELDS:
            if isinstance(piece := delta.get(name), str) and piece:
                self.texts.setdefault(name, []).append(piece)

    def add_call(self, piece: Json) -> int:
        """Returns the call's index."""
        index, function = piece.get("index"), piece.get("function") or {}
        if not isinstance(index, int):  # some servers leave it out, and start each call with its id
            index = len(self.calls) if piece.get("id") or not self.calls else max(self.calls)
        call = self.calls.setdefault(index, {"id": "", "type": "function", "function": {"name": "", "arguments": ""}})
        call.update(
            {name: value for name, value in piece.items() if value and name not in ("index", "function", "custom")}
        )
        for name in ("name", "arguments"):
            if value := function.get(name):
                call["function"][name] += value if isinstance(value, str) else dump(value).decode()
        if isinstance(custom := piece.get("custom"), dict):
            so_far = call.get("custom", {})
            call["custom"] = {name: so_far.get(name, "") + str(custom.get(name) or "") for name in ("name", "input")}
        return index

    def message(self) -> Json:
        texts = {name: "".join(pieces) for name, pieces in self.texts.items()}
        calls = {"tool_calls": list(self.calls.values())} if self.calls else {}
        return {"role": "assistant", "content": None if calls else "", **texts, **calls}


class Assembler:
    """Collects a stream into the completion that it amounts to."""

    def __init__(self) -> None:
        self.head: Json = {}
        self.drafts: dict[int, Draft] = {}

    def add(self, chunk: Json) -> None:
        if not self.head:
            self.head = {name: value for name, value in chunk.items() if name != "choices"}
        if chunk.get("usage"):
            self.head["usage"] = chunk["usage"]
        for choice in chunk.get("choices") or []:
            draft, delta = self.draft(choice), choice.get("delta") or {}
            draft.add_text(delta)
            for piece in delta.get("tool_calls") or []:
                piece["index"] = draft.add_call(piece)
            draft.finish_reason = choice.get("finish_reason") or draft.finish_reason

    def draft(self, choice: Json) -> Draft:
        index = choice.get("index", 0)
        return self.drafts.get(index) or self.drafts.setdefault(index, Draft())

    @property
    def finished(self) -> bool:
        return bool(self.drafts) and all(draft.finish_reason for draft in self.drafts.values())

    def reply(self) -> Reply:
        choices = [
            {"index": index, "message": draft.message(), "finish_reason": draft.finish_reason}
            for index, draft in sorted(self.drafts.items())
        ]
        return Reply({**self.head, "object": "chat.completion", "choices": choices})
