"""Tells which coding agent sent a request, and what for."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from pinfold.api.proxy.runs import RUN_HEADER
from pinfold.core import harness
from pinfold.core.registry import MAX_NAME_CHARACTERS
from pinfold.gateway.request import Purpose, Sender
from pinfold.wire.chat.request import ChatRequest

# Our name for each agent, and how its User-Agent starts. aider sends that of a library.
_CLIENTS = {
    "claude-code": ("claude-cli/",),
    "codex": ("codex_", "codex-"),
    "opencode": ("opencode/",),
    "pi": ("pi/",),
    "qwen-code": ("qwencode/",),
    "aider": ("aider/",),
}
_SUBAGENT_HEADERS = ("x-claude-code-agent-id", "x-codex-parent-thread-id", "x-parent-session-id")
_SUMMARY_HEADERS = {
    "x-claude-code-request-class": "compaction",
    "x-codex-turn-metadata": '"request_kind":"compaction"',
}
_ASIDE_HEADERS = {
    "x-claude-code-request-class": "auxiliary",
    "x-codex-turn-metadata": '"thread_source":"thread_title"',
}
_FOLD_AT_CHARACTERS = 1000
_READ_CHARACTERS = 50_000  # an agent's own wordings stand within this much of a message's start or end


def sender_of(headers: Mapping[str, str], chat: ChatRequest) -> Sender:
    """Header names are in lower case."""
    run = headers.get(RUN_HEADER, "").strip() or None
    launched, agent = (run or "").rpartition("-")[0], headers.get("user-agent", "").lower()
    named = (name for name, starts in _CLIENTS.items() if agent.startswith(starts))
    client = launched if launched in _CLIENTS else next(named, None)
    folds = _fold_at(headers, chat.model), _fold_at(headers, chat.model, "%")
    return Sender(client, _purpose(headers, chat, client), run, *folds)


def _fold_at(headers: Mapping[str, str], model: str, unit: str = "") -> int | None:
    """The first size in this unit that the header lists for a model, as in `gpt-*=200000, 100000, 80%`."""
    for entry in headers.get("x-pinfold-fold-at", "")[:_FOLD_AT_CHARACTERS].split(","):
        glob, _, size = entry.strip().rpartition("=")
        found = re.fullmatch(rf"([1-9][0-9]{{0,8}}){unit}", size)
        if found and fnmatchcase(model[:MAX_NAME_CHARACTERS].lower(), glob or "*"):
            return int(found[1])
    return None


def _purpose(headers: Mapping[str, str], chat: ChatRequest, client: str | None) -> Purpose | None:
    """A sub-agent's request for a summary belongs to that sub-agent's thread."""
    system = chat.system[0].text[:_READ_CHARACTERS] if chat.system else ""
    if (stated := headers.get("x-pinfold-purpose", "").strip()) == "subagent":
        return "subagent"
    if any(map(headers.get, _SUBAGENT_HEADERS)) or (client == "qwen-code" and harness.SUBAGENT_NOTE in system):
        return "subagent"
    last = chat.history[-1].text[-_READ_CHARACTERS:] if chat.history and chat.history[-1].role == "user" else ""
    asks = system.startswith(harness.SUMMARISERS) or harness.passages(last, harness.SUMMARY_REQUESTS)
    if asks or stated == "summary" or _any_says(headers, _SUMMARY_HEADERS):
        return "summary"
    return "aside" if _any_says(headers, _ASIDE_HEADERS) else None


def _any_says(headers: Mapping[str, str], marks: Mapping[str, str]) -> bool:
    return any(mark in headers.get(name, "") for name, mark in marks.items())
