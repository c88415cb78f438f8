"""A Messages request, as the body of a chat request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from pinfold.core.caches import Cache
from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump, load
from pinfold.wire.api import Target
from pinfold.wire.body import (
    Body,
    CompactionRefused,
    Fragments,
    Payload,
    invalid,
    objects,
    optional,
    pick,
    present,
    required,
)
from pinfold.wire.messages import history
from pinfold.wire.messages.history import ChatForm, blocks_in, chat_content, check_hosted
from pinfold.wire.outgoing import NativeRequest, secrets_in, without_secrets

# ----------------------------------------------------------------------------------------------------------------------
# The top-level fields of a Messages request, as chat's.

BILLING = "x-anthropic-billing-header:"
"""Starts the block that Claude Code puts first in `system`. It is for Anthropic's accounts, and it changes."""

# With these the provider would hold the history, where no pin can be verified.
_REFUSED = {
    "resumption": "Send the reply so far as the last message instead.",
    "thread": "Send the whole history instead.",
}
_NEEDS_MESSAGES_BACKEND = ("container", "mcp_servers")
# These steer Anthropic's own billing, routing and thinking.
_UNTRANSLATED = (
    *("billing_policy", "cache_control", "context_management", "diagnostics", "fallback_credit_token", "fallbacks"),
    *("inference_geo", "metadata", "server_timeout_minutes", "service_tier", "speed", "thinking"),
    *("safeguards", "user_profile_id", "workspace_id", "n", "stream_options"),
)
_TRANSLATED = ("max_tokens", "output_config", "output_format", "stop_sequences", "tool_choice")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_EFFORTS = {"xhigh": "high", "max": "high"}  # the levels that chat backends agree on end at "high"


def chat_options(fields: Json, target: Target, dropped: set[str], *, has_tools: bool) -> Json:
    """`fields` has all but `messages`, `system` and `tools`. One that the API does not define passes as itself."""
    native = target.api.name == "messages"
    if fields.get("compaction") not in (None, {"type": "disabled"}):
        raise CompactionRefused("compaction")
    for name, advice in _REFUSED.items():
        if fields.get(name) not in (None, {"type": "disabled"}):
            raise invalid(name, f"is not supported. {advice}", "unsupported")
    for name in _NEEDS_MESSAGES_BACKEND:
        if fields.get(name) and not native:
            if not target.drops_hosted_tools:
                raise invalid(name, "needs a backend that speaks Messages.", "hosted_tool")
            dropped.add("hosted tool")
    untranslated = [name for name in _UNTRANSLATED if name != "cache_control" or not target.keeps_breakpoints]
    if not native:
        dropped.update(pick(fields, *untranslated))
    left_out = {"compaction", *_REFUSED, *_NEEDS_MESSAGES_BACKEND, *untranslated, *_TRANSLATED}
    passed = {name: value for name, value in fields.items() if name not in left_out}
    limit = optional(fields, "max_tokens", int)
    if limit is not None and limit < 0:
        raise invalid("max_tokens", "must not be negative.")
    return passed | present(
        max_tokens=limit if native or limit != 0 else 1,  # 0 only warms the cache, which chat cannot ask for
        stop=optional(fields, "stop_sequences", list) or None,
        stream_options={"include_usage": True} if optional(fields, "stream", bool) else None,
        **_output(fields, set() if native else dropped),
        **_tool_choice(fields, has_tools),
    )


def _output(fields: Json, dropped: set[str]) -> Json:
    config = optional(fields, "output_config", dict) or {}
    dropped.update(pick(config, "task_budget"))
    effort = optional(config, "effort", str, "output_config")
    form = optional(config, "format", dict, "output_config") or optional(fields, "output_format", dict)
    schema = form and {"name": "response", "schema": required(form, "schema", dict, "output_config.format")}
    return {
        "reasoning_effort": effort and _EFFORTS.get(effort, effort),
        "response_format": {"type": "json_schema", "json_schema": schema} if schema else None,
    }


