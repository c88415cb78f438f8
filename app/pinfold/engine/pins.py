"""Brings a branch's marked and detected pins up to date, and fixes the list that every prompt is checked against."""

import json
import re
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from pinfold.compiler.render import pin_block
from pinfold.core.context import Context
from pinfold.core.errors import ApiError
from pinfold.core.events import Event
from pinfold.core.message import quote
from pinfold.core.pin import PLACEMENTS, Pin
from pinfold.core.threads import compute
from pinfold.core.user_text import typed_spans
from pinfold.engine.branch import BranchEditor
from pinfold.engine.carry_forward import served_reply
from pinfold.engine.inputs import TurnInputs
from pinfold.engine.rewrites import became_summary, is_agents_summary
from pinfold.engine.sizes import PromptSizes
from pinfold.policies.base import SideCalls
from pinfold.protect.detection.changes import outlasts_summary
from pinfold.protect.find_pins import add_files, add_pins, ended_by, find_files, find_pins, insert_pins, over_cap
from pinfold.wire.chat.reply import Reply
from pinfold.wire.chat.request import is_constrained

_EXTRACT = (
    "Below is a message that a user typed to an assistant. Copy out, word for word and one to a line, each sentence "
    "in which the user sets, changes or lifts a rule, a permission or a preference that is meant to last. Leave out "
    "one-off requests. If there is none, answer NONE."
)
_EXTRACTED_MESSAGES = 3  # the newest, so that an imported history does not cost a call for each
_UNKNOWN_ROOM = 100_000  # without a window, pins are only tracked for the audit
_EXTRACTED_CHARACTERS = 4000
_CROWDED_SHARE = 0.8
_UNTOLD = "pins.untold"  # a key of the branch's state: the demoted rules that their user has yet to hear of
_MOST_NAMED, _NAMED_CHARACTERS = 5, 100
_ENDED, _MOST_ENDED = "pins.ended", 32  # a key of the branch's state


class RequiredPins(Struct, frozen=True):
    """Made before any policy runs, and never handed to one."""

    registry: tuple[Pin, ...]
    registry_tokens: int
    all: tuple[Pin, ...]
    """What each prompt must hold: the registry's pins, then the branch's own."""
    guards: tuple[Pin, ...]
    found: tuple[Pin, ...]
    """The pins that are new on this branch."""
    demoted: tuple[Pin, ...]
    ended: tuple[Pin, ...]
    """The rules that their user has just taken back, or whose go-ahead has come."""


class _PinChanges(NamedTuple):
    found: Sequence[Pin] = ()
    demoted: Sequence[Pin] = ()
    ended: Sequence[Pin] = ()


async def update_pins(
    inputs: TurnInputs, branch: BranchEditor, sizes: PromptSizes, side: SideCalls | None = None
) -> RequiredPins:
    before = (*inputs.parent.branch.registry, *branch.pins)
    changes = await _update_own(inputs, branch, sizes, side)
    registry, count = inputs.pins.registry, branch.context.count
    if before != (now := (*registry, *branch.pins)) and inputs.profile.note:
        held = {pin.id for pin in now}
        if ended := [pin.text for pin in before if pin.id not in held and not pin.file]:
            branch.state[_ENDED] = json.dumps([*ended_pins(branch), *ended][-_MOST_ENDED:])
    return RequiredPins(
        registry=registry,
        registry_tokens=sum(count(pin_block(registry, placement)) for placement in PLACEMENTS) if registry else 0,
        all=(*registry, *(_in_its_role(pin, inputs) for pin in branch.pins)),
        guards=inputs.pins.guards if inputs.applies else (),
        found=tuple(changes.found),
        demoted=tuple(changes.demoted),
        ended=tuple(changes.ended),
    )


def ended_pins(branch: BranchEditor) -> list[str]:
    """The text of the pins that last ceased to hold on the branch, which a model's note must not keep alive."""
    return list(json.loads(branch.state.get(_ENDED, "[]")))


def with_demotions(answer: Reply, inputs: TurnInputs, branch: BranchEditor) -> Reply:
    """Tells the user which of their rules are no longer pinned, at the end of the next reply that is prose for them."""
    is_prose = len(answer.choices) == 1 and answer.text and not (answer.calls or is_constrained(inputs.chat.options))
    if _UNTOLD not in branch.state or inputs.purpose or not (inputs.applies and is_prose):
        return answer
    rules = json.loads(branch.state.pop(_UNTOLD))
    lines = [f"- {' '.join(rule.split())}" for rule in rules[:_MOST_NAMED]]
    lines += [f"- and {len(rules) - _MOST_NAMED} more"] * (len(rules) > _MOST_NAMED)
    notice = "pinfold: Your rules no longer all fit. These are not pinned or enforced now, and may be forgotten:"
    message = {**answer.message, "content": "\n".join([answer.text, "", notice, *lines])}
    return Reply({**answer.completion, "choices": [{**answer.choices[0], "message": message}]})


