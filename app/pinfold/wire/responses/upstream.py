"""Responses as a backend's API: a chat prompt as a request, and the API's record. `encode` is the way in."""

from collections.abc import Iterable, Sequence

from pinfold.core.json import Json, dump, load
from pinfold.core.message import SYSTEM_ROLES
from pinfold.wire.api import Api
from pinfold.wire.body import CompactionRefused, Payload, assemble, invalid, optional, pick, present, required, without
from pinfold.wire.chat.message import content_of, is_text_part, reasoning_of
from pinfold.wire.opaque import ENVELOPE, MESSAGES, REMOVED, RESPONSES, call_extras, native_fields, native_list
from pinfold.wire.outgoing import (
    TOOLS_KEPT_LOADED,
    Change,
    Encoded,
    Outgoing,
    adapt_fields,
    compaction_off,
    fingerprint,
    lost_options,
    passed_options,
    thinking_removed,
    untranslated,
)
from pinfold.wire.responses.history import is_call, items_of, result_item, text_content
from pinfold.wire.responses.reply import ResponseEventReader, read_reply
from pinfold.wire.responses.stream import opens_item
from pinfold.wire.responses.tools import flat_name

# ----------------------------------------------------------------------------------------------------------------------
# Chat messages, as the `instructions` and `input` of a Responses request.

_UNTRANSLATABLE = "cannot be translated for a backend that speaks Responses."


def signatures(messages: Sequence[Json]) -> list[str]:
    """The `fingerprint` of each reasoning item in these chat messages, in order."""
    items = (item for message in messages for item in native_list(message, RESPONSES))
    return [_fingerprint(item) for item in items if item.get("type") == "reasoning"]


def _fingerprint(reasoning: Json) -> str:
    return fingerprint(reasoning.get("encrypted_content") or pick(reasoning, "id", "content"))


class InputWriter:
    def __init__(self, outgoing: Outgoing, raws: Sequence[bytes]) -> None:
        self.system: list[str] = []
        self.system_fields: Json = {}
        self.items: list[Json] = []
        self.reasoning_removed = 0
        self.dropped: set[str] = set()
        self._outgoing, self._ids, self._kinds = outgoing, set[str](), dict[str, str]()
        messages = [load(raw) for raw in raws]
        self._spent = outgoing.void_thinking(signatures(messages))
        for at, message in enumerate(messages):
            self._add(message, f"messages[{at}]")

    def _add(self, message: Json, path: str) -> None:
        role, fields = message["role"], native_fields(message, ENVELOPE) if self._outgoing.original else {}
        self.dropped.update(pick(message, "name", "reasoning_details", MESSAGES))
        if role == "assistant":
            self._add_reply(message, path)
        elif role == "tool":
            self._add_result(message, path)
        elif role in SYSTEM_ROLES and not self.items:
            self.system.append(content_of(message.get("content"))[0])
            self.system_fields |= fields
        elif role in ("user", *SYSTEM_ROLES):
            self.items.append(fields | {"role": role, "content": self._content(message, path)})
        else:
            raise invalid(f"{path}.role", _UNTRANSLATABLE, "unsupported")

    def _content(self, message: Json, path: str) -> str | list[Json]:
        content = message.get("content") or ""
        if isinstance(content, str):
            return content
        return [self._part(part, f"{path}.content[{index}]") for index, part in enumerate(content)]

    def _part(self, part: Json | str, path: str) -> Json:
        if isinstance(part, str):
            return {"type": "input_text", "text": part}
        self.dropped.update(pick(part, "cache_control"))
        kind, mark = part.get("type"), pick(part, "prompt_cache_breakpoint")
        inner = part.get(kind) if isinstance(kind, str) else None
        if is_text_part(part):
            own = without(part, "type", "text") if self._outgoing.original else mark
            return {"type": "input_text", "text": part["text"], **own}
        if kind == "image_url":
            about = inner if isinstance(inner, dict) else {"url": inner}
            return {
                "type": "input_image",
                "image_url": about.get("url"),
                "detail": about.get("detail") or "auto",
                **mark,
            }
        if kind == "file" and isinstance(inner, dict):
            return {"type": "input_file", **inner, **mark}
        if kind == "input_audio" or self._outgoing.original:
            return part
        raise invalid(path, _UNTRANSLATABLE, "unsupported")

    def _add_result(self, message: Json, path: str) -> None:
        id, output = str(message.get("tool_call_id") or ""), self._content(message, path)
        kept = native_fields(message, RESPONSES) if self._outgoing.original else {}
        if not kept:  # a chat client's result, or the gateway's refusal of a call of any kind
            kept = _refusal(self._kinds.get(id, "function_call"), id)
        if item := result_item(kept, output):
            self.items.append(item)
        else:
            self.items += [kept, {"role": "user", "content": output}]

    def _add_reply(self, message: Json, path: str) -> None:
        items, outline = items_of(message), native_list(message, RESPONSES)
        while items and items[-1].get("type") == "reasoning":
            items.pop()  # nothing follows it, which the provider refuses
        kept = []
        for item in items:
            if str(item.get("type")).startswith("compaction"):
                raise CompactionRefused(path)
            if item.get("type") == "reasoning":
                # A streamed reply repeats the reasoning of the hidden rounds before it, which has its place there.
                if _fingerprint(item) in self._spent:
                    continue
                self._spent.add(_fingerprint(item))
            elif is_call(item):
                self._kinds[item["call_id"]] = item["type"]
            kept.append(item)
        thoughts, left = (sum(item.get("type") == "reasoning" for item in each) for each in (outline, kept))
        self.reasoning_removed += thoughts - left
        self.items += [self._as_input(item, is_whole=thoughts == left and REMOVED not in outline) for item in kept]
        self.dropped.update(["reasoning"] if reasoning_of(message) and not thoughts else [])
        for call in message.get("tool_calls") or []:
            self.dropped.update(pick(call_extras(call), "extra_content", MESSAGES))

    def _as_input(self, item: Json, *, is_whole: bool) -> Json:
        """An item that keeps its id is refused without its reasoning, and so is an id that comes twice."""
        id = item.get("id")
        keeps_id = isinstance(id, str) and id not in self._ids and is_whole
        self._ids.update([id] if isinstance(id, str) else [])
        if keeps_id or not (item.get("type") == "message" or is_call(item)):
            return item
        if item["type"] == "message":
            # OpenAI lets the type be left out, but llama.cpp does not.
            (part,) = item["content"]
            is_plain = not without(part, "type", "text", "annotations", "logprobs")
            return without(item, "id", "status") | {"content": part["text"] if is_plain else [part]}
        return {name: value for name, value in item.items() if name != "id"}


