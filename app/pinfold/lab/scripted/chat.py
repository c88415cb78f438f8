"""A request as the scripted backend reads it, and its Chat Completions API."""

import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from starlette.responses import JSONResponse, Response, StreamingResponse

from pinfold.core.json import Json, dump
from pinfold.core.message import Message
from pinfold.wire import sse
from pinfold.wire.chat.message import parse_message
from pinfold.wire.chat.reply import Usage
from pinfold.wire.opaque import message_extras

# ----------------------------------------------------------------------------------------------------------------------
# A request as the scripted backend has read it, and what each of its APIs must provide.

MODEL = "scripted"

_TOKEN = re.compile(r" ?[A-Za-z]{1,7}|\s+|.")  # unlike tiktoken on purpose: every digit and sign is a token


def count(text: str) -> int:
    return len(_TOKEN.findall(text))


@lru_cache(maxsize=20_000)
def read_message(raw: bytes) -> Message:
    return parse_message(raw, count)


def pieces(text: str) -> list[str]:
    """A text as it is streamed."""
    return re.findall(f"(?s).{{1,{5 + len(text) // 6}}}", text)


def event_stream(frames: Iterable[bytes]) -> Response:
    async def body() -> AsyncIterator[bytes]:
        for frame in frames:
            yield frame

    return StreamingResponse(body(), media_type="text/event-stream")


@dataclass
class Received:
    raw: bytes
    """As it arrived, in its own API."""
    body: Json
    """In chat form."""
    headers: dict[str, str]
    api: str = "chat"

    def __post_init__(self) -> None:
        self.messages = [read_message(dump(message)) for message in self.body["messages"]]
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


class ScriptedApi(ABC):
    @abstractmethod
    def receive(self, raw: bytes, headers: dict[str, str]) -> Received: ...

    @abstractmethod
    def refusal(self, call: Received, window: int) -> Response | None:
        """The error that the real service would answer with, if any."""

    @abstractmethod
    def respond(self, call: Received, message: Json, usage: Usage) -> Response:
        """`message` is the script's answer, in chat form."""


# ----------------------------------------------------------------------------------------------------------------------
# Chat Completions, as vLLM serves it with a strict chat template.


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
