"""A Responses backend's reply, as a chat completion or as chat chunks."""

from pinfold.core.errors import UpstreamError
from pinfold.core.json import Json, dump, load
from pinfold.wire.api import EventReader
from pinfold.wire.body import pick, present, without
from pinfold.wire.chat.reply import Assembler, Reply, Usage, figure
from pinfold.wire.opaque import RESPONSES, event_chunk
from pinfold.wire.responses.history import call_entry, is_call, message_entry, native_call, reasoning_text, text_content
from pinfold.wire.responses.reply import unknown_fields

_FINISH_REASONS = {"max_output_tokens": "length", "content_filter": "content_filter"}
_STATUSES = {"context_length_exceeded": 400, "invalid_prompt": 400, "rate_limit_exceeded": 429}
_REASONING_DELTAS = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")


def read_reply(raw: bytes) -> Reply:
    """A whole reply is read as the last event of a stream that had no others."""
    response, assembler = load(raw), Assembler()
    for chunk in ResponseEventReader().feed({"type": "response.completed", "response": response}):
        assembler.add(chunk)
    whole = assembler.reply().completion
    parts = (part for item in response["output"] if item["type"] == "message" for part in item["content"])
    if logprobs := [token for part in parts for token in part.get("logprobs") or []]:
        whole["choices"][0]["logprobs"] = {"content": logprobs}
    return Reply.read(dump(whole))


def _raise_error(source: Json) -> None:
    if error := source if source.get("type") == "error" and "error" not in source else source.get("error"):
        status = _STATUSES.get(str(error.get("code")), 502) if isinstance(error, dict) else 502
        rest = {} if error is source else unknown_fields(without(source, "type", "sequence_number"))
        raise UpstreamError(status, rest | {"error": error})


def _usage(usage: Json | None) -> Json | None:
    if not usage:
        return None
    cached, written = (
        figure(usage, "input_tokens_details", name) or 0 for name in ("cached_tokens", "cache_write_tokens")
    )
    reasoning = figure(usage, "output_tokens_details", "reasoning_tokens") or 0
    counts = Usage(figure(usage, "input_tokens"), figure(usage, "output_tokens") or 0, cached, written, reasoning)
    return counts.as_chat() | {RESPONSES: usage}


