"""A chat prompt, as a Responses request."""

from collections.abc import Iterable

from pinfold.core.json import Json, dump, load
from pinfold.wire.body import Payload, assemble
from pinfold.wire.fields import invalid, optional, pick, present, required, without
from pinfold.wire.outgoing import (
    TOOLS_KEPT_LOADED,
    Change,
    Encoded,
    Outgoing,
    adapt_fields,
    compaction_off,
    lost_options,
    passed_options,
    thinking_removed,
    untranslated,
)
from pinfold.wire.responses.tools import flat_name
from pinfold.wire.responses.upstream.history import History

_TRANSLATED = (
    *("max_tokens", "max_completion_tokens", "tool_choice", "response_format", "reasoning_effort", "verbosity"),
    *("logprobs", "stream_options"),
)
_SHARED = (
    *("temperature", "top_p", "parallel_tool_calls", "top_logprobs", "user", "safety_identifier", "metadata", "store"),
    *("service_tier", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_salt"),
)
_LEAST_OUTPUT = 16  # OpenAI refuses a lower limit
_PLAIN_INSTRUCTIONS = "Do as the user asks."
_UNTRANSLATABLE = "cannot be translated for a backend that speaks Responses."


def encode(outgoing: Outgoing) -> Encoded:
    outgoing.check_translatable("Responses", translated=("logprobs", "top_logprobs"))
    original = outgoing.original
    if outgoing.options.get("stop") and not (original or outgoing.is_side_call):
        raise invalid("stop_sequences" if outgoing.client_api == "messages" else "stop", _UNTRANSLATABLE, "unsupported")
    fields = outgoing.fields(_options)
    if tools := outgoing.tools(_tool, lambda tool: str(tool.get("name") or tool.get("type"))):
        fields["tools"] = _without_deferred_members(tools, outgoing)
    else:
        fields.pop("tools", None)
    changes = adapt_fields(fields, outgoing, ["max_output_tokens"]) + _stop_compaction(fields, outgoing)
    like_codex = outgoing.habits.codex_only and outgoing.is_side_call
    if like_codex:
        fields["stream"] = dump(True)
    messages = outgoing.messages(changes)
    if body := outgoing.as_it_came(fields, changes, "input"):
        return Encoded(body, changes)
    if original and original.moved_up:
        return encode(outgoing.rewritten())
    history = History(outgoing, messages)
    changes += thinking_removed(history.reasoning_removed) + _keep_loaded(fields, history, outgoing)
    changes += untranslated(history.dropped | lost_options(outgoing, _TRANSLATED, _SHARED))
    instructions, developer = _instructions("\n\n".join(history.system), outgoing)
    if like_codex and not original:
        instructions = instructions or _PLAIN_INSTRUCTIONS
    items = [history.system_fields | item for item in developer] + history.items
    fields.pop("instructions", None)
    fields |= present(instructions=dump(instructions) if instructions else None) | {"input": b""}
    return Encoded(Payload.joined(assemble(fields, list(map(dump, items)), "input")), changes)


def _options(chat: Json) -> Json:
    """Nothing is stored upstream, so reasoning has to come back in the reply."""
    limit, effort = chat.get("max_completion_tokens") or chat.get("max_tokens"), chat.get("reasoning_effort")
    include = ["reasoning.encrypted_content", *(["message.output_text.logprobs"] if chat.get("logprobs") else [])]
    written = present(
        max_output_tokens=max(limit, _LEAST_OUTPUT) if isinstance(limit, int) else None,
        tool_choice=_tool_choice(chat.get("tool_choice")),
        reasoning={"effort": effort} if effort else None,
        text=present(format=_format(chat), verbosity=chat.get("verbosity")) or None,
    )
    return {"store": False, "include": include} | passed_options(chat, (*_TRANSLATED, "stop"), _SHARED) | written


def _format(chat: Json) -> Json | None:
    form = optional(chat, "response_format", dict)
    if form and form.get("type") == "json_schema":
        return {"type": "json_schema", "name": "response", **required(form, "json_schema", dict, "response_format")}
    return form


def _tool_choice(choice: object) -> object:
    if not isinstance(choice, dict):
        return choice
    kind = required(choice, "type", str, "tool_choice")
    inner = required(choice, kind, dict, "tool_choice")
    if kind == "allowed_tools":
        return {"type": kind, **inner, "tools": list(map(_tool_choice, required(inner, "tools", list, "tool_choice")))}
    return {"type": kind, **pick(inner, "name")}


def _tool(tool: Json, path: str) -> Json:
    if tool.get("type") == "custom":
        raise invalid(path, _UNTRANSLATABLE, "unsupported")
    function = required(tool, "function", dict, path)
    # Unlike chat, this API takes a schema as strict unless it is told otherwise.
    defaults = {"parameters": {"type": "object", "properties": {}}, "strict": False}
    return {"type": "function", **defaults, **pick(function, "name", "description", "parameters", "strict")}


def _without_deferred_members(tools: bytes, outgoing: Outgoing) -> bytes:
    """A namespace is one entry here, but each of its members is a tool of its own in chat form."""
    if not (outgoing.original and (deferred := outgoing.deferred_tools)):
        return tools
    kept = []
    for tool in load(tools):
        if tool.get("type") != "namespace":
            kept.append(tool)
        elif members := [member for member in tool["tools"] if _stays(member, tool["name"], deferred)]:
            kept.append(tool | {"tools": members})
    return dump(kept)


def _stays(member: Json, namespace: str, deferred: set[str]) -> bool:
    is_deferred = "name" in member and flat_name(member, "tools", namespace) in deferred
    return not is_deferred or bool(member.get("defer_loading"))


def _keep_loaded(fields: dict[str, bytes], history: History, outgoing: Outgoing) -> list[Change]:
    """The model sees a tool that a search found only in that search's result, which an edit can take away."""
    raws = outgoing.original.items if outgoing.original else ()
    found = _found_tools(load(raw) for raw in raws if b'"tool_search_output"' in raw)
    shown, wanted = _found_tools(history.items), outgoing.tool_names if found else set()
    lost = [entry for name, entry in found.items() if name in wanted and name not in shown]
    if not lost:
        return []
    tools = load(fields.get("tools", b"null")) or []
    for namespace, tool in lost:
        among = tools
        if namespace:
            same = [own for own in tools if pick(own, "type", "name") == pick(namespace, "type", "name")]
            tools += [] if same else (same := [namespace | {"tools": []}])
            among = same[0]["tools"]
        others = [own for own in among if pick(own, "type", "name") != pick(tool, "type", "name")]
        among[:] = [*others, without(tool, "defer_loading")]
    fields["tools"] = dump(tools)
    return [TOOLS_KEPT_LOADED]


def _found_tools(items: Iterable[Json]) -> dict[str, tuple[Json, Json]]:
    """By its name in chat form: the namespace, if any, and the definition of each tool in the results of searches."""
    found: dict[str, tuple[Json, Json]] = {}
    for item in items:
        for entry in item.get("tools") or [] if item.get("type") == "tool_search_output" else []:
            namespace, members = (entry, entry.get("tools") or []) if entry["type"] == "namespace" else ({}, [entry])
            named = (tool for tool in members if tool["type"] in ("function", "custom"))
            found |= {flat_name(tool, "input", namespace.get("name")): (namespace, tool) for tool in named}
    return found


def _instructions(system: str, outgoing: Outgoing) -> tuple[str, list[Json]]:
    """A Responses client's own `instructions` stay as they were, and the rest follows as a developer message."""
    own = load(outgoing.original.fields.get("instructions", b"null")) or "" if outgoing.original else system
    if not system.startswith(own):
        return system, []
    rest = system.removeprefix(own).removeprefix("\n\n")
    return own, [{"role": "developer", "content": rest}] if rest else []


def _stop_compaction(fields: dict[str, bytes], outgoing: Outgoing) -> list[Change]:
    if not outgoing.protects:
        return []
    stopped = []
    if load(fields.get("context_management", b"null")):
        del fields["context_management"]
        stopped.append("context_management")
    if load(fields.get("truncation", b"null")) not in (None, "disabled"):
        fields["truncation"] = dump("disabled")
        stopped.append("truncation")
    return compaction_off(stopped)
