"""The history of a Messages request, as chat messages."""

import re
from collections.abc import Iterator
from html import escape

from msgspec import Struct

from pinfold.core.json import Json, dump, load
from pinfold.core.pin import KINDS
from pinfold.core.user_text import enclosed
from pinfold.wire.api import Target
from pinfold.wire.body import CompactionRefused, invalid, objects, optional, pick, present, required, without
from pinfold.wire.chat.message import calls_of, content_of
from pinfold.wire.opaque import ENVELOPE, MESSAGES, REMOVED, Parcel, native_fields, native_list, split_text

# ----------------------------------------------------------------------------------------------------------------------
# The blocks of a user's message or of a tool's result, as chat's parts.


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
    if target.api.name == "messages":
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


# ----------------------------------------------------------------------------------------------------------------------
# An assistant's blocks, from and to a chat message.
#
# Chat has one text and a list of calls, but signed thinking must go back in its place among them. So the message keeps
# an outline: its blocks in order, with a text block reduced to its length and a `tool_use` to its id.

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


# ----------------------------------------------------------------------------------------------------------------------
# One entry of `messages`, as chat messages. An entry always gives the same ones, so it is translated only once.

_SAYS_ERROR = re.compile(r"\W{0,3}(?:tool_use_)?error", re.I)
_MESSAGE_FIELDS = ("role", "content", "pinfold")
_RESULT_FIELDS = ("type", "tool_use_id", "content", "pinfold")


class ChatForm(Struct, frozen=True, gc=False):
    """The translation of one message, of the system prompt or of the list of tools."""

    raw: bytes
    target: Target
    messages: tuple[bytes, ...]
    dropped: tuple[str, ...]
    """The names of the fields and blocks that the target cannot take."""
    uses: tuple[str, ...] = ()
    """The names of the tools that a message loads or calls."""
    deferred: tuple[tuple[str, bytes], ...] = ()
    """Of a list of tools: the name and chat form of each that stays out of the prompt until it is loaded."""


def translate(raw: bytes, message: object, path: str, target: Target) -> ChatForm:
    if not isinstance(message, dict):
        raise invalid(path, "must be an object.")
    translator = _Translator(target)
    match message.get("role"):
        case "user":
            messages = translator.user(message, path)
        case "assistant":
            messages = translator.assistant(message, path)
        case "system":
            messages = translator.system(message, path)
        case _:
            raise invalid(f"{path}.role", 'must be "user", "assistant" or "system".')
    if translator.native and message["role"] != "system" and (rest := without(message, *_MESSAGE_FIELDS)):
        messages[0][ENVELOPE] = rest
    if messages and "pinfold" in message:
        mark = translator.pin_mark(message, path)  # it is for what was said, or else for every result
        messages = [
            each | mark | pick(each, "pinfold") if each["role"] == messages[-1]["role"] else each for each in messages
        ]
    for marked in messages:
        if "pinfold" in marked and isinstance(marked["content"], list):  # its documents go as the text that is pinned
            marked["content"] = [{k: v for k, v in part.items() if k != MESSAGES} for part in marked["content"]]
    called = [call["function"]["name"] for each in messages for call in each.get("tool_calls") or []]
    loaded = referenced_tools(message["content"]) if b'"tool_reference"' in raw and "content" in message else ()
    return ChatForm(raw, target, tuple(map(dump, messages)), tuple(translator.dropped), (*loaded, *called))