class ResponseEventReader(EventReader):
    """Turns events into chunks. The end of each item is marked by a delta that holds its entry in the outline."""

    def __init__(self) -> None:
        super().__init__()
        self._open: Json = {}
        """The item that was announced last."""
        self._streamed: list[str] = []
        """What has come of it in deltas."""
        self._announced: dict[int | None, Json] = {}
        """The items that are not done, by their place in the output. The pieces of several calls may interleave."""
        self._call_indexes: dict[int | None, int] = {}
        """For those of them whose arguments have begun."""
        self._done = self._calls = 0
        self._held: dict[str, Json] = {}
        """Calls that the provider may yet run itself, by their ids."""

    def feed(self, event: Json) -> list[Json]:
        _raise_error(event)
        kind, chunks = event["type"], [event_chunk(RESPONSES, event)]
        if response := event.get("response"):
            _raise_error(response)
            chunks += self._start(response)
        if kind == "response.output_item.added":
            self._open, self._streamed = event["item"], []
            self._announced[event.get("output_index")] = event["item"]
        elif kind == "response.output_item.done":
            chunks += self._finish_item(event["item"], event.get("output_index"))
        elif kind in ("response.output_text.delta", "response.refusal.delta"):
            chunks += self._text(event["delta"], event.get("logprobs"))
        elif kind in _REASONING_DELTAS:
            self._streamed.append(event["delta"])
            chunks += self._chunks({"reasoning_content": event["delta"]})
        elif kind == "response.reasoning_summary_part.added" and self._streamed:
            chunks += self._chunks({"reasoning_content": "\n\n"})
        elif kind == "response.function_call_arguments.delta":
            chunks += self._arguments(event["delta"], event.get("output_index"))
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            chunks += self._finish(event["response"])
        return chunks

    def _start(self, response: Json) -> list[Json]:
        if self._head:
            return []
        created = int(response.get("created_at") or 0)
        self._head = {**pick(response, "id", "model"), "created": created, "object": "chat.completion.chunk"}
        return self._chunks({"role": "assistant", "content": ""})

    def _text(self, text: str, logprobs: list[Json] | None = None) -> list[Json]:
        """The choice names the item that the text belongs to, for a client that is to get the provider's own ids."""
        self._streamed.append(text)
        more = present(logprobs={"content": logprobs} if logprobs else None)
        return self._chunks({"content": text}, **more, **{RESPONSES: pick(self._open, "id", "phase")})

    def _arguments(self, text: str, place: int | None) -> list[Json]:
        """The first piece of a call also names it. The pieces of a call that was not announced wait for its item."""
        piece, item = {"function": {"arguments": text}}, self._announced.get(place, {})
        if not text or item.get("type") != "function_call" or not item.get("name"):
            return []
        if place not in self._call_indexes:
            self._call_indexes[place], self._calls = self._calls, self._calls + 1
            piece = native_call(item | {"arguments": text, "status": "completed"}, "output")
        return self._chunks({"tool_calls": [{**piece, "index": self._call_indexes[place]}]})

    def _finish_item(self, item: Json, place: int | None) -> list[Json]:
        self._announced.pop(place, None)
        if self._open.get("id") != item.get("id") or self._open.get("type") != item["type"]:
            self._open, self._streamed = item, []
        has_streamed = self._call_indexes.pop(place, None) is not None
        chunks = self._entries(call_entry({"id": item["call_id"]})) if has_streamed else self._rest_of(item)
        self._done += 1
        self._open, self._streamed = {}, []
        return chunks

    def _rest_of(self, item: Json) -> list[Json]:
        """Whatever of a finished item has not come in deltas, and then its entry."""
        kind, chunks = item["type"], []
        if kind == "message":
            if not self._streamed:
                chunks = self._text(text_content(item, "output"))
            return chunks + self._entries(message_entry(item, "".join(self._streamed)))
        if kind == "reasoning" and not self._streamed and (thought := reasoning_text(item, "output")):
            chunks = self._chunks({"reasoning_content": thought})
        if kind in ("function_call", "custom_tool_call"):
            return self._whole_call(item)
        if is_call(item):
            self._held[item["call_id"]] = item
            return []
        ran = self._held.pop(item.get("call_id") or "", None) if kind.endswith("_output") else None
        return chunks + self._entries(*filter(None, [ran, item]))

    def _entries(self, *entries: Json) -> list[Json]:
        return self._chunks({RESPONSES: list(entries)})

    def _whole_call(self, item: Json) -> list[Json]:
        call, self._calls = native_call(item, "output"), self._calls + 1
        return self._chunks({"tool_calls": [{**call, "index": self._calls - 1}]}) + self._entries(call_entry(call))

    def _finish(self, response: Json) -> list[Json]:
        if response.get("status") == "failed":
            raise UpstreamError(502, "The backend's response failed.")
        rest = enumerate((response.get("output") or [])[self._done :], self._done)
        chunks = [chunk for place, item in rest for chunk in self._finish_item(item, place)]
        chunks += [chunk for item in self._held.values() for chunk in self._whole_call(item)]
        reason = (response.get("incomplete_details") or {}).get("reason")
        finish = "length" if response.get("status") == "incomplete" else "tool_calls" if self._calls else "stop"
        ending: Json = {"index": 0, "delta": {}, "finish_reason": _FINISH_REASONS.get(reason or "", finish)}
        ending[RESPONSES] = unknown_fields(response)
        usage = {**self._head, "choices": [], "usage": _usage(response.get("usage"))}
        return [*chunks, {**self._head, "choices": [ending]}, usage]
