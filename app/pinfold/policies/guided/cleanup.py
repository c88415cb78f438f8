"""What the gateway takes out of a `guided` prompt, and what it puts back for the answer."""

from collections.abc import Collection

from pinfold.compiler.offload import offload
from pinfold.core.context import Context
from pinfold.core.edit import Fold, Insert, Replace
from pinfold.core.markers import marker, quote
from pinfold.core.message import Call
from pinfold.policies.context import PolicyContext
from pinfold.policies.result_budget import head
from pinfold.policies.tools.memory.catalogue import fitting, line
from pinfold.policies.tools.memory.store import store_for
from pinfold.policies.tools.reading import PAST

ACTOR = "policy:guided"
DOCUMENT_TOKENS = 8000
DOCUMENT_SHARE = 0.5
"""A message above either limit is a document."""
_GLIMPSE_TOKENS = 1000
_GLIMPSE_SHARE = 0.15
_TRACED = ("searchContext", "readChunk", "readMultiChunks")
_TRACE_CHARACTERS = 120
_NOTES = marker(f"your notes; {PAST}")
_FRAME_TOKENS = 50  # the markers around the notes


def shrink_documents(context: Context) -> list[Replace]:
    """Leaves only a glimpse of each new document, with its head and its end, where a question would be."""
    least = min(DOCUMENT_TOKENS, DOCUMENT_SHARE * context.budget)
    tokens = min(_GLIMPSE_TOKENS, int(_GLIMPSE_SHARE * context.budget))
    new = [
        item.number
        for item in context.view
        if item.number is not None and item.number >= context.arrived and item.number not in context.hidden
        if item.change == "kept" and context.role(item) in ("user", "tool") and context.tokens(item) > least
    ]
    return [edit for n in new for edit in offload(context, [n], tokens, ACTOR, "a document is searched, not sent")]


def fold_spent_steps(context: Context, tools: Collection[str], ending: str) -> list[Fold]:
    """Folds the hidden steps that called these tools into a list of what was looked up, so that it is not redone."""
    numbers, calls = list[int](), list[Call]()
    for first, *results in context.steps:
        made = context.transcript[first.number].calls if first.number in context.hidden else ()
        if made and all(call.name in tools for call in made):
            numbers += [number for item in (first, *results) for number in item.numbers]
            calls += made
    if not numbers:
        return []
    trace = dict.fromkeys(
        " ".join(call.readable().split())[:_TRACE_CHARACTERS] for call in calls if call.name in _TRACED
    )
    text = "\n".join([marker("your finished steps are cleared. You had called"), *map(quote, trace), marker(ending)])
    return [Fold(tuple(numbers), text, actor=ACTOR, reason="these steps of the procedure are spent")]


async def show_notes(work: PolicyContext) -> None:
    """Puts the model's notes in the prompt, since one that must answer has no round left to read them in."""
    context = work.context
    if any((item.text or "").startswith(_NOTES) for item in context.view[-8:]):
        return
    notes = await store_for(work, "note").newest()
    tokens = min((context.budget - context.size) * 3 // 4, context.budget // 3) - _FRAME_TOKENS
    share = max(tokens // max(len(notes), 1) - 2, 60)
    texts = (head(f"{line('note', note)}\n{quote(note.content)}", share, context.count) for note in notes)
    if shown := fitting(texts, tokens, context.count):
        text = "\n".join([_NOTES, *reversed(shown), marker("end of notes. Now answer")])
        work.apply(Insert((len(context.transcript) - 1,), text, actor=ACTOR, reason="the model must answer now"))