def _tool_choice(fields: Json, has_tools: bool) -> Json:
    """Backends refuse these fields without tools."""
    choice = optional(fields, "tool_choice", dict)
    if not choice:
        return {}
    kind = required(choice, "type", str, "tool_choice")
    if kind not in ("tool", *_CHOICES):
        raise invalid("tool_choice.type", 'must be "auto", "any", "tool" or "none".')
    if not has_tools:
        if kind in ("any", "tool"):
            raise invalid("tool_choice", "requires a call, but there is no tool that the backend can be offered.")
        return {}
    named = kind == "tool" and {"type": "function", "function": {"name": required(choice, "name", str, "tool_choice")}}
    parallel = False if choice.get("disable_parallel_tool_use") else None
    return {"tool_choice": named or _CHOICES[kind], "parallel_tool_calls": parallel}


def compaction_trigger(fields: Json) -> int | None:
    """The size at which the client wanted the provider to compact, which the gateway takes as the prompt's budget."""
    limits = []
    for path, edit in objects(optional(fields, "context_management", dict) or {}, "edits", "context_management"):
        trigger = optional(edit, "trigger", dict, path) or {}
        if trigger.get("type") == "input_tokens" and required(trigger, "value", int, f"{path}.trigger") > 0:
            limits.append(trigger["value"])
    return min(limits, default=None)


def is_billing(block: Json) -> bool:
    text = block.get("text")
    return isinstance(text, str) and text.startswith(BILLING) and "\n" not in text.rstrip()


def translate_system(raw: bytes, system: object, path: str, target: Target) -> ChatForm:
    """The billing block is left out, so that it spoils no prefix. A Messages backend gets it back on the way out."""
    blocks = [] if system is None else blocks_in({path: system}, path, "")
    kept = [(where, block) for where, block in blocks if not is_billing(block)]
    dropped = {"billing block"} if len(kept) < len(blocks) and target.api.name != "messages" else set()
    for where, block in kept:
        required(block, "text", str, where)
    content = chat_content(kept, target, dropped)
    return ChatForm(raw, target, (dump({"role": "system", "content": content}),) if content else (), tuple(dropped))


def translate_tools(raw: bytes, tools: object, path: str, target: Target) -> ChatForm:
    """The entry's messages are chat's tools. For a Messages backend they only have to give the names and the size."""
    functions, deferred, dropped, can_search = [], {}, set[str](), True
    for where, tool in objects({path: tools}, path):
        if (kind := optional(tool, "type", str, where)) in (None, "custom"):
            function = present(
                name=required(tool, "name", str, where),
                description=_description(tool, where),
                parameters=required(tool, "input_schema", dict, where),
                strict=optional(tool, "strict", bool, where) or None,
            )
            if target.api.name != "messages":
                dropped.update(pick(tool, "allowed_callers", "cache_control"))
        elif target.api.name == "messages":
            function = {"name": str(tool.get("name") or kind)}
        else:
            check_hosted(target, where, kind or "")
            dropped.add("hosted tool")
            can_search = can_search and not str(kind).startswith("tool_search")
            continue
        written = dump({"type": "function", "function": function})
        if tool.get("defer_loading"):
            deferred[function["name"]] = written
        else:
            functions.append(written)
    if deferred and target.api.name != "messages" and not (can_search and functions):  # nothing could ever load them
        return ChatForm(raw, target, (*functions, *deferred.values()), (*dropped, "defer_loading"))
    return ChatForm(raw, target, tuple(functions), tuple(dropped), deferred=tuple(deferred.items()))


def tools_in_prompt(tools: ChatForm, history: Sequence[ChatForm], fields: Json) -> list[bytes]:
    """The tools that are not deferred, and then the others in the order in which the history has loaded them."""
    if not tools.deferred:
        return list(tools.messages)
    deferred, chosen = dict(tools.deferred), (optional(fields, "tool_choice", dict) or {}).get("name")
    wanted = dict.fromkeys([*(name for entry in history for name in entry.uses), str(chosen)])
    return [*tools.messages, *(deferred[name] for name in wanted if name in deferred)]


def _description(tool: Json, path: str) -> str | None:
    description, examples = optional(tool, "description", str, path), optional(tool, "input_examples", list, path)
    return f"{description or ''}\n\nExample inputs: {dump(examples).decode()}".lstrip() if examples else description


# ----------------------------------------------------------------------------------------------------------------------
# A Messages request, as the body of a chat request.

_LARGE_FIELDS = ("messages", "system", "tools")
_ENTRY_BYTES = 400


