"""Brings a branch's marked and detected pins up to date."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from pinfold.core.errors import ApiError
from pinfold.core.events import Event
from pinfold.core.markers import quote
from pinfold.core.pin import Pin
from pinfold.core.threads import compute
from pinfold.core.user_text import typed_spans
from pinfold.gateway.lineage.carry_forward import served_reply
from pinfold.gateway.lineage.client_summaries import became_summary
from pinfold.gateway.turn.state import TurnState
from pinfold.protect.find_pins import add_pins, find_pins, insert_pins, over_cap
from pinfold.store import ids

_EXTRACT = (
    "Below is a message that a user typed to an assistant. Copy out, word for word and one to a line, each sentence "
    "in which the user sets, changes or lifts a rule, a permission or a preference that is meant to last. Leave out "
    "one-off requests. If there is none, answer NONE."
)
_EXTRACTED_MESSAGES = 3  # the newest, so that an imported history does not cost a call for each
_UNKNOWN_ROOM = 100_000  # without a window, pins are only tracked for the audit
_EXTRACTED_CHARACTERS = 4000


async def update_pins(state: TurnState) -> tuple[list[Pin], list[Pin]]:
    """Returns the pins that are new on this branch, and those demoted."""
    work, context = state.work, state.work.context
    new = range(context.arrived, len(context.transcript))
    numbers = [n for n in new if context.transcript[n].role == "user" or context.transcript[n].pin]
    if not numbers and not context.pins:
        return [], []
    quoted = await _extract(state, numbers) if state.profile.extract_rules else {}
    pins = await compute(state.heavy, _scan, state, numbers, quoted)
    room = max(state.budget.limit - state.ask.request.frame_tokens, 0) if state.budget.window else _UNKNOWN_ROOM
    known = {pin.id for pin in context.pins}
    found = [pin for pin in pins if pin.id not in known]
    demoted = over_cap(pins, state.profile, room, context.count) if found or _crowded(state, pins, room) else []
    gone = {pin.id for pin in demoted}
    work.events += [_event("pin.created", pin, "user", f"{pin.source} in this message") for pin in found]
    work.events += [_event("pin.demoted", pin, "gateway", f"{pin.source} pins are at their cap") for pin in demoted]
    ended = known.difference(state.in_force.released, (pin.id for pin in pins))
    outdated = [pin for pin in context.pins if pin.id in ended]
    work.events += [_event("pin.demoted", pin, "client", "the client replaced its message") for pin in outdated]
    work.context = replace(context, pins=tuple(pin for pin in pins if pin.id not in gone))
    return found, demoted + outdated


def _crowded(state: TurnState, pins: Sequence[Pin], room: int) -> bool:
    """With no new pin, a smaller budget for one request demotes nothing unless the pins would leave no room."""
    return state.work.context.carried_tokens([pin for pin in pins if pin.capped]) > room * 0.8


def _event(type: str, pin: Pin, actor: str, reason: str) -> Event:
    return Event(type, actor, reason, (f"m{pin.number}",), data={"pin": pin.id, "kind": pin.kind, "source": pin.source})


def _scan(state: TurnState, numbers: Sequence[int], quoted: dict[int, list[str]]) -> tuple[Pin, ...]:
    context, released, branch = state.work.context, state.in_force.released, state.branch
    pins = _carried_over(state)
    for number in numbers:
        name = partial(_name, state, number, number not in branch.retold)
        found = find_pins(number, context.transcript[number], pins, state.profile, name, quoted.get(number, ()))
        if found := [pin for pin in found if pin.id not in released]:
            if number in branch.retold:
                pins = insert_pins(pins, found, context, branch.replaces.get(number))
            else:
                pins = add_pins(pins, found)
    return tuple(pin for pin in pins if pin.id not in released)


def _carried_over(state: TurnState) -> tuple[Pin, ...]:
    """A client's request for a summary reads like rules ("call no tools"), but they are not the user's."""
    base, context, request = state.base.snapshot, state.work.context, state.ask.request
    if not (state.origin.trimmed and context.pins and base.history) or base.history[-1] in state.branch.history:
        return context.pins
    asked, reply = base.history[-1], served_reply(base)
    if not (reply and became_summary(context.transcript[asked], reply, request.system + request.history)):
        return context.pins
    return tuple(
        pin
        for pin in context.pins
        if pin.number != asked or pin.source == "marked" or _typed_before(state, asked, pin.text)
    )


def _typed_before(state: TurnState, number: int, text: str) -> bool:
    return any(message.role == "user" and text in message.text for message in state.work.context.transcript[:number])


def _name(state: TurnState, number: int, said_anew: bool, text: str) -> str:
    """The same text gets the same id, so a release outlasts resending. Typed once more, it is a new pin."""
    names = (f"pin_{ids.spell(ids.digest(state.work.vault.salt, text, 'again' * n, size=10))}" for n in count())
    first, released = next(names), state.in_force.released
    if first in released and said_anew and _typed_before(state, number, text):
        return next(name for name in names if name not in released)
    return first


async def _extract(state: TurnState, numbers: Sequence[int]) -> dict[int, list[str]]:
    """A model's guesses at each message's rules. `find_pins` keeps only those that are exact quotations."""
    side, context = state.work.side, state.work.context
    quoted: dict[int, list[str]] = {}
    for number in numbers[-_EXTRACTED_MESSAGES:]:
        text = quote(context.transcript[number].text)
        typed = "\n".join(text[start:end] for start, end in typed_spans(text))[-_EXTRACTED_CHARACTERS:]
        if side and typed.strip() and context.transcript[number].role == "user":
            messages = [{"role": "user", "content": f"{_EXTRACT}\n\n<message>\n{typed}\n</message>"}]
            try:
                reply = await side.ask("extract rules", messages, max_tokens=400, temperature=0)
            except ApiError:
                break  # the failure is in the log, and detection goes on without the model
            quoted[number] = [
                re.sub(r"^(?:[-*]|\d+\.) ", "", line.strip()).strip('"') for line in reply.text.splitlines()
            ]
    return quoted
