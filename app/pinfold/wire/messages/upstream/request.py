"""A chat prompt, as a Messages request."""

from msgspec.structs import replace

from pinfold.core.json import Json, dump, load
from pinfold.wire.body import Payload, assemble
from pinfold.wire.fields import invalid, optional, present, required, without
from pinfold.wire.messages.options import is_billing
from pinfold.wire.messages.upstream.blocks import Block, text_block
from pinfold.wire.messages.upstream.breakpoints import add_breakpoints
from pinfold.wire.messages.upstream.history import History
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

BINDING_BETA = "thinking-binding-controls-2026-08-01"

_TRANSLATED = (
    *("max_tokens", "max_completion_tokens", "stop", "tool_choice", "parallel_tool_calls", "response_format"),
    *("reasoning_effort", "user", "safety_identifier", "stream_options"),
)
_SHARED = ("temperature", "top_p", "top_k", "cache_salt", "output_config")
_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_EFFORTS = {"none": "low", "minimal": "low"}
_LEAST_THINKING_BUDGET = 1024


def encode(outgoing: Outgoing) -> Encoded:
    outgoing.check_translatable("Messages")
    original, habits = outgoing.original, outgoing.habits
    fields = outgoing.fields(_options)
    if not original:
        fields.setdefault("max_tokens", dump(min(outgoing.output_room, habits.output_cap or outgoing.output_room)))
    fields.pop("tools", None)
    fields |= present(tools=outgoing.tools(_tool, lambda tool: str(tool.get("name") or tool.get("type"))))
    changes = adapt_fields(fields, outgoing, ["max_tokens"]) + _stop_compaction(fields, outgoing)
    changes += _adapt_thinking(fields, outgoing)
    betas = (BINDING_BETA,) if any(change.name == "thinking_unbound" for change in changes) else ()
    messages = outgoing.messages(changes)
    if body := outgoing.as_it_came(fields, changes, "messages") or _with_new_system(outgoing, fields, changes):
        return Encoded(body, changes, betas)
    history = History(outgoing, messages)
    system = list(map(Block.of, _system(history.system, outgoing)))
    changes += _mend_history(history, outgoing) + _keep_loaded(fields, history, outgoing)
    changes += add_breakpoints(fields, system, history, asked=original is not None)
    changes += thinking_removed(history.thinking_removed)
    changes += untranslated(history.dropped | lost_options(outgoing, _TRANSLATED, _SHARED))
    fields.pop("system", None)
    fields |= present(system=b"[%s]" % b",".join(block.raw for block in system) if system else None) | {"messages": b""}
    return Encoded(Payload.joined(assemble(fields, history.messages())), changes, betas)


def _mend_history(history: History, outgoing: Outgoing) -> list[Change]:
    changes = [Change("reordered", "the backend takes some text only in another place", {})] * history.reordered
    if not outgoing.original and history.trim_prefill():
        changes.append(Change("prefill_trimmed", "the backend continues no reply that ends in white space", {}))
    return changes


def _keep_loaded(fields: dict[str, bytes], history: History, outgoing: Outgoing) -> list[Change]:
    """The provider shows a deferred tool only where the prompt refers to it, and an edit can take that place away."""
    if not (outgoing.original and b'"defer_loading"' in fields.get("tools", b"")):
        return []
    tools, lost = load(fields["tools"]), outgoing.tool_names - history.loaded
    written = [
        without(tool, "defer_loading") if tool.get("defer_loading") and str(tool.get("name")) in lost else tool
        for tool in tools
    ]
    if written == tools:
        return []
    fields["tools"] = dump(written)
    return [TOOLS_KEPT_LOADED]


def _with_new_system(outgoing: Outgoing, fields: dict[str, bytes], changes: list[Change]) -> Payload | None:
    """The client's own messages, where the gateway has only added to the system prompt, as it does for most pins."""
    original, request, (first, *rest) = outgoing.original, outgoing.request, outgoing.prompt.items
    if not (original and original.verbatim and request and rest):
        return None
    if rest not in (request.items, request.items[1:]) or "system" in (_role(original.items[0]), _role(rest[0])):
        return None
    if _role(first) != "system":
        return None
    system = _system(History(replace(outgoing, tail=""), [first]).system, outgoing)
    unchanged = replace(outgoing, prompt=request)
    return unchanged.as_it_came(fields | {"system": dump(system)}, changes, "messages")


def _role(message: bytes) -> str:
    return str(load(message)["role"])


def _options(chat: Json) -> Json:
    effort, stop = optional(chat, "reasoning_effort", str), chat.get("stop")
    output = present(effort=effort and _EFFORTS.get(effort, effort), format=_format(chat))
    user = chat.get("safety_identifier") or chat.get("user")
    return passed_options(chat, _TRANSLATED, _SHARED) | present(
        max_tokens=chat.get("max_completion_tokens") or chat.get("max_tokens"),
        stop_sequences=[stop] if isinstance(stop, str) else stop or None,
        tool_choice=_tool_choice(chat),
        output_config=output or None,
        metadata={"user_id": user} if user else None,
    )


