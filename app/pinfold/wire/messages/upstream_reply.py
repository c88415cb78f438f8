"""A Messages backend's reply, as a chat completion or as chat chunks."""

import time
from dataclasses import dataclass, field

from pinfold.core.errors import UpstreamError
from pinfold.core.json import Json, dump, load
from pinfold.wire.api import EventReader
from pinfold.wire.body import pick, present, without
from pinfold.wire.chat.reply import Reply, Usage, figure
from pinfold.wire.messages.history import arguments_of, chat_call, needs_outline, outline_entry
from pinfold.wire.opaque import MESSAGES, event_chunk

_FINISH_REASONS = {
    "tool_use": "tool_calls",
    **dict.fromkeys(("refusal", "schema_enforcement_failed"), "content_filter"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded", "server_timeout"), "length"),
}
_TRANSLATED = ("id", "type", "role", "model", "content", "usage")
_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
_STATUSES = {"invalid_request_error": 400, "rate_limit_error": 429, "overloaded_error": 529}


def read_reply(raw: bytes) -> Reply:
    _raise_error(message := load(raw))
    blocks = message["content"]
    outline = list(map(outline_entry, blocks))
    calls = [chat_call(block, arguments_of(block), native=True) for block in blocks if block["type"] == "tool_use"]
    text, thought = ("".join(block[kind] for block in blocks if block["type"] == kind) for kind in ("text", "thinking"))
    rest = present(reasoning_content=thought or None, tool_calls=calls or None)
    rest |= {MESSAGES: outline} if needs_outline(outline) else {}
    choice = {**_ending(message), "message": {"role": "assistant", "content": text or (None if calls else ""), **rest}}
    usage = _usage(message.get("usage"))
    return Reply.read(dump({**_head(message), "object": "chat.completion", "choices": [choice], "usage": usage}))


def _raise_error(event: Json) -> None:
    if error := event.get("error"):
        raise UpstreamError(_STATUSES.get(str(error.get("type")), 502) if isinstance(error, dict) else 502, event)


def _head(message: Json) -> Json:
    return {"id": message.get("id"), "created": int(time.time()), "model": message.get("model")}


def _ending(message: Json) -> Json:
    finish = _FINISH_REASONS.get(message.get("stop_reason") or "", "stop")
    return {"index": 0, "finish_reason": finish, MESSAGES: without(message, *_TRANSLATED)}


def _usage(usage: Json | None) -> Json | None:
    """Anthropic's `input_tokens` is only the part of the prompt that the cache had nothing to do with."""
    if not usage:
        return None
    fresh, cached, written, output = (figure(usage, name) or 0 for name in _COUNTS)
    rest = {name: value for name, value in usage.items() if name not in _COUNTS}
    counts = Usage(fresh + cached + written, output, cached, written).as_chat()
    return counts | present(**{MESSAGES: rest or None})


@dataclass
class _StreamedBlock:
    start: Json
    call_index: int | None = None
    pieces: list[str] = field(default_factory=list)
    signature: str = ""
    citations: list[Json] = field(default_factory=list)

    def whole(self) -> Json:
        kind, written = self.start["type"], "".join(self.pieces)
        if kind == "text":
            return self.start | {"text": written} | ({"citations": self.citations} if self.citations else {})
        if kind == "thinking":
            return self.start | {"thinking": written, "signature": self.signature or self.start.get("signature", "")}
        return self.start | {"input": load(written.encode())} if written and kind != "tool_use" else self.start


class MessageEventReader(EventReader):
    """Turns events into chunks. The end of each block is marked by a delta that holds its entry in the outline."""

    def __init__(self) -> None:
        super().__init__()
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, _StreamedBlock] = {}
        self._calls = 0

    def feed(self, event: Json) -> list[Json]:
        _raise_error(event)
        return [event_chunk(MESSAGES, event), *self._translate(event)]

    def _translate(self, event: Json) -> list[Json]:
        match event["type"]:
            case "message_start":
                message = event["message"]
                self._message = pick(message, "stop_reason", "stop_sequence", "stop_details", "container")
                self._usage = dict(message.get("usage") or {})
                self._head = _head(message) | {"object": "chat.completion.chunk"}
                (opening,) = self._chunks({"role": "assistant", "content": ""})
                return [opening | present(usage=_usage(self._usage)), *self._opening_blocks(message)]
            case "content_block_start":
                return self._chunks(self._open(event["index"], event["content_block"]))
            case "content_block_delta":
                return self._chunks(self._add(self._blocks[event["index"]], event["delta"]))
            case "content_block_stop":
                return self._chunks(self._close(self._blocks.pop(event["index"])))
            case "message_delta":
                self._message = event["delta"] | self._message | present(**event["delta"])
                self._usage |= present(**event.get("usage") or {})
            case "message_stop":
                closing = [chunk for block in self._blocks.values() for chunk in self._chunks(self._close(block))]
                ending = {**self._head, "choices": [{**_ending(self._message), "delta": {}}]}
                return [*closing, ending, {**self._head, "choices": [], "usage": _usage(self._usage)}]
        return []

    def _opening_blocks(self, message: Json) -> list[Json]:
        """A call that the provider's own code execution makes can come whole in the first event."""
        chunks = []
        for index, block in enumerate(message.get("content") or []):
            chunks += self._chunks(self._open(index, block)) + self._chunks(self._close(self._blocks.pop(index)))
        return chunks

    def _open(self, index: int, start: Json) -> Json:
        block = self._blocks[index] = _StreamedBlock(start)
        if start["type"] == "tool_use":
            block.call_index, self._calls = self._calls, self._calls + 1
            return {"tool_calls": [{"index": block.call_index, **chat_call(start, "", native=True)}]}
        kind = start["type"]
        return self._add(block, start) if kind in ("text", "thinking") and start.get(kind) else {}

    def _add(self, block: _StreamedBlock, delta: Json) -> Json:
        kind = block.start["type"]
        if delta["type"] == "signature_delta":
            block.signature += delta["signature"]
        elif delta["type"] == "citations_delta":
            block.citations.append(delta["citation"])
        elif piece := delta.get(kind if kind in ("text", "thinking") else "partial_json"):
            block.pieces.append(piece)
            if kind == "tool_use":
                return {"tool_calls": [{"index": block.call_index, "function": {"arguments": piece}}]}
            return {"content": piece} if kind == "text" else {"reasoning_content": piece} if kind == "thinking" else {}
        return {}

    def _close(self, block: _StreamedBlock) -> Json:
        delta: Json = {MESSAGES: [outline_entry(block.whole())]}
        if block.call_index is not None and not block.pieces:  # its input came whole, or it has none
            arguments = arguments_of({"input": block.start.get("input") or {}})
            delta["tool_calls"] = [{"index": block.call_index, "function": {"arguments": arguments}}]
        return delta
