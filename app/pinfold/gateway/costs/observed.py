"""What a trial under `observe` found: the rules that clients dropped, and the calls that guards would have blocked."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, Field
from sqlalchemy import Connection, Row

from pinfold.core.json import load
from pinfold.core.message import Call
from pinfold.gateway.services import Services
from pinfold.store import records, reports
from pinfold.store.pins import Registry
from pinfold.store.reports import Scope
from pinfold.wire.chat.call_shapes import readings

_ARGUMENT_CHARACTERS = 2000


class DroppedRule(BaseModel):
    created_at: datetime
    conversation: str
    turn: str
    pin: str
    rule: str | None = Field(description="The pin's text. Null once it is erased.")


class WouldBlock(DroppedRule):
    tool: str | None
    arguments: str | None = Field(description=f"The first {_ARGUMENT_CHARACTERS} characters.")


class Findings(BaseModel):
    rules_dropped: list[DroppedRule]
    would_block: list[WouldBlock]


def findings(connection: Connection, services: Services, scope: Scope, limit: int) -> Findings:
    registry = Registry(connection, services.database, scope.tenant)

    def facts(event: Row[Any]) -> dict[str, Any]:
        pin, version = event.data["pin"], event.data.get("version", 1)
        texts = (json.loads(row.data)["text"] for row in registry.versions(pin) if row.version == version)
        return {
            "created_at": datetime.fromtimestamp(event.created_at / 10**6, UTC),
            "conversation": event.name.decode() if event.name else event.conversation,
            "turn": event.turn,
            "pin": pin,
            "rule": next(texts, None),
        }

    def would_block(event: Row[Any]) -> WouldBlock:
        call = _call(connection, services, event) if event.name else None
        arguments = call.arguments[:_ARGUMENT_CHARACTERS] if call else None
        return WouldBlock(**facts(event), tool=call.name if call else None, arguments=arguments)

    dropped = reports.observed_events(connection, scope, "pin.dropped", limit)
    blocked = reports.observed_events(connection, scope, "guard.blocked", limit)
    return Findings(
        rules_dropped=[DroppedRule(**facts(event)) for event in dropped], would_block=list(map(would_block, blocked))
    )


def _call(connection: Connection, services: Services, event: Row[Any]) -> Call | None:
    """An event holds no text, so it names the call by its place in the reply that it was committed with."""
    with suppress(records.Damaged, LookupError):
        reply = services.records.load(connection, records.Place(event.turn, event.seq)).snapshot.reply
        calls = [call for call, _ in readings(load(reply[0])["choices"][event.data["choice"]])]
        return calls[int(event.data["call"])]
    return None
