"""A scripted stand-in for vLLM. It enforces a window and a strict chat template, and records what it is sent."""

import inspect
import json
import re
import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from pinfold.core.json import Json, dump
from pinfold.core.message import Message
from pinfold.wire import sse
from pinfold.wire.chat.message import parse_message

MODEL = "scripted"

Answer = str | Json | Response
"""Text, an assistant message, or a response to give as it stands."""
Script = Callable[[Json], Answer | Awaitable[Answer]]

_TOKEN = re.compile(r" ?[A-Za-z]{1,7}|\s+|.")  # unlike tiktoken on purpose: every digit and sign is a token


def count(text: str) -> int:
    return len(_TOKEN.findall(text))


@lru_cache(maxsize=20_000)
def _read(raw: bytes) -> Message:
    return parse_message(raw, count)


def calling(name: str, **arguments: Any) -> Json:
    """An assistant message with one tool call."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {
        "id": f"call_{secrets.token_urlsafe(24).replace('-', '').replace('_', '')[:16]}",
        "type": "function",
        "function": function,
    }
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@dataclass
class Received:
    raw: bytes
    body: Json
    headers: dict[str, str]

    def __post_init__(self) -> None:
        self.messages = [_read(dump(message)) for message in self.body["messages"]]
        tools = dump(self.body["tools"]).decode(errors="replace") if self.body.get("tools") else ""
        self.blocks = [(tools, count(tools)), *((f"{m.role}\n{m.body}", m.tokens) for m in self.messages)]
        self.tokens = sum(tokens for _, tokens in self.blocks)

    @property
    def text(self) -> str:
        """The prompt as the model would read it."""
        return "\n".join(text for text, _ in self.blocks)

    def shared_tokens(self, other: "Received") -> int:
        same = takewhile(lambda pair: pair[0] == pair[1], zip(self.blocks, other.blocks, strict=False))
        return sum(tokens for (_, tokens), _ in same)

    def fault(self) -> str | None:
        """Why a strict chat template would refuse it."""
        if not any(message.role == "user" for message in self.messages):
            return "There is no user message."
        unanswered: list[str] = []
        for message in self.messages:
            if message.role == "tool" and message.call_id in unanswered:
                unanswered.remove(message.call_id)
            elif message.role == "tool" or unanswered:
                return "Tool calls and their results do not pair up."
            else:
                unanswered = [call.id for call in message.calls]
        return "A tool call has no result." if unanswered else None


class ScriptedBackend:
    """An ASGI app in `app`. It answers from `queue` while that has entries, and from `script` otherwise."""

    def __init__(self, window: int = 8192, script: Script = lambda _: "Noted.") -> None:
        self.window, self.script = window, script
        self.queue: deque[Answer | Script] = deque()
        self.received: list[Received] = []
        self.refused: list[Received] = []
        self.app = Starlette(
            routes=[
                Route("/v1/models", self._models),
                Route("/tokenize", self._tokenize, methods=["POST"]),
                Route("/v1/chat/completions", self._chat, methods=["POST"]),
            ]
        )

    def forget(self) -> None:
        self.received.clear()
        self.refused.clear()
        _read.cache_clear()

    async def _models(self, _: Request) -> Response:
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "pinfold", "max_model_len": self.window}
        return JSONResponse({"object": "list", "data": [model]})

    async def _receive(self, request: Request) -> Received:
        raw = await request.body()
        return Received(raw, json.loads(raw), dict(request.headers))

    async def _tokenize(self, request: Request) -> Response:
        return JSONResponse({"count": (await self._receive(request)).tokens, "max_model_len": self.window})

    async def _chat(self, request: Request) -> Response:
        call = await self._receive(request)
        output = call.body.get("max_completion_tokens") or call.body.get("max_tokens") or 1
        too_long = f"This model's maximum context length is {self.window} tokens." * (
            call.tokens + output > self.window
        )
        if fault := too_long or call.fault():
            self.refused.append(call)
            return JSONResponse({"error": {"message": fault, "type": "BadRequestError", "code": 400}}, 400)
        cached = max((call.shared_tokens(earlier) for earlier in self.received[-4:]), default=0)
        self.received.append(call)
        answer = await self._answer(call.body)
        if isinstance(answer, Response):
            return answer
        message = {"role": "assistant", "content": answer} if isinstance(answer, str) else answer
        written = _read(dump(message)).tokens
        usage = {"prompt_tokens": call.tokens, "completion_tokens": written, "total_tokens": call.tokens + written}
        return _respond(call.body, message, {**usage, "prompt_tokens_details": {"cached_tokens": cached}})

    async def _answer(self, body: Json) -> Answer:
        source = self.queue.popleft() if self.queue else self.script
        if isinstance(source, str | dict | Response):
            return source
        answer = source(body)
        return await answer if inspect.isawaitable(answer) else answer


def _respond(body: Json, message: Json, usage: Json) -> Response:
    head = {"id": f"chatcmpl-{secrets.token_hex(8)}", "created": 1, "model": MODEL}
    ending = {"index": 0, "finish_reason": "tool_calls" if message.get("tool_calls") else "stop"}
    if not body.get("stream"):
        completion = {**head, "object": "chat.completion", "choices": [{**ending, "message": message}], "usage": usage}
        return Response(dump(completion), media_type="application/json")

    async def frames() -> AsyncIterator[bytes]:
        chunk = {**head, "object": "chat.completion.chunk"}
        for delta in _deltas(message):
            yield sse.frame({**chunk, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
        yield sse.frame({**chunk, "choices": [{**ending, "delta": {}}]})
        if (body.get("stream_options") or {}).get("include_usage"):
            yield sse.frame({**chunk, "choices": [], "usage": usage})
        yield sse.frame(sse.DONE)

    return StreamingResponse(frames(), media_type="text/event-stream")


def _deltas(message: Json) -> Iterator[Json]:
    def pieces(text: str) -> list[str]:
        return re.findall(f"(?s).{{1,{5 + len(text) // 6}}}", text)

    yield {"role": "assistant", "content": ""}
    for name in ("reasoning", "reasoning_content", "content"):
        yield from ({name: piece} for piece in pieces(message.get(name) or ""))
    for index, call in enumerate(message.get("tool_calls") or []):
        yield {"tool_calls": [{**call, "index": index, "function": {"name": call["function"]["name"]}}]}
        for piece in pieces(call["function"]["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}
