"""One entry of `messages`, as chat messages. An entry always gives the same ones, so it is translated only once."""

import re

from msgspec import Struct

from pinfold.core.json import Json, dump
from pinfold.core.pin import KINDS
from pinfold.wire.fields import CompactionRefused, invalid, optional, pick, present, required, without
from pinfold.wire.messages import assistant
from pinfold.wire.messages.content import blocks_in, chat_content, referenced_tools
from pinfold.wire.opaque import ENVELOPE, MESSAGES, Parcel
from pinfold.wire.target import Target

_SAYS_ERROR = re.compile(r"\W{0,3}(?:tool_use_)?error", re.I)
_MESSAGE_FIELDS = ("role", "content", "pinfold")
_RESULT_FIELDS = ("type", "tool_use_id", "content", "pinfold")


class Entry(Struct, frozen=True, gc=False):
    raw: bytes
    target: Target
    messages: tuple[bytes, ...]
    dropped: tuple[str, ...]
    """The names of the fields and blocks that the target cannot take."""
    uses: tuple[str, ...] = ()
    """The names of the tools that a message loads or calls."""
    deferred: tuple[tuple[str, bytes], ...] = ()
    """Of a list of tools: the name and chat form of each that stays out of the prompt until it is loaded."""


def translate(raw: bytes, message: object, path: str, target: Target) -> Entry:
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
    return Entry(raw, target, tuple(map(dump, messages)), tuple(translator.dropped), (*loaded, *called))


class _Translator:
    def __init__(self, target: Target) -> None:
        self.target, self.native = target, target.api == "messages"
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
                calls.append(assistant.chat_call(block, assistant.arguments_of(block), native=self.native))
            elif kind == "thinking":
                thoughts.append(required(block, "thinking", str, where))
            elif kind == "compaction":
                raise CompactionRefused(where)
            is_own = block.get("signature") == assistant.OWN_SIGNATURE or parcel.add_packed(str(block.get("data")))
            if not self.native:
                self._note_losses(block, where, is_own)
            elif is_own:
                self.dropped.add("thinking")  # another backend wrote it, and this one would refuse its signature
            else:
                outline.append(assistant.outline_entry(block))
        thought = "".join(thoughts) or None
        # Ollama reads only the first name for reasoning, and llama.cpp only the second.
        rest = present(reasoning=None if self.native else thought, reasoning_content=thought, tool_calls=calls or None)
        kept = {MESSAGES: outline} if assistant.needs_outline(outline) else {}
        return [parcel.restore({"role": "assistant", "content": "".join(texts), **rest, **kept})]

    def _note_losses(self, block: Json, path: str, is_own: bool) -> None:
        kind = block["type"]
        self.dropped.update(pick(block, "cache_control", "citations"))
        if kind in assistant.THINKING:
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
