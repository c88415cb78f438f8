"""The tools with which the model edits its own view. Each edit goes through the compiler, which may refuse it."""

import asyncio
from collections.abc import Iterable
from typing import NoReturn

from pinfold.backends.llmlingua.compressor import compress_off_loop
from pinfold.compiler.analysis.summary_check import unsupported
from pinfold.compiler.edits import apply
from pinfold.compiler.plan import WATCH_MARK
from pinfold.compiler.shrink import is_prose
from pinfold.core.context import PINNED, Context
from pinfold.core.edit import MODEL, Edit, Fold, Rejected, Replace, Restore
from pinfold.core.errors import ToolError
from pinfold.core.json import Json
from pinfold.core.markers import marker, quote
from pinfold.core.message import clean
from pinfold.core.refs import name_runs, to_runs
from pinfold.core.threads import compute
from pinfold.core.view import Change
from pinfold.policies.base import Tool
from pinfold.policies.context import PolicyContext
from pinfold.policies.tools.arguments import TEXT, TEXTS, message, takes
from pinfold.policies.tools.corpus import LOOK_UPS
from pinfold.policies.tools.reading import PAST

COMPRESS_TOKENS = 6000
COMPRESS_SECONDS = 30
"""The classifier reads a few hundred tokens a second on a CPU, and the client is waiting."""
_MOST_NAMED_TERMS = 8


def _refuse(work: PolicyContext, numbers: Iterable[int], reason: str, advice: str = "") -> NoReturn:
    """`reason` is logged, so only `advice` may hold text from the conversation."""
    work.reject(MODEL, list(numbers), Rejected(reason))
    raise ToolError(f"Nothing changed: {reason}. {advice}".strip())


def _outcome(work: PolicyContext, numbers: Iterable[int], edit: Edit) -> Context:
    """What an edit would lead to. A refusal is logged, then raised."""
    try:
        return apply(work.context, edit)
    except Rejected as refusal:
        work.reject(MODEL, list(numbers), refusal)
        raise


def _editable(work: PolicyContext, arguments: Json) -> int:
    """The message that `ref` names. Refuses a protected one, before any check or compressor can see its text."""
    number = message(work.context, arguments["ref"])
    _outcome(work, [number], Replace(number, "", actor=MODEL, reason=""))
    return number


def _applied(work: PolicyContext, edit: Edit) -> Json:
    before = work.context.size
    work.apply(edit)
    return {"tokens_before": before, "tokens_after": work.context.size}


def _replace(work: PolicyContext, number: int, text: str, change: Change, tool: str) -> Json:
    edit = Replace(number, text, change, images=change != "offloaded", actor=MODEL, reason=f"the model called {tool}")
    return _shorten(work, [number], edit)


def _shorten(work: PolicyContext, numbers: list[int], edit: Edit) -> Json:
    if _outcome(work, numbers, edit).size >= work.context.size:
        _refuse(work, numbers, "the edit would not make the prompt shorter")
    return _applied(work, edit)


async def _check(work: PolicyContext, numbers: list[int], summary: str, sources: Iterable[int]) -> None:
    if not summary.strip():
        _refuse(work, numbers, "the summary is empty")
    bodies = [work.context.transcript[number].body for number in sources]
    if invented := await compute(True, lambda: unsupported(summary, "\n".join(bodies))):
        advice = f"Leave out or correct: {', '.join(name[:80] for name in invented[:_MOST_NAMED_TERMS])}"
        _refuse(work, numbers, "the summary has names or numbers that its source lacks", advice)


async def _delete(work: PolicyContext, arguments: Json) -> Json:
    number = _editable(work, arguments)
    return _replace(work, number, marker(f"m{number} omitted; it is stored"), "offloaded", "deleteContext")


async def _summarize(work: PolicyContext, arguments: Json) -> Json:
    number, summary = _editable(work, arguments), clean(arguments["summary"])
    await _check(work, [number], summary, [number])
    heading = marker(f"the model's summary of m{number}; {PAST}")
    return _replace(work, number, f"{heading}\n{quote(summary)}", "summarized", "summarizeContext")


