"""Batches of a model's edits, and taking one back when an operator asks."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

import msgspec
from msgspec import Struct

from pinfold.core.edit import Edit, Insert, Restore, Withdraw
from pinfold.core.events import Event
from pinfold.core.refs import Runs, from_runs, to_runs
from pinfold.core.view import Item
from pinfold.policies.context import PolicyContext
from pinfold.policies.editor.rewriting import notes
from pinfold.store import undos

_PREFIX = "batch."
_ACTOR = "operator"
_REASON = "an operator undid the model's edit"


class _Batch(Struct):
    """Kept in the branch's state, so an undo reaches every branch that has the batch and no other."""

    call: int
    """The hidden message that asked for it."""
    touched: Runs
    notes: dict[str, Item | None]
    """Each note that it changed, as it was before."""


def apply_batch(work: PolicyContext, edits: Sequence[Edit], touched: Sequence[int]) -> None:
    """For a tool to call. Each edit's event names the batch."""
    name, logged, before = secrets.token_hex(8), len(work.events), notes(work.context)
    work.apply_all(edits)
    after = notes(work.context)
    changed = {note: before.get(note) for note in before | after if before.get(note) != after.get(note)}
    batch = _Batch(len(work.context.transcript), to_runs(touched), changed)
    work.state[_PREFIX + name] = msgspec.json.encode(batch).decode()
    work.events[logged:] = [msgspec.structs.replace(event, data={"batch": name}) for event in work.events[logged:]]


async def take_back(work: PolicyContext) -> None:
    """Carries out the undos that wait for this branch. It costs nothing unless the branch has a batch."""
    if not any(key.startswith(_PREFIX) for key in work.state):
        return
    asked = await work.database.read(lambda connection: undos.requested(connection, work.vault.conversation))
    for key in reversed([key for key in work.state if key.removeprefix(_PREFIX) in asked]):
        batch, logged = msgspec.json.decode(work.state.pop(key), type=_Batch), len(work.events)
        _restore(work, batch)
        _unsplice(work, batch.call)
        facts = {"undo": asked[key.removeprefix(_PREFIX)].id}
        work.events[logged:] = [msgspec.structs.replace(event, data=facts) for event in work.events[logged:]]


def _restore(work: PolicyContext, batch: _Batch) -> None:
    """Later rewrites of the same text go too, since they may have been made from this one."""
    touched = set(from_runs(batch.touched))
    for item in work.context.view:
        if item.change == "rewritten" and touched.intersection(item.numbers):
            work.apply(Restore(item.numbers[0], actor=_ACTOR, reason=_REASON))
    for name, earlier in batch.notes.items():
        if note := notes(work.context).get(name):
            work.apply(Withdraw(note, actor=_ACTOR, reason=_REASON))
        if earlier and earlier.text:
            near, last = tuple(from_runs(earlier.quotes)), work.context.view[-1].number
            work.apply(Insert(near, earlier.text, "rewritten", last, actor=_ACTOR, reason=_REASON))


def _unsplice(work: PolicyContext, call: int) -> None:
    """The call holds all that the model wrote. Folded, it could be quoted or recalled, so its step is taken out."""
    if call not in work.context.hidden:
        return
    if any(call in from_runs(item.covers) for item in work.context.view):
        work.apply(Restore(call, actor=_ACTOR, reason=_REASON))
    context = work.context
    step = set(range(call, call + 1 + len(context.transcript[call].calls)))
    own = notes(context).values()
    view = tuple(
        item for item in context.view if item in own or step.isdisjoint(item.numbers or from_runs(item.quotes))
    )
    order = tuple(number for number in context.order if number not in step)
    work.context = replace(context, view=view, order=order, hidden=context.hidden - step)
    refs = tuple(f"m{number}" for number in sorted(step))
    work.events.append(Event("edit.withdrawn", _ACTOR, _REASON, refs, context.size, work.context.size))
    work.edits += 1
