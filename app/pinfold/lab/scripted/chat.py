"""Chat Completions, as vLLM serves it with a strict chat template."""

import json
import secrets
from collections.abc import Iterator

from starlette.responses import JSONResponse, Response

from pinfold.core.json import Json, dump
from pinfold.lab.scripted.received import MODEL, Received, ScriptedApi, event_stream, pieces
from pinfold.wire import sse
from pinfold.wire.chat.usage import Usage
from pinfold.wire.opaque import message_extras


class ScriptedChat(ScriptedApi):
    def receive(self, raw: bytes, headers: dict[str, str]) -> Received:
        return Received(raw, json.loads(raw), headers)

    def refusal(self, call: Received, window: int) -> Response | None:
        output = call.body.get("max_completion_tokens") or call.body.get("max_tokens") or 1
        is_too_long = call.tokens + output > window
        fault = f"This model's maximum context length is {window} tokens." if is_too_long else call.fault()
        return (
            JSONResponse({"error": {"message": fault, "type": "BadRequestError", "code": 400}}, 400) if fault else None
        )

    def respond(self, call: Received, message: Json, usage: Usage) -> Response:
        head = {"id": f"chatcmpl-{secrets.token_hex(8)}", "created": 1, "model": MODEL}
        ending = {"index": 0, "finish_reason": "tool_calls" if message.get("tool_calls") else "stop"}
        counts = {
            "prompt_tokens": call.tokens,
            "completion_tokens": usage.output,
            "total_tokens": call.tokens + usage.output,
        }
        reported = {**counts, "prompt_tokens_details": {"cached_tokens": usage.cached}}
        if not call.body.get("stream"):
            choices = [{**ending, "message": message}]
            completion = {**head, "object": "chat.completion", "choices": choices, "usage": reported}
            return Response(dump(completion), media_type="application/json")
        chunks: list[Json] = [{"choices": [{"index": 0, "delta": d, "finish_reason": None}]} for d in _deltas(message)]
        chunks.append({"choices": [{**ending, "delta": {}}]})
        if (call.body.get("stream_options") or {}).get("include_usage"):
            chunks.append({"choices": [], "usage": reported})
        frames = [sse.frame({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
        return event_stream([*frames, sse.frame(sse.DONE)])


def _deltas(message: Json) -> Iterator[Json]:
    yield {"role": "assistant", "content": "", **message_extras(message)}
    for name in ("reasoning", "reasoning_content", "content"):
        yield from ({name: piece} for piece in pieces(message.get(name) or ""))
    for index, call in enumerate(message.get("tool_calls") or []):
        yield {"tool_calls": [{**call, "index": index, "function": {"name": call["function"]["name"]}}]}
        for piece in pieces(call["function"]["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}
