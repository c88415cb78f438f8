"""Chat chunks, as the events of a streamed response."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from pinfold.core.errors import ApiError
from pinfold.core.json import Json
from pinfold.wire.api import EventWriter
from pinfold.wire.body import pick, without
from pinfold.wire.chat.message import reasoning_of, text_of
from pinfold.wire.chat.stream import StreamedCall
from pinfold.wire.opaque import RESPONSES, Parcel, is_event_chunk, native_fields, native_list
from pinfold.wire.responses.history import call_item, is_call, is_placeholder, message_item
from pinfold.wire.responses.reply import INCOMPLETE, ResponseWriter, logprobs_of, unknown_fields

# ----------------------------------------------------------------------------------------------------------------------
# The events that frame a streamed response and its items, whatever API the backend speaks.
#
# Each is laid over the one that a Responses backend wrote for the same purpose, so that fields which are not known here
# reach the client.

# For each kind of item or part that has deltas: the stem of its events' names, and the field that they fill.
_STREAMED = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
    "reasoning_text": ("reasoning_text", "text"),
    "output_text": ("output_text", "text"),
    "refusal": ("refusal", "refusal"),
}
ADDED, DONE = "response.output_item.added", "response.output_item.done"
REWRITTEN = {ADDED, DONE, "response.content_part.added", "response.content_part.done"}
REWRITTEN |= {f"response.{stem}.{end}" for stem, _ in _STREAMED.values() for end in ("delta", "done")}


def opens_item(chunk: Json) -> bool:
    """Whether a backend's event reaches the client as it is, and so opens its reasoning or hosted tool's item there."""
    event = native_fields(chunk, RESPONSES)
    is_reasoning = native_fields(event, "part").get("type") == "reasoning_text"
    return "item_id" in event and (is_reasoning or event["type"] not in REWRITTEN)


@dataclass
class _NativeItem:
    """A backend's own events for one item, as far as they have not been written."""

    item: Json = field(default_factory=dict)
    """The item, as it was announced."""
    is_verbatim: bool = False
    """Whether all the events within it pass as they are. Those of a message or a call are written anew."""
    rewritten: dict[str, Json] = field(default_factory=dict)
    """The events that are written anew, merged by type."""
    passing: list[Json] = field(default_factory=list)

    def add(self, event: Json) -> None:
        if (kind := event["type"]) in (ADDED, DONE) or (kind in REWRITTEN and not self.is_verbatim):
            self.rewritten[kind] = self.rewritten[kind] | event if kind in self.rewritten else event
        else:
            self.passing.append(event)


