"""The verifier: reads the bytes that are about to be sent, and says what protected text they lack.

It shares no code with the renderer or the request parser, so that one mistake cannot hide itself.
"""

import json
from collections.abc import Sequence
from typing import Any

from pinfold.core.pin import Pin

_SYSTEM = ("system", "developer")


def verify(sent: bytes, received: bytes, pins: Sequence[Pin]) -> list[str]:
    """The faults found, in words that hold no text from the conversation. Send only if there are none."""
    if sent == received and not pins:
        return []
    try:
        prompt = json.loads(sent)
        messages = [(message["role"], _text(message)) for message in prompt["messages"]]
    except (ValueError, LookupError, TypeError, AttributeError):
        return ["the prompt is not a chat request"]
    faults = _missing_pins(messages, pins)
    return faults if sent == received else faults + _missing_implicit(prompt, messages, json.loads(received))


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if not isinstance(content, str):
        texts = [part if isinstance(part, str) else part.get("text") for part in content]
        content = "\n".join(text for text in texts if isinstance(text, str))
    return content if content.isascii() else content.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _missing_implicit(prompt: Any, messages: list[tuple[str, str]], request: Any) -> list[str]:
    faults = []
    tools = request.get("tools") or []
    if (prompt.get("tools") or [])[: len(tools)] != tools:
        faults.append("the client's tools are changed")
    wanted = [(message["role"], _text(message)) for message in request["messages"] if message["role"] in _SYSTEM]
    found = [message for message in messages if message[0] in _SYSTEM]
    leads = messages and messages[0][0] in _SYSTEM
    if request["messages"][0]["role"] in _SYSTEM:
        if not (leads and _extends(found[0], wanted[0])):
            faults.append("the system message is changed, or is not first")
        wanted = wanted[1:]
    if leads:  # if the client has none there, it was added to hold the registry's pins
        found = found[1:]
    if not _holds_in_order(found, wanted):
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


def _missing_pins(messages: list[tuple[str, str]], pins: Sequence[Pin]) -> list[str]:
    first = messages[0][1] if messages and messages[0][0] in _SYSTEM else ""
    last = next((text for role, text in reversed(messages) if role != "assistant"), "")
    typed = "\0".join(text for role, text in messages if role == "user")
    faults, reached = [], 0
    for pin in pins:
        if pin.source == "registry":
            present = pin.text in (last if pin.placement == "tail" else first)
        elif pin.role == "user":
            at = typed.find(pin.text, reached)  # in order, so that a correction follows the rule that it corrects
            present, reached = at >= 0, max(at, reached)
        else:
            present = any(role == pin.role and pin.text in text for role, text in messages)
        if not present:
            faults.append(f"pin {pin.id} is missing or out of place")
    return faults
