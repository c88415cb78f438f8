"""A response: written from a chat reply for a client, and read into one from a backend."""

from dataclasses import dataclass

from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.json import Json, dump, load
from pinfold.core.message import Call
from pinfold.wire.api import EventReader
from pinfold.wire.body import overlaid, pick, without
from pinfold.wire.chat.message import calls_of, reasoning_of, text_of
from pinfold.wire.chat.reply import Assembler, Reply, Usage, figure
from pinfold.wire.opaque import RESPONSES, Parcel, event_chunk, native_fields
from pinfold.wire.responses.history import (
    call_entry,
    is_call,
    item_id,
    items_of,
    message_entry,
    native_call,
    pack_reasoning,
    reasoning_text,
    response_id,
    text_content,
)
from pinfold.wire.responses.request import ResponsesRequest

INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_PREFIXES = {"function_call": "fc", "custom_tool_call": "ctc", "message": "msg", "reasoning": "rs"}
_ECHOED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning", "temperature", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
_MORE_THAN_ANY_WINDOW = 10**9
_REWRITTEN = ("id", "object", "created_at", "model", "status", "error", "incomplete_details", "output", "usage")


def unknown_fields(response: Json) -> Json:
    """The fields of a backend's response that pass as they are. Its echo of the request has pins, so it does not."""
    return without(response, *_REWRITTEN, *_ECHOED)


def logprobs_of(choice: Json) -> list[Json]:
    def entry(token: Json) -> Json:
        return {"token": token["token"], "logprob": token["logprob"], "bytes": token.get("bytes") or []}

    if not choice.get("logprobs"):
        return []
    try:
        tokens = choice["logprobs"].get("content") or []
        return [entry(token) | {"top_logprobs": list(map(entry, token.get("top_logprobs") or []))} for token in tokens]
    except (AttributeError, KeyError, TypeError):
        return []  # they are not in OpenAI's shape, which is no reason to lose the reply


