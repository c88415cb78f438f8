"""Where a prompt asks Anthropic to cache it. An entry is written only at a breakpoint, and a request may have four."""

from collections.abc import Iterator, Mapping

from pinfold.core.json import Json, load
from pinfold.wire.messages.assistant import THINKING
from pinfold.wire.messages.upstream.history import History
from pinfold.wire.outgoing import Change

MOST_BREAKPOINTS = 4
_FIVE_MINUTES = {"type": "ephemeral"}


def add_breakpoints(fields: Mapping[str, bytes], system: list[Json], history: History, *, asked: bool) -> list[Change]:
    """Keeps the client's breakpoints, and adds the gateway's in place while there is room for them.

    `asked` says that the client could have set its own, so that having none means that it wants no caching. Other
    clients get them once a prompt looks like one that will be sent again: writing to the cache costs extra.
    """
    tools = load(fields.get("tools", b"null")) or []
    blocks = [*tools, *system, *_content(history)]
    automatic = load(fields.get("cache_control", b"null"))
    used = sum(bool(block.get("cache_control")) for block in blocks) + bool(automatic)
    if not used and (asked or not (tools or len(history.messages) > 1)):
        return []
    movable = [
        block for block in blocks[len(tools) :] if block.get("type") not in THINKING and block is not history.tail
    ]
    wanted = {
        # With automatic caching the provider would mark the moving pins, which no later prompt has in that place.
        "end": movable[-1] if movable and (not used or (automatic and history.tail)) else None,
        "task": history.task_end,
        "system": system[-1] if system else None,
    }
    added: list[str] = []
    for name, block in wanted.items():
        if block is not None and not block.get("cache_control") and used + len(added) < MOST_BREAKPOINTS:
            block["cache_control"] = _lifetime_at(block, blocks) or automatic or _FIVE_MINUTES
            added.append(name)
    reason = "the provider's cache should outlast the next fold"
    return [Change("breakpoints_added", reason, {"at": added})] if added else []


def _content(history: History) -> Iterator[Json]:
    """Every block that may hold a breakpoint, in order."""
    for message in history.messages:
        for block in message["content"]:
            if block.get("type") == "tool_result" and isinstance(block["content"], list):
                yield from block["content"]
            yield block


def _lifetime_at(block: Json, blocks: list[Json]) -> Json | None:
    """That of the next breakpoint, since a shorter lifetime may not come before a longer one."""
    at = next(index for index, other in enumerate(blocks) if other is block)
    return next((other["cache_control"] for other in blocks[at:] if other.get("cache_control")), None)