def _in_its_role(pin: Pin, inputs: TurnInputs) -> Pin:
    """A pinned assistant or tool message that its client dropped has no place in its own role, and goes as a quote."""
    dropped = pin.role != "user" and pin.number not in inputs.carried.history
    return replace(pin, role="user") if dropped else pin


async def _update_own(
    inputs: TurnInputs, branch: BranchEditor, sizes: PromptSizes, side: SideCalls | None
) -> _PinChanges:
    context = branch.context
    new = range(context.arrived, len(context.transcript))
    numbers = [n for n in new if context.transcript[n].role == "user" or context.transcript[n].pin]
    if inputs.purpose == "summary" and not any(message.role == "assistant" for message in inputs.chat.history):
        # The client has pasted the history, tools' output and all, into a message of its own.
        numbers = [n for n in numbers if context.transcript[n].pin]
    if not numbers and not context.pins:
        return _PinChanges()
    extracts = inputs.applies and inputs.profile.extract_rules and not inputs.purpose
    quoted = await _extract(side, context, numbers) if extracts and side else {}
    pins, enders = await compute(inputs.heavy, _scan, inputs, context, numbers, quoted)
    chat = inputs.chat
    frame = chat.frame_tokens - (chat.tools.tokens if inputs.profile.defer_tools else 0)
    frame += sum(context.count(pin.text) for pin in (*inputs.pins.registry, *pins) if not pin.capped)
    room = max(sizes.limit - frame, 0) if sizes.window else _UNKNOWN_ROOM
    known = {pin.id for pin in context.pins}
    found = [pin for pin in pins if pin.id not in known]
    demoted = over_cap(pins, inputs.profile, room, context.count) if found or _crowded(context, pins, room) else []
    gone = {pin.id for pin in demoted}
    left = known.difference(inputs.pins.released, (pin.id for pin in pins))
    ended = [pin for pin in context.pins if pin.id in left and pin.id in enders]
    outdated = [pin for pin in context.pins if pin.id in left and pin.id not in enders]
    branch.log(*(_event("pin.ended", pin, "user", f"its user ended it in m{enders[pin.id]}") for pin in ended))
    branch.log(*map(_created, found))
    branch.log(*(_event("pin.demoted", pin, "gateway", f"{pin.source} pins are at their cap") for pin in demoted))
    branch.log(*(_event("pin.demoted", pin, "client", "the client replaced its message") for pin in outdated))
    if demoted and not inputs.purpose:
        branch.state[_UNTOLD] = json.dumps(
            [*json.loads(branch.state.get(_UNTOLD, "[]")), *(pin.text[:_NAMED_CHARACTERS] for pin in demoted)]
        )
    branch.set_pins(tuple(pin for pin in pins if pin.id not in gone))
    return _PinChanges(found, demoted + outdated, ended)


def _crowded(context: Context, pins: Sequence[Pin], room: int) -> bool:
    """With no new pin, a smaller budget for one request demotes nothing unless the pins would leave no room."""
    return context.carried_tokens([pin for pin in pins if pin.capped]) > room * _CROWDED_SHARE


def _created(pin: Pin) -> Event:
    if pin.file:
        return _event("pin.created", pin, "client", "an instruction file in this message")
    return _event("pin.created", pin, "user", f"{pin.source} in this message")


def _event(type: str, pin: Pin, actor: str, reason: str) -> Event:
    return Event(type, actor, reason, (f"m{pin.number}",), data={"pin": pin.id, "kind": pin.kind, "source": pin.source})


def _scan(
    inputs: TurnInputs, context: Context, numbers: Sequence[int], quoted: dict[int, list[str]]
) -> tuple[tuple[Pin, ...], dict[str, int]]:
    """The pins after these messages, and for each pin that one of them ended, that message."""
    released, branch, enders = inputs.pins.released, inputs.carried, dict[str, int]()
    inherited = (replace(pin, id=inputs.pins.name(pin.text, 0)) for pin in inputs.pins.inherited)
    pins = (*inherited, *_carried_over(inputs, context))
    profile = inputs.profile
    if inputs.purpose in ("subagent", "aside"):  # no user typed these, so carrying their rules would add authority
        profile = profile.model_copy(update={"detect_pins": False})
    for number in numbers:
        message, is_retold = context.transcript[number], number in branch.retold
        if profile.tag_pins and (files := find_files(message)):
            pins = add_files(pins, number, files, context, partial(_name, inputs, number, False))
        if not inputs.purpose and (not is_retold or _follows_summary(inputs, number)):
            enders |= (gone := {pin.id: number for pin in ended_by(message, pins, _typed_last(context, number))})
            pins = tuple(pin for pin in pins if pin.id not in gone)
        name = partial(_name, inputs, number, not is_retold)
        found = find_pins(number, message, pins, profile, name, quoted.get(number, ()))
        found = [pin for pin in found if pin.id not in released and not _is_aiders_reminder(inputs, pin)]
        if not is_retold:
            pins = add_pins(pins, found)
        elif found := [pin for pin in found if not _has_left(inputs, pin, pins)]:
            pins = insert_pins(pins, found, context, branch.replaces.get(number))
    return tuple(pin for pin in pins if pin.id not in released and not _is_revoked(inputs, pin)), enders


