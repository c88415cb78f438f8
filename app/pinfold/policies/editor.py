"""The `editor` profile, in which the model rewrites its own context."""

import re
import secrets
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from pinfold.compiler.edits import apply
from pinfold.core.context import Context
from pinfold.core.json import Json
from pinfold.core.message import Runs, clean, from_runs, marker, name_runs, quote, to_runs
from pinfold.core.threads import compute
from pinfold.core.view import MODEL, Edit, Fold, Insert, Item, Rejected, Replace, Withdraw
from pinfold.policies.base import Offer, PolicyContext, Tool
from pinfold.policies.default import DefaultPolicy
from pinfold.policies.tools.retrieval import RETRIEVAL

# ----------------------------------------------------------------------------------------------------------------------
# Turns the declarative edits that a model writes under `editor` into edits of the view.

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


# ----------------------------------------------------------------------------------------------------------------------
# Records each batch of a model's edits, so that an operator can undo it later.

BATCH_PREFIX = "batch."


class Batch(Struct):
    """Kept in the branch's state, so an undo reaches every branch that has the batch and no other."""

    call: int
    """The hidden message that asked for it."""
    touched: Runs
    notes: dict[str, Item | None]
    """Each note that it changed, as it was before."""


def apply_batch(turn: PolicyContext, edits: Sequence[Edit], touched: Sequence[int]) -> None:
    """Applies the edits of one tool call. Each edit's event names the batch."""
    name, before = secrets.token_hex(8), notes(turn.context)
    turn.apply_all(edits, batch=name)
    after = notes(turn.context)
    changed = {note: before.get(note) for note in before | after if before.get(note) != after.get(note)}
    batch = Batch(len(turn.context.transcript), to_runs(touched), changed)
    turn.state[BATCH_PREFIX + name] = msgspec.json.encode(batch).decode()


def stored_batches(state: Mapping[str, str]) -> dict[str, Batch]:
    """A branch's batches by name, oldest first."""
    return {
        key.removeprefix(BATCH_PREFIX): msgspec.json.decode(value, type=Batch)
        for key, value in state.items()
        if key.startswith(BATCH_PREFIX)
    }


# ----------------------------------------------------------------------------------------------------------------------
# Context Language Models (arXiv 2609.37725): the optional tier as a file that the model rewrites.

REMINDERS = {
    50: "Think about what you no longer need.",
    75: "Make room with editContext soon.",
    90: "Make room with editContext now, or the oldest steps will be folded for you.",
}
_INSTRUCTIONS = (
    "your context is a file of messages, each with a ref such as m12, and it has a size limit. Keep it short and "
    "useful with editContext: what you leave is what you see next. Pinned text, the task and the newest request stay"
)
_ACTOR = "policy:editor"
_LONG_CALL_SHARE = 0.1  # of the budget
_OUTLINE_SHARE = 0.15
_OPENING_CHARACTERS = 50


def _size(context: Context) -> str:
    return f"{context.size} of {context.budget} tokens"


async def _edit(turn: PolicyContext, arguments: Json) -> str:
    before = turn.context
    rewrite = Rewrite(before, int(turn.state.get("editor.notes", 0)))
    try:
        await compute(before.is_pressed, _follow, rewrite, arguments["edits"])
        if rewrite.context.size > max(before.budget, before.size):
            raise Rejected(f"the result would not fit, at {_size(rewrite.context)}; nothing was changed")
    except Rejected as refusal:
        turn.reject(MODEL, rewrite.touched, refusal)
        raise
    apply_batch(turn, rewrite.edits, rewrite.touched)
    turn.state["editor.notes"] = str(rewrite.notes_made)
    return marker(f"edited. Your context went from {before.size} to {turn.context.size} tokens")


def _follow(rewrite: Rewrite, instructions: list[Json]) -> None:
    for index, instruction in enumerate(instructions, 1):
        try:
            rewrite.follow({name: clean(value) for name, value in instruction.items() if isinstance(value, str)})
        except Rejected as refusal:
            raise Rejected(f"edit {index}: {refusal}; nothing was changed", protected=refusal.protected) from None