def _format(chat: Json) -> Json | None:
    form = optional(chat, "response_format", dict) or {}
    if form.get("type") in (None, "text"):
        return None
    if form["type"] != "json_schema":
        raise invalid("response_format", "needs a `json_schema` for a backend that speaks Messages.", "unsupported")
    described = required(form, "json_schema", dict, "response_format")
    return {"type": "json_schema", "schema": required(described, "schema", dict, "response_format.json_schema")}


def _tool_choice(chat: Json) -> Json | None:
    choice, single = chat.get("tool_choice"), chat.get("parallel_tool_calls") is False
    if choice is None and not single:
        return None
    if isinstance(choice, dict) and isinstance(choice.get("function"), dict):
        written = {"type": "tool", "name": required(choice["function"], "name", str, "tool_choice.function")}
    elif choice in (None, *_CHOICES):
        written = {"type": _CHOICES[choice or "auto"]}
    else:
        raise invalid("tool_choice", "cannot be translated for a backend that speaks Messages.", "unsupported")
    return written | ({"disable_parallel_tool_use": True} if single and choice != "none" else {})


def _tool(tool: Json, path: str) -> Json:
    function = tool.get("function")
    if not isinstance(function, dict):
        raise invalid(path, "must be a function for a backend that speaks Messages.", "unsupported")
    return present(
        name=required(function, "name", str, f"{path}.function"),
        description=function.get("description"),
        input_schema={"type": "object"} | (optional(function, "parameters", dict, f"{path}.function") or {}),
        strict=function.get("strict") or None,
        cache_control=tool.get("cache_control"),
    )


def _system(blocks: list[Json], outgoing: Outgoing) -> list[Json]:
    """A Messages client's own blocks stay as they were, with what the gateway added in a block after them."""
    own = load(outgoing.original.fields.get("system", b"null")) if outgoing.original else None
    if not own:
        return blocks
    own = [text_block(own)] if isinstance(own, str) else own
    written = "\n".join(block["text"] for block in own if not is_billing(block))
    whole = "\n".join(block.get("text", "") for block in blocks)
    if not whole.startswith(written):
        return [*filter(is_billing, own), *blocks]
    added = whole.removeprefix(written).lstrip("\n")
    return [*own, text_block(added)] if added.strip() else own


def _stop_compaction(fields: dict[str, bytes], outgoing: Outgoing) -> list[Change]:
    """Only the clearing of old thinking is left on. Every other edit clears or summarises text that may be pinned."""
    management = load(fields.get("context_management", b"null"))
    edits = management.get("edits") if isinstance(management, dict) else None
    if not outgoing.protects or not isinstance(edits, list):
        return []
    kept = [edit for edit in edits if isinstance(edit, dict) and str(edit.get("type")).startswith("clear_thinking")]
    if len(kept) == len(edits):
        return []
    if kept:
        fields["context_management"] = dump(management | {"edits": kept})
    else:
        del fields["context_management"]
    return compaction_off(["context_management"])


def _adapt_thinking(fields: dict[str, bytes], outgoing: Outgoing) -> list[Change]:
    asked, limit = load(fields.get("thinking", b"null")), load(fields.get("max_tokens", b"null"))
    thinking, changes = dict(asked) if isinstance(asked, dict) else {}, []
    budget = thinking.get("budget_tokens")
    was_lowered = outgoing.original and outgoing.original.fields.get("max_tokens") != fields.get("max_tokens")
    if was_lowered and isinstance(budget, int) and isinstance(limit, int) and budget >= limit:
        fits = limit > _LEAST_THINKING_BUDGET
        thinking = (
            thinking | {"budget_tokens": max(limit // 2, _LEAST_THINKING_BUDGET)} if fits else {"type": "disabled"}
        )
        changes.append(Change("thinking_capped", "its budget must be below the output limit", {"fields": ["thinking"]}))
    if thinking and outgoing.protects and not outgoing.habits.thinks:
        thinking = {"type": "disabled"}
        reason = "the provider wants thinking before the call that awaits its result, and that has none"
        changes.append(Change("thinking_off", reason, {"fields": ["thinking"]}))
    if outgoing.habits.drops_void_thinking and outgoing.protects and thinking.get("type") != "disabled":
        thinking = {"type": "adaptive", **thinking, "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        reason = "the provider is asked to drop the thinking that an edit has parted from its prefix"
        changes.append(Change("thinking_unbound", reason, {"fields": ["thinking"]}))
    if changes:
        fields["thinking"] = dump(thinking)
        if thinking.get("type") == "disabled" and "context_management" in fields:
            del fields["context_management"]  # all that is left of it is the clearing of thinking, now refused
            changes += compaction_off(["context_management"])
    return changes
