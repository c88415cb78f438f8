"""A chat reply, as a Messages reply; and errors in Anthropic's shape."""

from dataclasses import dataclass, field

from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.json import Json, dump
from pinfold.wire.chat.message import reasoning_of
from pinfold.wire.chat.reply import Usage
from pinfold.wire.messages.history import OWN_SIGNATURE, THINKING, blocks_of
from pinfold.wire.opaque import MESSAGES, Parcel, native_fields, native_list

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
        content = self._content(choice["message"], cut=choice.get("finish_reason") == "length")
        ending = self.ending(choice, has_calls=any(block.get("type") == "tool_use" for block in content))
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

    def ending(self, choice: Json, *, has_calls: bool) -> Json:
        """The stop reason, and what else a Messages backend said of the reply as a whole."""
        native = native_fields(choice, MESSAGES)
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
