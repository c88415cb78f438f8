"""A Responses request, as the body of a chat request."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump
from pinfold.core.message import SYSTEM_ROLES
from pinfold.wire.api import Target
from pinfold.wire.body import Body, Payload, invalid, objects, optional, pick, present, required
from pinfold.wire.chat.upstream import CHAT_API
from pinfold.wire.outgoing import NativeRequest, secrets_in
from pinfold.wire.responses.history import SETTING_TYPES, Input, InputReader, item_type, turn_of_item
from pinfold.wire.responses.tools import DeclaredTools

_REFUSED = {
    "background": "Send the request without it, and stream the reply.",
    "conversation": "Use `previous_response_id`, or send the whole history.",
    "messages": "Send them as `input`, or use /v1/chat/completions.",
    "prompt": "Send the template's text as `instructions`.",
}
_TRANSLATED = {
    *("context_management", "include", "input", "instructions", "max_output_tokens", "parallel_tool_calls"),
    *("previous_response_id", "reasoning", "text", "tool_choice", "tools", "top_logprobs"),
}
# These steer OpenAI's own storage, billing and caches, or (`n`) have no meaning for one response.
_UNUSED = {
    *("access_programs", "background_options", "client_metadata", "image", "max_tool_calls", "metadata", "n"),
    *("moderation", "prompt_cache_options", "prompt_cache_retention", "storage_routing", "store", "stream_options"),
    "truncation",
}
_HONOURED = {"metadata", "store", "truncation"}  # by the gateway itself
_FOR_CHAT = Target(CHAT_API)


class ResponsesTranslation(NamedTuple):
    body: Body
    hosted: list[str]
    """The paths of the tools and items that were left out, because only OpenAI runs them."""
    dropped: list[str]
    """The names of the fields that the target cannot take."""
    is_verbatim: bool
    """Whether a Responses backend would understand the request as it came."""

    @property
    def chat(self) -> bytes:
        return self.body.raw


class Past(NamedTuple):
    """An earlier response, which a request continues."""

    messages: list[Json]
    instructions: str | None
    output: list[Json]
    covers: int = 0
    """How many of the request's first items `messages` already stands for."""


