"""Messages, as Anthropic serves it: strict about fields and order, with thinking that is signed over its prefix."""

import hashlib
import json
import secrets
from collections.abc import Iterator

from starlette.responses import JSONResponse, Response

from pinfold.core.caches import Caches
from pinfold.core.json import Json, dump
from pinfold.lab.scripted.chat import MODEL, Received, ScriptedApi, event_stream, pieces
from pinfold.wire import sse
from pinfold.wire.api import Target
from pinfold.wire.body import pick, split, without
from pinfold.wire.chat.message import calls_of
from pinfold.wire.chat.reply import Usage
from pinfold.wire.messages.history import referenced_tools
from pinfold.wire.messages.request import MessagesParser
from pinfold.wire.messages.upstream import MESSAGES_API

_FIELDS = {
    *("model", "messages", "max_tokens", "system", "tools", "tool_choice", "stream", "stop_sequences", "metadata"),
    *("temperature", "top_p", "top_k", "thinking", "output_config", "context_management", "cache_control"),
    *("service_tier", "container", "mcp_servers", "speed", "inference_geo", "diagnostics", "safeguards"),
}
_MESSAGE_FIELDS = {"role", "content", "clear_at", "output_config"}
_SOLITARY = {"tool_reference", "search_result"}
_MOST_BREAKPOINTS = 4
_MOST_MESSAGES = 100_000


class ScriptedMessages(ScriptedApi):
    def receive(self, raw: bytes, headers: dict[str, str]) -> Received:
        body = json.loads(raw)
        if _drops_void_thinking(body):
            body["messages"] = _checked(body)[0]
        parser, target = MessagesParser(Caches(0).new(), _MOST_MESSAGES), Target(MESSAGES_API, keeps_breakpoints=True)
        chat = parser.translate(split(dump(body), "messages", _MOST_MESSAGES), target, counting=True).chat
        return Received(raw, json.loads(chat.raw), headers, "messages")

    def refusal(self, call: Received, window: int) -> Response | None:
        body = json.loads(call.raw)
        too_long = f"prompt is too long: {call.tokens} tokens > {window} maximum" if call.tokens > window else None
        fault = next(_faults(body, call), None) or call.fault() or too_long
        error = {"type": "error", "error": {"type": "invalid_request_error", "message": fault}}
        return JSONResponse(error, 400) if fault else None

    def respond(self, call: Received, message: Json, usage: Usage) -> Response:
        body, content = json.loads(call.raw), list[Json]()
        if thought := message.get("reasoning_content"):
            content.append({"type": "thinking", "thinking": thought, "signature": _sign(_checked(body)[1], thought)})
        content += [{"type": "text", "text": message["content"]}] if message.get("content") else []
        for made in calls_of(message):
            content.append({"type": "tool_use", "id": made.id, "name": made.name, "input": json.loads(made.arguments)})
        cached = usage.cached if b'"cache_control"' in call.raw else 0
        counts = {
            "input_tokens": call.tokens - cached,
            "cache_read_input_tokens": cached,
            "output_tokens": usage.output,
        }
        reply: Json = {"id": f"msg_{secrets.token_hex(8)}", "type": "message", "role": "assistant", "model": MODEL}
        reply |= {"stop_reason": "tool_use" if message.get("tool_calls") else "end_turn"}
        if body.get("safeguards"):
            reply["safeguard_results"] = _verdicts(body["safeguards"], content)
        whole = {**reply, "stop_sequence": None, "content": content, "usage": counts}
        return event_response(whole) if body.get("stream") else Response(dump(whole), media_type="application/json")


def event_response(message: Json) -> Response:
    """A whole message, as a stream."""
    return event_stream(sse.frame(event, event["type"]) for event in _events(message))


def _verdicts(safeguards: list[Json], content: list[Json]) -> list[Json]:
    """Finds no call dangerous. Claude Code's auto mode runs none without such a verdict."""
    calls = [block["id"] for block in content if block["type"] == "tool_use"]
    status = {"type": "available", "tool_uses": {key: {"type": "evaluated", "outcome": "not_flagged"} for key in calls}}
    return [{"type": safeguard["type"], "status": status} for safeguard in safeguards]


def _blocks(content: str | list[Json] | None) -> list[Json]:
    return [{"type": "text", "text": content}] if content and isinstance(content, str) else content or []


def _plain(block: Json) -> Json:
    """Without what a signature does not cover."""
    plain = {name: value for name, value in block.items() if name != "cache_control" and value is not None}
    return plain | {"content": list(map(_plain, _blocks(block.get("content"))))} if "tool_use_id" in block else plain


def _sign(prefix: str, thought: str) -> str:
    return hashlib.sha256(dump([prefix, thought])).hexdigest()