@dataclass(frozen=True)
class MessagesTranslation:
    chat: Body
    fields: Json
    """The request's own top-level fields, other than the messages, the system prompt and the tools."""
    dropped: list[str]
    """The names of what the target cannot take. They are the API's words, never the client's."""


class MessagesParser:
    """Translates each distinct message, system prompt and list of tools once. Raises ApiError, naming the field."""

    def __init__(self, cache: Cache[bytes, ChatForm], max_messages: int) -> None:
        self._cache, self._max_messages = cache, max_messages

    def unseen_bytes(self, body: Body) -> int:
        return sum(map(len, self._cache.missing((*body.items, *body.fields.values()))))

    def translate(self, body: Body, target: Target, *, counting: bool = False) -> MessagesTranslation:
        """A request to count tokens has no `max_tokens`."""
        if not body.items:
            raise invalid("messages", "must be a list with at least one message.")
        fields = {name: _load(raw, name) for name, raw in body.fields.items() if name not in _LARGE_FIELDS}
        required(fields, "model", str)
        if not counting:
            required(fields, "max_tokens", int)
        # Unlike a message, these two may both be lists, so their names are part of their keys in the cache.
        system = self._field(body, "system", translate_system, target)
        tools = self._field(body, "tools", translate_tools, target)
        entries = self._entries(body, target)
        dropped = set().union(system.dropped, tools.dropped, *[entry.dropped for entry in entries if entry.dropped])
        messages = list(chain(system.messages, *[entry.messages for entry in entries]))
        if len(messages) > self._max_messages:
            cause = f"`messages` has {len(messages)} messages and tool results; the limit is {self._max_messages}."
            raise ApiError(400, "too_many_messages", cause)
        functions = tools_in_prompt(tools, entries, fields)
        chat = chat_options(fields, target, dropped, has_tools=bool(functions))
        if messages and messages[-1].startswith(b'{"role":"assistant"'):
            chat |= target.api.continue_fields
        written = {"messages": b"", **{name: dump(value) for name, value in chat.items()}}
        if functions:
            written["tools"] = b"[%s]" % b",".join(functions)
        return MessagesTranslation(Body.of(written, messages), fields, sorted(dropped))

    def _entries(self, body: Body, target: Target) -> list[ChatForm]:
        entries = [
            entry
            if entry and entry.target == target
            else self._entry(raw, raw, f"messages[{index}]", history.translate, target)
            for index, (raw, entry) in enumerate(zip(body.items, self._cache.get_all(body.items), strict=True))
        ]
        body.items[:] = [entry.raw for entry in entries]  # the same bytes, but not a copy for each request
        return entries

    def _field(self, body: Body, name: str, translate: "_Translate", target: Target) -> ChatForm:
        raw = body.fields.get(name, b"null")
        key = name.encode() + raw
        entry = self._cache.get(key)
        return entry if entry and entry.target == target else self._entry(key, raw, name, translate, target)

    def _entry(self, key: bytes, raw: bytes, path: str, translate: "_Translate", target: Target) -> ChatForm:
        entry = translate(key, _load(raw, path), path, target)
        return self._cache.put(key, entry, _ENTRY_BYTES + len(key))  # the chat parser counts its messages


_Translate = Callable[[bytes, Any, str, Target], ChatForm]


def _load(raw: bytes, path: str) -> Any:
    try:
        return load(raw)
    except ValueError as error:
        raise invalid(path, f"is invalid: {error}.") from None


def model_of(body: Body) -> object:
    return _load(body.fields.get("model", b"null"), "model")


def originals(body: Body, translation: MessagesTranslation) -> tuple[Fragments, NativeRequest]:
    """The request as it is stored, without the tokens of its MCP servers, and as a Messages backend is to have it."""
    servers = translation.fields.get("mcp_servers")
    if secrets := secrets_in(servers, ["authorization_token"]):
        body = Body.of(body.fields | {"mcp_servers": dump(servers)}, body.items)
    payload = Payload(body.raw, body.fragments())
    verbatim = None if translation.dropped else payload  # for such a backend, only what is pinfold's own is dropped
    return without_secrets(payload.fragments, secrets), NativeRequest(body.fields, verbatim, body.items, secrets)
