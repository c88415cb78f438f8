"""Chat chunks, as the Messages API's events.

Clients expect one block at a time, but the pieces of several calls may come in any order. So thinking, text and the
first call stream as they arrive, and whatever follows that call waits for the end. No call is closed before the reply
is complete: Claude Code runs a call as soon as it is.

Each event is laid over the one that a Messages backend wrote for the same purpose, so that fields which are not known
here reach the client. Unknown events pass too; those of a call only if the call does.
"""

from dataclasses import dataclass, field

from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump
from pinfold.wire.api import EventWriter
from pinfold.wire.body import overlaid, pick, without
from pinfold.wire.chat.message import reasoning_of, text_of
from pinfold.wire.chat.stream import StreamedCall
from pinfold.wire.messages.history import OWN_SIGNATURE, tool_use
from pinfold.wire.messages.reply import MessageWriter, error_body, parcel_block
from pinfold.wire.opaque import MESSAGES, PACKED, Parcel, is_event_chunk, native_fields, native_list

_KNOWN_DELTAS = ("text_delta", "thinking_delta", "signature_delta", "citations_delta", "input_json_delta")
_WORDS = frozenset({"content", "reasoning", "reasoning_content"})  # all that most deltas have


@dataclass
class _NativeBlock:
    """A backend's own events for one block, as far as they have not been written."""

    start: Json = field(default_factory=dict)
    deltas: dict[str, Json] = field(default_factory=dict)
    """The deltas that are written anew, merged by kind."""
    unknown: list[Json] = field(default_factory=list)
    stop: Json = field(default_factory=dict)

    @property
    def block(self) -> Json:
        return native_fields(self.start, "content_block")

    def add(self, event: Json) -> None:
        kind = native_fields(event, "delta").get("type")
        if event["type"] == "content_block_stop":
            self.stop = event
        elif event["type"] == "content_block_delta" and kind in _KNOWN_DELTAS:
            if "citation" in event["delta"]:
                event = event | {"delta": without(event["delta"], "citation")}
            self.deltas[kind] = overlaid(self.deltas[kind], event) if kind in self.deltas else event
        else:
            self.unknown.append(event)


class _BlockEvents:
    """Numbers the blocks, and closes each when the next one opens."""

    def __init__(self) -> None:
        self.ready: list[Json] = []
        self.open_kind = ""
        self.coming = _NativeBlock()
        """The source of the newest block which is no call."""
        self.of_calls: dict[object, _NativeBlock] = {}
        """By call id."""
        self._source, self._index = _NativeBlock(), -1

    def open(self, block: Json) -> None:
        self.close()
        self._index, self.open_kind = self._index + 1, str(block.get("type"))
        self._source = (
            self.of_calls.pop(block.get("id"), _NativeBlock()) if self.open_kind == "tool_use" else _NativeBlock()
        )
        if self.coming.block.get("type") == self.open_kind and not str(block.get("data")).startswith(PACKED):
            self._source, self.coming = self.coming, _NativeBlock()
        start = {"type": "content_block_start", "index": self._index, "content_block": self._source.block | block}
        self.ready.append(self._source.start | start)

    def delta(self, kind: str, **fields: object) -> None:
        self.pass_unknown()
        event = {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}}
        self.ready.append(overlaid(self._source.deltas.pop(kind, {}), event))

    def pass_unknown(self) -> None:
        """Writes the open block's unknown events."""
        if self.open_kind and self._source.unknown:
            self.ready += [event | {"index": self._index} for event in self._source.unknown]
            self._source.unknown.clear()

    def close(self, signature: object = OWN_SIGNATURE) -> None:
        self.pass_unknown()
        if self.open_kind == "thinking":
            self.delta("signature_delta", signature=signature)
        if self.open_kind:
            self.ready.append(self._source.stop | {"type": "content_block_stop", "index": self._index})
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


class MessageStream(EventWriter):
    def __init__(self, writer: MessageWriter) -> None:
        self._writer, self._events, self._parcel = writer, _BlockEvents(), Parcel()
        self._started = False
        self._blank = ""  # models put blank lines around thinking and calls, which alone make no block
        self._calls: dict[object, StreamedCall] = {}
        self._live: StreamedCall | None = None
        self._waiting: list[Json | _NativeBlock] = []  # the deltas and blocks that came after the live call began
        self._sources: dict[int, _NativeBlock] = {}  # by the backend's index
        self._frame: dict[str, Json] = {}  # the backend's events for the message as a whole, by type
        self._ending: Json = {}
        self._usage: object = None
        self._made_calls = False
        self._refusal = ""

    def feed(self, chunk: Json) -> list[Json]:
        if is_event_chunk(chunk):
            self._note(native_fields(chunk, MESSAGES))
            return self._events.take()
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

    def _note(self, event: Json) -> None:
        """Takes one of the backend's own events, which comes just before its translation."""
        kind, index = event.get("type"), event.get("index")
        if kind == "message_start":
            self._frame, self._sources = {kind: event}, {}
        elif kind in ("message_delta", "message_stop"):
            self._frame[kind] = self._frame.get(kind, {}) | without(event, "delta", "usage")
        elif kind == "content_block_start":
            source = self._sources[event["index"]] = _NativeBlock(event)
            if source.block["type"] == "tool_use":
                self._events.of_calls[source.block["id"]] = source
            elif self._live:
                self._waiting.append(source)
            else:
                self._write(source)
        elif isinstance(index, int) and index in self._sources:
            self._sources[index].add(event)
            self._events.pass_unknown()
        elif kind:
            self._events.ready.append(event)

    def _start(self, head: Json) -> None:
        if not self._started:
            theirs = self._frame.get("message_start", {})
            message = native_fields(theirs, "message")
            opening = message | self._writer.opening(head) | pick(message, "usage")
            self._events.ready.append(theirs | {"type": "message_start", "message": opening})
        self._started = True

    def _write(self, delta: Json | _NativeBlock) -> None:
        """All of a delta but its calls. A source announces the block that the next deltas belong to."""
        if isinstance(delta, _NativeBlock):
            self._events.coming = delta
            return
        if thought := reasoning_of(delta):
            self._think(thought)
        if text := text_of(delta, "content"):
            self._say(text)
        if _WORDS.issuperset(delta):
            return
        self._refusal += text_of(delta, "refusal")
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

    def still_running(self) -> list[Json]:
        return [{"type": "ping"}]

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
        ending = self._writer.ending(self._ending, has_calls=self._made_calls, refusal=self._refusal)
        last = {"type": "message_delta", "delta": ending, "usage": self._writer.usage(self._usage)}
        stop = self._frame.get("message_stop", {"type": "message_stop"})
        return [*self._events.take(), self._frame.get("message_delta", {}) | last, stop]

    def fail(self, error: ApiError) -> list[Json]:
        return [*self._events.take(), error_body(error)]