class _ItemEvents:
    """Numbers the events, and frames each item with those that open and close it."""

    def __init__(self) -> None:
        self.ready: list[Json] = []
        self.output: list[Json] = []
        self._numbers = count()
        self._source = _NativeItem()
        self._place: Json = {}
        self._kind = ""

    def write(self, event: Json) -> None:
        self.ready.append(event | {"sequence_number": next(self._numbers)})

    def emit(self, type: str, **fields: Any) -> Json:
        theirs = self._source.rewritten.pop(type, {})
        for name in fields.keys() & {"item", "part"}:
            if native_fields(theirs, name).get("type") == fields[name]["type"]:
                fields[name] = without(theirs[name], "encrypted_content") | fields[name]
        self.write({"type": type, **theirs, **fields})
        return fields

    def pass_unknown(self) -> None:
        """Writes the events of the open item that are not written anew."""
        for event in self._source.passing:
            self.write(event | pick(self._place, *event))
        self._source.passing.clear()

    def open(self, item: Json, source: _NativeItem | None = None) -> None:
        self._source = source or _NativeItem()
        self._place, self._kind = {"item_id": item["id"], "output_index": len(self.output)}, item["type"]
        empty: Json = {name: value for name, value in item.items() if name != "encrypted_content"}
        if item.get("content"):
            empty["content"] = []
        elif self._kind in _STREAMED:
            empty[_STREAMED[self._kind][1]] = ""
        self.emit(ADDED, output_index=len(self.output), item=empty | {"status": "in_progress"})
        if item.get("content") and self._is_rewritten(item):
            self._open_part(0, item["content"][0])

    def _is_rewritten(self, item: Json) -> bool:
        """Whether its parts have their events from here. An item of an unknown kind may hold anything."""
        return item["type"] in ("message", "reasoning") and not self._source.is_verbatim

    def _open_part(self, index: int, part: Json) -> None:
        self._place, self._kind = self._place | {"content_index": index}, part["type"]
        empty: Json = part | {_STREAMED[self._kind][1]: ""} | ({"logprobs": []} if "logprobs" in part else {})
        self.emit("response.content_part.added", **self._place, part=empty)

    def delta(self, text: str, logprobs: list[Json] | None = None) -> None:
        self.pass_unknown()
        more = {"logprobs": logprobs or []} if self._kind == "output_text" else {}
        kind = f"response.{_STREAMED[self._kind][0]}.delta"
        self.write({"type": kind, **self._source.rewritten.pop(kind, {}), **self._place, "delta": text, **more})

    def close(self, item: Json, *, streamed: bool = True) -> None:
        self.pass_unknown()
        parts = item.get("content") or [] if self._is_rewritten(item) else [item] if item["type"] in _STREAMED else []
        for index, part in enumerate(parts):
            if index:
                self._open_part(index, part)
            stem, name = _STREAMED[part["type"]]
            if part[name] and (index or not streamed):
                self.delta(part[name], part.get("logprobs"))
            more = {key: part[key] for key in (name, "logprobs", "name") if key in part}
            self.emit(f"response.{stem}.done", **self._place, **more)
            if part is not item:
                self.emit("response.content_part.done", **self._place, part=part)
        self.output.append(self.emit(DONE, output_index=len(self.output), item=item)["item"])
        self._source = _NativeItem()

    def whole(self, item: Json, source: _NativeItem | None = None) -> None:
        if source and not source.passing:
            source.is_verbatim = False  # the backend gave it whole
        self.open(item, source)
        for index, part in enumerate(item.get("summary") or [] if self._is_rewritten(item) else []):
            place = self._place | {"summary_index": index}
            self.emit("response.reasoning_summary_part.added", **place, part=part | {"text": ""})
            self.emit("response.reasoning_summary_text.delta", **place, delta=part["text"])
            self.emit("response.reasoning_summary_text.done", **place, text=part["text"])
            self.emit("response.reasoning_summary_part.done", **place, part=part)
        self.close(item, streamed=False)

    def take(self) -> list[Json]:
        ready, self.ready = self.ready, []
        return ready


class ResponseStream(EventWriter):
    """Writes the events for the response as a whole. A subclass writes its items."""

    def __init__(self, reply: ResponseWriter) -> None:
        self._reply, self._events = reply, _ItemEvents()
        self._unsaid = ["response.created", "response.in_progress"]
        self._frame: dict[str, Json] = {}  # the backend's events for the response as a whole, by type
        self._text: list[str] = []
        self._logprobs: list[Json] = []
        self._refusal = ""
        self._calls: dict[object, StreamedCall] = {}
        self._ending: Json = {}
        self._usage: Json | None = None

    def feed(self, chunk: Json) -> list[Json]:
        self._usage = chunk.get("usage") or self._usage
        self._note_model(chunk)
        for choice in chunk.get("choices") or []:
            self._ending = choice if choice.get("finish_reason") else self._ending
            self._refusal += text_of(choice.get("delta") or {}, "refusal")
            self._feed_choice(choice)
        return self._events.take()

    @abstractmethod
    def _feed_choice(self, choice: Json) -> None: ...

    @abstractmethod
    def _write_rest(self) -> None:
        """Closes the open item, and writes those that had to wait for the end."""

    def _note_model(self, source: Json) -> None:
        if not self._reply.model:
            self._reply = replace(self._reply, model=text_of(source, "model"))

    def _write_status(self, kind: str, response: Json, theirs: Json) -> None:
        response = unknown_fields(native_fields(theirs, "response")) | response
        self._events.write(theirs | {"type": kind, "response": response})

    def _write_opening(self, steps: int = 2) -> None:
        """Writes the opening events that are still owed."""
        for kind in self._unsaid[:steps]:
            self._write_status(kind, self._reply.response("in_progress", []), self._frame.get(kind, {}))
        del self._unsaid[:steps]

    def still_running(self) -> list[Json]:
        """Codex's idle timer counts events, and not comment lines."""
        self._write_opening()
        if not self._events.ready:
            response = self._reply.response("in_progress", list(self._events.output))
            self._write_status("response.in_progress", response, {})
        return self._events.take()

    def finish(self) -> list[Json]:
        self._write_opening()
        self._write_rest()
        response = self._reply.finished(self._events.output, self._ending, self._usage)
        kind = f"response.{response['status']}"
        self._write_status(kind, response, self._frame.get(kind, {}))
        return self._events.take()

    def fail(self, error: ApiError) -> list[Json]:
        """The SDKs raise only for an event with an `error` object, and Codex reads only `response.failed`."""
        self._write_opening()
        events = self._events
        events.emit("error", code=error.code, message=error.message, param=error.param, error=error.body()["error"])
        events.emit("response.failed", response=self._reply.failed(events.output, error))
        return events.take()


