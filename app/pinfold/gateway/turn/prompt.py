"""Builds the request for one upstream call, encodes it for the backend, and verifies it."""

import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pinfold.backends.models import Model
from pinfold.backends.refusals import remedies
from pinfold.compiler.render import pin_block, render
from pinfold.core.caches import Cache
from pinfold.core.context import Context
from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.events import Event
from pinfold.core.json import dump, load
from pinfold.core.message import SYSTEM_ROLES
from pinfold.core.pin import Pin
from pinfold.gateway.turn.branch import BranchEditor
from pinfold.gateway.turn.pins import RequiredPins
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.gateway.turn.sizes import PromptSizes
from pinfold.policies.base import Offer, Tool
from pinfold.protect.verify import verify, verify_translation
from pinfold.store import ids
from pinfold.wire.body import Body, assemble
from pinfold.wire.chat.reply import Reply
from pinfold.wire.chat.request import ChatRequest
from pinfold.wire.outgoing import Change, Encoded, Original, Outgoing, merged

# ----------------------------------------------------------------------------------------------------------------------
# Writes prompts in one backend's API, and adapts to what that backend refuses.

_MOST_REMEDIES = 6
# Keys of a branch's state. Thinking that an edit has voided stays void on every later turn of that branch.
_DROPS_VOID_THINKING, _VOID_THROUGH = "gateway.drops_void_thinking", "gateway.void_through"


class PromptEncoder:
    def __init__(self, model: Model, tenant: str, branch_state: MutableMapping[str, str] | None = None) -> None:
        self._model, self._tenant = model, tenant
        self.branch_state = {} if branch_state is None else branch_state
        self._habits = self._proven = model.habits(tenant)
        if _DROPS_VOID_THINKING in self.branch_state or _VOID_THROUGH in self.branch_state:
            drops, through = _DROPS_VOID_THINKING in self.branch_state, self.branch_state.get(_VOID_THROUGH, "")
            self._habits = self._proven = replace(self._habits, drops_void_thinking=drops, void_through=through)
        self._remedies_tried = 0

    def encode(self, outgoing: Outgoing) -> Encoded:
        return self._model.upstream.encode(replace(outgoing, habits=self._habits))

    def mend(self, error: UpstreamError, outgoing: Outgoing, refused: Encoded) -> str | None:
        """Takes up the first remedy that changes the request, and returns its cause. None if there is none."""
        upstream = self._model.upstream

        def signatures() -> list[str]:
            return upstream.signatures(list(map(load, outgoing.prompt.items))) if outgoing.protects else []

        if self._remedies_tried < _MOST_REMEDIES:
            for habits, cause in remedies(error, refused.body.raw, self._habits, signatures):
                if upstream.encode(replace(outgoing, habits=habits)).body.raw != refused.body.raw:
                    self._habits = habits
                    self._remedies_tried += 1
                    return cause
        return None

    def succeeded(self) -> None:
        """Only a remedy that has worked is passed on to later turns, since a client can provoke any error's wording."""
        habits = self._habits
        if habits is self._proven:
            return
        self._proven = habits
        self._model.learn_habits(self._tenant, habits)
        self.branch_state.pop(_DROPS_VOID_THINKING, None)
        if habits.drops_void_thinking:
            self.branch_state[_DROPS_VOID_THINKING] = "yes"
        if habits.void_through:
            self.branch_state[_VOID_THROUGH] = habits.void_through

    async def complete(
        self, outgoing: Outgoing, encoded: Encoded, call: Callable[[Encoded], Awaitable[Reply]]
    ) -> Reply:
        """Makes a call that is no round, again and again for as long as a remedy changes it."""
        while True:
            try:
                reply = await call(encoded)
            except UpstreamError as error:
                if not self.mend(error, outgoing, encoded):
                    raise
                encoded = self.encode(outgoing)
            else:
                self.succeeded()
                return reply


# ----------------------------------------------------------------------------------------------------------------------
# Builds the request for one upstream call: in chat form, and then in the backend's API.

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


class Prompt(Struct, frozen=True):
    outgoing: Outgoing
    encoded: Encoded
    """In the backend's API. These are the bytes that are verified, logged and sent."""
    tools: Mapping[str, Tool]
    """The proxy tools whose calls are the gateway's to run."""
    changes: list[Change]
    expects_calls: bool = False
    """Whether they are listed and open. Under `tool_choice: "none"`, backends leave any call as text by design."""
    deferred: tuple[int, ...] = ()
    """The places, in the client's list, of the tools that `defer_tools` leaves out."""

    @property
    def chat(self) -> Body:
        return self.outgoing.prompt


