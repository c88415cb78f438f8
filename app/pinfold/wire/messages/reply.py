"""A Messages reply or error: written from a chat reply for a client, and read into one from a backend."""

import time
from dataclasses import dataclass, field

from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.json import Json, dump, load
from pinfold.wire.api import EventReader
from pinfold.wire.body import pick, present, without
from pinfold.wire.chat.message import reasoning_of, text_of
from pinfold.wire.chat.reply import Reply, Usage, figure
from pinfold.wire.messages.history import (
    OWN_SIGNATURE,
    THINKING,
    arguments_of,
    blocks_of,
    chat_call,
    needs_outline,
    outline_entry,
)
from pinfold.wire.opaque import MESSAGES, Parcel, event_chunk, native_fields, native_list

_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_RANDOM_ID_CHARACTERS = 24  # a longer id is not searched for, as it cannot be a mere counter
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    """`code` is not Anthropic's. It is the same as on the other routes, for programs that know pinfold."""
    if isinstance(error, UpstreamError) and error.error and error.payload.get("type") == "error":
        return error.body()  # a Messages backend's own, which clients read to the letter
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # Claude Code knows an overflow by these words alone, and answers it by compacting.
    opening = "prompt is too long. " if error.code == "context_length_exceeded" else ""
    theirs = error.body() if isinstance(error, UpstreamError) else {"error": {}}
    ours = {"type": kind, "message": opening + error.message, "code": error.code}
    return theirs | {"type": "error", "error": theirs["error"] | ours}


def parcel_block(parcel: Parcel) -> Json:
    """Clients send this kind of block back unread."""
    return {"type": "redacted_thinking", "data": parcel.take_packed()}


@dataclass
class MessageWriter:
    """Builds the parts of one turn's reply, whole or streamed."""

    turn: str
    model: str
    request: bytes
    """The client's body, in which to look for the call ids that are taken."""
    stop_sequences: list[str]
    estimated_tokens: int
    """The prompt's size, for a backend that reports none."""
    _call_ids: set[str] = field(default_factory=lambda: {""})

    def whole(self, completion: Json) -> Json:
        choice = completion["choices"][0]
        content = self._content(without(choice["message"], "refusal"), cut=choice.get("finish_reason") == "length")
        has_calls = any(block.get("type") == "tool_use" for block in content)
        ending = self.ending(choice, has_calls=has_calls, refusal=text_of(choice["message"], "refusal"))
        return self.opening(completion) | {"content": content, **ending, "usage": self.usage(completion.get("usage"))}

    def _content(self, message: Json, *, cut: bool) -> list[Json]:
        parcel, calls = Parcel(), []
        parcel.add_message(message, without=MESSAGES)
        for call in message.get("tool_calls") or []:
            calls.append({**call, "id": self.call_id(call)})
            parcel.add_call(calls[-1]["id"], call, without=MESSAGES)
        blocks = blocks_of({**message, "tool_calls": calls})
        if cut and calls and "invalid_json" in blocks[-1].get("input", ()):
            blocks.pop()  # half a call is never run
        if calls and len(blocks) > 1 and not native_list(message, MESSAGES) and not blocks[0].get("text", "-").strip():
            blocks.pop(0)  # models put blank lines before their calls
        opening = []
        if (thought := reasoning_of(message)) and not any(block.get("type") in THINKING for block in blocks):
            opening.append({"type": "thinking", "thinking": thought, "signature": OWN_SIGNATURE})
        return [*opening, *([parcel_block(parcel)] if parcel else []), *blocks]

    def call_id(self, call: Json) -> str:
        """Clients pair results with calls by id across the whole history, and some backends repeat ids or give none."""
        id = str(call.get("id") or "")
        if id in self._call_ids or (len(id) < _RANDOM_ID_CHARACTERS and dump(id) in self.request):
            id = f"toolu_{self.turn}_{len(self._call_ids)}"
        self._call_ids.add(id)
        return id

    def opening(self, head: Json) -> Json:
        """A message with no content yet. `head` is a completion or a chunk. A Messages backend's own id is kept."""
        is_native = str(head.get("id")).startswith("msg_")
        return {
            "id": head["id"] if is_native else f"msg_{self.turn}",
            "type": "message",
            "role": "assistant",
            "model": head.get("model") if is_native else self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }

    def ending(self, choice: Json, *, has_calls: bool, refusal: str) -> Json:
        """The stop reason, and what else a Messages backend said of the reply as a whole."""
        native = native_fields(choice, MESSAGES)
        if refusal:  # as a text block, the SDK would parse it as the structured output that it asked for
            details = {"type": "refusal", "category": None, "explanation": refusal}
            return {**native, "stop_reason": "refusal", "stop_sequence": None, "stop_details": details}
        if native.get("stop_reason") not in (None, "tool_use", "end_turn"):
            return {"stop_sequence": None, **native}
        reason = _STOP_REASONS.get(choice.get("finish_reason") or "", "tool_use" if has_calls else "end_turn")
        # vLLM and SGLang name the sequence that stopped the reply.
        stopped_at = choice.get("stop_reason") or choice.get("matched_stop")
        if reason == "end_turn" and isinstance(stopped_at, str) and stopped_at in self.stop_sequences:
            return {**native, "stop_reason": "stop_sequence", "stop_sequence": stopped_at}
        return {**native, "stop_reason": reason, "stop_sequence": None}

    def usage(self, reported: object) -> Json:
        """Of the prompt as it was sent, so that the client starts no compaction of its own."""
        usage = Usage.of(reported)
        prompt = self.estimated_tokens if usage.prompt is None else usage.prompt
        return {
            **(native_fields(reported, MESSAGES) if isinstance(reported, dict) else {}),
            "input_tokens": max(prompt - usage.cached - usage.cache_written, 0),
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": usage.cache_written,
            "output_tokens": usage.output,
        }


