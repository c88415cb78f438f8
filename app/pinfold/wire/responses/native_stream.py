"""The chat chunks of a Responses backend, as the Responses API's events again.

Each item ends with its entry in the outline. Text, reasoning and the first function call stream as they arrive, and
whatever follows a call waits for the end: Codex runs a call as soon as it is done. Events that are not known here pass
too; those of a call only if the call does.
"""

from dataclasses import replace

from pinfold.core.errors import ApiError
from pinfold.core.json import Json
from pinfold.wire.chat.message import text_of
from pinfold.wire.chat.streamed_call import StreamedCall
from pinfold.wire.opaque import RESPONSES, is_event_chunk, native_fields, native_list
from pinfold.wire.responses.assistant import call_item, is_call, is_placeholder, message_item
from pinfold.wire.responses.events import ADDED, REWRITTEN, Events, Source
from pinfold.wire.responses.reply import INCOMPLETE, ResponseWriter, logprobs_of


class NativeStream:
    """Call `start`, `feed` for each chunk, then `finish` or `fail`. Each returns the events to send."""

    def __init__(self, reply: ResponseWriter) -> None:
        self._reply, self._events = reply, Events()
        self._message: Json = {}  # the open item, if it is a message
        self._text: list[str] = []
        self._logprobs: list[Json] = []
        self._calls: dict[object, StreamedCall] = {}
        self._live: StreamedCall | None = None
        self._waiting: list[Json | Source] = []  # the choices and items that came after the first call began
        self._sources: dict[int, Source] = {}  # by the backend's place for the item
        self._of_calls: dict[object, Source] = {}  # by call id
        self._of_others: dict[object, Source] = {}  # by item id
        self._of_message = Source()
        self._running: Source | None = None  # the open item, if its events pass as they are
        self._ending: Json = {}
        self._usage: Json | None = None

    def start(self) -> list[Json]:
        """Nothing yet, as the opening events are laid over the backend's."""
        return []

    def still_running(self) -> list[Json]:
        return self._events.still_running(self._reply)

    def _note(self, event: Json) -> None:
        """Takes one of the backend's own events, which comes just before its translation."""
        if response := native_fields(event, "response"):
            self._reply = replace(self._reply, model=self._reply.model or text_of(response, "model"))
            self._events.note_status(self._reply, event)
            return
        place = at if isinstance(at := event.get("output_index"), int) else -1
        if event["type"] == ADDED:
            self._announce(event["item"], place)
        if not (source := self._sources.get(place) if place >= 0 or "item" in event or "item_id" in event else None):
            if event["type"] not in REWRITTEN:
                self._events.write(event)
            return
        self._events.start(self._reply)
        source.add(event)
        if source.is_verbatim and source.passing and not (self._calls or self._message or self._running):
            self._running = source
            self._events.open(self._item(source.item), source)
        self._events.pass_unknown()

    def _announce(self, item: Json, place: int) -> None:
        source = self._sources[place] = Source(item, is_verbatim=not is_call(item) and item["type"] != "message")
        if is_call(item):
            self._of_calls[item.get("call_id")] = source
        elif source.is_verbatim:
            self._of_others[item.get("id")] = source
        elif self._calls:
            self._waiting.append(source)
        else:
            self._write(source)

    def feed(self, chunk: Json) -> list[Json]:
        if is_event_chunk(chunk):
            self._note(chunk[RESPONSES])
            return self._events.take()
        self._usage = chunk.get("usage") or self._usage
        if not self._reply.model:
            self._reply = replace(self._reply, model=chunk.get("model") or "")
        for choice in chunk.get("choices") or []:
            if choice["delta"].keys() - {"role", "content"} or choice["delta"].get("content"):
                self._events.start(self._reply)
            self._ending = choice if choice.get("finish_reason") else self._ending
            if not self._calls:
                self._write(choice)
            elif choice["delta"].keys() != {"tool_calls"}:
                self._waiting.append(choice)
            for piece in choice["delta"].get("tool_calls") or []:
                self._feed_call(piece)
        return self._events.take()

    def _item(self, item: Json) -> Json:
        return self._reply.native_item(item, self._events.output)

    def _write(self, choice: Json | Source) -> None:
        """All of a choice but its calls. A source announces the message that the next text belongs to."""
        if isinstance(choice, Source):
            self._of_message = choice
            return
        if text := text_of(choice["delta"], "content"):
            if not self._message:
                self._close_running()
                named = {} if choice.get("finish_reason") else native_fields(choice, RESPONSES)
                self._message = self._item(message_item(named, ""))
                self._events.open(self._message, self._of_message)
                self._of_message = Source()
            self._text.append(text)
            self._logprobs += (logprobs := logprobs_of(choice))
            self._events.delta(text, logprobs)
        for entry in native_list(choice["delta"], RESPONSES):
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

    def finish(self) -> list[Json]:
        self._events.start(self._reply)
        if self._live:
            self._write_call(next(iter(self._calls)))
        for choice in self._waiting:
            self._write(choice)
        self._close_message({})
        self._close_running()
        for key in list(self._calls):
            self._write_call(key)
        return self._events.finish(self._reply, self._ending, self._usage)

    def fail(self, error: ApiError) -> list[Json]:
        return self._events.fail(self._reply, error)
