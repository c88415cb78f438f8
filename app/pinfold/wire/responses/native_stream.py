"""The chat chunks of a Responses backend, as the Responses API's events again.

Each item ends with its entry in the outline. Text and the first function call stream as they arrive, other items are
given whole, and whatever follows a call waits for the end: Codex runs a call as soon as it is done.
"""

from dataclasses import replace

from pinfold.core.errors import ApiError
from pinfold.core.json import Json
from pinfold.wire.chat.message import text_of
from pinfold.wire.chat.streamed_call import StreamedCall
from pinfold.wire.opaque import RESPONSES, native_fields, native_list
from pinfold.wire.responses.assistant import call_item, is_placeholder, message_item
from pinfold.wire.responses.events import Events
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
        self._waiting: list[Json] = []  # the choices that came after the first call began
        self._finish: str | None = None
        self._usage: Json | None = None

    def start(self) -> list[Json]:
        return self._events.start(self._reply)

    def feed(self, chunk: Json) -> list[Json]:
        self._usage = chunk.get("usage") or self._usage
        if not self._reply.model:
            self._reply = replace(self._reply, model=chunk.get("model") or "")
        for choice in chunk.get("choices") or []:
            self._finish = choice.get("finish_reason") or self._finish
            if not self._calls:
                self._write(choice)
            elif choice["delta"].keys() != {"tool_calls"}:
                self._waiting.append(choice)
            for piece in choice["delta"].get("tool_calls") or []:
                self._feed_call(piece)
        return self._events.take()

    def _item(self, item: Json) -> Json:
        return self._reply.native_item(item, self._events.output)

    def _write(self, choice: Json) -> None:
        """All of a choice but its calls."""
        if text := text_of(choice["delta"], "content"):
            if not self._message:
                self._message = self._item(message_item(native_fields(choice, RESPONSES), ""))
                self._events.open(self._message)
            self._text.append(text)
            self._logprobs += (logprobs := logprobs_of(choice))
            self._events.delta(text, logprobs)
        for entry in native_list(choice["delta"], RESPONSES):
            self._close_message(entry if entry.get("type") == "message" else {})
            if not is_placeholder(entry):
                self._events.whole(self._item(entry))
            for key in [key for key, call in self._calls.items() if call.id == entry.get("call_id")]:
                self._write_call(key)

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
            self._live = call
            self._events.open(self._item(item))
        if has_arguments and call is self._live:
            self._events.delta(call.pieces[-1])

    def _write_call(self, key: object) -> None:
        call = self._calls.pop(key)
        is_cut = self._finish in INCOMPLETE and not self._calls
        for item in self._reply.without_half_call([self._item(call_item(call.as_chat()))], is_cut):
            if call is self._live:
                self._events.close(item)
            else:
                self._events.whole(item)

    def finish(self) -> list[Json]:
        if self._live:
            self._write_call(next(iter(self._calls)))
        for choice in self._waiting:
            self._write(choice)
        self._close_message({})
        for key in list(self._calls):
            self._write_call(key)
        return self._events.finish(self._reply, self._finish, self._usage)

    def fail(self, error: ApiError) -> list[Json]:
        return self._events.fail(self._reply, error)
