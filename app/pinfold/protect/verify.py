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
    if request["messages"][0]["role"] not in _SYSTEM:
        found = found[1:] if leads and len(found) > len(wanted) else found  # added to hold the registry's pins
    elif not leads:
        faults.append("the system message is not first")
    if len(found) != len(wanted):
        faults.append("a system message is missing or added")
    elif any(a[0] != b[0] or not a[1].startswith(b[1]) for a, b in zip(found, wanted, strict=True)):
        faults.append("a system message is changed")
    return faults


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