class ResponsesRequest:
    """Raises ApiError, naming the field, for whatever is malformed or cannot be honoured."""

    def __init__(self, body: Json, given: Input | None = None) -> None:
        """`given` takes the place of the body's `input`."""
        for name, advice in _REFUSED.items():
            if body.get(name):
                raise invalid(name, f"is not supported. {advice}", "unsupported")
        self.body = body
        self.instructions = optional(body, "instructions", str)
        self.previous = optional(body, "previous_response_id", str)
        self.stream = bool(optional(body, "stream", bool))
        self.store = optional(body, "store", bool) is not False
        self.include = optional(body, "include", list) or []
        self.items, self._runs = given or (_items(body), {})
        self.tools = DeclaredTools(self._definitions())
        self.secrets = _secrets([tool for _, tool in self._definitions()])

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

    @property
    def stands_alone(self) -> bool:
        """Whether it holds its whole history, and so does without the log."""
        return not (self.previous or any(self._of_type("item_reference")))

    def extends(self, earlier: "ResponsesRequest") -> bool:
        return self.previous == earlier.previous and self.items[: len(earlier.items)] == earlier.items

    def referenced_turns(self, start: int = 0) -> list[str]:
        references = ((path, item) for path, item in self.items[start:] if item_type(item, path) == "item_reference")
        ids = (required(item, "id", str, path) for path, item in references)
        return list(dict.fromkeys(filter(None, map(turn_of_item, ids))))

    def to_chat(
        self, past: Past | None = None, outputs: Mapping[str, list[Json]] | None = None, target: Target = _FOR_CHAT
    ) -> ResponsesTranslation:
        """`outputs` has the items of each referenced turn."""
        native = target.api.name == "responses"
        history = self._history(past, outputs or {}, native)
        hosted = [] if native else [*self.tools.hosted, *history.hosted]
        if hosted and not target.drops_hosted_tools:
            path, kind = hosted[0]
            problem = f"has the type {kind[:100]!r}, which the backend cannot run. Remove it, or set pinfold's "
            raise invalid(path, problem + '`hosted_tools` to "drop" to have such tools left out.', "hosted_tool")
        if self.body.get("moderation") and not native:
            raise invalid("moderation", "is not supported. The backend has no moderation model.", "unsupported")
        messages = history.messages(self.instructions)
        if not messages:
            raise invalid("input", "must hold at least one message.")
        passed = {k: v for k, v in self.body.items() if not (k in _TRANSLATED or k in _UNUSED or k in _REFUSED)}
        tools = self.tools.chat_fields(self.body, native=native, unloaded=() if past else self._unloaded(history))
        chat = {**passed, "messages": None, **tools, **self._options()}
        is_verbatim = history.is_verbatim and not (past or any(self._of_type("item_reference")))
        dropped = [] if native else sorted(name for name in _UNUSED - _HONOURED if self.body.get(name))
        body = Body.of({name: dump(value) for name, value in chat.items()}, messages)
        return ResponsesTranslation(body, [path for path, _ in hosted], dropped, is_verbatim)

    def _unloaded(self, history: InputReader) -> set[str]:
        """The deferred tools that no search has found and no call has used."""
        if not self.tools.deferred:
            return set()
        found = (tool for path, item in self._of_type("tool_search_output") for tool in objects(item, "tools", path))
        return self.tools.deferred.difference(DeclaredTools(found).by_name, history.called())

    def original(self, received: Body, translation: ResponsesTranslation) -> NativeRequest:
        """The request for a Responses backend. Items that change its settings could be folded, so they move up."""
        added = [tool for path, item in self._of_type("additional_tools") for _, tool in objects(item, "tools", path)]
        moved: Json = {"tools": [*(self.body.get("tools") or []), *added]} if added else {}
        for _, update in self._of_type("configuration_update"):
            moved |= pick(update, "reasoning", "text")
        fields = {
            name: value
            for name, value in received.fields.items()
            if name != "previous_response_id" or not self.previous
        }
        verbatim = Payload(received.raw, received.fragments()) if translation.is_verbatim else None
        moved_up = {name: dump(value) for name, value in moved.items()}
        leading = takewhile(_is_opening, (item for _, item in self.items))
        opening = [item for item in leading if item.get("type") not in SETTING_TYPES]
        first = self.items[0][1] if self.items and not self.body.get("tools") else {}
        tools_entry = first if first.get("type") == "additional_tools" else None
        return NativeRequest(fields, verbatim, received.items, self.secrets, moved_up, opening, tools_entry)

    def _history(self, past: Past | None, outputs: Mapping[str, list[Json]], native: bool) -> InputReader:
        history = InputReader(past.messages, past.instructions, native=native) if past else InputReader(native=native)
        for item in past.output if past else []:
            history.add(item, "previous_response_id")
        history.end_reply()
        seen: set[str] = set()
        for path, item in self.items[past.covers if past else 0 :]:
            for run in self._runs.get(path, ()):
                history.add_run(run)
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


def _is_opening(item: Json) -> bool:
    kind = item.get("type") or "message"
    return kind in SETTING_TYPES or (kind == "message" and item.get("role") in SYSTEM_ROLES)


def _secrets(tools: list[Json]) -> list[bytes]:
    """The keys of MCP servers, and those that a hosted container may send to the domains that it can reach."""
    containers = [tool.get(name) for tool in tools for name in ("environment", "container")]
    policies = [container.get("network_policy") for container in containers if isinstance(container, dict)]
    return secrets_in(tools, ["authorization", "headers"]) + secrets_in(policies, ["domain_secrets"])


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
    # A stream can split text or reasoning over several items. The stored reply has it all in the first.
    if not found and not any(item["id"] == id.rpartition("_")[0] + "_0" for item in output):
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
