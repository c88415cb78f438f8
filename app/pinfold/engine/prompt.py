"""Writes a branch as a chat request, and checks that such a request holds all that is protected."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pinfold.compiler.render import pin_block, render
from pinfold.core.context import Context
from pinfold.core.errors import ApiError
from pinfold.core.json import dump
from pinfold.core.message import SYSTEM_ROLES
from pinfold.core.pin import Pin
from pinfold.engine.branch import BranchEditor
from pinfold.engine.inputs import TurnInputs
from pinfold.engine.sizes import PromptSizes
from pinfold.policies.base import Offer, Tool
from pinfold.protect.verify import verify
from pinfold.wire.body import Body, assemble
from pinfold.wire.chat.request import ChatRequest
from pinfold.wire.outgoing import Change

_BARE_NAME = re.compile(r"\W*(?:functions[.:])?([\w-]*)")


class ProxyTools(Mapping[str, Tool]):
    """The proxy's tools by name. Models can leave a template's tokens around one, as in `readChunk<|channel|>`."""

    def __init__(self, tools: Iterable[Tool], client_names: Collection[str]) -> None:
        self._tools, self._client_names = {tool.name: tool for tool in tools}, client_names

    def __getitem__(self, name: str) -> Tool:
        bare = None if name in self._client_names else _BARE_NAME.match(name)
        return self._tools[bare[1] if bare else name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tools)

    def __len__(self) -> int:
        return len(self._tools)


class ChatPrompt(Struct, frozen=True):
    """The request for one upstream call, in chat form."""

    body: Body
    changes: list[Change]
    """How it differs from the client's request, besides the edits."""
    output_room: int
    """The output limit for an API that requires one, where the client set none."""
    tail: str = ""
    """The block of pins that ends it."""
    tools: Mapping[str, Tool] = {}
    """The proxy tools whose calls are the gateway's to run."""
    expects_calls: bool = False
    """Whether they are listed and open. Under `tool_choice: "none"`, backends leave any call as text by design."""
    deferred: tuple[int, ...] = ()
    """The places, in the client's list, of the tools that `defer_tools` leaves out."""