# ----------------------------------------------------------------------------------------------------------------------
# A Messages backend's reply, as a chat completion or as chat chunks.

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
    usage = _chat_usage(message.get("usage"))
    return Reply.read(dump({**_head(message), "object": "chat.completion", "choices": [choice], "usage": usage}))


def _raise_error(event: Json) -> None:
    if error := event.get("error"):
        raise UpstreamError(_STATUSES.get(str(error.get("type")), 502) if isinstance(error, dict) else 502, event)


def _head(message: Json) -> Json:
    return {"id": message.get("id"), "created": int(time.time()), "model": message.get("model")}


def _ending(message: Json) -> Json:
    finish = _FINISH_REASONS.get(message.get("stop_reason") or "", "stop")
    return {"index": 0, "finish_reason": finish, MESSAGES: without(message, *_TRANSLATED)}


def _chat_usage(usage: Json | None) -> Json | None:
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


_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


def _is_bare_delta(event: Json) -> bool:
    """Whether an event is a piece of a block and nothing else, as most are, so that its translation says it all."""
    if event["type"] != "content_block_delta" or event.keys() != {"type", "index", "delta"}:
        return False
    delta: Json = event["delta"]
    return delta.keys() == {"type", _DELTA_FIELDS.get(delta["type"])}


class MessageEventReader(EventReader):
    """Turns events into chunks. The end of each block is marked by a delta that holds its entry in the outline."""

    def __init__(self) -> None:
        super().__init__()
        self._message: Json = {}
        self._chat_usage: Json = {}
        self._blocks: dict[int, _StreamedBlock] = {}
        self._calls = 0

    def feed(self, event: Json) -> list[Json]:
        _raise_error(event)
        chunks = self._translate(event)
        return chunks if _is_bare_delta(event) else [event_chunk(MESSAGES, event), *chunks]

    def _translate(self, event: Json) -> list[Json]:
        match event["type"]:
            case "message_start":
                message = event["message"]
                self._message = pick(message, "stop_reason", "stop_sequence", "stop_details", "container")
                self._chat_usage = dict(message.get("usage") or {})
                self._head = _head(message) | {"object": "chat.completion.chunk"}
                (opening,) = self._chunks({"role": "assistant", "content": ""})
                return [opening | present(usage=_chat_usage(self._chat_usage)), *self._opening_blocks(message)]
            case "content_block_start":
                return self._chunks(self._open(event["index"], event["content_block"]))
            case "content_block_delta":
                return self._chunks(self._add(self._blocks[event["index"]], event["delta"]))
            case "content_block_stop":
                return self._chunks(self._close(self._blocks.pop(event["index"])))
            case "message_delta":
                self._message = event["delta"] | self._message | present(**event["delta"])
                self._chat_usage |= present(**event.get("usage") or {})
            case "message_stop":
                closing = [chunk for block in self._blocks.values() for chunk in self._chunks(self._close(block))]
                ending = {**self._head, "choices": [{**_ending(self._message), "delta": {}}]}
                return [*closing, ending, {**self._head, "choices": [], "usage": _chat_usage(self._chat_usage)}]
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
