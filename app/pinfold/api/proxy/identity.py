"""The conversation and the end user that a request names. They are hints within a tenant, never authorisation."""

from collections.abc import Iterable, Mapping
from typing import Any

from pinfold.core.message import clean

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