async def _compress(work: PolicyContext, arguments: Json) -> Json:
    number, rate, compressor = _editable(work, arguments), arguments["rate"], work.compressor
    if not 0 < rate < 1:
        raise ToolError("The rate is the share to keep: above 0 and below 1.")
    instead = "Use summarizeContext or deleteContext."
    if not compressor or not compressor.available:
        _refuse(work, [number], "this gateway has no compressor", instead)
    text = work.context.text(number)
    if work.context.transcript[number].tokens > COMPRESS_TOKENS or not is_prose(text):
        _refuse(work, [number], f"only prose of up to {COMPRESS_TOKENS} tokens can be compressed", instead)
    for pin in work.context.pins:  # a result of readChunk may hold a copy
        text = text.replace(pin.text, PINNED) if len(pin.text) > 2 * len(PINNED) else text
    try:
        compressed = await asyncio.wait_for(compress_off_loop(compressor, text, rate), COMPRESS_SECONDS)
    except TimeoutError:
        compressed = None
    if not compressed:
        _refuse(work, [number], "the compressor failed or found nothing to cut", instead)
    heading = marker(f"m{number} with words left out; the original is stored")
    # Leaving out a word can bring the parts of a marker together.
    return _replace(work, number, f"{heading}\n{quote(compressed)}", "compressed", "compressContext")


def _summary_sources(context: Context) -> list[int]:
    """The messages that a summary is checked against.

    The model's own hidden calls and their receipts are left out, or a refused summary would vouch for its next try.
    """
    numbers, looked_up = [], set[str]()
    for number, each in enumerate(context.transcript):
        if each.role != "tool":
            looked_up = {call.id for call in each.calls if call.name in LOOK_UPS}
        if number not in context.hidden or (each.role == "tool" and each.call_id in looked_up):
            numbers.append(number)
    return numbers


async def _fold(work: PolicyContext, arguments: Json) -> Json:
    context, summary = work.context, clean(arguments["summary"])
    numbers = [number for item in context.view for number in item.numbers if number not in context.unfoldable]
    if not numbers:
        _refuse(work, [], "there is no history to fold")
    if summary.strip() and arguments.get("keywords"):
        summary += f"\nKeywords: {clean(', '.join(arguments['keywords']))}"
    # The newest are named; those of earlier folds have their events already.
    shown = [item.number for item in context.view if item.number is not None and item.number not in context.unfoldable]
    await _check(work, shown, summary, _summary_sources(context))
    runs = to_runs(numbers)
    names = name_runs(runs if len(runs) < 5 else ((runs[0][0], runs[-1][1]),))
    heading = marker(f"the model's summary of {names}; {PAST}. searchContext finds the originals")
    text = "\n".join([heading, quote(summary), marker("end of summary")])
    return _shorten(
        work, shown, Fold(tuple(numbers), text, "summarized", actor=MODEL, reason="the model called foldHistory")
    )


async def _restore(work: PolicyContext, arguments: Json) -> Json:
    number = message(work.context, arguments["ref"])
    edit = Restore(number, actor=MODEL, reason="the model called restoreContext")
    # Any fuller, and the default plan could take it out again before the model has seen it.
    if _outcome(work, [number], edit).size > WATCH_MARK * work.context.budget:
        _refuse(work, [number], f"there is no room to restore m{number}", "readChunk reads it in pages.")
    return _applied(work, edit)


OFFLOADING = (
    Tool("deleteContext", "Take a message out of your context. It stays readable.", takes(ref=TEXT), _delete),
    Tool("summarizeContext", "Replace a message with your summary.", takes(ref=TEXT, summary=TEXT), _summarize),
    Tool(
        "compressContext",
        "Drop words from a prose message. rate: the share to keep, 0 to 1.",
        takes(ref=TEXT, rate={"type": "number"}),
        _compress,
    ),
    Tool(
        "foldHistory",
        "Replace all history but the task and pins with your summary.",
        takes(("keywords",), summary=TEXT, keywords=TEXTS),
        _fold,
    ),
    Tool("restoreContext", "Bring an omitted message back whole.", takes(ref=TEXT), _restore),
)