def _refusal(kind: str, id: str) -> Json:
    """The fields of an empty result for a call of this kind."""
    if kind == "shell_call":
        return {"type": "shell_call_output", "call_id": id, "output": [{"outcome": {"type": "exit", "exit_code": 1}}]}
    if kind == "apply_patch_call":
        return {"type": "apply_patch_call_output", "call_id": id, "status": "failed"}
    if kind == "tool_search_call":
        return {"type": "tool_search_output", "call_id": id, "execution": "client", "tools": []}
    return {"type": f"{kind}_output", "id" if kind == "local_shell_call" else "call_id": id}


# ----------------------------------------------------------------------------------------------------------------------
# A chat prompt, as a Responses request.

_TRANSLATED = (
    *("max_tokens", "max_completion_tokens", "tool_choice", "response_format", "reasoning_effort", "verbosity"),
    *("logprobs", "stream_options"),
)
_SHARED = (
    *("temperature", "top_p", "parallel_tool_calls", "top_logprobs", "user", "safety_identifier", "metadata", "store"),
    *("service_tier", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_salt"),
)
_COUNTED = ("model", "input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "text")
_LEAST_OUTPUT = 16  # OpenAI refuses a lower limit
_PLAIN_INSTRUCTIONS = "Do as the user asks."


def encode(outgoing: Outgoing) -> Encoded:
    outgoing.check_translatable("Responses", translated=("logprobs", "top_logprobs"))
    original = outgoing.original
    if outgoing.options.get("stop") and not (original or outgoing.is_side_call):
        raise invalid(outgoing.client_api.stop_field if outgoing.client_api else "stop", _UNTRANSLATABLE, "unsupported")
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
    tools_entry = original.tools_entry if original else None
    if not (tools_entry and tools and load(tools)) and (body := outgoing.as_it_came(fields, changes, "input")):
        return Encoded(body, changes)
    if original and original.moved_up:
        return encode(outgoing.rewritten())
    history = InputWriter(outgoing, messages)
    changes += thinking_removed(history.reasoning_removed) + _keep_loaded(fields, history, outgoing)
    changes += untranslated(history.dropped | lost_options(outgoing, _TRANSLATED, _SHARED))
    instructions, rest = _instructions("\n\n".join(history.system), outgoing)
    if like_codex and not original:
        instructions = instructions or _PLAIN_INSTRUCTIONS
    items = _developer_messages(rest, history.system_fields, original.opening if original else ()) + history.items
    if tools_entry:  # a Lite request has no `tools`, so the gateway's own go there too
        items.insert(0, tools_entry | {"tools": load(fields.pop("tools", b"null")) or []})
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


def _keep_loaded(fields: dict[str, bytes], history: InputWriter, outgoing: Outgoing) -> list[Change]:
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


def _instructions(system: str, outgoing: Outgoing) -> tuple[str, str]:
    """Parts the system prompt into a Responses client's own `instructions`, which stay as they were, and the rest."""
    own = load(outgoing.original.fields.get("instructions", b"null")) or "" if outgoing.original else system
    return (own, system.removeprefix(own).removeprefix("\n\n")) if system.startswith(own) else (system, "")


def _developer_messages(text: str, fields: Json, opening: Sequence[Json]) -> list[Json]:
    """One message, unless the client's own have parts that hold more than text. Those stay as they were.

    What the gateway has added then joins the last of them, since strict chat templates would refuse one more.
    """
    own = [without(item, "id", "status", "pinfold") for item in opening if text_content(item, "input")]
    parts = (part for item in own if isinstance(item["content"], list) for part in item["content"])
    written = "\n\n".join(text_content(item, "input") for item in own)
    if not (any(without(part, "type", "text") for part in parts) and f"{text}\n".startswith(f"{written}\n")):
        return [fields | {"role": "developer", "content": text}] if text else []
    if added := text[len(written) + 1 :]:  # parts are read with a line break between them
        content = own[-1]["content"]
        content = [{"type": "input_text", "text": content}] if isinstance(content, str) else content
        own[-1]["content"] = [*content, {"type": "input_text", "text": added}]
    return own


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


RESPONSES_API = Api(
    "responses",
    "Responses",
    "/v1/responses",
    encode=encode,
    read_reply=read_reply,
    event_reader=ResponseEventReader,
    signatures=signatures,
    counting_path="/v1/responses/input_tokens",
    counted_fields=_COUNTED,
    may_stream_unasked=True,  # a side call to ChatGPT's backend has to stream
    shows_event=opens_item,
)
