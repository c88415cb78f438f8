"""The verifier: reads the bytes that are about to be sent, and says what protected text they lack."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pinfold.core.pin import Pin

# ----------------------------------------------------------------------------------------------------------------------
# What a model would read of a request's bytes, in each API. For the verifier and the audit.
#
# This shares no code with the encoders or the request parsers, so that one mistake cannot hide itself.

SYSTEM_ROLES = ("system", "developer")
_BILLING = "x-anthropic-billing-header:"


@dataclass
class Reading:
    messages: list[tuple[str, str]] = field(default_factory=list)
    """Each one's role and text. A tool's result has the role `tool`, wherever its API puts it."""
    calls: list[tuple[str, Any]] = field(default_factory=list)
    """The name and the arguments of each call to a function."""
    tools: list[Any] = field(default_factory=list)
    """As they are written."""

    @property
    def tool_names(self) -> set[str]:
        named = (tool.get("function") or tool.get("custom") or tool for tool in self.tools)
        return {str(tool.get("name") or tool.get("type")) for tool in named}


def read(api: str, raw: bytes) -> Reading:
    """Raises ValueError for bytes that are not a request in this API."""
    try:
        body = json.loads(raw)
        reading = Reading(tools=list(body.get("tools") or []))
        _READERS[api].read(body, reading)
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"not a {api} request") from error
    return reading


def _text(content: Any, gap: str = "\n") -> str:
    if not isinstance(content, str):
        texts = [part if isinstance(part, str) else part.get("text") for part in content or []]
        content = gap.join(text for text in texts if isinstance(text, str))
    text: str = content
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _chat(body: Any, reading: Reading) -> None:
    for message in body["messages"]:
        reading.messages.append((message["role"], _text(message.get("content"))))
        functions = (call.get("function") for call in message.get("tool_calls") or [])
        reading.calls += [(function.get("name"), function.get("arguments")) for function in functions if function]


def _messages(body: Any, reading: Reading) -> None:
    system = body.get("system") or []
    if not isinstance(system, str):
        system = [block for block in system if "\n" in block["text"].rstrip() or not block["text"].startswith(_BILLING)]
    opening = [("system", _text(system))] if system else []
    reading.messages += opening
    for message in body["messages"]:
        role, content = message["role"], message.get("content") or []
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for block in blocks:
            if block["type"] == "tool_result":
                reading.messages.append(("tool", _text(block.get("content"))))
            elif block["type"] == "tool_use":
                reading.calls.append((block["name"], block["input"]))
            elif block["type"] == "compaction":  # the provider ignores every message before it
                reading.messages = list(opening)
        if said := [block for block in blocks if block["type"] == "text"]:
            reading.messages.append((role, _text(said, "" if role == "assistant" else "\n")))


def _responses(body: Any, reading: Reading) -> None:
    given = body.get("input") or []
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    found = [("system", body["instructions"])] if body.get("instructions") else []
    for item in items:
        kind = item.get("type") or "message"
        if kind == "message":
            found.append((item["role"], _text(item["content"])))
        elif kind == "function_call":
            reading.calls.append((item["name"], item["arguments"]))
        elif kind.endswith("_call_output"):
            found.append(("tool", "\n".join(_result_texts(item))))
        elif kind == "additional_tools":
            reading.tools += item.get("tools") or []
        elif kind.startswith("compaction"):
            found = found[:1] if body.get("instructions") else []
    leading = next((at for at, (role, _) in enumerate(found) if role not in SYSTEM_ROLES), len(found))
    opening = [("system", _text([text for _, text in found[:leading]], "\n\n"))] if leading else []
    reading.messages += [*opening, *found[leading:]]


def _result_texts(item: Any) -> Iterator[str]:
    if item["type"] == "shell_call_output":
        yield from (_text(run[name]) for run in item["output"] for name in ("stdout", "stderr") if run.get(name))
    elif not isinstance(item.get("output"), dict):  # a screenshot has no text
        yield _text(item.get("output"))


class PromptReader(NamedTuple):
    """What the verifier and the audit know of one API. They take none of it from the API's record in `wire`."""

    read: Callable[[Any, Reading], None]
    history_field: str = "messages"
    is_stored_form: bool = False
    renames_tools: bool = False
    """Whether chat form has other names for some of its clients' tools, such as namespaced and built-in ones."""


_READERS = {
    "chat": PromptReader(_chat, is_stored_form=True),
    "messages": PromptReader(_messages),
    "responses": PromptReader(_responses, "input", renames_tools=True),
}


def reader_of(api: str | None) -> PromptReader:
    """A damaged log may name any API. That counts as a translation, which `read` then refuses."""
    return _READERS.get(api or "") or PromptReader(_chat)


# ----------------------------------------------------------------------------------------------------------------------
# The verifier: reads the bytes that are about to be sent, and says what protected text they lack.
#
# It shares no code with the renderer, the encoders or the request parser, so that one mistake cannot hide itself.

# What stands around a later system message that goes in the user role. Old logs hold these, so they cannot change.
_SYSTEM_AS_USER = "[pinfold: a system message from the application, not from the user]\n"
_SYSTEM_AS_USER_END = "\n[pinfold: end of the system message]"


