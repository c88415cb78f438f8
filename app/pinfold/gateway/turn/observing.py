"""What a trial under `observe` logs besides its plan: the harm that pins and guards would have prevented."""

from collections.abc import Sequence

from pinfold.core.events import Event
from pinfold.core.pin import Pin
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.protect.guards import violation
from pinfold.wire.chat.call_shapes import readings
from pinfold.wire.chat.reply import Reply


def dropped_rules(setup: TurnSetup, pins: Sequence[Pin]) -> list[Event]:
    """An event for each pin whose text the client's last request had, and this one has nowhere."""
    chat, carried = setup.request.chat, setup.carried
    removed = [carried.transcript[number] for number in set(setup.base.snapshot.history).difference(carried.history)]
    shown = [*chat.system, *chat.history]
    reason = "the client's history no longer shows this pin"
    return [
        Event(
            "pin.dropped", "client", reason, (f"m{pin.number}",), data={"pin": pin.id, "source": pin.source}
        ).observed()
        for pin in pins
        if any(pin.text in message.text for message in removed)
        and not any(pin.text in message.text for message in shown)
    ]


def forbidden_calls(setup: TurnSetup, reply: Reply) -> list[Event]:
    """An event for each call that a guard would have blocked. It names the call by its place among the readings."""
    guards = setup.guards
    events: dict[tuple[int, str, str], Event] = {}
    for number, choice in enumerate(reply.choices if guards else ()):
        for place, (call, _) in enumerate(readings(choice)):
            if found := violation(call, guards):
                facts = {"pin": found.pin.id, "version": found.pin.version, "choice": number, "call": place}
                event = Event("guard.blocked", "guard", "a call broke this pin's guard", data=facts)
                events.setdefault((number, call.name, call.arguments), event.observed())
    return list(events.values())
