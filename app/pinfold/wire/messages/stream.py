"""Chat chunks, as the Messages API's events.

Clients expect one block at a time, but the pieces of several calls may come in any order. So thinking, text and the
first call stream as they arrive, and whatever follows that call waits for the end. No call is closed before the reply
is complete: Claude Code runs a call as soon as it is.
"""

from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump
from pinfold.wire.chat.message import reasoning_of, text_of
from pinfold.wire.chat.streamed_call import StreamedCall
from pinfold.wire.fields import pick
from pinfold.wire.messages.assistant import OWN_SIGNATURE, tool_use
from pinfold.wire.messages.reply import MessageWriter, error_body, parcel_block
from pinfold.wire.opaque import MESSAGES, Parcel, native_list

_IN_DELTA = ("stop_reason", "stop_sequence", "stop_details", "container")  # the rest of an ending stands beside it


class _Events:
    """Numbers the blocks, and closes each when the next one opens."""

    def __init__(self) -> None:
        self.ready: list[Json] = []
        self.open_kind = ""
        self._index = -1

    def open(self, block: Json) -> None:
        self.close()
        self._index, self.open_kind = self._index + 1, str(block.get("type"))
        self.ready.append({"type": "content_block_start", "index": self._index, "content_block": block})

    def delta(self, kind: str, **fields: object) -> None:
        self.ready.append({"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}})

    def close(self, signature: object = OWN_SIGNATURE) -> None:
        if self.open_kind == "thinking":
            self.delta("signature_delta", signature=signature)
        if self.open_kind:
            self.ready.append({"type": "content_block_stop", "index": self._index})
        self.open_kind = ""

    def whole(self, block: Json) -> None:
        if isinstance(block.get("input"), dict):  # the SDKs take a call's input from its deltas alone
            self.open(block | {"input": {}})
            self.delta("input_json_delta", partial_json=dump(block["input"]).decode())
        else:
            self.open(block)
        self.close()

    def take(self) -> list[Json]:
        ready, self.ready = self.ready, []
        return ready


class Stream:
    """Call `feed` for each chunk, then `finish` or `fail`. Each returns the events to send."""

    def __init__(self, writer: MessageWriter) -> None:
        self._writer, self._events, self._parcel = writer, _Events(), Parcel()
        self._started = False
        self._blank = ""  # models put blank lines around thinking and calls, which alone make no block
        self._calls: dict[object, StreamedCall] = {}
        self._live: StreamedCall | None = None
        self._waiting: list[Json] = []  # the deltas that came after the live call began
        self._ending: Json = {}
        self._usage: object = None
        self._made_calls = False

    def feed(self, chunk: Json) -> list[Json]:
        self._start(chunk)
        self._usage = chunk.get("usage") or self._usage
        for choice in chunk.get("choices") or []:
            delta = choice.get("delta") or {}
            self._ending = choice if choice.get("finish_reason") else self._ending
            if not self._live:
                self._write(delta)
            elif delta.keys() != {"tool_calls"}:
                self._waiting.append(delta)
            for piece in delta.get("tool_calls") or []:
                self._feed_call(piece)
        return self._events.take()

    def _start(self, head: Json) -> None:
        if not self._started:
            self._events.ready.append({"type": "message_start", "message": self._writer.opening(head)})
        self._started = True

    def _write(self, delta: Json) -> None:
        """All of a delta but its calls."""
        if thought := reasoning_of(delta):
            self._think(thought)
        if text := text_of(delta, "content", "refusal"):
            self._say(text)
        for entry in native_list(delta, MESSAGES):
            self._end_native_block(entry)
        self._parcel.add_message(delta, without=MESSAGES)

    def _think(self, thought: str) -> None:
        if self._events.open_kind != "thinking":
            self._events.open({"type": "thinking", "thinking": "", "signature": ""})
        if thought:
            self._events.delta("thinking_delta", thinking=thought)

    def _say(self, text: str) -> None:
        text, self._blank = self._blank + text, ""
        if self._events.open_kind != "text":
            if not text.strip():
                self._blank = text
                return
            self._events.open({"type": "text", "text": ""})
        self._events.delta("text_delta", text=text)

    def _end_native_block(self, entry: Json) -> None:
        """A Messages backend's stream marks the end of each block with its entry in the outline."""
        if entry.get("type") == "thinking":
            self._think("")
            self._events.close(entry.get("signature") or "")
        elif entry.get("type") == "text":
            if self._events.open_kind == "text":
                for citation in native_list(entry, "citations"):
                    self._events.delta("citations_delta", citation=citation)
                self._events.close()
        elif entry.get("type") != "tool_use":
            self._events.whole(entry)
        elif self._live:
            for key in [key for key, call in self._calls.items() if call.id == entry.get("id")]:
                self._write_call(self._calls.pop(key))

    def _feed_call(self, piece: Json) -> None:
        call = self._calls.setdefault(piece.get("index", 0), StreamedCall())
        sent = len(call.pieces)
        call.add(piece)
        is_first = not self._live and len(self._calls) == 1
        if is_first and call.pieces and call.pieces[0].lstrip().startswith("{"):  # so the name is whole
            self._live, sent = call, 0
            self._events.open(self._announce(call) | {"input": {}})
        if call is self._live and len(call.pieces) > sent:
            self._events.delta("input_json_delta", partial_json="".join(call.pieces[sent:]))

    def _announce(self, call: StreamedCall) -> Json:
        """Returns the call's block, after writing what the provider will need back with it."""
        call.id, self._made_calls = self._writer.call_id({"id": call.id}), True
        block = tool_use(call.as_chat())
        self._parcel.add_call(call.id, call.take_extras(), without=MESSAGES)
        if self._parcel:
            self._events.whole(parcel_block(self._parcel))
        return block

    def _write_call(self, call: StreamedCall) -> None:
        is_cut = self._ending.get("finish_reason") == "length" and "invalid_json" in tool_use(call.as_chat())["input"]
        if not is_cut:
            self._events.whole(self._announce(call))

    def finish(self) -> list[Json]:
        self._start({})
        self._events.close()
        if self._live:
            self._parcel.add_call(self._live.id, self._live.extras, without=MESSAGES)
            self._calls = {key: call for key, call in self._calls.items() if call is not self._live}
        for delta in self._waiting:
            self._write(delta)
        for call in self._calls.values():
            self._write_call(call)
        if self._parcel:
            self._events.whole(parcel_block(self._parcel))
        self._events.close()
        ending = self._writer.ending(self._ending, has_calls=self._made_calls)
        delta = {"stop_sequence": None, **pick(ending, *_IN_DELTA)}
        beside = {name: value for name, value in ending.items() if name not in _IN_DELTA}
        last = {**beside, "type": "message_delta", "delta": delta, "usage": self._writer.usage(self._usage)}
        return [*self._events.take(), last, {"type": "message_stop"}]

    def fail(self, error: ApiError) -> list[Json]:
        return [*self._events.take(), error_body(error)]
