"""Records each batch of a model's edits, so that an operator can undo it later."""

import secrets
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from pinfold.core.edit import Edit
from pinfold.core.refs import Runs, to_runs
from pinfold.core.view import Item
from pinfold.policies.context import PolicyContext
from pinfold.policies.editor.rewriting import notes

BATCH_PREFIX = "batch."


class Batch(Struct):
    """Kept in the branch's state, so an undo reaches every branch that has the batch and no other."""

    call: int
    """The hidden message that asked for it."""
    touched: Runs
    notes: dict[str, Item | None]
    """Each note that it changed, as it was before."""


def apply_batch(work: PolicyContext, edits: Sequence[Edit], touched: Sequence[int]) -> None:
    """Applies the edits of one tool call. Each edit's event names the batch."""
    name, before = secrets.token_hex(8), notes(work.context)
    work.apply_all(edits, batch=name)
    after = notes(work.context)
    changed = {note: before.get(note) for note in before | after if before.get(note) != after.get(note)}
    batch = Batch(len(work.context.transcript), to_runs(touched), changed)
    work.state[BATCH_PREFIX + name] = msgspec.json.encode(batch).decode()


def stored_batches(state: Mapping[str, str]) -> dict[str, Batch]:
    """A branch's batches by name, oldest first."""
    return {
        key.removeprefix(BATCH_PREFIX): msgspec.json.decode(value, type=Batch)
        for key, value in state.items()
        if key.startswith(BATCH_PREFIX)
    }
