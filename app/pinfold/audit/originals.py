"""Finds a conversation's stored messages, and the calls that guards blocked in it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from sqlalchemy import Connection

from pinfold.compiler.retrieval import search as searching
from pinfold.core.json import load
from pinfold.core.message import Call, Message, Ref
from pinfold.core.pin import Guard, Pin, guard_fault
from pinfold.core.snapshot import Snapshot
from pinfold.protect.effects import Workplace
from pinfold.protect.guards import Offer, mismatch, offer_of, violations
from pinfold.protect.typed_rules import TypedRules
from pinfold.store.records import Damaged, Records, walk
from pinfold.store.reports import newest_requests
from pinfold.wire.chat.message import parse_message
from pinfold.wire.chat.reply import readings
from pinfold.wire.chat.request import Parser

# ----------------------------------------------------------------------------------------------------------------------
# A conversation's stored messages, over all its branches.


class StoredMessage(NamedTuple):
    number: int
    turn: str
    """Where it first appeared."""
    message: Message


class OriginalMatch(NamedTuple):
    ref: str
    original: StoredMessage
    lines: Sequence[searching.HitLine]


def parse(raw: bytes) -> Message:
    """Parses a message without counting its tokens, and without filling the cache of live conversations."""
    return parse_message(raw, lambda _: 0)


def originals(connection: Connection, vault: int) -> list[StoredMessage]:
    """A conversation's messages, oldest first. Branches number them alike, so a number can occur several times."""
    first: dict[tuple[int, bytes], str] = {}
    for row, base, record in walk(connection, vault):
        if not isinstance(record, Damaged):
            start = len(base.snapshot.transcript)
            for entry in enumerate(record.snapshot.transcript[start:], start):
                first[entry] = min(row.turn, first.get(entry, row.turn))
    found = (StoredMessage(number, turn, parse(raw)) for (number, raw), turn in first.items())
    return sorted(found, key=lambda original: (original.turn, original.number))


def newest(stored: Sequence[StoredMessage]) -> dict[int, StoredMessage]:
    """What a ref means when it names no turn."""
    return {original.number: original for original in stored}


def search(stored: Sequence[StoredMessage], query: str, limit: int) -> list[OriginalMatch]:
    """The messages that hold the exact text, oldest first; if there are none, the best matches for its words."""
    texts = [original.message.body for original in stored]
    needle = query.casefold()
    holding = islice((index for index, text in enumerate(texts) if needle in text.casefold()), limit)
    exact = [hit for index in holding for hit in searching.find({index: texts[index]}, query, 20).hits[:1]]
    usual = newest(stored)
    matches = []
    for hit in exact or searching.search(texts, query, limit):
        original = stored[hit.ref.number]
        ref = str(Ref(original.number)) + ("" if usual[original.number] is original else f"@{original.turn}")
        matches.append(OriginalMatch(ref, original, hit.lines))
    return matches


# ----------------------------------------------------------------------------------------------------------------------
# What the log shows of guards: the calls that they blocked, and those guards that cannot be doing their job.
#
# An event holds no text, so both are read from stored bodies, and no turn pays for it.

_CONVERSATIONS = 5
_CONVERSATIONS_FOR_TOOLS = 25


def blocked_calls(snapshot: Snapshot, guard: Pin, proxy_tools: Collection[str]) -> list[tuple[Call, str]]:
    """The calls in a commit's reply that break a guard or a typed rule, with the causes. Proxy tools are not bound."""
    try:
        calls = [call for choice in load(snapshot.reply[0])["choices"] for call, _ in readings(choice)]
    except (ValueError, LookupError, TypeError):
        return []  # the turn failed before its reply was stored
    distinct = {(call.name, call.arguments): call for call in calls if call.name not in proxy_tools}
    place = Workplace(list(map(Parser(len).message, snapshot.transcript)))
    typed = TypedRules([] if guard.guard else [guard], (), binds_tools=True)
    broken = ((call, violations(call, [guard], place) or typed.violations(call, place)) for call in distinct.values())
    return [(call, found[0].cause) for call, found in broken if found]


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
        if (problem := guard_fault(guard) or mismatch(guard, offered))
    ]


def recent_offers(connection: Connection, records: Records, tenant: str) -> list[Offer]:
    """The tools that clients offered in a tenant's newest conversations."""
    offers = []
    for place in newest_requests(connection, tenant, None, None, _CONVERSATIONS_FOR_TOOLS):
        with suppress(Damaged, ValueError):
            offers.append(offer_of(load(b"".join(records.load(connection, place).snapshot.request)).get("tools") or ()))
    return offers


class TypedRule(NamedTuple):
    pin: Pin
    tools: tuple[str, ...]
    """Those that its conversation's client offered."""


def typed_rules(
    connection: Connection, records: Records, tenant: str, *, run: str | None = None, conversation: str | None = None
) -> list[TypedRule]:
    """The rules that users typed, as they stand at the end of a run, a conversation or else the newest ones."""
    found: dict[str, TypedRule] = {}
    for place in reversed(newest_requests(connection, tenant, run, conversation, _CONVERSATIONS)):
        with suppress(Damaged, ValueError):
            snapshot = records.load(connection, place).snapshot
            kept = [pin for pin in snapshot.registry if pin.typed]
            if typed := kept + [pin for pin in snapshot.pins if not pin.file and pin.role == "user"]:
                tools = tuple(offer_of(load(b"".join(snapshot.request)).get("tools") or ()))
                found |= {pin.id: TypedRule(pin, tools) for pin in typed}
    return list(found.values())
