"""One chat message, as Messages blocks. A message always gives the same ones, so they can be cached."""

import re
from typing import NamedTuple

from pinfold.core.json import Json, dump, load
from pinfold.core.markers import MARKER_START
from pinfold.core.message import SYSTEM_ROLES
from pinfold.wire.chat.message import is_text_part, reasoning_of
from pinfold.wire.fields import CompactionRefused, invalid, pick, present, without
from pinfold.wire.messages.assistant import THINKING, blocks_of
from pinfold.wire.messages.content import referenced_tools
from pinfold.wire.opaque import ENVELOPE, MESSAGES, RESPONSES, call_extras, native_fields, native_list
from pinfold.wire.outgoing import fingerprint

_DATA_URL = re.compile(r"data:([^;,]{1,200})(?:;[^;,]{1,200}){0,4};base64,")
_NOT_IN_ID = re.compile(r"[^A-Za-z0-9_-]")
_SOLITARY = ("tool_reference", "search_result")  # a result that has such blocks may have no others
_UNTRANSLATABLE = "cannot be translated for a backend that speaks Messages."


class Block(NamedTuple):
    """Requests share these, so a change makes a new one."""

    value: Json
    raw: bytes

    @classmethod
    def of(cls, value: Json) -> "Block":
        return cls(value, dump(value))

    def changed(self, **fields: object) -> "Block":
        return Block.of(self.value | fields)


class Written(NamedTuple):
    role: str
    """The chat message's own."""
    blocks: list[Block]
    """Of a tool's message: its result, and then any of the gateway's text that the result cannot hold."""
    is_native: bool
    """Whether it was written for a Messages client, whose unknown blocks pass as they are."""
    fields: Json
    """The message's other fields."""
    signatures: dict[int, str]
    """The `fingerprint` of each signed thinking block, by its place."""
    call_ids: dict[int, tuple[str, str]]
    """The id of each call, by its place: as chat has it, and in the characters that Messages allows."""
    dropped: set[str]
    """The names of the fields that Messages has no place for."""
    tail: str
    """The moving pins, if they were cut off its end."""
    loads: tuple[str, ...]
    """The deferred tools that it refers to."""


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def signature_of(block: Json) -> str | None:
    """The `fingerprint` of a signed thinking block."""
    signature = block.get("type") in THINKING and (block.get("signature") or block.get("data"))
    return fingerprint(signature) if signature else None


def write(raw: bytes, path: str, *, is_native: bool, tail: str = "") -> Written:
    """`tail` is cut off the message's end, so that a breakpoint can stand before it."""
    message, writer = load(raw), _Writer(is_native)
    role = message["role"]
    writer.dropped.update(pick(message, "name", "reasoning_details", RESPONSES))
    if role == "assistant":
        values = writer.assistant(message, path)
    elif role in ("user", "tool", *SYSTEM_ROLES):
        values = writer.content(message.get("content"), path)
        tail = tail if _cut_off(values, tail) else ""
        values = _result(message, values) if role == "tool" else values
    else:
        raise invalid(f"{path}.role", _UNTRANSLATABLE, "unsupported")
    own = list(enumerate(values)) if role == "assistant" else []
    signatures = {at: signature for at, value in own if (signature := signature_of(value))}
    ids = {at: value["id"] for at, value in own if value.get("type") == "tool_use"}
    call_ids = {at: (id, _NOT_IN_ID.sub("_", id) or "call") for at, id in ids.items()}
    fields = native_fields(message, MESSAGES if role in SYSTEM_ROLES else ENVELOPE if is_native else "")
    loads = tuple(referenced_tools(values)) if b'"tool_reference"' in raw else ()
    blocks = list(map(Block.of, values))
    return Written(role, blocks, is_native, fields, signatures, call_ids, writer.dropped, tail, loads)


def _cut_off(blocks: list[Json], tail: str) -> bool:
    """Removes `tail` from the end of these blocks, if they end in it."""
    text = blocks[-1].get("text") if blocks else None
    if not (tail and isinstance(text, str) and text.endswith(tail)):
        return False
    last, rest = blocks.pop(), text.removesuffix(tail).removesuffix("\n\n")
    if rest.strip():
        blocks.append(last | {"text": rest})
    elif blocks:
        blocks[-1] |= pick(last, "cache_control")
    return True


