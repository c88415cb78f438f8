"""The branch as it changes during a turn."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from pinfold.compiler.edits import apply
from pinfold.compiler.model_note import NoteSizes
from pinfold.core.context import Context, Evidence
from pinfold.core.events import Event
from pinfold.core.message import Message, from_runs
from pinfold.core.pin import Pin
from pinfold.core.view import MODEL, Edit, Fold, Insert, Item, Rejected, Replace, Restore, Withdraw
from pinfold.engine.inputs import TurnInputs, UndoRequests
from pinfold.policies.editor import BATCH_PREFIX, Batch, notes, stored_batches


class Checkpoint(NamedTuple):
    """A branch at one moment of a turn, to which it can be rolled back."""

    context: Context
    edits: int
    applied: tuple[Edit, ...]
    state: dict[str, str]
    waiting_events: tuple[Event, ...]


class BranchEditor:
    """The only writer of a turn's context. Each change to the view leaves an event, which waits for the next commit."""

    def __init__(self, inputs: TurnInputs) -> None:
        carried, base = inputs.carried, inputs.parent.branch
        self._context = Context(
            carried.transcript,
            carried.view,
            inputs.limits.window,
            inputs.resources.parser.count,
            base.pins,
            carried.arrived,
            held=carried.held,
            hidden=carried.hidden,
            order=carried.order,
            may_ask=inputs.may_search_by_line,
        )
        self._events = [*inputs.notices, *carried.events]
        self._edited_before = base.edited and base.mode == inputs.profile.mode
        self.pins = base.pins
        """The marked and detected pins to store. Policies see the context, so its own list is not relied on."""
        self.state = dict(base.state)
        """What policies keep for the branch."""
        self.standing = dict(base.standing)
        """The `request.*` changes in force, as `Snapshot.standing`."""
        self.edits = 0
        """How many this turn has made."""
        self.applied: tuple[Edit, ...] = ()
        """The edits themselves, but for the removal of hidden steps."""
        self.assumed_note: NoteSizes | None = None
        """Under `observe`, the note that this turn would have asked for."""
        self.round = 0
        """How many hidden rounds this turn has had."""

    @property
    def context(self) -> Context:
        return self._context

    @property
    def edited(self) -> bool:
        """Whether this turn or an earlier one on the branch has made an edit."""
        return self.edits > 0 or self._edited_before

    def log(self, *events: Event) -> None:
        self._events += events

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self._context, self.edits, self.applied, dict(self.state), tuple(self._events))

    def roll_back(self, checkpoint: Checkpoint) -> None:
        """Undoes the edits since `checkpoint`, with their events. Other events stay, since they did happen."""
        earlier = {id(event) for event in checkpoint.waiting_events}
        self._events = [event for event in self._events if id(event) in earlier or not event.type.startswith("edit.")]
        self._context, self.edits, self.applied = checkpoint.context, checkpoint.edits, checkpoint.applied
        self.state.clear()  # in place, since the encoder keeps what it learns in the same dict
        self.state.update(checkpoint.state)

    @contextmanager
    def only_observing(self) -> Iterator[None]:
        """Flags the events of the block as what would have been done."""
        start = len(self._events)
        yield
        self._events[start:] = [event.observed() for event in self._events[start:]]

    def set_pins(self, pins: tuple[Pin, ...]) -> None:
        self.pins, self._context = pins, replace(self._context, pins=pins)

    def set_budget(self, budget: int, readable: bool) -> None:
        self._context = self._context.budgeted(budget, readable)

    def seek(self, words: str) -> None:
        """Notes what the model has searched for with a marked line. The next plan recalls it."""
        self._context = replace(self._context, sought=(*self._context.sought, words))
        facts = {"tool": "searchContext", "failed": False}
        self.log(Event("tool.called", MODEL, "the model searched with a marked line", data=facts))

    def set_evidence(self, evidence: Evidence) -> None:
        # A new context would be measured again.
        if evidence.passages or self._context.evidence.passages or self._context.sought:
            self._context = replace(self._context, evidence=evidence)

    def apply_all(self, edits: Iterable[Edit], **facts: Any) -> None:
        """Applies all of the edits or, if one is refused, none. `facts` become each event's data."""
        context, events, edits = self._context, [], tuple(edits)
        for edit in edits:
            before, numbers = context, _numbers(context, edit)
            try:
                context = apply(before, edit)
            except Rejected as refusal:
                self.reject(edit.actor, numbers, refusal)
                raise
            sizes = before.size, context.size
            events.append(Event(_event_type(edit), edit.actor, edit.reason, _refs(numbers), *sizes, dict(facts)))
        self._context = context
        self._events += events
        self.edits += len(edits)
        self.applied += edits

    def reject(self, actor: str, numbers: Sequence[int], refusal: Rejected) -> None:
        length = len(self._context.transcript)
        known = [number for number in numbers if 0 <= number < length] or [max(length - 1, 0)]
        self.log(Event("edit.rejected", actor, str(refusal), _refs(known), data={"protected": refusal.protected}))

    def report_failure(self, actor: str, reason: str) -> None:
        self.log(Event("policy.failed", actor, reason))

    def add_hidden(self, messages: Sequence[Message]) -> None:
        """Adds a step that the client never sees: an assistant message, and the gateway's results for its calls."""
        context = self._context
        numbers = range(len(context.transcript), len(context.transcript) + len(messages))
        self._context = replace(
            context,
            transcript=(*context.transcript, *messages),
            order=(*context.order, *numbers),
            view=(*context.view, *map(Item, numbers)),
            held=frozenset(numbers[1:]) | context.held,
            hidden=context.hidden.union(numbers),
            arrived=numbers[0],
        )
        self.log(Event("request.spliced", "gateway", "a hidden round joins later prompts", _refs(numbers)))

    def remove_hidden(self, call: int, spared: Collection[Item], actor: str, reason: str, **facts: Any) -> None:
        """Takes out the hidden step that starts at `call`, with the blocks that quote it unless they are `spared`."""
        before = self._context
        step = set(range(call, call + 1 + len(before.transcript[call].calls)))
        view = tuple(
            item for item in before.view if item in spared or step.isdisjoint(item.numbers or from_runs(item.quotes))
        )
        order = tuple(number for number in before.order if number not in step)
        self._context = replace(before, view=view, order=order, hidden=before.hidden - step)
        self.log(Event("edit.withdrawn", actor, reason, _refs(sorted(step)), before.size, self._context.size, facts))
        self.edits += 1