# ----------------------------------------------------------------------------------------------------------------------
# The items of a backend that speaks another API.
#
# Clients expect one item at a time, but chat deltas may come in any order. So reasoning, then text, then the first call
# stream as they arrive, and anything out of that order follows at the end. No call is done before the reply is: Codex
# runs a call as soon as it is.

_ORDER = ("", "reasoning", "message", "function_call")


class TranslatedStream(ResponseStream):
    def __init__(self, reply: ResponseWriter) -> None:
        super().__init__(reply)
        self._live = ""  # the type of the open item
        self._sent = 0  # how many of its pieces have gone out
        self._reasoning: list[str] = []
        self._parcel, self._parcels = Parcel(), 0

    def start(self) -> list[Json]:
        self._write_opening()
        return self._events.take()

    def _feed_choice(self, choice: Json) -> None:
        delta = choice.get("delta") or {}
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

    def _write_rest(self) -> None:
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

    def _write_parcel(self, calls: list[Json]) -> None:
        """Gives the opaque fields that have come so far. `calls` has the items of the calls, for their ids."""
        for item, call in zip(calls, self._calls.values(), strict=False):
            self._parcel.add_call(item["call_id"], call.take_extras())
        if self._parcel:
            self._events.whole(self._reply.parcel(self._parcels, self._parcel))
            self._parcels += 1


# ----------------------------------------------------------------------------------------------------------------------
# The items of a backend that speaks Responses too.
#
# Each item ends with its entry in the outline. Text, reasoning and the first function call stream as they arrive, and
# whatever follows a call waits for the end: Codex runs a call as soon as it is done. Events that are not known here
# pass too; those of a call only if the call does.


