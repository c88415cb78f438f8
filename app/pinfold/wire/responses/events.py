"""The events that frame the items of a streamed response.

Each is laid over the one that a Responses backend wrote for the same purpose, so that fields which are not known here
reach the client.
"""

from dataclasses import dataclass, field
from itertools import count
from typing import Any

from pinfold.core.errors import ApiError
from pinfold.core.json import Json
from pinfold.wire.fields import pick, without
from pinfold.wire.opaque import native_fields
from pinfold.wire.responses.reply import ResponseWriter, unknown_fields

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


@dataclass
class Source:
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
            self.rewritten[kind] = self.rewritten.get(kind, {}) | event
        else:
            self.passing.append(event)


class Events:
    """Numbers the events, and frames each item with those that open and close it."""

    def __init__(self) -> None:
        self.ready: list[Json] = []
        self.output: list[Json] = []
        self.frame: dict[str, Json] = {}
        """The backend's events for the response as a whole, by type."""
        self._numbers = count()
        self._unsaid = ["response.created", "response.in_progress"]
        self._source = Source()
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

    def open(self, item: Json, source: Source | None = None) -> None:
        self._source = source or Source()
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
        self.emit(f"response.{_STREAMED[self._kind][0]}.delta", **self._place, delta=text, **more)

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
        self._source = Source()

    def whole(self, item: Json, source: Source | None = None) -> None:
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

    def _write_status(self, kind: str, response: Json, theirs: Json) -> None:
        self.write(theirs | {"type": kind, "response": unknown_fields(native_fields(theirs, "response")) | response})

    def start(self, reply: ResponseWriter, *, steps: int = 2) -> None:
        """Writes the opening events that are still owed."""
        for kind in self._unsaid[:steps]:
            self._write_status(kind, reply.response("in_progress", []), self.frame.get(kind, {}))
        del self._unsaid[:steps]

    def note_status(self, reply: ResponseWriter, event: Json) -> None:
        """Takes a backend's event that holds the response."""
        kind = event["type"]
        self.frame[kind] = event
        if kind in self._unsaid:
            self.start(reply, steps=self._unsaid.index(kind) + 1)
        elif kind not in ("response.created", "response.in_progress", "response.completed", "response.incomplete"):
            self.start(reply, steps=int("response.created" in self._unsaid))
            self._write_status(kind, reply.response(str(event["response"].get("status")), []), event)

    def still_running(self, reply: ResponseWriter) -> list[Json]:
        """An event that changes nothing. Codex's idle timer counts events, and not comment lines."""
        self.start(reply)
        if not self.ready:
            self._write_status("response.in_progress", reply.response("in_progress", list(self.output)), {})
        return self.take()

    def finish(self, reply: ResponseWriter, choice: Json, usage: Json | None) -> list[Json]:
        response = reply.finished(self.output, choice, usage)
        kind = f"response.{response['status']}"
        self._write_status(kind, response, self.frame.get(kind, {}))
        return self.take()

    def fail(self, reply: ResponseWriter, error: ApiError) -> list[Json]:
        """The SDKs raise only for an event with an `error` object, and Codex reads only `response.failed`."""
        self.start(reply)
        self.emit("error", code=error.code, message=error.message, param=error.param, error=error.body()["error"])
        self.emit("response.failed", response=reply.failed(self.output, error))
        return self.take()

    def take(self) -> list[Json]:
        ready, self.ready = self.ready, []
        return ready
