"""A turn in progress."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pinfold.backends.models import Model
from pinfold.core.events import Event
from pinfold.core.message import Message
from pinfold.core.pin import Pin
from pinfold.core.profile import Profile
from pinfold.core.snapshot import Snapshot
from pinfold.core.view import Item
from pinfold.gateway.lineage.carry_forward import Branch
from pinfold.gateway.lineage.find_parent import Origin
from pinfold.gateway.lineage.history_keys import HistoryKeys
from pinfold.gateway.request import TurnRequest
from pinfold.gateway.services import Services
from pinfold.gateway.turn.sizes import Budget
from pinfold.policies.context import PolicyContext
from pinfold.store import ids
from pinfold.store.pins import InForce
from pinfold.store.records import Record


@dataclass(eq=False)
class TurnState:
    parts: Services
    ask: TurnRequest
    profile_name: str
    model: Model
    keys: HistoryKeys
    origin: Origin
    base: Record
    in_force: InForce
    branch: Branch
    """As the request found it. `work.context` has the edits and hidden rounds since."""
    work: PolicyContext
    budget: Budget
    heavy: bool
    """Whether there is enough text that even linear work should leave the event loop."""
    standing: dict[str, str] = field(default_factory=dict)
    blocked_rounds: int = 0

    @property
    def profile(self) -> Profile:
        return self.parts.settings.profiles[self.profile_name]

    @property
    def applies(self) -> bool:
        return self.profile.mode == "apply"

    @property
    def edited(self) -> bool:
        base = self.base.snapshot
        return self.work.edits > 0 or (base.edited and base.mode == self.profile.mode)

    @property
    def last_round(self) -> bool:
        return self.work.round + 1 >= self.profile.max_rounds

    @property
    def guards(self) -> list[Pin]:
        return [pin for pin in self.in_force.registry if pin.guard] if self.applies else []

    @property
    def cache_salt(self) -> dict[str, str]:
        """Keeps one tenant from timing another's cached prefixes. A client's own salt divides the tenant further."""
        if not self.ask.caller.keyed:
            return {}
        own = str(self.ask.request.options.get("cache_salt") or "")
        return {"cache_salt": ids.digest(self.parts.database.secret, "cache", self.ask.caller.tenant, own).hex()}

    def add_hidden(self, messages: Sequence[Message]) -> None:
        """Splices a hidden step into the branch."""
        context = self.work.context
        numbers = range(len(context.transcript), len(context.transcript) + len(messages))
        self.work.context = replace(
            context,
            transcript=(*context.transcript, *messages),
            order=(*context.order, *numbers),
            view=(*context.view, *map(Item, numbers)),
            held=frozenset(numbers[1:]) | context.held,
            hidden=context.hidden.union(numbers),
            arrived=numbers[0],
        )
        refs = tuple(f"m{number}" for number in numbers)
        self.work.events.append(Event("request.spliced", "gateway", "a hidden round joins later prompts", refs))

    def snapshot(self, *, sent: tuple[bytes, ...], reply: bytes = b"", answer: bytes = b"") -> Snapshot:
        context, request = self.work.context, self.ask.request
        return Snapshot(
            request=request.fragments,
            received=self.ask.received or request.fragments,
            sent=sent,
            reply=(reply,) if reply else (),
            answer=(answer,) if answer else (),
            transcript=tuple([message.raw for message in context.transcript]),
            history=self.branch.history,
            order=tuple(context.order),
            view=context.view,
            pins=context.pins,
            registry=self.in_force.registry,
            state=tuple(self.work.state.items()),
            standing=tuple(self.standing.items()),
            mode=self.profile.mode,
            edited=self.edited,
            gauge=self.budget.gauge if self.applies else None,
        )