def _checked(body: Json) -> tuple[list[Json], str]:
    """The messages without the thinking whose signature is void, and the digest of the whole prompt."""
    opening = [*(tool for tool in body.get("tools", []) if not tool.get("defer_loading")), *_blocks(body.get("system"))]
    prefix, messages = hashlib.sha256(json.dumps(list(map(_plain, opening)), sort_keys=True).encode()), []
    for message in body["messages"]:
        kept = []
        for block in _blocks(message["content"]):
            if block["type"] != "thinking":
                prefix.update(json.dumps([message["role"], _plain(block)], sort_keys=True).encode())
            elif block["signature"] != _sign(prefix.hexdigest(), block["thinking"]):
                continue
            kept.append(block)
        messages.append({**message, "content": kept})
    return messages, prefix.hexdigest()


def _drops_void_thinking(body: Json) -> bool:
    return bool(body.get("thinking", {}).get("block_binding") == {"prefix_mismatch_behavior": "drop_block"})


def _faults(body: Json, call: Received) -> Iterator[str]:
    yield from (f"{name}: Extra inputs are not permitted" for name in body.keys() - _FIELDS)
    if "anthropic-version" not in call.headers or "max_tokens" not in body:
        yield "anthropic-version and max_tokens are required"
    if _drops_void_thinking(body) and "thinking-binding-controls" not in call.headers.get("anthropic-beta", ""):
        yield "thinking.block_binding: Extra inputs are not permitted"
    if "safeguards" in body and "dangerous-tool-use" not in call.headers.get("anthropic-beta", ""):
        yield "safeguards: Extra inputs are not permitted"
    unknown = set(referenced_tools(body["messages"])) - {tool.get("name") for tool in body.get("tools", [])}
    yield from (f"Tool reference '{name}' not found in available tools" for name in unknown)
    yield from _misplaced(body["messages"])
    if call.raw.count(b'"cache_control"') > _MOST_BREAKPOINTS:
        yield f"A maximum of {_MOST_BREAKPOINTS} blocks with cache_control may be provided."
    for at, (message, checked) in enumerate(zip(body["messages"], _checked(body)[0], strict=True)):
        blocks = _blocks(message["content"])
        yield from (
            f"messages.{at}.{name}: Extra inputs are not permitted" for name in message.keys() - _MESSAGE_FIELDS
        )
        is_setting = message["role"] == "system" and "output_config" in message
        if not (blocks or is_setting) or any(block["type"] == "text" and not block["text"].strip() for block in blocks):
            yield f"messages.{at}: text content blocks must be non-empty"
        is_result = [block["type"] == "tool_result" for block in blocks]
        if is_result != sorted(is_result, reverse=True):
            yield f"messages.{at}: `tool_result` blocks must come first"
        for result in (block for block in blocks if block["type"] == "tool_result"):
            if len(kinds := {block["type"] for block in _blocks(result.get("content"))}) > 1 and kinds & _SOLITARY:
                yield "Tool definitions/code execution functions cannot be mixed with other content"
        if len(checked["content"]) < len(blocks) and not _drops_void_thinking(body):
            cause = "The block is bound to a different conversation."
            yield f"messages.{at}: Invalid `signature` in `thinking` block. {cause}"


def _misplaced(messages: list[Json]) -> Iterator[str]:
    """A system message with any content belongs after a user's turn, and a prefill may not end in white space."""
    roles = [message["role"] for message in messages]
    for at, message in enumerate(messages):
        if message["role"] == "system" and message["content"]:
            if next((role for role in roles[at:] if role != "system"), "assistant") != "assistant":
                yield f"messages.{at}: role 'system' must precede an 'assistant' message or end the array"
            if next((role for role in reversed(roles[:at]) if role != "system"), None) != "user":
                yield f"messages.{at}: role 'system' must follow a 'user' message"
    last = _blocks(messages[-1]["content"])[-1:]
    if roles[-1] == "assistant" and last and last[0].get("text", "")[-1:].isspace():
        yield "messages: final assistant content cannot end with trailing whitespace"


def _events(message: Json) -> Iterator[Json]:
    yield {
        "type": "message_start",
        "message": without(message, "safeguard_results") | {"content": [], "stop_reason": None},
    }
    for index, block in enumerate(message["content"]):
        kind = block["type"]
        if "input" in block:
            empty: Json = {"input": {}}
            deltas = [
                {"type": "input_json_delta", "partial_json": piece} for piece in pieces(json.dumps(block["input"]))
            ]
        elif kind in ("text", "thinking"):
            empty, deltas = {kind: ""}, [{"type": f"{kind}_delta", kind: piece} for piece in pieces(block[kind])]
        else:
            empty, deltas = {}, []
        if "citations" in block:
            empty["citations"] = []
            deltas += [{"type": "citations_delta", "citation": citation} for citation in block["citations"]]
        if kind == "thinking":
            empty["signature"] = ""
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": None, **pick(message, "safeguard_results")}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": message["usage"]["output_tokens"]}}
    yield {"type": "message_stop"}
