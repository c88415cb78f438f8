"""The blocks of a user's message or of a tool's result, as chat's parts."""

from collections.abc import Iterator
from html import escape

from pinfold.core.json import Json
from pinfold.core.user_text import enclosed
from pinfold.wire.fields import invalid, objects, optional, pick, required, without
from pinfold.wire.opaque import MESSAGES
from pinfold.wire.target import Target


def blocks_in(source: Json, name: str, path: str) -> list[tuple[str, Json]]:
    """A field's blocks, each after its path. A string stands for one text block."""
    value, where = source.get(name), f"{path}.{name}".lstrip(".")
    if isinstance(value, str):
        return [(where, {"type": "text", "text": value})]
    if not isinstance(value, list):
        raise invalid(where, "must be a string or a list of blocks.")
    return list(objects(source, name, path))


def chat_content(blocks: list[tuple[str, Json]], target: Target, dropped: set[str]) -> str | list[Json]:
    """Adds to `dropped` the names of the fields that the target cannot take."""
    if target.api == "messages":
        parts = [_native_part(block, path) for path, block in blocks]
        return parts[0]["text"] if len(parts) == 1 and parts[0].keys() == {"type", "text"} else parts
    parts = []
    for path, block in blocks:
        parts.append(_part(block, path) | (pick(block, "cache_control") if target.keeps_breakpoints else {}))
        lost = ("citations", "transformations", *(() if target.keeps_breakpoints else ("cache_control",)))
        dropped.update(pick(block, *lost))
    # A string wherever it can be, since some chat templates refuse a list of parts.
    is_plain = all(part.keys() == {"type", "text"} for part in parts)
    return "\n".join(part["text"] for part in parts) if is_plain else parts


def referenced_tools(value: object) -> Iterator[str]:
    """The names of the deferred tools that these blocks load, at any depth."""
    if isinstance(value, dict) and value.get("type") == "tool_reference":
        yield str(value.get("tool_name") or value.get("name"))
    elif isinstance(value, dict | list):
        for inner in without(value, "input").values() if isinstance(value, dict) else value:
            yield from referenced_tools(inner)


def _native_part(block: Json, path: str) -> Json:
    """A block goes on as it is. One that holds text also shows it, so that it can be counted, shrunk and searched."""
    if required(block, "type", str, path) == "text":
        required(block, "text", str, path)
    elif (text := _as_text(block, path)) is not None:
        return {"type": "text", "text": text, **pick(block, "cache_control"), MESSAGES: block}
    elif isinstance(block.get("text"), str):  # a rule in it would be pinned, though the model might never read it
        raise invalid(f"{path}.type", "must be `text`, since the block holds a `text`.")
    return block


def _part(block: Json, path: str) -> Json:
    kind = required(block, "type", str, path)
    if kind == "text":
        return {"type": "text", "text": required(block, "text", str, path)}
    if (text := _as_text(block, path)) is not None:
        return {"type": "text", "text": text}
    if kind not in ("image", "document"):
        raise invalid(path, f"has the type {kind[:100]!r}, which only a Messages backend can take.", "unsupported")
    source, where = required(block, "source", dict, path), f"{path}.source"
    if source.get("type") == "base64":
        url = f"data:{required(source, 'media_type', str, where)};base64,{required(source, 'data', str, where)}"
    elif source.get("type") == "url" and kind == "image":
        url = required(source, "url", str, where)
    else:
        raise invalid(where, "must hold its data, since pinfold neither keeps nor fetches files.", "unsupported")
    if kind == "image":
        return {"type": "image_url", "image_url": {"url": url}}
    name = optional(block, "title", str, path) or "document.pdf"
    return {"type": "file", "file": {"filename": name, "file_data": url}}


def _as_text(block: Json, path: str) -> str | None:
    """A tool's reference, a plain-text document or a search result. Tags show that nobody typed the last two."""
    if block["type"] == "tool_reference":
        return f"This tool is available: {required(block, 'tool_name', str, path)}"
    if block["type"] == "search_result":
        tag, inner = "search_result", blocks_in(block, "content", path)
    elif block["type"] == "document" and (source := required(block, "source", dict, path)).get("type") == "text":
        tag, inner = "document", blocks_in(source, "data", f"{path}.source")
    elif block["type"] == "document" and source.get("type") == "content":
        tag, inner = "document", blocks_in(source, "content", f"{path}.source")
    else:
        return None
    if any(part.get("type") != "text" for _, part in inner):
        return None
    about = {name: value for name, value in pick(block, "title", "source", "context").items() if isinstance(value, str)}
    heading = "".join(f"<{name}>{escape(value, quote=False)}</{name}>\n" for name, value in about.items())
    text = "\n".join(required(part, "text", str, where) for where, part in inner)
    return f"<{tag}>\n{heading}{enclosed(text)}\n</{tag}>"