def _refs(numbers: Iterable[int]) -> tuple[str, ...]:
    return tuple(f"m{number}" for number in numbers)


def _event_type(edit: Edit) -> str:
    match edit:
        case Restore():
            return "edit.restored"
        case Withdraw():
            return "edit.withdrawn"
        case _:
            return f"edit.{edit.change}"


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


# ----------------------------------------------------------------------------------------------------------------------
# Carries out operators' requests to undo the edits that a model made under `editor`.

_ACTOR = "operator"
_REASON = "an operator undid the model's edit"


async def apply_undos(branch: BranchEditor, read_requests: UndoRequests | None) -> None:
    """Reads the requests only if the branch has a batch to undo."""
    if not read_requests or not any(key.startswith(BATCH_PREFIX) for key in branch.state):
        return
    asked = await read_requests()
    if not any(BATCH_PREFIX + name in branch.state for name in asked):
        return
    batches = stored_batches(branch.state)
    for name, request in reversed(_with_dependants(batches, asked).items()):
        del branch.state[BATCH_PREFIX + name]
        _restore(branch, batches[name], request)
        _remove_call(branch, batches[name].call, request)


def _with_dependants(batches: Mapping[str, Batch], requests: Mapping[str, int]) -> dict[str, int]:
    """The batches to undo, oldest first, each with the id of the request that causes it.

    A later change to the same note goes too. It holds the note's earlier text, which its own undo would bring back.
    """
    undone: dict[str, int] = {}
    by_note: dict[str, int] = {}
    for name, batch in batches.items():
        request = requests.get(name) or next((by_note[note] for note in batch.notes if note in by_note), None)
        if request:
            undone[name] = request
            by_note |= dict.fromkeys(batch.notes, request)
    return undone


def _restore(branch: BranchEditor, batch: Batch, request: int) -> None:
    """Later rewrites of the same text go too, since they may have been made from this one."""
    touched = set(from_runs(batch.touched))
    for item in branch.context.view:
        if item.change == "rewritten" and touched.intersection(item.numbers):
            branch.apply_all([Restore(item.numbers[0], actor=_ACTOR, reason=_REASON)], undo=request)
    for name, earlier in batch.notes.items():
        if note := notes(branch.context).get(name):
            branch.apply_all([Withdraw(note, actor=_ACTOR, reason=_REASON)], undo=request)
        if earlier and earlier.text:
            near, last = tuple(from_runs(earlier.quotes)), branch.context.view[-1].number
            put_back = Insert(near, earlier.text, "rewritten", last, actor=_ACTOR, reason=_REASON)
            branch.apply_all([put_back], undo=request)


def _remove_call(branch: BranchEditor, call: int, request: int) -> None:
    """The call holds all that the model wrote. Folded, it could be quoted or recalled, so its step is taken out."""
    if call not in branch.context.hidden:
        return
    if any(call in from_runs(item.covers) for item in branch.context.view):
        branch.apply_all([Restore(call, actor=_ACTOR, reason=_REASON)], undo=request)
    branch.remove_hidden(call, notes(branch.context).values(), _ACTOR, _REASON, undo=request)
