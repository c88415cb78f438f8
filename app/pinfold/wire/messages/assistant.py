"""An assistant's blocks, from and to a chat message.

Chat has one text and a list of calls, but signed thinking must go back in its place among them. So the message keeps
an outline: its blocks in order, with a text block reduced to its length and a `tool_use` to its id.
"""

from pinfold.core.json import Json, dump, load
from pinfold.wire.chat.message import calls_of, content_of
from pinfold.wire.opaque import MESSAGES, REMOVED, native_fields, native_list, split_text

THINKING = ("thinking", "redacted_thinking")
OWN_SIGNATURE = "pinfold"
"""On a thinking block whose text came from a backend that signs nothing."""

_CALL_FIELDS = ("type", "id", "name", "input")


def outline_entry(block: Json) -> Json:
    if block["type"] == "text":
        return {name: value for name, value in block.items() if name != "text"} | {"length": len(block["text"])}
    return {"type": "tool_use", "id": block["id"]} if block["type"] == "tool_use" else block


def needs_outline(outline: list[Json]) -> bool:
    """False for plain text followed by calls, which chat's own fields describe in full."""
    rest = outline[1:] if outline and outline[0].keys() == {"type", "length"} else outline
    return any(entry["type"] != "tool_use" for entry in rest)


def chat_call(block: Json, arguments: str, *, native: bool) -> Json:
    call = {"id": block["id"], "type": "function", "function": {"name": block["name"], "arguments": arguments}}
    extras = {name: value for name, value in block.items() if name not in _CALL_FIELDS and value is not None}
    return call | {MESSAGES: extras} if native and extras else call


def arguments_of(block: Json) -> str:
    return dump(block["input"]).decode()


def tool_use(call: Json) -> Json:
    """Arguments that are not a JSON object are kept as text, for whoever reads the call to refuse in their own way."""
    (parsed,) = calls_of({"tool_calls": [call]})
    try:
        value = load(parsed.arguments.strip().encode() or b"{}")
    except ValueError:
        value = None
    arguments = value if isinstance(value, dict) else {"invalid_json": parsed.arguments}
    return {
        **native_fields(call, MESSAGES),
        "type": "tool_use",
        "id": parsed.id,
        "name": parsed.name,
        "input": arguments,
    }


def blocks_of(message: Json) -> list[Json]:
    """The message's text and calls are what counts. The outline only places them, and can add neither."""
    outline = [entry for entry in native_list(message, MESSAGES) if entry != REMOVED]
    text = content_of(message.get("content"))[0] or str(message.get("refusal") or "")
    texts = _text_blocks(text, [entry for entry in outline if entry.get("type") == "text"])
    calls = [tool_use(call) for call in message.get("tool_calls") or []]
    texts.reverse()
    calls.reverse()
    blocks = []
    for entry in outline:
        if entry.get("type") == "text":
            blocks += [texts.pop()] if texts else []
        elif entry.get("type") != "tool_use":
            blocks.append(entry)
        elif calls and calls[-1]["id"] == entry.get("id"):
            blocks.append(calls.pop())
    blocks += [*reversed(texts), *reversed(calls)]
    return [block for block in blocks if block.get("type") != "text" or block["text"]]


def _text_blocks(text: str, entries: list[Json]) -> list[Json]:
    """Text that has been edited no longer matches its outline, and becomes one block."""
    pieces = split_text(text, entries)
    if pieces is None:
        return [{"type": "text", "text": text}]
    rests = ({name: value for name, value in entry.items() if name != "length"} for entry in entries)
    return [rest | {"text": piece} for rest, piece in zip(rests, pieces, strict=True)]
