"""Input items as chat messages. The same items always give the same messages, so a resent history keeps its prefix."""

from pinfold.core.message import SYSTEM_ROLES
from pinfold.wire.message import Json, dump
from pinfold.wire.responses.content import chat_content, reasoning_text, text_content
from pinfold.wire.responses.fields import invalid, objects, optional, pick, required
from pinfold.wire.responses.tools import CALL_TYPES, Tools, chat_call

_RESULT_TYPES = {f"{kind}_output" for kind in CALL_TYPES - {"tool_search_call"}} | {"tool_search_output"}
_SETTING_TYPES = ("additional_tools", "configuration_update")
_GAP = "\n\n"


def item_type(item: Json, path: str) -> str:
    return optional(item, "type", str, path) or ("item_reference" if "id" in item and "role" not in item else "message")


class History:
    def __init__(self, messages: list[Json] | None = None, instructions: str | None = None) -> None:
        """Continues an earlier request's chat messages, without the `instructions` that it had."""
        self._rest = list(messages or [])
        self._system: list[str] = []
        self._reply: Json | None = None  # the assistant message that further items may still join
        self.hosted: list[tuple[str, str]] = []
        """The path and type of each item that has no chat form."""
        if self._rest and self._rest[0]["role"] == "system":
            system = self._rest.pop(0)["content"]
            self._system.append(system.removeprefix(instructions).removeprefix(_GAP) if instructions else system)

    def messages(self, instructions: str | None) -> list[Json]:
        """Strict chat templates take one leading system message, and know no developer role."""
        system = _GAP.join(filter(None, [instructions, *self._system]))
        return [{"role": "system", "content": system}, *self._rest] if system else self._rest

    def end_reply(self) -> None:
        self._reply = None

    def add(self, item: Json, path: str) -> None:
        kind = item_type(item, path)
        if kind == "message":
            self._add_message(item, path)
        elif kind == "reasoning":
            self._add_reasoning(reasoning_text(item, path))
        elif kind.startswith("tool_search") and item.get("execution") == "server":
            return  # the tools that it found are offered, which is all that it did
        elif kind in CALL_TYPES:
            self._assistant().setdefault("tool_calls", []).append(chat_call(item, path))
        elif kind in _RESULT_TYPES:
            self._add_result(item, path)
        elif kind.startswith("compaction"):
            problem = "belongs to OpenAI's own compaction. Send the whole history instead: pinfold folds it to fit."
            raise invalid(path, problem, "unsupported")
        elif kind not in _SETTING_TYPES:
            self.hosted.append((path, kind))

    def _assistant(self) -> Json:
        if self._reply is None:
            self._reply = {"role": "assistant", "content": ""}
            self._rest.append(self._reply)
        return self._reply

    def _add_reasoning(self, text: str) -> None:
        if text:
            reply = self._assistant()
            # Ollama reads only the first name, and llama.cpp only the second.
            reply["reasoning"] = reply["reasoning_content"] = reply.get("reasoning", "") + text

    def _add_message(self, item: Json, path: str) -> None:
        role = item.get("role")
        if role == "assistant":
            if self._reply and self._reply["content"] and "tool_calls" not in self._reply:
                self.end_reply()
            reply = self._assistant()
            reply.update(pick(item, "pinfold"), content=reply["content"] + text_content(item, path))
        elif role in SYSTEM_ROLES and not self._rest:
            self._system.append(text_content(item, path))
        elif role in ("user", *SYSTEM_ROLES):
            self.end_reply()
            self._rest.append({"role": role, "content": chat_content(item, "content", path), **pick(item, "pinfold")})
        else:
            raise invalid(f"{path}.role", 'must be "user", "assistant", "system" or "developer".')

    def _add_result(self, item: Json, path: str) -> None:
        self.end_reply()
        by_id = item["type"] == "local_shell_call_output" and "call_id" not in item
        call_id = required(item, "id" if by_id else "call_id", str, path)
        result = {"role": "tool", "tool_call_id": call_id, "content": _result(item, path), **pick(item, "pinfold")}
        self._rest.insert(self._place(call_id), result)

    def _place(self, call_id: str) -> int:
        """Responses lets messages stand between a call and its result. Chat does not, so the result moves up."""
        for index in reversed(range(len(self._rest))):
            message = self._rest[index]
            if message["role"] == "tool" or any(call["id"] == call_id for call in message.get("tool_calls", ())):
                return index + 1
            if message["role"] == "assistant":
                break
        return len(self._rest)


def _result(item: Json, path: str) -> str | list[Json]:
    if item["type"] == "tool_search_output":
        return dump({"tools_now_available": list(Tools(objects(item, "tools", path)).by_name)}).decode()
    if item["type"] == "shell_call_output":
        return _GAP.join(_shell_result(result, where) for where, result in objects(item, "output", path))
    if item["type"] == "apply_patch_call_output":
        return "\n".join(filter(None, [required(item, "status", str, path), optional(item, "output", str, path)]))
    return chat_content(item, "output", path)


def _shell_result(result: Json, path: str) -> str:
    """Lines stay lines, unlike in JSON, so that they can be folded and searched."""
    outcome = required(result, "outcome", dict, path)
    ending = "timed out" if outcome.get("type") == "timeout" else f"exit code {outcome.get('exit_code')}"
    return "\n".join(filter(None, [*(optional(result, name, str, path) for name in ("stdout", "stderr")), ending]))
