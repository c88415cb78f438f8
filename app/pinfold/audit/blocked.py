"""Finds the calls behind `guard.blocked` events. An event holds no text, so they are read from the stored reply."""

from collections.abc import Collection

from pinfold.core.json import load
from pinfold.core.message import Call
from pinfold.core.pin import Pin
from pinfold.core.snapshot import Snapshot
from pinfold.protect.guards import violation
from pinfold.wire.chat.call_shapes import readings


def blocked_calls(snapshot: Snapshot, guard: Pin, proxy_tools: Collection[str]) -> list[tuple[Call, str]]:
    """The calls in a commit's reply that break a guard, each with the cause. Guards do not bind the proxy's tools."""
    try:
        calls = [call for choice in load(snapshot.reply[0])["choices"] for call, _ in readings(choice)]
    except (ValueError, LookupError, TypeError):
        return []  # the turn failed before its reply was stored
    distinct = {(call.name, call.arguments): call for call in calls if call.name not in proxy_tools}
    return [(call, found.cause) for call in distinct.values() if (found := violation(call, [guard]))]
