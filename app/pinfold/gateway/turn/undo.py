"""Carries out operators' requests to undo the edits that a model made under `editor`."""

from collections.abc import Mapping

from pinfold.core.message import from_runs
from pinfold.core.view import Insert, Restore, Withdraw
from pinfold.gateway.turn.branch import BranchEditor
from pinfold.policies.editor import BATCH_PREFIX, Batch, notes, stored_batches
from pinfold.store import events
from pinfold.store.database import Database

_ACTOR = "operator"
_REASON = "an operator undid the model's edit"


async def apply_undos(branch: BranchEditor, database: Database, conversation: str) -> None:
    """Reads the database only if the branch has a batch to undo."""
    if not any(key.startswith(BATCH_PREFIX) for key in branch.state):
        return
    asked = await database.read(lambda connection: events.requested(connection, conversation))
    if not any(BATCH_PREFIX + name in branch.state for name in asked):
        return
    batches = stored_batches(branch.state)
    for name, request in reversed(_with_dependants(batches, {name: row.id for name, row in asked.items()}).items()):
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
