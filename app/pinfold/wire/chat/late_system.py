"""System messages in mid-conversation, for the many chat templates that refuse them or silently drop them."""

from collections.abc import Sequence
from typing import Any

from pinfold.core.json import dump, load
from pinfold.core.markers import marker
from pinfold.core.message import SYSTEM_ROLES

OPENING = marker("a system message from the application, not from the user")
CLOSING = marker("end of the system message")


def in_user_role(messages: Sequence[bytes]) -> list[bytes]:
    """Each goes between markers, and joins the user messages beside it so that roles still alternate."""
    written: list[bytes] = []
    at_start, after_system = True, False
    for raw in messages:
        # Most messages can be passed on unread.
        message = load(raw) if after_system or b'"system"' in raw or b'"developer"' in raw else {}
        is_system = message.get("role") in SYSTEM_ROLES
        at_start = at_start and is_system
        if at_start or not (is_system or (after_system and message["role"] == "user")):
            written.append(raw)
            after_system = False
            continue
        content = _joined("\n", OPENING, message.get("content"), CLOSING) if is_system else message.get("content")
        if (previous := load(written[-1]))["role"] == "user":
            written[-1] = dump(previous | {"content": _joined("\n\n", previous.get("content"), content)})
        else:
            written.append(dump({"role": "user", "content": content}))
        after_system = is_system
    return written


def _joined(gap: str, *contents: Any) -> str | list[Any]:
    given = [content for content in contents if content]
    if all(isinstance(content, str) for content in given):
        return gap.join(given)
    lists = ([{"type": "text", "text": content}] if isinstance(content, str) else content for content in given)
    return [part for parts in lists for part in parts]
