"""Chat chunks, as the Responses API's events.

Clients expect one item at a time, but chat deltas may come in any order. So reasoning, then text, then the first call
stream as they arrive, and anything out of that order follows at the end. No call is done before the reply is: Codex
runs a call as soon as it is.
"""

from dataclasses import replace
from typing import Any

from pinfold.core.errors import ApiError
from pinfold.core.json import Json
from pinfold.wire.chat.message import reasoning_of, text_of
from pinfold.wire.chat.streamed_call import StreamedCall
from pinfold.wire.opaque import Parcel
from pinfold.wire.responses.events import Events
from pinfold.wire.responses.reply import INCOMPLETE, ResponseWriter, logprobs_of

_ORDER = ("", "reasoning", "message", "function_call")


class Stream:
    """Call `start`, `feed` for each chunk, then `finish` or `fail`. Each returns the events to send."""

    def __init__(self, reply: ResponseWriter) -> None:
        self._reply, self._events = reply, Events()
        self._live = ""  # the type of the open item
        self._sent = 0  # how many of its pieces have gone out
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._logprobs: list[Json] = []
        self._refusal = ""
        self._calls: dict[Any, StreamedCall] = {}
        self._parcel, self._parcels = Parcel(), 0
        self._ending: Json = {}
        self._usage: Json | None = None

    def start(self) -> list[Json]:
        self._events.start(self._reply)
        return self._events.take()

    def still_running(self) -> list[Json]:
        return self._events.still_running(self._reply)

    def feed(self, chunk: Json) -> list[Json]:
        self._usage = chunk.get("usage") or self._usage
        if not self._reply.model:
            self._reply = replace(self._reply, model=chunk.get("model") or "")
        for choice in chunk.get("choices") or []:
            delta = choice.get("delta") or {}
            self._ending = choice if choice.get("finish_reason") else self._ending
            self._refusal += text_of(delta, "refusal")
            self._parcel.add_message(delta)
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
        call = self._calls.setdefault(piece.get("index", 0), StreamedCall())
        has_arguments = call.add(piece)  # so the name is whole
        if (
            has_arguments
            and call is next(iter(self._calls.values()))
            and self._reply.request.tools.is_function(call.name)
        ):
            self._send("function_call", call.pieces)

    def _send(self, kind: str, pieces: list[str], logprobs: list[Json] | None = None) -> None:
        if _ORDER.index(kind) > _ORDER.index(self._live):
            self._close_text()
            if kind == "function_call":
                self._write_parcel([self._item(kind)])
            self._live, self._sent = kind, 0
            self._events.open(self._item(kind))
        if kind == self._live:
            self._events.delta("".join(pieces[self._sent :]), logprobs)
            self._sent = len(pieces)

    def _item(self, kind: str, cut: bool = False) -> Json:
        ordinal = sum(item["type"] == kind and "content" in item for item in self._events.output)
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
        cut = self._ending.get("finish_reason") in INCOMPLETE
        calls = self._reply.calls([call.whole() for call in self._calls.values()], cut)
        self._close_text(cut and not self._calls)
        made = list(calls)
        if self._live == "function_call":
            self._events.close(calls.pop(0))
        if self._reasoning:
            self._events.whole(self._item("reasoning"))
        if "".join(self._text).strip() or self._refusal or not (self._events.output or self._calls):
            self._events.whole(self._item("message", cut and not self._calls))
        self._write_parcel(made)
        for call in calls:
            self._events.whole(call)
        return self._events.finish(self._reply, self._ending, self._usage)

    def _write_parcel(self, calls: list[Json]) -> None:
        """Gives the opaque fields that have come so far. `calls` has the items of the calls, for their ids."""
        for item, call in zip(calls, self._calls.values(), strict=False):
            self._parcel.add_call(item["call_id"], call.take_extras())
        if self._parcel:
            self._events.whole(self._reply.parcel(self._parcels, self._parcel))
            self._parcels += 1

    def fail(self, error: ApiError) -> list[Json]:
        return self._events.fail(self._reply, error)
