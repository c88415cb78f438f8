"""What a model would read of a request's bytes, in each API. For the verifier and the audit.

This shares no code with the encoders or the request parsers, so that one mistake cannot hide itself.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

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
        _READERS[api](body, reading)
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


_READERS: dict[str, Callable[[Any, Reading], None]] = {"chat": _chat, "messages": _messages, "responses": _responses}