class _Translator:
    def __init__(self, target: Target) -> None:
        self.target, self.native = target, target.api.name == "messages"
        self.dropped: set[str] = set()

    def pin_mark(self, source: Json, path: str) -> Json:
        mark = optional(source, "pinfold", dict, path)
        if mark is not None and mark.get("pin") not in KINDS:
            raise invalid(f"{path}.pinfold", f'must be {{"pin": KIND}}, where KIND is one of {", ".join(KINDS)}.')
        if "pinfold" in source and self.native:
            self.dropped.add("pinfold")
        return present(pinfold=mark)

    def user(self, message: Json, path: str) -> list[Json]:
        """Tool results become messages of their own, so that no tool's words are ever taken for a user's."""
        results, said = [], []
        for where, block in blocks_in(message, "content", path):
            if block.get("type") == "tool_result":
                results.append(self._result(block, where))
            elif block.get("type") == "compaction":
                raise CompactionRefused(where)
            else:
                said.append((where, block))
        if results and not said:
            return results
        return [*results, {"role": "user", "content": chat_content(said, self.target, self.dropped)}]

    def _result(self, block: Json, path: str) -> Json:
        blocks = [] if block.get("content") is None else blocks_in(block, "content", path)
        if blocks and "cache_control" in block:  # so that a chat message's breakpoints are always on its parts
            blocks[-1] = blocks[-1][0], blocks[-1][1] | pick(block, "cache_control")
        content = chat_content(blocks, self.target, self.dropped) or ""
        result = {"role": "tool", "tool_call_id": required(block, "tool_use_id", str, path), "content": content}
        if self.native:
            moved = ("cache_control",) if blocks else ()
            extras = {name: value for name, value in block.items() if name not in (*_RESULT_FIELDS, *moved)}
            result |= present(**{MESSAGES: extras or None})
        elif block.get("is_error"):
            result["content"] = _as_error(content)
        return result | self.pin_mark(block, path)

    def system(self, message: Json, path: str) -> list[Json]:
        blocks = [] if message.get("content") is None else blocks_in(message, "content", path)
        content = chat_content(blocks, self.target, self.dropped)
        if self.native:
            extras = without(message, *_MESSAGE_FIELDS)
            return [{"role": "system", "content": content, **present(**{MESSAGES: extras or None})}]
        self.dropped.update(pick(message, "clear_at", "output_config"))
        return [{"role": "system", "content": content}] if content else []

    def assistant(self, message: Json, path: str) -> list[Json]:
        texts, thoughts, calls, outline, parcel = [], [], [], [], Parcel()
        for where, block in blocks_in(message, "content", path):
            kind = required(block, "type", str, where)
            if kind == "text":
                texts.append(required(block, "text", str, where))
            elif kind == "tool_use":
                for name, expected in (("id", str), ("name", str), ("input", dict)):
                    required(block, name, expected, where)
                calls.append(chat_call(block, arguments_of(block), native=self.native))
            elif kind == "thinking":
                thoughts.append(required(block, "thinking", str, where))
            elif kind == "compaction":
                raise CompactionRefused(where)
            is_own = block.get("signature") == OWN_SIGNATURE or parcel.add_packed(str(block.get("data")))
            if not self.native:
                self._note_losses(block, where, is_own)
            elif is_own:
                self.dropped.add("thinking")  # another backend wrote it, and this one would refuse its signature
            else:
                outline.append(outline_entry(block))
        thought = "".join(thoughts) or None
        # Ollama reads only the first name for reasoning, and llama.cpp only the second.
        rest = present(reasoning=None if self.native else thought, reasoning_content=thought, tool_calls=calls or None)
        kept = {MESSAGES: outline} if needs_outline(outline) else {}
        return [parcel.restore({"role": "assistant", "content": "".join(texts), **rest, **kept})]

    def _note_losses(self, block: Json, path: str, is_own: bool) -> None:
        kind = block["type"]
        self.dropped.update(pick(block, "cache_control", "citations"))
        if kind in THINKING:
            self.dropped.update(() if is_own else ("signature",))
        elif kind not in ("text", "tool_use"):
            check_hosted(self.target, path, kind)
            self.dropped.add("hosted tool")


def check_hosted(target: Target, path: str, kind: str) -> None:
    """Refuses a tool that only Anthropic defines or runs, or one of its blocks, unless those are to be left out."""
    if not target.drops_hosted_tools:
        problem = f"has the type {kind[:100]!r}, which only a Messages backend can take. Remove it, or set pinfold's "
        raise invalid(path, problem + '`hosted_tools` to "drop" to have such tools left out.', "hosted_tool")


def _as_error(content: str | list[Json]) -> str | list[Json]:
    """Chat has no `is_error`, so the text says it."""
    if isinstance(content, str):
        return content if _SAYS_ERROR.match(content) else f"Error:\n{content}"
    return content if _SAYS_ERROR.match(content[0].get("text", "")) else [{"type": "text", "text": "Error:"}, *content]