async def _view(turn: PolicyContext, _: Json) -> str:
    context = turn.context
    named = {item: name for name, item in notes(context).items()}
    rows, room = [], _OUTLINE_SHARE * context.budget
    for item in sorted(context.view, key=context.tokens, reverse=True):
        if item.numbers or item in named:
            row = _header(context, item, named.get(item) or name_runs(item.covers or ((item.numbers[0],) * 2,)))
            if (room := room - context.count(row)) < 0:
                break
            rows.append((context.view.index(item), row))
    cut_short = "; smaller messages are not listed" if room < 0 else ""
    heading = marker(f"ref, role, tokens and first words{cut_short}")
    return "\n".join([heading, *(row for _, row in sorted(rows))])


def _header(context: Context, item: Item, ref: str) -> str:
    number = item.number
    if number is None:
        return f"{ref} {item.change if item.covers else 'note'} {item.tokens}"
    protected = number in (*context.standing_requests, *context.fixed, *(pin.number for pin in context.pins))
    opening = (
        quote(" ".join(context.body(number)[:_OPENING_CHARACTERS].split())) if item.text is None else f"({item.change})"
    )
    return f"{ref} {context.role(item)} {context.tokens(item)}{' protected' if protected else ''}: {opening}"


_TEXT = {"type": ["string", "null"]}
_INSTRUCTION = {
    "type": "object",
    "properties": {
        "op": {"enum": ["replace", "delete", "insert", "substitute"]},
        "ref": _TEXT,
        "text": _TEXT,
        "old": _TEXT,
    },
    "required": ["op"],
}
TOOLS = (
    Tool(
        "editContext",
        "Applies edits in order, all or none. ref is a message (m12), a range of whole steps (m4-m19) or a note of "
        "yours (n1). replace puts text in its place; substitute changes the exact words old to text; insert adds a "
        "note before ref, or at the end.",
        {
            "type": "object",
            "properties": {"edits": {"type": "array", "items": _INSTRUCTION, "minItems": 1, "maxItems": 64}},
            "required": ["edits"],
        },
        _edit,
    ),
    Tool("viewContext", "Lists your context's messages and their sizes.", {"type": "object", "properties": {}}, _view),
)


class EditorPolicy(DefaultPolicy):
    def offer(self, turn: PolicyContext) -> Offer:
        instructions = "\n".join(filter(None, [marker(_INSTRUCTIONS), self.profile.steering]))
        fields = {"parallel_tool_calls": False} if self.profile.one_call else {}
        return Offer((*TOOLS, *RETRIEVAL), instructions=instructions, labels=True, fields=fields)

    async def propose(self, turn: PolicyContext) -> None:
        turn.apply_all(_fold_long_calls(turn.context))
        await super().propose(turn)
        if turn.may_call_tools and turn.context.view and turn.context.role(turn.context.view[-1]) != "assistant":
            _add_size_note(turn)


def _fold_long_calls(context: Context) -> list[Fold]:
    """Replaces each long `editContext` call with its result, or its text would stand in the prompt twice."""
    folds = []
    for call, *results in context.steps if context.hidden else ():
        if call.number in context.hidden and context.tokens(call) > _LONG_CALL_SHARE * context.budget:
            numbers = tuple(item.numbers[0] for item in (call, *results))
            if {made.name for made in context.transcript[numbers[0]].calls} == {"editContext"}:
                rows = [
                    marker("your editContext call is too long to repeat. It answered"),
                    *map(context.text, numbers[1:]),
                ]
                folds.append(Fold(numbers, "\n".join(rows), actor=_ACTOR, reason="a long edit need not be shown twice"))
    return folds


def _add_size_note(turn: PolicyContext) -> None:
    """Tells the model its context's size. Each reminder comes once, until the size has been below its mark again."""
    context = turn.context
    level = max((mark for mark in REMINDERS if 100 * context.size >= mark * context.budget), default=0)
    reminder = f". Over {level}%. {REMINDERS[level]}" if level > int(turn.state.get("editor.level", 0)) else ""
    note = marker(f"context at {_size(context)}{reminder}")
    if context.size + 2 * context.count(note) <= context.budget:
        reason = "a reminder of the context's size" if reminder else "a note of the context's size"
        note_edit = Insert((context.order[-1],), note, "rewritten", actor=_ACTOR, reason=reason)
        turn.apply(note_edit, size_note=True)  # it adds a line and rewrites none
        turn.state["editor.level"] = str(level)