class PromptBuilder:
    def __init__(self, inputs: TurnInputs, branch: BranchEditor, sizes: PromptSizes) -> None:
        self._inputs, self._branch, self._sizes = inputs, branch, sizes
        self._chat, self._registry = inputs.chat, inputs.pins.registry

    def unchanged(self) -> ChatPrompt:
        """For `off` and `observe`. The salt is a matter of isolation, so it is added even here."""
        changes: list[Change] = []
        return ChatPrompt(_body(self._chat, None, self._inputs.cache_salt, changes), changes, self._sizes.output_room)

    def build(self, context: Context, offer: Offer, fields: Mapping[str, Any] | None = None) -> ChatPrompt:
        """`fields` is for a side call, and overrides the request's own; None as a value removes one."""
        chat, changes = self._chat, list[Change]()
        messages = self._messages(context, offer, changes)
        own = {**self._round_fields(offer, changes), **self._inputs.cache_salt, **(fields or {})}
        if listed := self._tools(offer, changes):
            own["tools"] = listed
        expects_calls = bool(offer.tools) and own.get("tool_choice", chat.options.get("tool_choice")) != "none"
        tools = ProxyTools([*offer.tools, *offer.unlisted], chat.tools.names)
        deferred = offer.deferral.places if offer.deferral else ()
        body, tail = _body(chat, messages, own, changes), pin_block(self._registry, "tail")
        return ChatPrompt(body, changes, self._sizes.output_room, tail, tools, expects_calls, deferred)

    def _tools(self, offer: Offer, changes: list[Change]) -> bytes | None:
        """The client's tools less those deferred, and then the proxy's. Returns None if the list needs no change."""
        chat, deferral = self._chat, offer.deferral
        must_call_client = self._is_last_round and chat.options.get("tool_choice") == "required"
        added = [] if must_call_client else [tool.written for tool in offer.tools]
        if not (added or deferral):
            return None
        if added:
            changes.append(Change("tools_added", "the proxy's tools", {"tools": [tool.name for tool in offer.tools]}))
        if deferral:
            facts = {"deferred": list(deferral.places), "tokens": deferral.tokens}
            changes.append(Change("tools_deferred", "these of the client's tools are listed, but not loaded", facts))
        clients = deferral.sent if deferral else [chat.tools.raw[1:-1]] if chat.tools.raw else []
        return b"[" + b",".join([*clients, *added]) + b"]"

    @property
    def _is_last_round(self) -> bool:
        return self._inputs.is_last_round(self._branch.round)

    def _messages(self, context: Context, offer: Offer, changes: list[Change]) -> list[bytes] | None:
        """Renders the messages. Returns None if the client's need no change."""
        registry, displaced = self._registry, self._displaced(context)
        touched = context.view is not self._branch.context.view or self._branch.edited or bool(context.hidden)
        # A later system message may go in the user role, between markers that no other text may then have.
        touched = touched or (self._chat.has_late_system and any(map(context.imitates, context.order)))
        if not (touched or registry or displaced or offer.instructions or offer.labels):
            return None
        if pins := [f"{pin.id}@{pin.version}" for pin in (*registry, *displaced)]:
            changes.append(Change("pinned", "these pins are added to the prompt", {"pins": pins}))
        if offer.instructions or offer.labels:
            changes.append(Change("instructed", "the profile's instructions, and refs for the model", {}))
        if quoted := [f"m{n}" for n in context.order if context.transcript[n].imitates and context.imitates(n)]:
            changes.append(Change("quoted", "text that imitates the gateway's markers is flagged", {"refs": quoted}))
        return render(self._chat.system, context, registry, instructions=offer.instructions, labels=offer.labels)

    def _displaced(self, context: Context) -> list[Pin]:
        """The pins that the client's own messages do not show verbatim and in order."""
        ranks = {number: rank for rank, number in enumerate(self._inputs.carried.history)} if context.pins else {}
        displaced, reached = [], 0
        for pin in context.pins:
            number = pin.number or 0
            if ranks.get(number, -1) < (0 if pin.file else reached) or context.transcript[number].imitates:
                displaced.append(pin)
            if not pin.file:
                reached = max(reached, ranks.get(number, 0))
        return displaced

    def _round_fields(self, offer: Offer, changes: list[Change]) -> dict[str, Any]:
        """The request fields that the gateway sets for this round."""
        chat, fields = self._chat, dict(offer.fields)
        if fields:
            changes.append(Change("steered", "the profile sets these fields", {"fields": sorted(fields)}))
        if offer.tools and self._is_last_round and chat.options.get("tool_choice") in (None, "auto"):
            fields["tool_choice"] = "none"
            changes.append(Change("capped", "the last round of a turn must answer", {}))
        if chat.stream and not chat.wants_usage and self._inputs.must_ask_for_usage:
            fields["stream_options"] = {**(chat.options.get("stream_options") or {}), "include_usage": True}
            changes.append(Change("usage_asked", "the size of the prompt is needed", {}))
        if clamped := self._sizes.clamped():
            fields |= {name: clamped for name in ("max_tokens", "max_completion_tokens") if chat.options.get(name)}
            facts = {"asked": min(chat.output_limit or 0, 2**31), "sent": clamped}
            changes.append(Change("clamped", "the output limit does not fit beside the prompt", facts))
        return fields


def _body(chat: ChatRequest, messages: list[bytes] | None, fields: Mapping[str, Any], changes: list[Change]) -> Body:
    if messages is None and not fields:
        return replace(chat.body, pieces=chat.fragments)
    if "cache_salt" in fields:
        changes.append(Change("salted", "the tenant has a prefix cache of its own", {}))
    written = {name: value if isinstance(value, bytes) else dump(value) for name, value in fields.items()}
    kept = {name: value for name, value in (chat.body.fields | written).items() if fields.get(name, ...) is not None}
    raws = [message.raw for message in chat.system + chat.history] if messages is None else messages
    return Body.of(kept, raws)


# ----------------------------------------------------------------------------------------------------------------------
# The check that every prompt must pass before it is sent.


def refuse_faults(faults: Sequence[str]) -> None:
    if faults:
        cause = f"Nothing was sent, because the prompt failed verification: {'; '.join(faults[:5])}."
        raise ApiError(500, "verification_failed", cause)


def chat_faults(sent: bytes, request: ChatRequest, pins: Sequence[Pin], deferred: Collection[int]) -> list[str]:
    """The protected text that a chat body lacks."""
    return verify(sent, sent if sent == request.body.raw else protected_part(request), pins, deferred)


def protected_part(chat: ChatRequest) -> bytes:
    """The request's system messages and tools. The verifier has no use for the history, which may be far larger."""
    first, *rest = chat.system + chat.history
    return with_tools(chat.body, [first.raw, *[message.raw for message in rest if message.role in SYSTEM_ROLES]])


def with_tools(body: Body, messages: list[bytes]) -> bytes:
    return b"".join(assemble({"tools": body.fields.get("tools", b"null"), "messages": b""}, messages))
