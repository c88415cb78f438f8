"""Builds the bytes of one upstream call, and has them verified."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from pinfold.compiler.render import render
from pinfold.core.context import Context
from pinfold.core.errors import ApiError
from pinfold.core.json import dump
from pinfold.core.message import SYSTEM_ROLES
from pinfold.core.pin import Pin
from pinfold.gateway.turn.state import TurnState
from pinfold.policies.base import Offer, Tool
from pinfold.protect.verify import verify
from pinfold.wire.body import Fragments, assemble
from pinfold.wire.chat.request import ChatRequest


class Change(NamedTuple):
    """A difference from the client's request that is no edit. It is logged as `request.<name>`."""

    name: str
    reason: str
    data: dict[str, Any]


@dataclass(frozen=True)
class Prompt:
    body: bytes
    fragments: Fragments
    """The same bytes, as they are stored."""
    tools: Mapping[str, Tool]
    """The proxy tools whose calls are the gateway's to run."""
    changes: list[Change]
    expects_calls: bool = False
    """Whether they are listed and open. Under `tool_choice: "none"`, backends leave any call as text by design."""


def unchanged(state: TurnState) -> Prompt:
    """For `off` and `observe`. The salt is a matter of isolation, so it is added even here."""
    changes = list[Change]()
    return Prompt(*_body(state.ask.request, None, state.cache_salt, changes), {}, changes)


def build(state: TurnState, context: Context, offer: Offer, fields: Mapping[str, Any] | None = None) -> Prompt:
    """`fields` overrides the request's own; None as a value removes one."""
    request, changes = state.ask.request, list[Change]()
    messages = _messages(state, context, offer, changes)
    own = {**_round_fields(state, offer, changes), **state.cache_salt, **(fields or {})}
    if offer.tools and not (state.last_round and request.options.get("tool_choice") == "required"):
        definitions = dump([tool.definition for tool in offer.tools])
        own["tools"] = request.tools.raw[:-1] + b"," + definitions[1:] if request.tools.raw else definitions
        changes.append(Change("tools_added", "the proxy's tools", {"tools": [tool.name for tool in offer.tools]}))
    expects_calls = bool(offer.tools) and own.get("tool_choice", request.options.get("tool_choice")) != "none"
    tools = {tool.name: tool for tool in (*offer.tools, *offer.unlisted)}
    return Prompt(*_body(request, messages, own, changes), tools, changes, expects_calls)


def _messages(state: TurnState, context: Context, offer: Offer, changes: list[Change]) -> list[bytes] | None:
    """None if they go as they came."""
    registry = state.in_force.registry
    displaced = _displaced(state, context)
    touched = context.view is not state.work.context.view or state.edited or context.hidden
    if not (touched or registry or displaced or offer.instructions or offer.labels):
        return None
    if pins := [f"{pin.id}@{pin.version}" for pin in (*registry, *displaced)]:
        changes.append(Change("pinned", "these pins are added to the prompt", {"pins": pins}))
    if offer.instructions or offer.labels:
        changes.append(Change("instructed", "the profile's instructions, and refs for the model", {}))
    if quoted := [f"m{n}" for n in context.order if context.transcript[n].imitates and context.imitates(n)]:
        changes.append(Change("quoted", "text that imitates the gateway's markers is flagged", {"refs": quoted}))
    return render(state.ask.request.system, context, registry, instructions=offer.instructions, labels=offer.labels)


def _displaced(state: TurnState, context: Context) -> list[Pin]:
    """The pins that the client's own messages do not show verbatim and in order."""
    ranks = {number: rank for rank, number in enumerate(state.branch.history)} if context.pins else {}
    displaced, reached = [], 0
    for pin in context.pins:
        number = pin.number or 0
        if ranks.get(number, -1) < reached or context.transcript[number].imitates:
            displaced.append(pin)
        reached = max(reached, ranks.get(number, 0))
    return displaced


def _round_fields(state: TurnState, offer: Offer, changes: list[Change]) -> dict[str, Any]:
    request, fields = state.ask.request, dict(offer.fields)
    if fields:
        changes.append(Change("steered", "the profile sets these fields", {"fields": sorted(fields)}))
    if offer.tools and state.last_round and request.options.get("tool_choice") in (None, "auto"):
        fields["tool_choice"] = "none"
        changes.append(Change("capped", "the last round of a turn must answer", {}))
    if request.stream and not request.wants_usage:
        fields["stream_options"] = {**(request.options.get("stream_options") or {}), "include_usage": True}
        changes.append(Change("usage_asked", "the size of the prompt is needed", {}))
    if clamped := state.budget.clamped():
        fields |= {name: clamped for name in ("max_tokens", "max_completion_tokens") if request.options.get(name)}
        facts = {"asked": min(request.output_limit or 0, 2**31), "sent": clamped}
        changes.append(Change("clamped", "the output limit does not fit beside the prompt", facts))
    return fields


def _body(
    request: ChatRequest, messages: list[bytes] | None, fields: Mapping[str, Any], changes: list[Change]
) -> tuple[bytes, Fragments]:
    if messages is None and not fields:
        return request.body.raw, request.fragments
    if "cache_salt" in fields:
        changes.append(Change("salted", "the tenant has a prefix cache of its own", {}))
    written = {name: value if isinstance(value, bytes) else dump(value) for name, value in fields.items()}
    kept = {name: value for name, value in (request.body.fields | written).items() if fields.get(name, ...) is not None}
    raws = [message.raw for message in request.system + request.history] if messages is None else messages
    fragments = assemble(kept, raws)
    return b"".join(fragments), fragments


def active_pins(state: TurnState) -> list[Pin]:
    """A pinned assistant or tool message that its client dropped has no place in its own role, and goes as a quote."""
    pins = state.work.context.pins
    dropped = {pin.number for pin in pins if pin.role != "user" and pin.number not in state.branch.history}
    return [*state.in_force.registry, *(replace(pin, role="user") if pin.number in dropped else pin for pin in pins)]


def _implicit_pins(request: ChatRequest) -> bytes:
    """The request without the history that the verifier has no use for, which may be many times the prompt."""
    first, *rest = request.system + request.history
    kept = [first.raw, *[message.raw for message in rest if message.role in SYSTEM_ROLES]]
    return b"".join(assemble({"tools": request.body.fields.get("tools", b"null"), "messages": b""}, kept))


def check(state: TurnState, prompt: Prompt) -> None:
    """Fails closed."""
    request = state.ask.request
    received = request.body.raw if prompt.body == request.body.raw else _implicit_pins(request)
    if faults := verify(prompt.body, received, active_pins(state)):
        cause = f"Nothing was sent, because the prompt failed verification: {'; '.join(faults[:5])}."
        raise ApiError(500, "verification_failed", cause)
