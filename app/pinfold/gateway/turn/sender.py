"""Writes prompts in one backend's API, and adapts to what that backend refuses."""

from collections.abc import Awaitable, Callable, MutableMapping

from msgspec.structs import replace

from pinfold.backends.models import Model
from pinfold.backends.remedies import remedies
from pinfold.core.errors import UpstreamError
from pinfold.core.json import load
from pinfold.wire.chat.reply import Reply
from pinfold.wire.outgoing import Encoded, Outgoing

_MOST_REMEDIES = 6
# Keys of a branch's state. Thinking that an edit has voided stays void on every later turn of that branch.
_DROPS_VOID_THINKING, _VOID_THROUGH = "gateway.drops_void_thinking", "gateway.void_through"


class Sender:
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
