"""The content of input items, as a chat message holds it."""

import base64
from contextlib import suppress

from pinfold.core.json import Json
from pinfold.wire.fields import invalid, objects, optional, pick, present, required, without

_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_PACKED = "pinfold:"


def chat_content(item: Json, name: str, path: str, *, native: bool = False) -> str | list[Json]:
    """A string wherever it can be, since some chat templates refuse a list of parts.

    `native` is for a Responses backend, which can have the parts and the cache breakpoints that chat has no form for.
    """
    value = item.get(name)
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise invalid(f"{path}.{name}", "must be a string or a list of parts.")
    parts = [(_native_part if native else _part)(part, where) for where, part in objects(item, name, path)]
    is_plain = all(part.keys() == {"type", "text"} for part in parts)
    return "\n".join(part["text"] for part in parts) if is_plain else parts


def text_content(item: Json, path: str) -> str:
    content = chat_content(item, "content", path)
    if not isinstance(content, str):
        raise invalid(f"{path}.content", f"must be text only, since the role is {item['role']}.")
    return content


def _native_part(part: Json, path: str) -> Json:
    is_text = required(part, "type", str, path) in _TEXT_FIELDS
    return _part(part, path) | present(**without(part, "type", "text", "refusal")) if is_text else part


def _part(part: Json, path: str) -> Json:
    kind = required(part, "type", str, path)
    if kind in _TEXT_FIELDS:
        return {"type": "text", "text": required(part, _TEXT_FIELDS[kind], str, path)}
    if part.get("file_id") or part.get("file_url"):
        raise invalid(path, "names a file, and pinfold neither keeps nor fetches files. Send its data.", "unsupported")
    if kind == "input_image":
        detail = pick(part, "detail") if part.get("detail") != "auto" else {}
        return {"type": "image_url", "image_url": {"url": required(part, "image_url", str, path), **detail}}
    if kind == "input_file":
        return {"type": "file", "file": {**pick(part, "filename"), "file_data": required(part, "file_data", str, path)}}
    if kind == "input_audio":
        return {"type": kind, kind: required(part, kind, dict, path)}
    raise invalid(path, f"has the type {kind[:100]!r}, which Chat Completions cannot carry.", "unsupported")


def pack_reasoning(text: str) -> str:
    """For `encrypted_content`, the one field that every stateless client sends back. It is not secret."""
    return _PACKED + base64.b64encode(text.encode(errors="surrogatepass")).decode()


def is_packed_reasoning(item: Json) -> bool:
    return str(item.get("encrypted_content")).startswith(_PACKED)


def reasoning_text(item: Json, path: str) -> str:
    """The fullest form that the client kept. Another provider's `encrypted_content` cannot be read."""
    content, summary = (
        [required(part, "text", str, where) for where, part in objects(item, name, path)]
        for name in ("content", "summary")
    )
    packed = optional(item, "encrypted_content", str, path) or ""
    if not content and packed.startswith(_PACKED):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_PACKED)).decode(errors="surrogatepass")
    return "".join(content) or "\n\n".join(summary)
