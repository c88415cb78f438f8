"""Who a request is from: its conversation, its user, its run, and the coding agent that sent it."""

import re
from base64 import urlsafe_b64decode
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from pinfold.core import user_text
from pinfold.core.message import clean
from pinfold.core.pin import MAX_NAME_CHARACTERS
from pinfold.gateway.request import ClientHints, Purpose
from pinfold.wire.chat.request import ChatRequest

# ----------------------------------------------------------------------------------------------------------------------
# The conversation and the end user that a request names. They are hints within a tenant, never authorisation.

# Narrowest first.
# `prompt_cache_key` is absent on purpose: applications share one key between strangers' conversations.
_CONVERSATION_HEADERS = (
    "x-parent-session-id",  # a sub-agent of opencode's, which is logged with the session that started it
    "thread-id",  # Codex
    "thread_id",
    "x-openwebui-chat-id",
    "x-task-id",  # Cline
    "x-session-id",  # opencode, and vLLM's own
    "session-id",  # Codex
    "session_id",  # older Codex, and pi
    "x-session-affinity",  # opencode and pi
    "x-claude-code-session-id",  # its sub-agents send the same
)
_USER_HEADERS = ("x-pinfold-user", "x-openwebui-user-id")


def _names(values: Iterable[Any]) -> list[str]:
    return [clean(value.strip()) for value in values if isinstance(value, str) and value.strip()]


def conversation_id(headers: Mapping[str, str], body: Mapping[str, Any]) -> str | None:
    """Header names are in lower case, and `body` holds the request's top-level fields."""
    # However deep a sub-agent of Codex's is, its session has the id of the thread that the user began.
    parent = headers.get("x-codex-parent-thread-id")
    first = [headers.get("x-pinfold-conversation"), parent and headers.get("session-id"), parent]
    return next(iter(_names([*first, *map(headers.get, _CONVERSATION_HEADERS), body.get("session_id")])), None)


def user_id(headers: Mapping[str, str], body: Mapping[str, Any]) -> str | None:
    return next(iter(_names([*map(headers.get, _USER_HEADERS), body.get("safety_identifier"), body.get("user")])), None)


def messages_user_id(body: Mapping[str, Any]) -> str | None:
    """A Messages request's `metadata.user_id`. Claude Code's names a session, which is no user."""
    metadata = body.get("metadata")
    names = _names([metadata.get("user_id")] if isinstance(metadata, dict) else [])
    return next((name for name in names if not name.startswith("{") and "_session_" not in name), None)


# ----------------------------------------------------------------------------------------------------------------------
# Tells which `pinfold run` a request belongs to, and that run's project.
#
# Any client can be given a base URL, but not every one a header, so both may also lead the path: `/runs/ID/v1/...`, or
# `/runs/ID/projects/NAME/v1/...` with the name in URL-safe base64.

RUN_HEADER = "x-pinfold-run"
PROJECT_HEADER = "x-pinfold-project"

_ENTERED = "pinfold.in_run"
_BASE64 = r"(?:[\w-]{4})*(?:[\w-]{2,3})?"
_PREFIX = re.compile(rf"/runs/([\w-]{{1,64}})(?:/projects/({_BASE64}))?(?=/v1/|/healthz$)", re.ASCII)


class RunInPath:
    """Moves a run's id and project from the path to their headers."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if prefix := _PREFIX.match(scope.get("path", "")):
            project = urlsafe_b64decode(f"{prefix[2] or ''}==").decode(errors="replace")
            scope = enter_run(scope, prefix[1], project, prefix[0])
        await self.app(scope, receive, send)


def enter_run(scope: Scope, run: str, project: str, prefix: str) -> Scope:
    """The request as part of a run, without `prefix` at the start of its path.

    A request enters one run only. Nothing that the agent adds to its headers or its path can name another project.
    """
    named = {RUN_HEADER: run, PROJECT_HEADER: project}
    added = {} if scope.get(_ENTERED) else {name.encode(): value.encode() for name, value in named.items() if value}
    return {
        **scope,
        _ENTERED: True,
        "path": scope["path"].removeprefix(prefix),
        "raw_path": scope["raw_path"].removeprefix(prefix.encode()),
        "headers": [*(header for header in scope["headers"] if header[0] not in added), *added.items()],
    }


# ----------------------------------------------------------------------------------------------------------------------
# Tells which coding agent sent a request, and what for.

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


def sender_of(headers: Mapping[str, str], chat: ChatRequest) -> ClientHints:
    """Header names are in lower case."""
    run = headers.get(RUN_HEADER, "").strip() or None
    launched, agent = (run or "").rpartition("-")[0], headers.get("user-agent", "").lower()
    named = (name for name, starts in _CLIENTS.items() if agent.startswith(starts))
    client = launched if launched in _CLIENTS else next(named, None)
    folds = _fold_at(headers, chat.model), _fold_at(headers, chat.model, "%")
    return ClientHints(client, _purpose(headers, chat, client), run, *folds)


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
    if any(map(headers.get, _SUBAGENT_HEADERS)) or (client == "qwen-code" and user_text.SUBAGENT_NOTE in system):
        return "subagent"
    last = chat.history[-1].text[-_READ_CHARACTERS:] if chat.history and chat.history[-1].role == "user" else ""
    asks = system.startswith(user_text.SUMMARISERS) or user_text.passages(last, user_text.SUMMARY_REQUESTS)
    if asks or stated == "summary" or _any_says(headers, _SUMMARY_HEADERS):
        return "summary"
    return "aside" if _any_says(headers, _ASIDE_HEADERS) else None


def _any_says(headers: Mapping[str, str], marks: Mapping[str, str]) -> bool:
    return any(mark in headers.get(name, "") for name, mark in marks.items())
