"""Tells the model which notes and memories there are, without touching what it was sent before."""

from collections.abc import Iterable

from pinfold.core.context import Context
from pinfold.core.edit import Insert
from pinfold.core.markers import marker, quote
from pinfold.core.message import MESSAGE_TOKENS, Count
from pinfold.policies.context import PolicyContext
from pinfold.policies.tools.memory.store import store_for
from pinfold.policies.tools.reading import PAST
from pinfold.store.memories import Memory

HEADING = marker(f"you saved these earlier; {PAST}. readNote and readMemory read one by its key")
SAVED = marker("saved")
_ENDING = marker("end of list")
_SHARE = 0.04  # of the budget, for each kind
_MOST_TOKENS = 800
_MOST_LINES = 40


def line(kind: str, memory: Memory) -> str:
    return quote(f'{kind} "{memory.key}": {memory.summary}')


def fitting(lines: Iterable[str], tokens: int, count: Count) -> list[str]:
    kept = []
    for text in lines:
        if (tokens := tokens - count(text) - 1) < 0:
            break
        kept.append(text)
    return kept


def _shown(context: Context) -> set[str]:
    """The lines of the earlier lists and receipts that are still in the prompt."""
    texts = (
        item.text or ""
        if item.number is None or item.text is not None or not context.is_own(item.number)
        else context.transcript[item.number].text
        for item in context.view
    )
    return {row for text in texts if text.startswith((HEADING, SAVED)) for row in text.split("\n")}


async def show_catalogue(work: PolicyContext, actor: str) -> None:
    """Adds, at the end of the prompt, the newest entries that it does not mention: new ones, or after a fold, all."""
    context = work.context
    if not work.may_call_tools or not context.transcript:
        return
    tokens, lines = min(max(int(_SHARE * context.budget), 120), _MOST_TOKENS), []
    for kind in ("memory", "note"):
        newest = await store_for(work, kind).newest(_MOST_LINES)
        lines += fitting((line(kind, memory) for memory in newest), tokens, context.count)
    shown = _shown(context) if lines else set()
    if missing := [row for row in lines if row not in shown]:
        text = "\n".join([HEADING, *missing, _ENDING])
        if context.size + context.count(text) + MESSAGE_TOKENS <= context.budget:
            reason = "the catalogue of notes and memories"
            work.apply(Insert((len(context.transcript) - 1,), text, actor=actor, reason=reason))
