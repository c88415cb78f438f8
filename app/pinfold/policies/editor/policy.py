"""Context Language Models (arXiv 2609.37725): the optional tier as a file that the model rewrites."""

from pinfold.core.context import Context
from pinfold.core.edit import MODEL, Fold, Insert, Rejected
from pinfold.core.json import Json
from pinfold.core.markers import marker, quote
from pinfold.core.message import clean
from pinfold.core.refs import name_runs
from pinfold.core.threads import compute
from pinfold.core.view import Item
from pinfold.policies.base import Offer, Tool
from pinfold.policies.context import PolicyContext
from pinfold.policies.default import DefaultPolicy
from pinfold.policies.editor.batches import apply_batch
from pinfold.policies.editor.rewriting import Rewrite, notes
from pinfold.policies.tools.retrieval import RETRIEVAL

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


async def _edit(work: PolicyContext, arguments: Json) -> str:
    before = work.context
    rewrite = Rewrite(before, int(work.state.get("editor.notes", 0)))
    try:
        await compute(before.is_pressed, _follow, rewrite, arguments["edits"])
        if rewrite.context.size > max(before.budget, before.size):
            raise Rejected(f"the result would not fit, at {_size(rewrite.context)}; nothing was changed")
    except Rejected as refusal:
        work.reject(MODEL, rewrite.touched, refusal)
        raise
    apply_batch(work, rewrite.edits, rewrite.touched)
    work.state["editor.notes"] = str(rewrite.notes_made)
    return marker(f"edited. Your context went from {before.size} to {work.context.size} tokens")


def _follow(rewrite: Rewrite, instructions: list[Json]) -> None:
    for index, instruction in enumerate(instructions, 1):
        try:
            rewrite.follow({name: clean(value) for name, value in instruction.items() if isinstance(value, str)})
        except Rejected as refusal:
            raise Rejected(f"edit {index}: {refusal}; nothing was changed", protected=refusal.protected) from None


async def _view(work: PolicyContext, _: Json) -> str:
    context = work.context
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
    def offer(self, work: PolicyContext) -> Offer:
        instructions = "\n".join(filter(None, [marker(_INSTRUCTIONS), self.profile.steering]))
        fields = {"parallel_tool_calls": False} if self.profile.one_call else {}
        return Offer((*TOOLS, *RETRIEVAL), instructions=instructions, labels=True, fields=fields)

    async def propose(self, work: PolicyContext) -> None:
        work.apply_all(_fold_long_calls(work.context))
        await super().propose(work)
        if work.may_call_tools and work.context.view and work.context.role(work.context.view[-1]) != "assistant":
            _add_size_note(work)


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


def _add_size_note(work: PolicyContext) -> None:
    """Tells the model its context's size. Each reminder comes once, until the size has been below its mark again."""
    context = work.context
    level = max((mark for mark in REMINDERS if 100 * context.size >= mark * context.budget), default=0)
    reminder = f". Over {level}%. {REMINDERS[level]}" if level > int(work.state.get("editor.level", 0)) else ""
    note = marker(f"context at {_size(context)}{reminder}")
    if context.size + 2 * context.count(note) <= context.budget:
        reason = "a reminder of the context's size" if reminder else "a note of the context's size"
        note_edit = Insert((context.order[-1],), note, "rewritten", actor=_ACTOR, reason=reason)
        work.apply(note_edit, size_note=True)  # it adds a line and rewrites none
        work.state["editor.level"] = str(level)
