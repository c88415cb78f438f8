"""Responses, as OpenAI serves it without storage: reasoning must come back encrypted, and before its own next item."""

import json
import secrets
from collections.abc import Iterator

from starlette.responses import JSONResponse, Response

from pinfold.core.json import Json, dump
from pinfold.lab.scripted.chat import MODEL, Received, ScriptedApi, event_stream, pieces
from pinfold.wire import sse
from pinfold.wire.api import Target
from pinfold.wire.chat.message import calls_of
from pinfold.wire.chat.reply import Usage
from pinfold.wire.responses.request import ResponsesRequest
from pinfold.wire.responses.upstream import RESPONSES_API

_FIELDS = {
    *("model", "input", "instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "stream"),
    *("temperature", "top_p", "top_logprobs", "reasoning", "text", "store", "include", "truncation", "metadata"),
    *("user", "safety_identifier", "service_tier", "prompt_cache_key", "context_management", "client_metadata"),
    *("stream_options", "prompt_cache_options", "prompt_cache_retention", "max_tool_calls"),
}
_ENCRYPTED = "sealed-before:"


class ScriptedResponses(ScriptedApi):
    def receive(self, raw: bytes, headers: dict[str, str]) -> Received:
        chat = ResponsesRequest(json.loads(raw)).to_chat(target=Target(RESPONSES_API)).chat
        return Received(raw, json.loads(chat), headers, "responses")

    def refusal(self, call: Received, window: int) -> Response | None:
        fault, code = next(_faults(json.loads(call.raw), call.headers), None) or call.fault(), None
        if not fault and call.tokens > window:
            fault, code = "Your input exceeds the context window of this model.", "context_length_exceeded"
        error = {"error": {"message": fault, "type": "invalid_request_error", "param": None, "code": code}}
        return JSONResponse(error, 400) if fault else None

    def respond(self, call: Received, message: Json, usage: Usage) -> Response:
        body, output = json.loads(call.raw), list[Json]()
        if text := message.get("content"):
            part = {"type": "output_text", "text": text, "annotations": []}
            output.append({"type": "message", "id": _id("msg"), "role": "assistant", "content": [part]})
        tools = ResponsesRequest(body).tools
        for made in calls_of(message):
            output.append({"id": _id("fc"), "call_id": made.id, **tools.call_item(made.name, made.arguments)})
        output = [item | {"status": "completed"} for item in output]
        if output and (thought := message.get("reasoning_content")):
            reasoning = {"type": "reasoning", "id": _id("rs"), "summary": [{"type": "summary_text", "text": thought}]}
            output.insert(0, reasoning | {"encrypted_content": f"{_id('')} {_ENCRYPTED}{_mark(output[0])}"})
        counts: Json = {
            "input_tokens": call.tokens,
            "output_tokens": usage.output,
            "total_tokens": call.tokens + usage.output,
        }
        counts |= {
            "input_tokens_details": {"cached_tokens": usage.cached},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        head = {"id": _id("resp"), "object": "response", "created_at": 1, "model": MODEL, "status": "completed"}
        response = {**head, "output": output, "usage": counts}
        if body.get("stream"):
            return event_stream(sse.frame(event, event["type"]) for event in _events(response))
        return Response(dump(response), media_type="application/json")


def _id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _mark(item: Json) -> str:
    """What an item is known by, whether or not it has kept its id."""
    return str(item.get("call_id") or item.get("role"))


def _faults(body: Json, headers: dict[str, str]) -> Iterator[str]:
    yield from (f"Unknown parameter: '{name}'." for name in body.keys() - _FIELDS)
    if "x-openai-internal-codex-responses-lite" in headers and body.get("parallel_tool_calls") is not False:
        yield "Responses Lite requires `parallel_tool_calls` to be false."
    items = body["input"] if isinstance(body["input"], list) else []
    ids = [item["id"] for item in items if item.get("id")]
    if len(set(ids)) < len(ids):
        yield "Duplicate item found."
    followers: list[Json] = [*items[1:], {}]
    for item, following in zip(items, followers, strict=False):
        if item.get("type") == "reasoning":
            _, sealed, before = (item.get("encrypted_content") or "").partition(_ENCRYPTED)
            if not sealed:
                yield "The encrypted content could not be verified."
            elif before != _mark(following):
                yield f"Item '{item.get('id')}' of type 'reasoning' was provided without its required following item."


def _events(response: Json) -> Iterator[Json]:
    yield {"type": "response.created", "response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        at = {"output_index": index, "item_id": item["id"]}
        unwritten: Json = {"content": [], "summary": [], "arguments": "", "input": "", "encrypted_content": ""}
        begun = item | {name: empty for name, empty in unwritten.items() if name in item}
        yield {"type": "response.output_item.added", "output_index": index, "item": begun}
        if item["type"] == "function_call":
            yield from (
                {"type": "response.function_call_arguments.delta", "delta": p, **at} for p in pieces(item["arguments"])
            )
        elif item["type"] == "message":
            yield from (
                {"type": "response.output_text.delta", "delta": p, **at} for p in pieces(item["content"][0]["text"])
            )
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": response}
