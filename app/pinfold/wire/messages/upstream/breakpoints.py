"""Where a prompt asks Anthropic to cache it. An entry is written only at a breakpoint, and a request may have four."""

from collections.abc import Mapping

from pinfold.core.json import Json, load
from pinfold.wire.messages.assistant import THINKING
from pinfold.wire.messages.upstream.blocks import Block
from pinfold.wire.messages.upstream.history import History
from pinfold.wire.outgoing import Change

MOST_BREAKPOINTS = 4
_FIVE_MINUTES = {"type": "ephemeral"}

_Place = tuple[int, int]
"""A list of blocks, where 0 is `system` and the messages follow; and a block in it."""


def add_breakpoints(fields: Mapping[str, bytes], system: list[Block], history: History, *, asked: bool) -> list[Change]:
    """Keeps the client's breakpoints, and adds the gateway's in place while there is room for them.

    `asked` says that the client could have set its own, so that having none means that it wants no caching. Other
    clients get them once a prompt looks like one that will be sent again: writing to the cache costs extra.
    """
    tools, lists = fields.get("tools", b""), [system, *(entry.blocks for entry in history.entries)]
    marks, automatic = _marks(lists), load(fields.get("cache_control", b"null"))
    on_tools = sum(bool(tool.get("cache_control")) for tool in load(tools)) if b'"cache_control"' in tools else 0
    used = len(marks) + on_tools + bool(automatic)
    if not used and (asked or not (tools or len(history.entries) > 1)):
        return []
    wanted = {
        # With automatic caching the provider would mark the moving pins, which no later prompt has in that place.
        "end": _end(lists, history.tail) if not used or (automatic and history.tail) else None,
        "task": (1, history.task_blocks - 1) if history.task_blocks else None,
        "system": (0, len(system) - 1) if system else None,
    }
    added: list[str] = []
    for name, place in wanted.items():
        if place and used + len(added) < MOST_BREAKPOINTS:
            blocks, at = lists[place[0]], place[1]
            if not blocks[at].value.get("cache_control"):
                # That of the next breakpoint, since a shorter lifetime may not come before a longer one.
                lifetime = next((mark for later, mark in marks if later > place), automatic or _FIVE_MINUTES)
                blocks[at] = blocks[at].changed(cache_control=lifetime)
                added.append(name)
    reason = "the provider's cache should outlast the next fold"
    return [Change("breakpoints_added", reason, {"at": added})] if added else []


def _marks(lists: list[list[Block]]) -> list[tuple[_Place, Json]]:
    """The breakpoints that are there, in order. A tool's result may hold some among its own blocks."""
    marks = []
    for number, blocks in enumerate(lists):
        for at, (value, _) in enumerate(blocks):
            if isinstance(inner := value.get("content"), list):
                held = (block.get("cache_control") for block in inner if isinstance(block, dict))
                marks += [((number, at), mark) for mark in held if mark]
            if mark := value.get("cache_control"):
                marks.append(((number, at), mark))
    return marks


def _end(lists: list[list[Block]], tail: Block | None) -> _Place | None:
    """The last block that can hold a breakpoint and will be the same in the next prompt."""
    for number in reversed(range(len(lists))):
        for at, block in reversed(list(enumerate(lists[number]))):
            if block.value.get("type") not in THINKING and block is not tail:
                return number, at
    return None
