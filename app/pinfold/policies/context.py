"""What a policy may see and do during a turn."""

from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pinfold.backends.llmlingua.compressor import Compressor
from pinfold.compiler.edits import apply
from pinfold.core.context import Context
from pinfold.core.edit import Edit, Fold, Insert, Rejected, Replace, Restore, Withdraw
from pinfold.core.events import Event
from pinfold.core.json import Json
from pinfold.core.refs import from_runs
from pinfold.store.conversations import Vault
from pinfold.store.database import Database
from pinfold.wire.chat.reply import Reply
from pinfold.wire.chat.request import is_constrained


class SideCalls(Protocol):
    """Extra model calls: logged, replayable, and counted in the turn's cost. They raise ApiError on any failure."""

    async def ask(self, purpose: str, messages: Sequence[Json], **fields: Any) -> Reply:
        """Sends these messages alone, to the profile's side model. Give it optional text only."""

    async def look_ahead(self, purpose: str, context: Context, question: str = "", **fields: Any) -> Reply:
        """Sends a view to the served model as a real round would, pins verified, with a question at its end."""

    async def window(self) -> int:
        """The side model's window, in the units of `Context.count`."""

    def spawn(self, job: Coroutine[Any, Any, None]) -> None:
        """Runs a job in the background, past the end of the turn."""


@dataclass(eq=False)
class PolicyContext:
    context: Context
    state: dict[str, str]
    """Lasts for the branch, and is erased with it."""
    scratch: dict[Any, Any]
    """This replica's cache for the conversation, shared by its branches. It may be emptied at any time."""
    options: Json
    """The client's request fields, other than its messages and tools."""
    client_tools: frozenset[str]
    tenant: str
    vault: Vault
    database: Database
    compressor: Compressor | None
    side: SideCalls | None = None
    """None in a dry run and under `observe`, which call no model and store nothing of a policy's."""
    tools_possible: bool = False
    """Whether this request and this backend allow proxy tools at all."""
    round: int = 0
    """How many hidden rounds this turn has had."""
    events: list[Event] = field(default_factory=list)
    """Waiting for the next commit."""
    edits: int = 0

    @property
    def may_call_tools(self) -> bool:
        """Whether the model is free to call a proxy tool. They may be listed, for the cache's sake, when it is not."""
        constrained = is_constrained(self.options)
        return self.tools_possible and not constrained and self.options.get("tool_choice") in (None, "auto", "required")

    def apply(self, edit: Edit) -> None:
        """The only way to change the view. A refusal is logged, then raised."""
        before = self.context
        try:
            self.context = apply(before, edit)
        except Rejected as refusal:
            self.reject(edit.actor, _numbers(before, edit), refusal)
            raise
        type = {Restore: "restored", Withdraw: "withdrawn"}.get(edit.__class__) or getattr(edit, "change", "")
        refs = tuple(f"m{number}" for number in _numbers(before, edit))
        self.events.append(Event(f"edit.{type}", edit.actor, edit.reason, refs, before.size, self.context.size))
        self.edits += 1

    def apply_all(self, edits: Iterable[Edit]) -> None:
        """All of them or, if one is refused, none."""
        context, logged, count = self.context, len(self.events), self.edits
        try:
            for edit in edits:
                self.apply(edit)
        except Rejected:
            self.context, self.events[logged:-1], self.edits = context, [], count
            raise

    def reject(self, actor: str, numbers: Sequence[int], refusal: Rejected) -> None:
        known = [number for number in numbers if 0 <= number < len(self.context.transcript)]
        refs = tuple(f"m{number}" for number in known or [max(len(self.context.transcript) - 1, 0)])
        self.events.append(Event("edit.rejected", actor, str(refusal), refs, data={"protected": refusal.protected}))


def _numbers(context: Context, edit: Edit) -> Sequence[int]:
    """The messages whose place in the prompt an edit changes."""
    match edit:
        case Replace():
            return [edit.number]
        case Insert():
            return edit.numbers
        case Withdraw():
            return from_runs(edit.block.quotes)
        case Restore():
            return next((item.numbers for item in context.view if edit.number in item.numbers), [edit.number])
        case Fold():
            # Those folded before have their event already; naming them again would make the log quadratic.
            shown = {item.number for item in context.view}
            return [number for number in edit.numbers if number in shown] or edit.numbers