class PromptBuilder:
    def __init__(
        self,
        setup: TurnSetup,
        branch: BranchEditor,
        sizes: PromptSizes,
        required: RequiredPins,
        cache: Cache[bytes, Any],
    ) -> None:
        self._setup, self._branch, self._sizes, self._registry = setup, branch, sizes, required.registry
        self._chat, self._cache = setup.request.chat, cache
        self.sender = PromptEncoder(setup.model, setup.request.caller.tenant, branch.state)

    def unchanged(self) -> Prompt:
        """For `off` and `observe`. The salt is a matter of isolation, so it is added even here."""
        changes: list[Change] = []
        return self._encoded(_body(self._chat, None, self._setup.cache_salt, changes), changes)

    def build(self, context: Context, offer: Offer, fields: Mapping[str, Any] | None = None) -> Prompt:
        """`fields` is for a side call, and overrides the request's own; None as a value removes one."""
        chat, changes = self._chat, list[Change]()
        messages = self._messages(context, offer, changes)
        own = {**self._round_fields(offer, changes), **self._setup.cache_salt, **(fields or {})}
        if listed := self._tools(offer, changes):
            own["tools"] = listed
        expects_calls = bool(offer.tools) and own.get("tool_choice", chat.options.get("tool_choice")) != "none"
        tools = ProxyTools([*offer.tools, *offer.unlisted], chat.tools.names)
        prompt = self._encoded(_body(chat, messages, own, changes), changes, is_side_call=fields is not None)
        deferred = offer.deferral.places if offer.deferral else ()
        return replace(prompt, tools=tools, expects_calls=expects_calls, deferred=deferred)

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

    def _encoded(self, body: Body, changes: list[Change], *, is_side_call: bool = False) -> Prompt:
        setup, chat, request = self._setup, self._chat, self._setup.request
        is_chat_throughout = request.wire == setup.model.upstream.api == "chat"
        outgoing = Outgoing(
            body,
            chat.body,
            Original(chat.body.fields) if is_chat_throughout else request.original,
            request.wire,
            protects=setup.applies,
            is_side_call=is_side_call,
            has_late_system=chat.has_late_system,
            tail=pin_block(self._registry, "tail") if setup.applies else "",
            output_room=self._sizes.output_room,
            cache=self._cache,
        )
        encoded = self.sender.encode(outgoing)
        return Prompt(outgoing, encoded, {}, merged([*request.changes, *changes, *encoded.changes]))

    @property
    def _is_last_round(self) -> bool:
        return self._setup.is_last_round(self._branch.round)

    def _messages(self, context: Context, offer: Offer, changes: list[Change]) -> list[bytes] | None:
        """Renders the messages. Returns None if the client's need no change."""
        registry, displaced = self._registry, self._displaced(context)
        touched = context.view is not self._branch.context.view or self._branch.edited or context.hidden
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
        ranks = {number: rank for rank, number in enumerate(self._setup.carried.history)} if context.pins else {}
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
        if chat.stream and not chat.wants_usage and self._setup.model.upstream.api == "chat":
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


def log_changes(branch: BranchEditor, prompt: Prompt) -> None:
    """A change is logged when it starts, differs or stops, not again on every turn that it holds for."""
    before, now = branch.standing, {}
    for name, reason, data in prompt.changes:
        now[name] = ids.digest(b"", dump(data), size=6).hex()
        if before.get(name) != now[name]:
            facts = {key: value for key, value in data.items() if key != "refs"}
            branch.log(Event(f"request.{name}", "gateway", reason, tuple(data.get("refs", ())), data=facts))
    if "pinned" in before and "pinned" not in now:
        branch.log(Event("request.pinned", "gateway", "no pin is added any more", data={"pins": []}))
    if "tools_deferred" in before and "tools_deferred" not in now:
        branch.log(Event("request.tools_deferred", "gateway", "no tool is deferred any more", data={"deferred": []}))
    branch.standing = now


# ----------------------------------------------------------------------------------------------------------------------
# The check that every prompt must pass before it is sent.


def verify_prompt(setup: TurnSetup, prompt: Prompt, required: RequiredPins) -> None:
    """Raises ApiError if the bytes that would leave lack any protected text."""
    if setup.applies and (faults := _faults(setup, prompt, required)):
        cause = f"Nothing was sent, because the prompt failed verification: {'; '.join(faults[:5])}."
        raise ApiError(500, "verification_failed", cause)


def _faults(setup: TurnSetup, prompt: Prompt, required: RequiredPins) -> list[str]:
    request, api, sent = setup.request, setup.model.upstream.api, prompt.encoded.body.raw
    if api == "chat":
        received = sent if sent == request.chat.body.raw else _protected_part(request.chat)
        return verify(sent, received, required.all, prompt.deferred)
    clients_own = request.original.verbatim if request.original else None
    if clients_own and sent == clients_own.raw and not required.all:
        return []
    received, chat = _protected_part(request.chat), _protected_part_of_prompt(prompt.chat, request.chat)
    return verify_translation(api, sent, chat, received, required.all, prompt.deferred, same_api=request.wire == api)


def _protected_part(chat: ChatRequest) -> bytes:
    """The request's system messages and tools. The verifier has no use for the history, which may be far larger."""
    first, *rest = chat.system + chat.history
    return _with_tools(chat.body, [first.raw, *[message.raw for message in rest if message.role in SYSTEM_ROLES]])


def _protected_part_of_prompt(prompt: Body, request: ChatRequest) -> bytes:
    """The protected part of a prompt in chat form. Its pins are looked for in its translation."""
    clients = {message.raw: message.role for message in request.system + request.history}
    first, *rest = prompt.items
    kept = [raw for raw in rest if (clients.get(raw) or load(raw)["role"]) in SYSTEM_ROLES]
    return _with_tools(prompt, [first, *kept])


def _with_tools(body: Body, messages: list[bytes]) -> bytes:
    return b"".join(assemble({"tools": body.fields.get("tools", b"null"), "messages": b""}, messages))