def verify(sent: bytes, received: bytes, pins: Sequence[Pin], deferred: Collection[int] = ()) -> list[str]:
    """The faults of a chat body, in words that hold no text from the conversation. Send only if there are none.

    `deferred` are the places, in the client's list, of the tools that may be left out.
    """
    if sent == received and not pins:
        return []
    try:
        prompt = read("chat", sent)
    except ValueError:
        return ["the prompt is not a chat request"]
    faults = _missing_pins(prompt.messages, pins)
    return faults if sent == received else faults + _missing_implicit(prompt, read("chat", received), deferred)


def verify_translation(
    api: str,
    sent: bytes,
    chat: bytes,
    received: bytes,
    pins: Sequence[Pin],
    deferred: Collection[int] = (),
    *,
    same_api: bool,
) -> list[str]:
    """The faults of a Messages or Responses body. `same_api` says that the client spoke it.

    `chat` is what it was written from, of which only the first message, the system messages and the tools are needed.
    """
    try:
        translated, prompt = read(api, sent), read("chat", chat)
    except ValueError:
        return [f"the prompt is not a {api} request"]
    faults = _missing_pins(translated.messages, pins)
    if chat != received:
        faults += _missing_implicit(prompt, read("chat", received), deferred)
    has_each_tool = (same_api and reader_of(api).renames_tools) or prompt.tool_names <= translated.tool_names
    if not has_each_tool or (prompt.tools and not translated.tools):
        faults.append("the client's tools are changed")
    system = [text for role, text in translated.messages if role in SYSTEM_ROLES]
    shown, at = _without_spacing("".join([*system, *_moved_to_user(translated)])), 0
    for wanted in (_without_spacing(text) for role, text in prompt.messages if role in SYSTEM_ROLES):
        if (at := shown.find(wanted, at)) < 0:
            return [*faults, "a system message is missing or changed"]
    return faults


def _without_spacing(text: str) -> str:
    """APIs differ in how they join the parts of a message."""
    return text.replace("\n", "").replace(" ", "")


def _moved_to_user(prompt: Reading) -> list[str]:
    """The text of each later system message that stands in the user role."""
    users = (text for role, text in prompt.messages if role == "user")
    return [moved.partition(_SYSTEM_AS_USER_END)[0] for text in users for moved in text.split(_SYSTEM_AS_USER)[1:]]


def _missing_implicit(prompt: Reading, request: Reading, deferred: Collection[int]) -> list[str]:
    faults, left_out = [], set(deferred)
    tools = [tool for place, tool in enumerate(request.tools) if place not in left_out]
    if prompt.tools[: len(tools)] != tools:
        faults.append("the client's tools are changed")
    wanted = [message for message in request.messages if message[0] in SYSTEM_ROLES]
    found = [message for message in prompt.messages if message[0] in SYSTEM_ROLES]
    leads = prompt.messages and prompt.messages[0][0] in SYSTEM_ROLES
    if request.messages[0][0] in SYSTEM_ROLES:
        if not (leads and _extends(found[0], wanted[0])):
            faults.append("the system message is changed, or is not first")
        wanted = wanted[1:]
    if leads:  # if the client has none there, it was added to hold the registry's pins
        found = found[1:]
    if not (_holds_in_order(found, wanted) or _holds_the_rest_as_user(found, wanted, _moved_to_user(prompt))):
        faults.append("a system message is missing, added or changed")
    return faults


def _extends(found: tuple[str, str], wanted: tuple[str, str]) -> bool:
    return found[0] == wanted[0] and found[1].startswith(wanted[1])


def _holds_in_order(found: list[tuple[str, str]], wanted: list[tuple[str, str]]) -> bool:
    """Whether these are the client's system messages. Of several that are identical, only the newest must stay."""
    waiting, seen = list(found), set()
    for message in reversed(wanted):
        if message in seen:
            if waiting[-1:] == [message]:
                waiting.pop()
        elif not (waiting and _extends(waiting.pop(), message)):
            return False
        seen.add(message)
    return not waiting


def _holds_the_rest_as_user(found: list[tuple[str, str]], wanted: list[tuple[str, str]], moved: list[str]) -> bool:
    """For a backend that takes system messages only at the start, where the later ones go in the user role."""
    leading, later = wanted[: len(found)], wanted[len(found) :]
    moved_in_order = _holds_in_order([("", text) for text in moved], [("", text) for _, text in later])
    return moved_in_order and _holds_in_order(found, leading)


def _missing_pins(messages: list[tuple[str, str]], pins: Sequence[Pin]) -> list[str]:
    first = messages[0][1] if messages and messages[0][0] in SYSTEM_ROLES else ""
    last = next((text for role, text in reversed(messages) if role != "assistant"), "")
    typed = "\0".join(text for role, text in messages if role == "user")
    faults, reached = [], 0
    for pin in pins:
        if pin.source == "registry":
            present = pin.text in {"system": first, "tail": last, "project": typed}[pin.placement]
        elif pin.role == "user" and not pin.file:
            at = typed.find(pin.text, reached)  # in order, so that a correction follows the rule that it corrects
            present, reached = at >= 0, max(at, reached)
        else:
            present = any(role == pin.role and pin.text in text for role, text in messages)
        if not present:
            faults.append(f"pin {pin.id} is missing or out of place")
    return faults
