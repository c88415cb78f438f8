"""A Responses request, as the body of a chat request."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump
from pinfold.wire.fields import invalid, objects, optional, pick, present, required
from pinfold.wire.responses.history import History, item_type
from pinfold.wire.responses.ids import turn_of_item
from pinfold.wire.responses.tools import DeclaredTools

_REFUSED = {
    "background": "Send the request without it, and stream the reply.",
    "conversation": "Use `previous_response_id`, or send the whole history.",
    "messages": "Send them as `input`, or use /v1/chat/completions.",
    "moderation": "The backend has no moderation model.",
    "prompt": "Send the template's text as `instructions`.",
}
_TRANSLATED = {
    *("context_management", "include", "input", "instructions", "max_output_tokens", "parallel_tool_calls"),
    *("previous_response_id", "reasoning", "text", "tool_choice", "tools", "top_logprobs"),
}
# These steer OpenAI's own storage, billing and caches, or (`n`) have no meaning for one response.
_UNUSED = {
    *("access_programs", "background_options", "client_metadata", "image", "max_tool_calls", "metadata", "n"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "service_tier", "storage_routing"),
    *("store", "stream_options", "truncation"),
}


class Past(NamedTuple):
    """An earlier response, which a request continues."""

    messages: list[Json]
    instructions: str | None
    output: list[Json]
    covers: int = 0
    """How many of the request's first items `messages` already stands for."""


class ResponsesRequest:
    """Raises ApiError, naming the field, for whatever is malformed or cannot be honoured."""

    def __init__(self, body: Json) -> None:
        for name, advice in _REFUSED.items():
            if body.get(name):
                raise invalid(name, f"is not supported. {advice}", "unsupported")
        self.body = body
        self.instructions = optional(body, "instructions", str)
        self.previous = optional(body, "previous_response_id", str)
        self.stream = bool(optional(body, "stream", bool))
        self.store = optional(body, "store", bool) is not False
        self.include = optional(body, "include", list) or []
        self.items = _items(body)
        self.tools = DeclaredTools(self._definitions())

    def _of_type(self, *kinds: str) -> Iterator[tuple[str, Json]]:
        return ((path, item) for path, item in self.items if item_type(item, path) in kinds)

    def _definitions(self) -> Iterator[tuple[str, Json]]:
        yield from objects(self.body, "tools")
        for path, item in self._of_type("additional_tools", "tool_search_output"):
            yield from objects(item, "tools", path)

    @cached_property
    def budget(self) -> int | None:
        limits = []
        for path, entry in objects(self.body, "context_management"):
            if entry.get("type") != "compaction":
                raise invalid(f"{path}.type", 'must be "compaction".')
            if (limit := optional(entry, "compact_threshold", int, path)) is not None:
                if limit <= 0:
                    raise invalid(f"{path}.compact_threshold", "must be above 0.")
                limits.append(limit)
        return min(limits, default=None)

    def extends(self, earlier: "ResponsesRequest") -> bool:
        return self.previous == earlier.previous and self.items[: len(earlier.items)] == earlier.items

    def referenced_turns(self, start: int = 0) -> list[str]:
        references = ((path, item) for path, item in self.items[start:] if item_type(item, path) == "item_reference")
        ids = (required(item, "id", str, path) for path, item in references)
        return list(dict.fromkeys(filter(None, map(turn_of_item, ids))))

    def to_chat(
        self, past: Past | None = None, outputs: Mapping[str, list[Json]] | None = None, *, drop_hosted: bool = False
    ) -> tuple[bytes, list[str]]:
        """The chat body, and the paths of what was left out. `outputs` has the items of each referenced turn."""
        history = self._history(past, outputs or {})
        hosted = [*self.tools.hosted, *history.hosted]
        if hosted and not drop_hosted:
            path, kind = hosted[0]
            problem = f"has the type {kind[:100]!r}, which the backend cannot run. Remove it, or set pinfold's "
            raise invalid(path, problem + '`hosted_tools` to "drop" to have such tools left out.', "hosted_tool")
        messages = history.messages(self.instructions)
        if not messages:
            raise invalid("input", "must hold at least one message.")
        passed = {k: v for k, v in self.body.items() if not (k in _TRANSLATED or k in _UNUSED or k in _REFUSED)}
        chat = {**passed, "messages": messages, **self.tools.chat_fields(self.body), **self._options()}
        return dump(chat), [path for path, _ in hosted]

    def _history(self, past: Past | None, outputs: Mapping[str, list[Json]]) -> History:
        history = History(past.messages, past.instructions) if past else History()
        for item in past.output if past else []:
            history.add(item, "previous_response_id")
        history.end_reply()
        seen: set[str] = set()
        for path, item in self.items[past.covers if past else 0 :]:
            if item_type(item, path) != "item_reference":
                history.add(item, path)
            elif item["id"] not in seen:  # or a small request could repeat a large reply without limit
                seen.add(item["id"])
                for found in _resolve(item["id"], path, outputs):
                    history.add(found, path)
        return history

    def _options(self) -> Json:
        settings = pick(self.body, "reasoning", "text")
        for path, update in self._of_type("configuration_update"):
            if update.get("tools"):
                raise invalid(f"{path}.tools", "is not supported. Send the request's own `tools`.", "unsupported")
            settings |= pick(update, "reasoning", "text")
        reasoning, text = (optional(settings, name, dict) or {} for name in ("reasoning", "text"))
        top_logprobs = optional(self.body, "top_logprobs", int) or None
        return present(
            max_tokens=optional(self.body, "max_output_tokens", int),  # Ollama ignores the newer name
            reasoning_effort=optional(reasoning, "effort", str, "reasoning"),
            response_format=_response_format(optional(text, "format", dict, "text") or {"type": "text"}),
            verbosity=optional(text, "verbosity", str, "text"),
            logprobs=bool(top_logprobs or "message.output_text.logprobs" in self.include) or None,
            top_logprobs=top_logprobs,
            stream_options={"include_usage": True} if self.stream else None,
        )


def _items(body: Json) -> list[tuple[str, Json]]:
    value = body.get("input")
    if isinstance(value, str):
        return [("input", {"role": "user", "content": value})]
    if not isinstance(value, list | None):
        raise invalid("input", "must be a string or a list of items.")
    return list(objects(body, "input"))


def _resolve(id: str, path: str, outputs: Mapping[str, list[Json]]) -> list[Json]:
    output = outputs.get(turn_of_item(id) or "", [])
    found = [item for item in output if item["id"] == id]
    # A stream can split text or reasoning over two items. The stored reply has it all in the first.
    if not found and not any(item["id"] == id.removesuffix("_1") + "_0" for item in output):
        raise ApiError(404, "item_not_found", f"`{path}` refers to {id[:100]!r}, which is not stored.", param=path)
    return found


def _response_format(form: Json) -> Json | None:
    if form.get("type") == "json_schema":
        required(form, "schema", dict, "text.format")
        schema = {"name": "response"} | pick(form, "name", "description", "schema", "strict")
        return {"type": "json_schema", "json_schema": schema}
    if form.get("type") not in ("text", "json_object"):
        raise invalid("text.format.type", 'must be "text", "json_object" or "json_schema".')
    return {"type": "json_object"} if form["type"] == "json_object" else None
