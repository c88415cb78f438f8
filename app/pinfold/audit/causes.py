"""Which event accounts for each part of a view. An event counts only if it was committed with the change itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import Row

from pinfold.core.refs import from_runs, parse_ref
from pinfold.core.snapshot import Snapshot
from pinfold.core.view import Item, View

Logged = Row[Any]
"""A row of the events table."""

_SHAPE_NOTHING = ("edit.rejected", "edit.restored", "edit.withdrawn", "edit.recalled")


@dataclass(frozen=True)
class Causes:
    items: Mapping[Item, Logged] = field(default_factory=dict)
    """For edited messages and for blocks."""
    folded: Mapping[int, Logged] = field(default_factory=dict)
    spliced: Mapping[int, Logged] = field(default_factory=dict)
    pins: Mapping[str, Logged] = field(default_factory=dict)
    """Where each marked or detected pin was found."""
    standing: Mapping[str, Logged] = field(default_factory=dict)
    """The `request.*` changes in force, by name."""

    def after(self, base: Snapshot, snapshot: Snapshot, events: Sequence[Logged]) -> "Causes":
        causes = self._with_notices(snapshot, events)
        before, view = base.view, snapshot.view
        if view is before or (view[: len(before)] == before and all(map(is_whole, view[len(before) :]))):
            return causes
        return causes._with_edits(before, view, [event for event in events if event.type.startswith("edit.")])

    def _with_notices(self, snapshot: Snapshot, events: Sequence[Logged]) -> "Causes":
        standing = {**self.standing, **{event.type.removeprefix("request."): event for event in events}}
        spliced = {n: event for event in events if event.type == "request.spliced" for n in numbers(event)}
        pins = {str(fact(event, "pin")): event for event in events if event.type == "pin.created"}
        return replace(
            self,
            standing={name: standing[name] for name, _ in snapshot.standing if name in standing},
            spliced={**self.spliced, **spliced} if spliced else self.spliced,
            pins={**self.pins, **pins} if pins else self.pins,
        )

    def _with_edits(self, before: View, view: View, edits: Sequence[Logged]) -> "Causes":
        named = [(event, set(numbers(event))) for event in reversed(edits)]
        known, items = set(before), {}
        for item in view:
            if not is_whole(item):
                own = set(item.numbers or from_runs(item.quotes))
                fresh = (event for event, refs in named if event.type == f"edit.{item.change}" and refs & own)
                if event := next(fresh, None) if item not in known else self.items.get(item):
                    items[item] = event
        shaping = [(event, refs) for event, refs in named if is_edit(event) and event.type not in _SHAPE_NOTHING]
        latest = {n: event for event, refs in reversed(shaping) for n in refs}
        was = covered(before)
        found = ((n, self.folded.get(n) if n in was else latest.get(n)) for n in covered(view))
        return replace(self, items=items, folded={number: event for number, event in found if event})


def is_whole(item: Item) -> bool:
    return item.number is not None and item.change == "kept"


def covered(view: View) -> set[int]:
    return set().union(*(range(first, last + 1) for item in view for first, last in item.covers))


def is_edit(event: Logged) -> bool:
    """Leaves out the size notes of `editor`, which come with every round and take nothing from the prompt."""
    return bool(event.type.startswith("edit.") and not fact(event, "size_note"))


def unsent_edits(events: Sequence[Logged]) -> set[int]:
    """The ids of the edits that a failed turn made after its last prompt, if it sent any. No model saw them."""
    waiting: dict[str, list[int]] = {}
    unsent: set[int] = set()
    for event in events:
        if event.type.startswith("edit."):
            waiting.setdefault(event.turn, []).append(event.id)
        elif event.type in ("turn.sent", "turn.completed"):
            waiting.pop(event.turn, None)
        elif event.type == "turn.failed":
            unsent.update(waiting.pop(event.turn, ()))
    return unsent


def numbers(event: Logged) -> list[int]:
    refs = event.refs if isinstance(event.refs, list) else []
    return [ref.number for name in refs if (ref := parse_ref(str(name)))]


def fact(event: Logged | None, name: str) -> Any:
    """A tampered row may hold any JSON, and that must come out as a finding rather than a crash."""
    return event.data.get(name) if event and isinstance(event.data, dict) else None
