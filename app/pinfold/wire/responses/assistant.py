"""The output items of a Responses backend, from and to a chat message.

Chat has one text and a list of calls, but encrypted reasoning must go back directly before the item that followed it.
So the message keeps an outline: its items in order, with a message reduced to its length and a call to its id. Each
call keeps the rest of its item.
"""

from pinfold.core.json import Json, dump, load
from pinfold.wire.chat.message import calls_of, content_of
from pinfold.wire.fields import pick, present, required, without
from pinfold.wire.opaque import REMOVED, RESPONSES, native_fields, native_list, split_text
from pinfold.wire.responses.builtin import BUILTINS
from pinfold.wire.responses.tools import CALL_TYPES, chat_call

_CALL = "call"
_PAYLOADS = {"function_call": "arguments", "custom_tool_call": "input"}
_PAYLOADS |= {f"{name}_call": builtin.field for name, builtin in BUILTINS.items()}
_NEVER_HOSTED = ("function_call", "custom_tool_call")
_OF_MESSAGE = ("type", "role", "status", "content", "pinfold")
_OF_PART = ("type", "text", "refusal", "annotations", "logprobs")
_IDENTITY = ("type", "id", "call_id", "status")


def is_call(item: Json) -> bool:
    """Whether a client might run it. That includes kinds which are not known here, so that guards see those too."""
    kind = str(item.get("type"))
    is_named = bool(item.get("call_id")) and kind.endswith("_call")
    return (kind in CALL_TYPES or is_named) and item.get("execution") != "server"


def native_call(item: Json, path: str) -> Json:
    """A chat call that remembers its item."""
    if payload := _PAYLOADS.get(item["type"]):
        return chat_call(item, path) | {
            RESPONSES: {name: v for name, v in item.items() if name != payload and v is not None}
        }
    arguments = {name: value for name, value in item.items() if name not in _IDENTITY}
    function = {"name": item["type"].removesuffix("_call"), "arguments": dump(arguments).decode()}
    id = required(item, "call_id", str, path)
    return {"id": id, "type": "function", "function": function, RESPONSES: pick(item, *_IDENTITY)}


def call_item(call: Json) -> Json:
    """The inverse of `native_call`. Any other call is a function's."""
    (parsed,), kept = calls_of({"tool_calls": [call]}), native_fields(call, RESPONSES)
    item = {"type": "custom_tool_call" if call.get("custom") else "function_call", "name": parsed.name}
    item = (kept if isinstance(kept.get("type"), str) else item) | {"call_id": parsed.id}
    if item["type"] == "function_call" or call.get("custom"):
        return item | {_PAYLOADS.get(item["type"], "input"): parsed.arguments or "{}"}
    try:
        values = dict(load(parsed.arguments.encode()))
    except (ValueError, TypeError):
        values = {}
    if item["type"] == "custom_tool_call":
        return item | {"input": values.get("input", parsed.arguments)}
    if builtin := BUILTINS.get(item["type"].removesuffix("_call")):
        return item | {builtin.field: builtin.constants | values}
    return values | item


def message_entry(item: Json, text: str) -> Json:
    parts = [part for part in item["content"] if isinstance(part, dict)] if isinstance(item["content"], list) else []
    annotations = [note for part in parts for note in part.get("annotations") or []]
    rest = {name: value for part in parts for name, value in without(part, *_OF_PART).items()}
    entry = {"type": "message", **present(**without(item, *_OF_MESSAGE)), "length": len(text)}
    return entry | present(annotations=annotations or None, part=rest or None)


def call_entry(call: Json) -> Json:
    return {"type": _CALL, "call_id": call["id"]}


def is_placeholder(entry: Json) -> bool:
    return entry.get("type") in ("message", _CALL)


def message_item(entry: Json, text: str) -> Json:
    part = {"type": "output_text", "text": text, "annotations": entry.get("annotations") or [], "logprobs": []}
    rest, content = without(entry, "length", "annotations", "part"), [native_fields(entry, "part") | part]
    return rest | {"type": "message", "role": "assistant", "status": "completed", "content": content}


def items_of(message: Json) -> list[Json]:
    """The message's text and calls are what counts. Reasoning goes with the item after it, if that is gone."""
    outline = [entry for entry in native_list(message, RESPONSES) if entry != REMOVED]
    entries = [entry for entry in outline if entry.get("type") == "message"]
    text = content_of(message.get("content"))[0] or str(message.get("refusal") or "")
    pieces = split_text(text, entries)
    if pieces is None:  # edited, so it goes in the place of the last message
        pieces = [*[""] * (len(entries) - 1), text]
        entries = [{name: value for name, value in entry.items() if name != "annotations"} for entry in entries or [{}]]
    texts = [message_item(entry, piece) if piece else None for entry, piece in zip(entries, pieces, strict=True)]
    calls = [call_item(call) for call in message.get("tool_calls") or []]
    texts.reverse()
    calls.reverse()
    items: list[Json] = []
    reasoning: list[Json] = []
    for entry in outline:
        if entry.get("type") == "reasoning":
            reasoning.append(entry)
            continue
        item = None if entry.get("type") in _NEVER_HOSTED else entry  # a call counts only where guards see it
        if entry.get("type") == "message":
            item = texts.pop()
        elif entry.get("type") == _CALL:
            item = calls.pop() if calls and calls[-1]["call_id"] == entry.get("call_id") else None
        items += [*reasoning, item] if item else []
        reasoning = []
    return [*items, *filter(None, texts), *reasoning, *reversed(calls)]
