"""What the log shows of guards: the calls that they blocked, and those guards that cannot be doing their job.

An event holds no text, so both are read from stored bodies, and no turn pays for it.
"""

import json
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import Connection

from pinfold.core.json import load
from pinfold.core.message import Call
from pinfold.core.pin import Guard, Pin
from pinfold.core.registry import guard_fault
from pinfold.core.snapshot import Snapshot
from pinfold.protect.guards import violation
from pinfold.protect.offered import Offer, mismatch, offer_of
from pinfold.store.records import Damaged, Records
from pinfold.store.runs import newest_requests
from pinfold.wire.chat.call_shapes import readings

_CONVERSATIONS = 5


def blocked_calls(snapshot: Snapshot, guard: Pin, proxy_tools: Collection[str]) -> list[tuple[Call, str]]:
    """The calls in a commit's reply that break a guard, each with the cause. Guards do not bind the proxy's tools."""
    try:
        calls = [call for choice in load(snapshot.reply[0])["choices"] for call, _ in readings(choice)]
    except (ValueError, LookupError, TypeError):
        return []  # the turn failed before its reply was stored
    distinct = {(call.name, call.arguments): call for call in calls if call.name not in proxy_tools}
    return [(call, found.cause) for call in distinct.values() if (found := violation(call, [guard]))]


class GuardWarning(NamedTuple):
    pin: Pin
    problem: str
    """A phrase, with the mend where there is one."""


def guard_warnings(
    connection: Connection, records: Records, tenant: str, *, run: str | None = None, conversation: str | None = None
) -> list[GuardWarning]:
    """The guards that are unsound, or that fit no client's tools, in a run, a conversation or else the tenant."""
    offers: dict[tuple[Pin, Guard], list[Offer]] = defaultdict(list)
    for place in newest_requests(connection, tenant, run, conversation, _CONVERSATIONS):
        with suppress(Damaged, ValueError):  # the audit reports damage
            snapshot = records.load(connection, place).snapshot
            if guarded := [(pin, pin.guard) for pin in snapshot.registry if pin.guard]:
                offer = offer_of(load(b"".join(snapshot.request)).get("tools") or ())
                for key in guarded:
                    offers[key].append(offer)
    return [
        GuardWarning(pin, problem)
        for (pin, guard), offered in offers.items()
        if (problem := guard_fault(guard.tool, json.loads(guard.allow)) or mismatch(guard, offered))
    ]
