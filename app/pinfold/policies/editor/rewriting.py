"""Turns the declarative edits that a model writes under `editor` into edits of the view."""

import re
from collections.abc import Sequence

from pinfold.compiler.edits import apply
from pinfold.core.context import Context
from pinfold.core.edit import MODEL, Edit, Fold, Insert, Rejected, Replace, Withdraw
from pinfold.core.json import Json
from pinfold.core.markers import marker, quote
from pinfold.core.refs import from_runs
from pinfold.core.view import Item

_RANGE = re.compile(r"m([0-9]{1,9})(?: ?- ?m?([0-9]{1,9}))?")
_NOTE = re.compile(r"\[pinfold: (n\d+), your own note\]")
_REASON = "the model edited its context"


def notes(context: Context) -> dict[str, Item]:
    """The blocks that the model has inserted, by name."""
    added = (item for item in context.view if not item.numbers)
    return {heading[1]: item for item in added if (heading := _NOTE.match(item.text or ""))}


class Rewrite:
    """Collects the edits of one `editContext` call. Each instruction sees what the ones before it have left."""

    def __init__(self, context: Context, notes_made: int) -> None:
        self.context, self.notes_made = context, notes_made
        self.edits: list[Edit] = []
        self.touched: list[int] = []
        """The messages that the batch has named so far."""

    def follow(self, instruction: Json) -> None:
        op, ref = instruction["op"], instruction.get("ref", "").strip()
        if op != "delete" and "text" not in instruction:
            raise Rejected(f"{op} needs a text")
        if op == "insert":
            self._insert(ref, instruction["text"])
        elif note := notes(self.context).get(ref):
            self._change_note(ref, note, _written(instruction, _body(self.context, note)))
        else:
            self._change(ref, instruction)

    def _add(self, edit: Edit) -> None:
        self.context = apply(self.context, edit)
        self.edits.append(edit)

    def _items(self, ref: str) -> list[Item]:
        """The items of the view that a ref names. A range takes whole steps, since a call needs its results."""
        match = _RANGE.fullmatch(ref)
        if not match:
            raise Rejected("a ref is a message such as m12, a range such as m4-m19, or a note in the prompt such as n1")
        first, last = (self.context.rank(int(end or match[1])) for end in match.groups())
        units = self.context.steps if match[2] else [(item,) for item in self.context.view]
        named = (u for u in units if any(first <= self.context.rank(n) <= last for item in u for n in item.numbers))
        if items := [item for unit in named for item in unit]:
            return items
        raise Rejected("no message in the prompt has this ref")

    def _change(self, ref: str, instruction: Json) -> None:
        items = self._items(ref)
        numbers = [number for item in items for number in item.numbers]
        self.touched += numbers
        single = items[0].number if "-" not in ref else None
        if single is not None:  # an attempt on protected text is refused as one, whatever else is wrong with it
            apply(self.context, Replace(single, "", actor=MODEL, reason=_REASON))
        if instruction["op"] == "substitute" and len(items) > 1:
            raise Rejected("substitute takes one message, not a range")
        text = _written(instruction, _body(self.context, items[0]))
        name = f"m{numbers[0]}-m{numbers[-1]}" if len(numbers) > 1 else f"m{numbers[0]}"
        heading = marker(f"{name}, {'as you rewrote it' if text else 'deleted by you'}; the original is intact")
        block = f"{heading}\n{text}" if text else heading
        if single is not None:
            images = instruction["op"] == "substitute" and items[0].images
            self._add(Replace(single, block, "rewritten", images, actor=MODEL, reason=_REASON))
        else:
            self._fold(numbers, block)

    def _fold(self, numbers: Sequence[int], text: str) -> None:
        """Folds the messages, and puts back the model's notes that the fold took along with them."""
        before = notes(self.context)
        self._add(Fold(tuple(numbers), text, "rewritten", actor=MODEL, reason=_REASON))
        following = self._following(next(item for item in self.context.view if numbers[0] in item.numbers))
        for name, note in before.items():
            if name not in notes(self.context):
                self._add_note(name, from_runs(note.quotes), _body(self.context, note), following)

    def _insert(self, ref: str, text: str) -> None:
        if not text.strip():
            raise Rejected("insert needs a text")
        before = self._following(notes(self.context).get(ref) or self._items(ref)[0]) if ref else None
        self.notes_made += 1
        near = self.context.order[-1] if before is None else before
        self._add_note(f"n{self.notes_made}", [near], quote(text), before)

    def _change_note(self, name: str, note: Item, text: str) -> None:
        following = self._following(note)
        self._add(Withdraw(note, actor=MODEL, reason=_REASON))
        if text:
            self._add_note(name, from_runs(note.quotes), text, following)

    def _add_note(self, name: str, near: Sequence[int], text: str, before: int | None) -> None:
        block = f"{marker(f'{name}, your own note')}\n{text}"
        self._add(Insert(tuple(near), block, "rewritten", before, actor=MODEL, reason=_REASON))

    def _following(self, start: Item) -> int | None:
        """The first message from this item on."""
        later = self.context.view[self.context.view.index(start) :]
        return next((item.number for item in later if item.number is not None), None)


def _body(context: Context, item: Item) -> str:
    """The text that an item shows, without the heading that an earlier rewrite gave it."""
    if item.text is None:
        return context.text(item.numbers[0])
    return item.text.partition("\n")[2] if item.change == "rewritten" else item.text


def _written(instruction: Json, current: str) -> str:
    """The text that an instruction leaves. It is quoted whole, as a substitution could assemble a marker."""
    if instruction["op"] != "substitute":
        return quote(instruction["text"]) if instruction["op"] == "replace" else ""
    old = instruction.get("old", "")
    if not old or current.count(old) != 1:
        raise Rejected(f"`old` must occur exactly once, and occurs {current.count(old) if old else 0} times")
    return quote(current.replace(old, instruction["text"]))
