"""Encodes the engine's prompts for the backend, and verifies the bytes."""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from pinfold.backends.models import Model
from pinfold.backends.refusals import remedies
from pinfold.core.errors import UpstreamError
from pinfold.core.events import Event
from pinfold.core.json import dump, load
from pinfold.core.message import SYSTEM_ROLES
from pinfold.core.pin import Pin
from pinfold.core.threads import compute
from pinfold.engine.branch import BranchEditor
from pinfold.engine.prompt import ChatPrompt, chat_faults, protected_part, refuse_faults, with_tools
from pinfold.engine.turn import TurnCompiler
from pinfold.gateway.request import TurnRequest
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.protect.verify import verify_translation
from pinfold.store import ids
from pinfold.wire.body import Body
from pinfold.wire.chat.reply import Reply
from pinfold.wire.chat.request import ChatRequest
from pinfold.wire.outgoing import Change, Encoded, NativeRequest, Outgoing, merged
from pinfold.wire.registry import APIS

# ----------------------------------------------------------------------------------------------------------------------
# Writes prompts in one backend's API, and adapts to what that backend refuses.

_MOST_REMEDIES = 6
# Keys of a branch's state. Thinking that an edit has voided stays void on every later turn of that branch.
_DROPS_VOID_THINKING, _VOID_THROUGH = "gateway.drops_void_thinking", "gateway.void_through"


class PromptEncoder:
    """Writes chat prompts in a backend's API, and mends those that it refuses. It sends nothing itself."""

    def __init__(self, model: Model, tenant: str, branch_state: MutableMapping[str, str] | None = None) -> None:
        self._model, self._tenant = model, tenant
        self.branch_state = {} if branch_state is None else branch_state
        self._habits = self._proven = model.habits(tenant)
        if _DROPS_VOID_THINKING in self.branch_state or _VOID_THROUGH in self.branch_state:
            drops, through = _DROPS_VOID_THINKING in self.branch_state, self.branch_state.get(_VOID_THROUGH, "")
            self._habits = self._proven = replace(self._habits, drops_void_thinking=drops, void_through=through)
        self._remedies_tried = 0

    def encode(self, outgoing: Outgoing) -> Encoded:
        return self._model.api.encode(replace(outgoing, habits=self._habits))

    def mend(self, error: UpstreamError, outgoing: Outgoing, refused: Encoded) -> str | None:
        """Takes up the first remedy that changes the request, and returns its cause. None if there is none."""
        api = self._model.api

        def signatures() -> list[str]:
            return api.signatures(list(map(load, outgoing.prompt.items))) if outgoing.protects else []

        if self._remedies_tried < _MOST_REMEDIES:
            for habits, cause in remedies(error, refused.body.raw, self._habits, signatures):
                if api.encode(replace(outgoing, habits=habits)).body.raw != refused.body.raw:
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
# Takes a turn's prompts from chat form to verified bytes.


class Prompt(Struct, frozen=True):
    """One round's prompt at each stage: the engine's chat form, the encoder's input, and the bytes to send."""

    compiled: ChatPrompt
    outgoing: Outgoing
    encoded: Encoded
    """In the backend's API. These are the bytes that are verified, logged and sent."""

    @property
    def chat(self) -> Body:
        return self.outgoing.prompt


class PromptWriter:
    """Gets each of a turn's prompts from the engine, encodes it and verifies the bytes."""

    def __init__(self, setup: TurnSetup, compiler: TurnCompiler) -> None:
        self._request, self._model, self._inputs, self._compiler = setup.request, setup.model, setup.inputs, compiler
        self.encoder = PromptEncoder(setup.model, setup.inputs.tenant, compiler.branch.state)

    async def next_prompt(self) -> Prompt:
        """The next round's prompt: fitted, encoded and verified."""
        prompt = await compute(self._inputs.heavy, self.write, await self._compiler.fit())
        changes = [*self._request.changes, *prompt.compiled.changes, *prompt.encoded.changes]
        _log_changes(self._compiler.branch, merged(changes))
        await self.verify(prompt)
        return prompt

    def write(self, compiled: ChatPrompt, is_side_call: bool = False) -> Prompt:
        request, chat, client_api = self._request, self._request.chat, APIS[self._request.wire]
        is_chat_throughout = client_api.is_stored_form and client_api is self._model.api
        outgoing = Outgoing(
            compiled.body,
            chat.body,
            NativeRequest(chat.body.fields) if is_chat_throughout else request.original,
            client_api,
            protects=self._inputs.applies,
            is_side_call=is_side_call,
            has_late_system=chat.has_late_system,
            tail=compiled.tail,
            output_room=compiled.output_room,
            cache=self._inputs.resources.parser.encodings,
        )
        return Prompt(compiled, outgoing, self.encoder.encode(outgoing))

    async def count(self, compiled: ChatPrompt) -> int | None:
        prompt = await compute(self._inputs.heavy, self.write, compiled)
        return await self._model.count(prompt.encoded, self._request.headers)

    async def verify(self, prompt: Prompt) -> None:
        """Raises ApiError if the bytes that would leave lack any protected text."""
        if self._inputs.applies:
            checked = self._request, self._model, prompt, self._compiler.pins.all
            refuse_faults(await compute(self._inputs.heavy, _faults, *checked))


def _log_changes(branch: BranchEditor, changes: Iterable[Change]) -> None:
    """A change is logged when it starts, differs or stops, not again on every turn that it holds for."""
    before, now = branch.standing, {}
    for name, reason, data in changes:
        now[name] = ids.digest(b"", dump(data), size=6).hex()
        if before.get(name) != now[name]:
            facts = {key: value for key, value in data.items() if key != "refs"}
            branch.log(Event(f"request.{name}", "gateway", reason, tuple(data.get("refs", ())), data=facts))
    if "pinned" in before and "pinned" not in now:
        branch.log(Event("request.pinned", "gateway", "no pin is added any more", data={"pins": []}))
    if "tools_deferred" in before and "tools_deferred" not in now:
        branch.log(Event("request.tools_deferred", "gateway", "no tool is deferred any more", data={"deferred": []}))
    branch.standing = now


def _faults(request: TurnRequest, model: Model, prompt: Prompt, pins: Sequence[Pin]) -> list[str]:
    api, sent, deferred = model.api.name, prompt.encoded.body.raw, prompt.compiled.deferred
    if model.api.is_stored_form:
        return chat_faults(sent, request.chat, pins, deferred)
    clients_own = request.original.verbatim if request.original else None
    if clients_own and sent == clients_own.raw and not pins:
        return []
    received, chat = protected_part(request.chat), _protected_part_of_prompt(prompt.chat, request.chat)
    return verify_translation(api, sent, chat, received, pins, deferred, same_api=request.wire == api)


def _protected_part_of_prompt(prompt: Body, request: ChatRequest) -> bytes:
    """The protected part of a prompt in chat form. Its pins are looked for in its translation."""
    clients = {message.raw: message.role for message in request.system + request.history}
    first, *rest = prompt.items
    kept = [raw for raw in rest if (clients.get(raw) or load(raw)["role"]) in SYSTEM_ROLES]
    return with_tools(prompt, [first, *kept])