@dataclass(frozen=True)
class ResponseWriter:
    """Builds the parts of one turn's response. Whole, streamed and retrieved responses all come from here."""

    request: ResponsesRequest
    turn: str
    created_at: int
    model: str = ""
    native: bool = False
    """Whether the backend speaks Responses too, so that its own items can be given."""
    is_full: bool = False
    """Whether to have Codex compact. It does so only on a high `total_tokens`, and gives up at an overflow error."""

    def whole(self, completion: Json) -> Json:
        choice = completion["choices"][0]
        response = self.finished(self.output(choice), choice, completion.get("usage"))
        return response | {"model": response["model"] or text_of(completion, "model")}

    def output(self, choice: Json) -> list[Json]:
        message, cut = choice["message"], text_of(choice, "finish_reason") in INCOMPLETE
        if self.native:
            return self._native_output(message, logprobs_of(choice), cut)
        reasoning, text, calls = reasoning_of(message), text_of(message, "content"), list(calls_of(message))
        items = [self.reasoning(0, reasoning)] if reasoning else []
        if text.strip() or message.get("refusal") or not (reasoning or calls):
            items.append(self.message(0, text, logprobs_of(choice), text_of(message, "refusal"), cut and not calls))
        elif cut and not calls:
            items[0]["status"] = "incomplete"
        made, parcel = self.calls(calls, cut), Parcel()
        parcel.add_message(message)
        for item, call in zip(made, message.get("tool_calls") or [], strict=False):
            parcel.add_call(item["call_id"], call)
        return [*items, *([self.parcel(0, parcel)] if parcel else []), *made]

    def _native_output(self, message: Json, logprobs: list[Json], cut: bool) -> list[Json]:
        output: list[Json] = []
        for item in items_of(without(message, "refusal")):
            if item["type"] == "message":
                item["content"][0]["logprobs"], logprobs = logprobs, []
            output.append(self.native_item(item, output))
        return [*self.without_half_call(output, cut), *self.refusal(text_of(message, "refusal"), output)]

    def refusal(self, text: str, before: list[Json]) -> list[Json]:
        """The item, if any, in which the gateway refuses in the place of a Responses backend."""
        return [self.message(sum(item["type"] == "message" for item in before), "", [], text)] if text else []

    def native_item(self, item: Json, before: list[Json]) -> Json:
        """A client that may refer to an item later needs an id that names its turn. Any other gets the provider's."""
        if item.get("id") and not self.request.store:
            return item
        ordinal = sum(other["type"] == item["type"] for other in before)
        prefix = _PREFIXES.get(item["type"]) or (item.get("id") is None and "tc")
        return item | {"id": item_id(prefix, self.turn, ordinal)} if prefix else item

    @staticmethod
    def without_half_call(items: list[Json], cut: bool) -> list[Json]:
        """Unlike half of a JSON object, half of a script or a patch would be run."""
        if not (cut and items and is_call(items[-1])):
            return items
        *whole, last = items
        return [*whole, last | {"status": "incomplete"}] if last["type"] == "function_call" else whole

    def parcel(self, ordinal: int, parcel: Parcel) -> Json:
        """Another API's opaque fields, in the one item that clients send back unread."""
        item = {"id": item_id("rsx", self.turn, ordinal), "type": "reasoning", "summary": []}
        return item | {"status": "completed", "encrypted_content": parcel.take_packed()}

    def reasoning(self, ordinal: int, text: str) -> Json:
        item = {"id": item_id("rs", self.turn, ordinal), "type": "reasoning", "status": "completed", "summary": []}
        wanted = "reasoning.encrypted_content" in self.request.include or not self.request.store
        packed = {"encrypted_content": pack_reasoning(text)} if wanted else {}
        return {**item, "content": [{"type": "reasoning_text", "text": text}], **packed}

    def message(self, ordinal: int, text: str, logprobs: list[Json], refusal: str = "", cut: bool = False) -> Json:
        parts: list[Json] = [{"type": "refusal", "refusal": refusal}] if refusal else []
        if text.strip() or not refusal:
            parts.insert(0, {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs})
        id, status = item_id("msg", self.turn, ordinal), "incomplete" if cut else "completed"
        return {"id": id, "type": "message", "status": status, "role": "assistant", "content": parts}

    def calls(self, calls: list[Call], cut: bool = False) -> list[Json]:
        items: list[Json] = []
        used = {""}
        for ordinal, call in enumerate(calls):
            item = self.request.tools.call_item(call.name, call.arguments)
            # Clients pair results with calls by id, and some backends leave it out or repeat it.
            call_id = item_id("call", self.turn, ordinal) if call.id in used else call.id
            used.add(call_id)
            id = item_id(_PREFIXES.get(item["type"], "tc"), self.turn, ordinal)
            items.append({"id": id, **item, "call_id": call_id, "status": "completed"})
        if cut and items:
            if self.request.tools.is_function(calls[-1].name):
                items[-1].update(status="incomplete", arguments=calls[-1].arguments)
            else:
                items.pop()  # unlike half of a JSON object, half of a script or a patch would be run
        return items

    def response(self, status: str, output: list[Json]) -> Json:
        body = self.request.body
        return {
            "id": response_id(self.turn),
            "object": "response",
            "created_at": self.created_at,
            "model": body.get("model") or self.model,
            "status": status,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "output": output,
            **_ECHOED,
            **pick(body, *_ECHOED, "prompt_cache_key", "safety_identifier", "top_logprobs", "user"),
        }

    def finished(self, output: list[Json], choice: Json, usage: Json | None) -> Json:
        """`choice` is the one with the finish reason."""
        reason = INCOMPLETE.get(choice.get("finish_reason") or "")
        response = self.response("incomplete" if reason else "completed", output)
        counts = _usage(usage)
        if counts and self.is_full:
            counts["total_tokens"] = _MORE_THAN_ANY_WINDOW
        ending = {"incomplete_details": reason and {"reason": reason}, "usage": counts}
        return native_fields(choice, RESPONSES) | response | ending

    def failed(self, output: list[Json], error: ApiError) -> Json:
        # The API has a closed list of codes. Clients retry all but `invalid_prompt`.
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        code = "invalid_prompt" if error.status in (400, 403, 413, 422) else code
        failed = self.response("failed", output) | {"error": {"code": code, "message": error.message}}
        if self.native and isinstance(error, UpstreamError) and error.error:
            # Codex tells a used-up quota, and when it ends, by the provider's own code and fields.
            return error.payload | failed | {"error": failed["error"] | pick(error.error, *error.error)}
        return failed


def _usage(reported: Json | None) -> Json | None:
    usage = Usage.of(reported)
    if usage.prompt is None:
        return None
    counts = {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_written},
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.output,
    }
    return overlaid(native_fields(reported or {}, RESPONSES), counts)


# ----------------------------------------------------------------------------------------------------------------------
# A Responses backend's reply, as a chat completion or as chat chunks.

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


def _chat_usage(usage: Json | None) -> Json | None:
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
        more = {"logprobs": {"content": logprobs}} if logprobs else {}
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
        usage = {**self._head, "choices": [], "usage": _chat_usage(response.get("usage"))}
        return [*chunks, {**self._head, "choices": [ending]}, usage]
