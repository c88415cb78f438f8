"""Chat messages, as the `system` and `messages` of a Messages request."""

import re
from collections import Counter
from collections.abc import Sequence

from pinfold.core.json import Json, load
from pinfold.core.message import SYSTEM_ROLES
from pinfold.wire.chat.message import is_text_part, reasoning_of
from pinfold.wire.fields import CompactionRefused, invalid, pick, present
from pinfold.wire.messages.assistant import THINKING, blocks_of
from pinfold.wire.opaque import MESSAGES, RESPONSES, call_extras, native_fields, native_list
from pinfold.wire.outgoing import Outgoing, fingerprint

_DATA_URL = re.compile(r"data:([^;,]{1,200})(?:;[^;,]{1,200}){0,4};base64,")
_NOT_IN_ID = re.compile(r"[^A-Za-z0-9_-]")
_GATEWAYS_TEXT = "\n\n[pinfold: "


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def signatures(messages: Sequence[Json]) -> list[str]:
    """The `fingerprint` of each signed thinking block in these chat messages, in order."""
    blocks = (block for message in messages for block in native_list(message, MESSAGES))
    return [fingerprint(block.get("signature") or block.get("data")) for block in blocks if _is_signed(block)]


def _is_signed(block: Json) -> bool:
    return block.get("type") in THINKING and bool(block.get("signature") or block.get("data"))


class History:
    def __init__(self, outgoing: Outgoing, raws: Sequence[bytes]) -> None:
        self.system: list[Json] = []
        self.messages: list[Json] = []
        self.task_end: Json | None = None
        """The last block of the opening message's own text. Folds change only what comes after it."""
        self.tail: Json | None = None
        self.thinking_removed = 0
        self.dropped: set[str] = set()
        self._outgoing, self._uses, self._ids = outgoing, Counter[str](), dict[str, list[str]]()
        messages = [load(raw) for raw in raws]
        self._spent = outgoing.void_thinking(signatures(messages))
        tail_at = max((at for at, message in enumerate(messages) if message["role"] != "assistant"), default=-1)
        for at, message in enumerate(messages):
            self._add(message, f"messages[{at}]", has_tail=at == tail_at)

    def _add(self, message: Json, path: str, *, has_tail: bool) -> None:
        role = message["role"]
        self.dropped.update(pick(message, "name", "reasoning_details", RESPONSES))
        if role == "assistant":
            if blocks := self._assistant(message, path):
                self.messages.append({"role": "assistant", "content": blocks})
            return
        blocks = self._blocks(message.get("content"), path)
        tail = self._take_tail(blocks) if has_tail else []
        if role == "tool":
            self._add_to_user([self._result(message, blocks), *tail])
        elif role == "user":
            self._add_to_user(self._mark_task(blocks) + tail)
        elif role not in SYSTEM_ROLES:
            raise invalid(f"{path}.role", "cannot be translated for a backend that speaks Messages.", "unsupported")
        elif not self.messages:
            self.system += blocks + tail
        elif blocks or message.get(MESSAGES):
            self.messages.append({**native_fields(message, MESSAGES), "role": "system", "content": blocks + tail})

    def _add_to_user(self, blocks: list[Json]) -> None:
        if self.messages and self.messages[-1]["role"] == "user":
            self.messages[-1]["content"] += blocks
        elif blocks:
            self.messages.append({"role": "user", "content": blocks})

    def _take_tail(self, blocks: list[Json]) -> list[Json]:
        """Cuts the moving pins off into a block of their own, so that a breakpoint can stand before them."""
        text = blocks[-1].get("text") if blocks else None
        if not isinstance(text, str) or (rest := self._outgoing.without_tail(text)) == text:
            return []
        last = blocks.pop()
        if rest.strip():
            blocks.append(last | {"text": rest})
        elif blocks:
            blocks[-1] |= pick(last, "cache_control")
        self.tail = text_block(self._outgoing.tail)
        return [self.tail]

    def _mark_task(self, blocks: list[Json]) -> list[Json]:
        """Parts the opening message from the fold that has joined it."""
        if self.messages or not blocks:
            return blocks
        own, gap, added = str(blocks[-1].get("text", "")).partition(_GATEWAYS_TEXT)
        if gap and own.strip():
            self.task_end = text_block(own)
            return [*blocks[:-1], self.task_end, blocks[-1] | {"text": gap.lstrip() + added}]
        own_blocks = [block for block in blocks if not str(block.get("text")).startswith(_GATEWAYS_TEXT.lstrip())]
        self.task_end = own_blocks[-1] if own_blocks else None
        return blocks

    def _blocks(self, content: str | list[Json | str] | None, path: str) -> list[Json]:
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
            return whole | pick(part, "cache_control")
        if is_text_part(part):
            return text_block(part["text"]) | pick(part, "cache_control", "citations")
        kind = part.get("type")
        if kind in ("image_url", "file"):
            return self._media(part, path) | pick(part, "cache_control")
        if kind == "compaction" or not self._outgoing.original:
            raise invalid(path, "cannot be translated for a backend that speaks Messages.", "unsupported")
        return part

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

    def _result(self, message: Json, blocks: list[Json]) -> Json:
        id = str(message.get("tool_call_id") or "")
        waiting = self._ids.get(id)
        result = {
            **native_fields(message, MESSAGES),
            "type": "tool_result",
            "tool_use_id": waiting.pop(0) if waiting else id,
        }
        if blocks and "cache_control" in blocks[-1]:
            result["cache_control"] = blocks[-1].pop("cache_control")
        is_plain = len(blocks) <= 1 and all(block.keys() == {"type", "text"} for block in blocks)
        return result | {"content": "".join(block["text"] for block in blocks) if is_plain else blocks}

    def _assistant(self, message: Json, path: str) -> list[Json]:
        blocks, self._ids = [], {}
        for block in blocks_of(message):
            if block.get("type") == "compaction":  # the provider would ignore everything before it
                raise CompactionRefused(path)
            if _is_signed(block):
                # A streamed reply repeats the thinking of the hidden rounds before it, which has its place there.
                if (mark := fingerprint(block.get("signature") or block.get("data"))) in self._spent:
                    self.thinking_removed += 1
                    continue
                self._spent.add(mark)
            if block.get("type") != "text" or block["text"].strip():
                blocks.append(block | {"id": self._call_id(block["id"])} if block.get("type") == "tool_use" else block)
        if reasoning_of(message) and not any(entry.get("type") in THINKING for entry in native_list(message, MESSAGES)):
            self.dropped.add("reasoning")
        for call in message.get("tool_calls") or []:
            self.dropped.update(pick(call_extras(call), "extra_content", RESPONSES))
        content = message.get("content")
        if blocks and isinstance(content, list) and content and isinstance(content[-1], dict):
            blocks[-1] = blocks[-1] | pick(content[-1], "cache_control")
        return blocks

    def _call_id(self, id: str) -> str:
        """Ids must be unique in a request, and of few kinds of character. Other backends' are often neither."""
        plain = _NOT_IN_ID.sub("_", id) or "call"
        self._uses[plain] += 1
        unique = plain if self._uses[plain] == 1 else f"{plain}--{self._uses[plain]}"
        self._ids.setdefault(id, []).append(unique)
        return unique