class NativeStream(ResponseStream):
    """Writes nothing at its `start`, as the opening events are laid over the backend's."""

    def __init__(self, reply: ResponseWriter) -> None:
        super().__init__(reply)
        self._message: Json = {}  # the open item, if it is a message
        self._live: StreamedCall | None = None
        self._waiting: list[Json | _NativeItem] = []  # the choices and items that came after the first call began
        self._sources: dict[int, _NativeItem] = {}  # by the backend's place for the item
        self._of_calls: dict[object, _NativeItem] = {}  # by call id
        self._of_others: dict[object, _NativeItem] = {}  # by item id
        self._of_message = _NativeItem()
        self._running: _NativeItem | None = None  # the open item, if its events pass as they are

    def feed(self, chunk: Json) -> list[Json]:
        if not is_event_chunk(chunk):
            return super().feed(chunk)
        event = chunk[RESPONSES]  # the backend's own, which comes just before its translation
        if "response" in event and native_fields(event, "response"):
            self._note_status(event)
        else:
            self._note_item(event)
        return self._events.take()

    def _note_status(self, event: Json) -> None:
        kind = event["type"]
        self._note_model(event["response"])
        self._frame[kind] = event
        if kind in self._unsaid:
            self._write_opening(self._unsaid.index(kind) + 1)
        elif kind not in ("response.created", "response.in_progress", "response.completed", "response.incomplete"):
            self._write_opening(int("response.created" in self._unsaid))
            self._write_status(kind, self._reply.response(str(event["response"].get("status")), []), event)

    def _note_item(self, event: Json) -> None:
        place = at if isinstance(at := event.get("output_index"), int) else -1
        if event["type"] == ADDED:
            self._announce(event["item"], place)
        if not (source := self._sources.get(place) if place >= 0 or "item" in event or "item_id" in event else None):
            if event["type"] not in REWRITTEN:
                self._events.write(event)
            return
        if self._unsaid:
            self._write_opening()
        source.add(event)
        if source.is_verbatim and source.passing and not (self._calls or self._message or self._running):
            self._running = source
            self._events.open(self._item(source.item), source)
        self._events.pass_unknown()

    def _announce(self, item: Json, place: int) -> None:
        source = self._sources[place] = _NativeItem(item, is_verbatim=not is_call(item) and item["type"] != "message")
        if is_call(item):
            self._of_calls[item.get("call_id")] = source
        elif source.is_verbatim:
            self._of_others[item.get("id")] = source
        elif self._calls:
            self._waiting.append(source)
        else:
            self._write(source)

    def _feed_choice(self, choice: Json) -> None:
        delta = choice["delta"]
        if self._unsaid and (delta.get("content") or delta.keys() - {"role", "content"}):
            self._write_opening()
        if not self._calls:
            self._write(choice)
        elif delta.keys() != {"tool_calls"}:
            self._waiting.append(choice)
        for piece in delta.get("tool_calls") or []:
            self._feed_call(piece)

    def _item(self, item: Json) -> Json:
        return self._reply.native_item(item, self._events.output)

    def _write(self, choice: Json | _NativeItem) -> None:
        """All of a choice but its calls. A source announces the message that the next text belongs to."""
        if isinstance(choice, _NativeItem):
            self._of_message = choice
            return
        if text := text_of(choice["delta"], "content"):
            if not self._message:
                self._close_running()
                named = {} if choice.get("finish_reason") else native_fields(choice, RESPONSES)
                self._message = self._item(message_item(named, ""))
                self._events.open(self._message, self._of_message)
                self._of_message = _NativeItem()
            self._text.append(text)
            self._logprobs += (logprobs := logprobs_of(choice))
            self._events.delta(text, logprobs)
        for entry in native_list(choice["delta"], RESPONSES) if RESPONSES in choice["delta"] else ():
            self._close_message(entry if entry.get("type") == "message" else {})
            if not is_placeholder(entry):
                self._write_other(entry)
            for key in [key for key, call in self._calls.items() if call.id == entry.get("call_id")]:
                self._write_call(key)

    def _write_other(self, item: Json) -> None:
        """Reasoning, or an item of a tool that the provider runs."""
        source = self._of_others.pop(item.get("id"), None) or self._of_calls.pop(item.get("call_id"), None)
        if source and source is self._running:
            self._close_running(item)
        else:
            self._close_running()
            self._events.whole(self._item(item), source)

    def _close_running(self, done: Json | None = None) -> None:
        if self._running:
            self._events.close(self._item(done or self._running.item))
        self._running = None

    def _close_message(self, entry: Json) -> None:
        if self._message:
            item = self._message | message_item(entry, "".join(self._text)) | {"id": self._message["id"]}
            item["content"][0]["logprobs"] = self._logprobs
            self._events.close(item)
        self._message, self._text, self._logprobs = {}, [], []

    def _feed_call(self, piece: Json) -> None:
        is_first = not self._calls
        call = self._calls.setdefault(piece.get("index", 0), StreamedCall())
        has_arguments = call.add(piece)
        if is_first and (item := call_item(call.as_chat()))["type"] == "function_call":
            self._close_message({})
            self._close_running()
            self._live = call
            self._events.open(self._item(item), self._of_calls.pop(call.id, None))
        if has_arguments and call is self._live:
            self._events.delta(call.pieces[-1])

    def _write_call(self, key: object) -> None:
        call = self._calls.pop(key)
        is_cut = self._ending.get("finish_reason") in INCOMPLETE and not self._calls
        for item in self._reply.without_half_call([self._item(call_item(call.as_chat()))], is_cut):
            if call is self._live:
                self._events.close(item)
            else:
                self._close_running()
                self._events.whole(item, self._of_calls.pop(call.id, None))

    def _write_rest(self) -> None:
        if self._live:
            self._write_call(next(iter(self._calls)))
        for choice in self._waiting:
            self._write(choice)
        self._close_message({})
        self._close_running()
        for key in list(self._calls):
            self._write_call(key)
        for item in self._reply.refusal(self._refusal, self._events.output):
            self._events.whole(item)