def _result(message: Json, blocks: list[Json]) -> list[Json]:
    beside = []
    if any(block.get("type") in _SOLITARY for block in blocks):
        beside = [block for block in blocks if str(block.get("text")).startswith(MARKER_START)]
        blocks = [block for block in blocks if block not in beside]
    id = str(message.get("tool_call_id") or "")
    result = {**native_fields(message, MESSAGES), "type": "tool_result", "tool_use_id": id}
    if blocks and "cache_control" in blocks[-1]:
        result["cache_control"] = blocks[-1].pop("cache_control")
    is_plain = len(blocks) <= 1 and all(block.keys() == {"type", "text"} for block in blocks)
    return [result | {"content": "".join(block["text"] for block in blocks) if is_plain else blocks}, *beside]


class _Writer:
    def __init__(self, is_native: bool) -> None:
        self._is_native = is_native
        self.dropped: set[str] = set()

    def content(self, content: str | list[Json | str] | None, path: str) -> list[Json]:
        parts = [content or ""] if not isinstance(content, list) else content
        blocks = [self._block(part, f"{path}.content[{index}]") for index, part in enumerate(parts)]
        texts = [block for block in blocks if block.get("type") == "text"]
        if all(block["text"].strip() for block in texts):
            return blocks
        # A blank block is refused, but its line is part of the message, which may be pinned.
        whole = text_block("\n".join(block["text"] for block in texts))
        for block in texts:
            whole |= pick(block, "cache_control")
        return [block for block in blocks if block.get("type") != "text"] + ([whole] if whole["text"].strip() else [])

    def _block(self, part: Json | str, path: str) -> Json:
        if isinstance(part, str):
            return text_block(part)
        if whole := native_fields(part, MESSAGES):
            return self._document(whole, path) | pick(part, "cache_control")
        if is_text_part(part):
            own = without(part, "type", "text") if self._is_native else pick(part, "cache_control", "citations")
            return text_block(part["text"]) | own
        kind = part.get("type")
        if kind in ("image_url", "file"):
            return self._media(part, path) | pick(part, "cache_control")
        if kind == "compaction":
            raise CompactionRefused(path)
        if not self._is_native or kind == "text":
            raise invalid(path, _UNTRANSLATABLE, "unsupported")
        return part

    def _document(self, block: Json, path: str) -> Json:
        """A block that chat form shows as text. Any other kind would reach the model without being counted or read."""
        if not self._is_native or block.get("type") not in ("document", *_SOLITARY):
            raise invalid(f"{path}.{MESSAGES}", "is pinfold's own field, which a client cannot set.")
        return block

    def _media(self, part: Json, path: str) -> Json:
        is_image, inner = part["type"] == "image_url", part.get(part["type"])
        about = inner if isinstance(inner, dict) else {"url": inner}
        self.dropped.update(pick(about, "detail"))
        url = about.get("url" if is_image else "file_data")
        if isinstance(url, str) and (data := _DATA_URL.match(url)):
            source = {"type": "base64", "media_type": data[1], "data": url[data.end() :]}
        elif isinstance(url, str) and is_image:
            source = {"type": "url", "url": url}
        else:
            raise invalid(path, "must hold its data as a `data:` URL for a Messages backend.", "unsupported")
        return present(type="image" if is_image else "document", source=source, title=about.get("filename"))

    def assistant(self, message: Json, path: str) -> list[Json]:
        blocks = [block for block in blocks_of(message) if block.get("type") != "text" or block["text"].strip()]
        if any(block.get("type") == "compaction" for block in blocks):  # the provider would ignore all before it
            raise CompactionRefused(path)
        if reasoning_of(message) and not any(entry.get("type") in THINKING for entry in native_list(message, MESSAGES)):
            self.dropped.add("reasoning")
        for call in message.get("tool_calls") or []:
            self.dropped.update(pick(call_extras(call), "extra_content", RESPONSES))
        content = message.get("content")
        if blocks and isinstance(content, list) and content and isinstance(content[-1], dict):
            blocks[-1] = blocks[-1] | pick(content[-1], "cache_control")
        return blocks
