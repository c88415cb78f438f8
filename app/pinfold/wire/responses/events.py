"""The events that frame the items of a streamed response."""

from itertools import count
from typing import Any

from pinfold.core.errors import ApiError
from pinfold.core.json import Json
from pinfold.wire.responses.reply import ResponseWriter

# For each kind of item or part that has deltas: the stem of its events' names, and the field that they fill.
_STREAMED = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
    "reasoning_text": ("reasoning_text", "text"),
    "output_text": ("output_text", "text"),
    "refusal": ("refusal", "refusal"),
}


class Events:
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
        if item.get("content"):
            empty["content"] = []
        elif self._kind in _STREAMED:
            empty[_STREAMED[self._kind][1]] = ""
        self.emit("response.output_item.added", output_index=len(self.output), item=empty | {"status": "in_progress"})
        if item.get("content"):
            self._open_part(0, item["content"][0])

    def _open_part(self, index: int, part: Json) -> None:
        self._place, self._kind = self._place | {"content_index": index}, part["type"]
        empty: Json = part | {_STREAMED[self._kind][1]: ""} | ({"logprobs": []} if "logprobs" in part else {})
        self.emit("response.content_part.added", **self._place, part=empty)

    def delta(self, text: str, logprobs: list[Json] | None = None) -> None:
        more = {"logprobs": logprobs or []} if self._kind == "output_text" else {}
        self.emit(f"response.{_STREAMED[self._kind][0]}.delta", **self._place, delta=text, **more)

    def close(self, item: Json, *, streamed: bool = True) -> None:
        for index, part in enumerate(item.get("content") or ([item] if item["type"] in _STREAMED else [])):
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
        for index, part in enumerate(item.get("summary") or []):
            place = self._place | {"summary_index": index}
            self.emit("response.reasoning_summary_part.added", **place, part=part | {"text": ""})
            self.emit("response.reasoning_summary_text.delta", **place, delta=part["text"])
            self.emit("response.reasoning_summary_text.done", **place, text=part["text"])
            self.emit("response.reasoning_summary_part.done", **place, part=part)
        self.close(item, streamed=False)

    def start(self, reply: ResponseWriter) -> list[Json]:
        for name in ("response.created", "response.in_progress"):
            self.emit(name, response=reply.response("in_progress", []))
        return self.take()

    def finish(self, reply: ResponseWriter, reason: str | None, usage: Json | None) -> list[Json]:
        response = reply.finished(self.output, reason, usage)
        self.emit(f"response.{response['status']}", response=response)
        return self.take()

    def fail(self, reply: ResponseWriter, error: ApiError) -> list[Json]:
        """The SDKs raise only for an event with an `error` object, and Codex reads only `response.failed`."""
        self.emit("error", code=error.code, message=error.message, param=error.param, error=error.body()["error"])
        self.emit("response.failed", response=reply.failed(self.output, error))
        return self.take()

    def take(self) -> list[Json]:
        ready, self.ready = self.ready, []
        return ready