def _is_revoked(inputs: TurnInputs, pin: Pin) -> bool:
    """Whether its user has taken a rule out of its message, and it stands in no other that they have left."""
    branch = inputs.carried
    if not (pin.capped and pin.number in branch.revoked) or inputs.purpose:
        return False
    return not any(message.role == "user" and pin.text in quote(message.text) for message in branch.transcript)


def _follows_summary(inputs: TurnInputs, number: int) -> bool:
    """Whether a message is a summary that ends the history. What else it holds was typed just now."""
    return number == inputs.carried.history[-1] and is_agents_summary(inputs.carried.transcript[number].text)


def _typed_last(context: Context, number: int) -> int | None:
    earlier = ((n, context.transcript[n]) for n in reversed(range(number)))
    return next((n for n, message in earlier if message.role == "user" and typed_spans(message.text)), None)


def _has_left(inputs: TurnInputs, pin: Pin, pins: Sequence[Pin]) -> bool:
    """Whether a rewritten message only repeats a rule that has ended since, which must not bring it back."""
    is_new = pin.source == "detected" and all(known.id != pin.id for known in pins)
    return is_new and _typed_before(inputs, inputs.carried.arrived, pin.text)


def _is_aiders_reminder(inputs: TurnInputs, pin: Pin) -> bool:
    """aider repeats sentences of its system prompt, such as "Reply in English.", after what the user typed."""
    is_aiders = inputs.client == "aider" and pin.source == "detected"
    return is_aiders and any(pin.text in message.text for message in inputs.chat.system)


def _carried_over(inputs: TurnInputs, context: Context) -> tuple[Pin, ...]:
    """A client's request for a summary reads like rules ("call no tools"), but they are not the user's.

    A rule that a user typed with such a request is about something else, or says that it lasts.
    """
    base, request = inputs.parent.branch, inputs.chat
    if not (inputs.parent.trimmed and context.pins and base.history) or base.history[-1] in inputs.carried.history:
        return context.pins
    asked, reply = base.history[-1], served_reply(base)
    if not (reply and became_summary(context.transcript[asked], reply, request.system + request.history)):
        return context.pins
    same_request = context.transcript[asked].key  # at an earlier compaction
    typed = [m.text for m in context.transcript[:asked] if m.role == "user" and m.key != same_request]
    return tuple(
        pin
        for pin in context.pins
        if pin.number != asked
        or pin.source == "marked"
        or outlasts_summary(pin.text)
        or any(pin.text in text for text in typed)
    )


def _typed_before(inputs: TurnInputs, number: int, text: str) -> bool:
    return any(message.role == "user" and text in message.text for message in inputs.carried.transcript[:number])


def _name(inputs: TurnInputs, number: int, said_anew: bool, text: str) -> str:
    """A pin's id comes from its text, so a release outlasts resending. Typed once more, it is a new pin."""
    names = (inputs.pins.name(text, releases) for releases in count())
    first, released = next(names), inputs.pins.released
    if first in released and said_anew and _typed_before(inputs, number, text):
        return next(name for name in names if name not in released)
    return first


async def _extract(side: SideCalls, context: Context, numbers: Sequence[int]) -> dict[int, list[str]]:
    """A model's guesses at each message's rules. `find_pins` keeps only those that are exact quotations."""
    quoted: dict[int, list[str]] = {}
    for number in numbers[-_EXTRACTED_MESSAGES:]:
        text = quote(context.transcript[number].text)
        typed = "\n".join(text[start:end] for start, end in typed_spans(text))[-_EXTRACTED_CHARACTERS:]
        if typed.strip() and context.transcript[number].role == "user":
            messages = [{"role": "user", "content": f"{_EXTRACT}\n\n<message>\n{typed}\n</message>"}]
            try:
                reply = await side.ask("extract rules", messages, max_tokens=400, temperature=0)
            except ApiError:
                break  # the failure is in the log, and detection goes on without the model
            quoted[number] = [
                re.sub(r"^(?:[-*]|\d+\.) ", "", line.strip()).strip('"') for line in reply.text.splitlines()
            ]
    return quoted
