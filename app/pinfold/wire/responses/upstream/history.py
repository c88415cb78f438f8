"""Chat messages, as the `instructions` and `input` of a Responses request."""

from collections.abc import Sequence

from pinfold.core.json import Json, load
from pinfold.core.message import SYSTEM_ROLES
from pinfold.wire.chat.message import content_of, is_text_part, reasoning_of
from pinfold.wire.fields import CompactionRefused, invalid, pick, without
from pinfold.wire.opaque import ENVELOPE, MESSAGES, REMOVED, RESPONSES, call_extras, native_fields, native_list
from pinfold.wire.outgoing import Outgoing, fingerprint
from pinfold.wire.responses.assistant import is_call, items_of
from pinfold.wire.responses.results import result_item

_UNTRANSLATABLE = "cannot be translated for a backend that speaks Responses."


def signatures(messages: Sequence[Json]) -> list[str]:
    """The `fingerprint` of each reasoning item in these chat messages, in order."""
    items = (item for message in messages for item in native_list(message, RESPONSES))
    return [_fingerprint(item) for item in items if item.get("type") == "reasoning"]


def _fingerprint(reasoning: Json) -> str:
    return fingerprint(reasoning.get("encrypted_content") or pick(reasoning, "id", "content"))


class History:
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
