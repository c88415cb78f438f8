"""Chat chunks, as the Responses API's events.

Clients expect one item at a time, but chat deltas may come in any order. So reasoning, then text, then the first call
stream as they arrive, and anything out of that order follows at the end. No call is done before the reply is: Codex
runs a call as soon as it is.
"""

from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump
from pinfold.core.message import Call, clean
from pinfold.wire.chat.message import reasoning_of, text_of
from pinfold.wire.responses.reply import INCOMPLETE, ResponseWriter, logprobs_of

_ORDER = ("", "reasoning", "message", "function_call")
# For each kind of item or part that has deltas: the stem of its events' names, and the field that they fill.
_STREAMED = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
    "reasoning_text": ("reasoning_text", "text"),
    "output_text": ("output_text", "text"),
    "refusal": ("refusal", "refusal"),
}


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    def whole(self) -> Call:
        return Call(self.id, self.name, clean("".join(self.pieces)))


class _Events:
    """Numbers the events, and frames each item with those that open and close it."""

    def __init__(self) -> None:
        self.ready: list[Json] = []
        self.output: list[Json] = []
        self._numbers = count()
        self._place: Json = {}
        self._kind = ""

    def emit(self, type: str, **fields: Any) -> None:
        self.ready.append({"type": type, "sequence_number": next(self._numbers), **fields})

    def open(self, item: Json) -> None:
        self._place, self._kind = {"item_id": item["id"], "output_index": len(self.output)}, item["type"]
        empty: Json = {name: value for name, value in item.items() if name != "encrypted_content"}
        if "content" in item:
            empty["content"] = []
        elif self._kind in _STREAMED:
            empty[_STREAMED[self._kind][1]] = ""
        self.emit("response.output_item.added", output_index=len(self.output), item=empty | {"status": "in_progress"})
        if "content" in item:
            self._open_part(0, item["content"][0])

    def _open_part(self, index: int, part: Json) -> None:
        self._place, self._kind = self._place | {"content_index": index}, part["type"]
        empty: Json = part | {_STREAMED[self._kind][1]: ""} | ({"logprobs": []} if "logprobs" in part else {})
        self.emit("response.content_part.added", **self._place, part=empty)

    def delta(self, text: str, logprobs: list[Json] | None = None) -> None:
        more = {"logprobs": logprobs or []} if self._kind == "output_text" else {}
        self.emit(f"response.{_STREAMED[self._kind][0]}.delta", **self._place, delta=text, **more)

    def close(self, item: Json, *, streamed: bool = True) -> None:
        for index, part in enumerate(item.get("content", [item] if item["type"] in _STREAMED else [])):
            if index:
                self._open_part(index, part)
            stem, name = _STREAMED[part["type"]]
            if part[name] and (index or not streamed):
                self.delta(part[name], part.get("logprobs"))
            more = {key: part[key] for key in (name, "logprobs", "name") if key in part}
            self.emit(f"response.{stem}.done", **self._place, **more)
            if part is not item:
                self.emit("response.content_part.done", **self._place, part=part)
        self.emit("response.output_item.done", output_index=len(self.output), item=item)
        self.output.append(item)

    def whole(self, item: Json) -> None:
        self.open(item)
        self.close(item, streamed=False)

    def take(self) -> list[Json]:
        ready, self.ready = self.ready, []
        return ready


class Stream:
    """Call `start`, `feed` for each chunk, then `finish` or `fail`. Each returns the events to send."""

    def __init__(self, reply: ResponseWriter) -> None:
        self._reply, self._events = reply, _Events()
        self._live = ""  # the type of the open item
        self._sent = 0  # how many of its pieces have gone out
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._logprobs: list[Json] = []
        self._refusal = ""
        self._calls: dict[Any, _Call] = {}
        self._finish: str | None = None
        self._usage: Json | None = None

    def start(self) -> list[Json]:
        for name in ("response.created", "response.in_progress"):
            self._events.emit(name, response=self._reply.response("in_progress", []))
        return self._events.take()

    def feed(self, chunk: Json) -> list[Json]:
        self._usage = chunk.get("usage") or self._usage
        if not self._reply.model:
            self._reply = replace(self._reply, model=chunk.get("model") or "")
        for choice in chunk.get("choices") or []:
            delta = choice.get("delta") or {}
            self._finish = choice.get("finish_reason") or self._finish
            self._refusal += text_of(delta, "refusal")
            if reasoning := reasoning_of(delta):
                self._reasoning.append(reasoning)
                self._send("reasoning", self._reasoning)
            if text := text_of(delta, "content"):
                self._text.append(text)
                self._logprobs += (logprobs := logprobs_of(choice))
                # Models put blank lines around reasoning and calls, which alone make no message.
                if self._live == "message" or text.strip():
                    self._send("message", self._text, logprobs)
            for piece in delta.get("tool_calls") or []:
                self._feed_call(piece)
        return self._events.take()

    def _feed_call(self, piece: Json) -> None:
        call, function = self._calls.setdefault(piece.get("index", 0), _Call()), piece.get("function") or {}
        call.id, call.name = call.id or piece.get("id") or "", call.name + (function.get("name") or "")
        if arguments := function.get("arguments"):  # so the name is whole
            call.pieces.append(arguments if isinstance(arguments, str) else dump(arguments).decode())
            if call is next(iter(self._calls.values())) and self._reply.request.tools.is_function(call.name):
                self._send("function_call", call.pieces)

    def _send(self, kind: str, pieces: list[str], logprobs: list[Json] | None = None) -> None:
        if _ORDER.index(kind) > _ORDER.index(self._live):
            self._close_text()
            self._live, self._sent = kind, 0
            self._events.open(self._item(kind))
        if kind == self._live:
            self._events.delta("".join(pieces[self._sent :]), logprobs)
            self._sent = len(pieces)

    def _item(self, kind: str, cut: bool = False) -> Json:
        ordinal = sum(item["type"] == kind for item in self._events.output)
        if kind == "reasoning":
            return self._reply.reasoning(ordinal, "".join(self._reasoning)) | ({"status": "incomplete"} if cut else {})
        if kind == "message":
            return self._reply.message(ordinal, "".join(self._text), self._logprobs, self._refusal, cut)
        return self._reply.calls([next(iter(self._calls.values())).whole()])[0]

    def _close_text(self, cut: bool = False) -> None:
        if self._live == "reasoning":
            self._events.close(self._item("reasoning", cut and not self._refusal))
            self._reasoning = []
        elif self._live == "message":
            self._events.close(self._item("message", cut))
            self._text, self._logprobs, self._refusal = [], [], ""

    def finish(self) -> list[Json]:
        cut = self._finish in INCOMPLETE
        calls = self._reply.calls([call.whole() for call in self._calls.values()], cut)
        self._close_text(cut and not self._calls)
        if self._live == "function_call":
            self._events.close(calls.pop(0))
        if self._reasoning:
            self._events.whole(self._item("reasoning"))
        if "".join(self._text).strip() or self._refusal or not (self._events.output or self._calls):
            self._events.whole(self._item("message", cut and not self._calls))
        for call in calls:
            self._events.whole(call)
        response = self._reply.finished(self._events.output, self._finish, self._usage)
        self._events.emit(f"response.{response['status']}", response=response)
        return self._events.take()

    def fail(self, error: ApiError) -> list[Json]:
        """The SDKs raise only for an event with an `error` object, and Codex reads only `response.failed`."""
        self._events.emit("error", code=error.code, message=error.message, param=error.param, **error.body())
        self._events.emit("response.failed", response=self._reply.failed(self._events.output, error))
        return self._events.take()
