"""Reads the calls that guards blocked, and what is wrong with a guard, for the pages that show them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from sqlalchemy import Connection

from pinfold.audit.commits import Logged, fact
from pinfold.audit.originals import blocked_calls, guard_warnings, typed_rules
from pinfold.core.message import Call
from pinfold.core.pin import Pin, PinSpec
from pinfold.gateway.gateway import GatewayCore
from pinfold.protect.typed_rules import reading_of
from pinfold.store import events as event_log
from pinfold.store.pins import Registry
from pinfold.store.records import Damaged, Place


class GuardBlock(NamedTuple):
    """What one guard blocked in one reply."""

    event: Logged
    pin: Pin | None
    """The version that was in force. None once it is erased."""
    calls: list[tuple[Call, str]]
    """Each with the cause. Empty if the reply is erased or cannot be read."""


def read_blocks(
    connection: Connection, gateway: GatewayCore, tenant: str, events: Sequence[Logged]
) -> list[GuardBlock]:
    registry = Registry(connection, gateway.database, tenant)

    @cache
    def guard(pin: str, version: int) -> Pin | None:
        for row in registry.versions(pin, [version]):
            spec = PinSpec.stored(row.data)
            return Pin(
                pin, spec.kind, "registry", spec.text, version, guard=spec.guard.compiled() if spec.guard else None
            )
        return None

    @cache
    def proxy_tools(conversation: str) -> set[str]:
        added = event_log.page(connection, tenant, conversation=conversation, type="request.tools_added")
        return {name for event in added for name in fact(event, "tools") or ()}

    def read(event: Logged) -> GuardBlock:
        if pin := guard(event.data["pin"], event.data["version"]):
            with suppress(Damaged):
                snapshot = gateway.services.records.load(connection, Place(event.turn, event.seq)).snapshot
                return GuardBlock(event, pin, blocked_calls(snapshot, pin, proxy_tools(event.conversation)))
        return GuardBlock(event, pin, [])

    blocked = (event for event in events if event.type == "guard.blocked")
    return list(map(read, {(event.turn, event.seq, event.data["pin"]): event for event in blocked}.values()))


async def guard_problems(
    gateway: GatewayCore, tenant: str, conversation: str | None = None
) -> dict[tuple[str, int], str]:
    """What is wrong with each guard, by its pin's id and version, in one conversation or in the newest ones."""
    records = gateway.services.records
    found = await gateway.database.read(lambda c: guard_warnings(c, records, tenant, conversation=conversation))
    return {(pin.id, pin.version): problem for pin, problem in found}


async def rule_reader(gateway: GatewayCore, tenant: str, conversation: str | None = None) -> Callable[[str], str]:
    """Says how a typed rule is read, given the tools that were offered in one conversation or in the newest ones."""
    records, profile = gateway.services.records, gateway.settings.profiles[gateway.settings.profile]
    binds, stops = profile.bind_rules, "Stops" if profile.mode == "apply" else "Once applied, stops"
    rules = await gateway.database.read(lambda c: typed_rules(c, records, tenant, conversation=conversation))
    tools = sorted({name for rule in rules for name in rule.tools})

    def read(text: str) -> str:
        here, widest = reading_of(text, tools, binds), reading_of(text, tools)
        if binds == "none" or here == widest:
            return f"{stops} {here}." if here else "Only shown to the model. It stops no call."
        return f"{stops} {widest} in a run. Under this gateway's settings it stops {here or 'no call'}."

    return read
