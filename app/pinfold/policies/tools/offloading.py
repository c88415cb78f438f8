"""The tools with which the model measures and edits its own view."""

import asyncio
from collections.abc import Iterable
from typing import NoReturn

from pinfold.compiler.analysis.summary_check import unsupported
from pinfold.compiler.edits import apply
from pinfold.compiler.plan import WATCH_MARK
from pinfold.compiler.shrink import is_prose
from pinfold.core.context import PINNED, Context
from pinfold.core.errors import ToolError
from pinfold.core.json import Json
from pinfold.core.message import clean, marker, name_runs, quote, to_runs
from pinfold.core.profile import Profile
from pinfold.core.threads import compute
from pinfold.core.view import MODEL, Change, Edit, Fold, Rejected, Replace, Restore
from pinfold.policies.base import PolicyContext, Tool, compress_off_loop
from pinfold.policies.tools.arguments import TEXT, TEXTS, message, takes
from pinfold.policies.tools.retrieval import LOOK_UPS, PAST, role, searchable

# ----------------------------------------------------------------------------------------------------------------------
# The tools that tell the model its context's size and the rounds left, and record its plan.

_LISTED = 5


async def _analyze(turn: PolicyContext, _: Json) -> Json:
    context = turn.context
    sizes = {number: context.transcript[number].tokens for number in searchable(context, turn.client_tools)}
    changes = {number: item.change for item in context.view for number in item.numbers}
    largest = [
        f"m{number}: {role(context, number)}, {sizes[number]} tokens, "
        f"{context.transcript[number].body.count(chr(10)) + 1} lines, {changes.get(number, 'dropped')}"
        for number in sorted(sizes, key=lambda number: -sizes[number])[:_LISTED]
    ]
    away = [size for number, size in sizes.items() if changes.get(number) != "kept"]
    return {
        "all": {"messages": len(sizes), "tokens": sum(sizes.values())},
        "not_shown_whole": {"messages": len(away), "tokens": sum(away)},
        "largest": largest,
    }


async def _plan(_turn: PolicyContext, _arguments: Json) -> Json:
    """Stores nothing: the plan stays in the transcript, as the arguments of this call."""
    return {"recorded": True}


def check_budget(profile: Profile) -> Tool:
    async def run(turn: PolicyContext, _: Json) -> Json:
        context = turn.context
        # This round is spent, and the last one must answer.
        rounds = profile.max_rounds - turn.round - 2
        return {
            "tokens_used": context.size,
            "tokens_left": max(context.budget - context.size, 0),
            "rounds_left": rounds,
        }

    return Tool("checkBudget", "Tokens and rounds of these tools left.", takes(), run)


ANALYZE = Tool("analyzeText", "Sizes and refs of the documents, and of what is omitted.", takes(), _analyze)
PLAN = Tool("plan", "Record what you will do next.", takes(strategy=TEXT), _plan)


# ----------------------------------------------------------------------------------------------------------------------
# The tools with which the model edits its own view. Each edit goes through the compiler, which may refuse it.

COMPRESS_TOKENS = 6000
COMPRESS_SECONDS = 30
"""The classifier reads a few hundred tokens a second on a CPU, and the client is waiting."""
_MOST_NAMED_TERMS = 8


def _refuse(turn: PolicyContext, numbers: Iterable[int], reason: str, advice: str = "") -> NoReturn:
    """`reason` is logged, so only `advice` may hold text from the conversation."""
    turn.reject(MODEL, list(numbers), Rejected(reason))
    raise ToolError(f"Nothing changed: {reason}. {advice}".strip())


def _outcome(turn: PolicyContext, numbers: Iterable[int], edit: Edit) -> Context:
    """What an edit would lead to. A refusal is logged, then raised."""
    try:
        return apply(turn.context, edit)
    except Rejected as refusal:
        turn.reject(MODEL, list(numbers), refusal)
        raise


def _editable(turn: PolicyContext, arguments: Json) -> int:
    """The message that `ref` names. Refuses a protected one, before any check or compressor can see its text."""
    number = message(turn.context, arguments["ref"])
    _outcome(turn, [number], Replace(number, "", actor=MODEL, reason=""))
    return number


def _applied(turn: PolicyContext, edit: Edit) -> Json:
    before = turn.context.size
    turn.apply(edit)
    return {"tokens_before": before, "tokens_after": turn.context.size}


def _replace(turn: PolicyContext, number: int, text: str, change: Change, tool: str) -> Json:
    edit = Replace(number, text, change, images=change != "offloaded", actor=MODEL, reason=f"the model called {tool}")
    return _shorten(turn, [number], edit)


def _shorten(turn: PolicyContext, numbers: list[int], edit: Edit) -> Json:
    if _outcome(turn, numbers, edit).size >= turn.context.size:
        _refuse(turn, numbers, "the edit would not make the prompt shorter")
    return _applied(turn, edit)


async def _check(turn: PolicyContext, numbers: list[int], summary: str, sources: Iterable[int]) -> None:
    if not summary.strip():
        _refuse(turn, numbers, "the summary is empty")
    bodies = [turn.context.transcript[number].body for number in sources]
    if invented := await compute(True, lambda: unsupported(summary, "\n".join(bodies))):
        advice = f"Leave out or correct: {', '.join(name[:80] for name in invented[:_MOST_NAMED_TERMS])}"
        _refuse(turn, numbers, "the summary has names or numbers that its source lacks", advice)


async def _delete(turn: PolicyContext, arguments: Json) -> Json:
    number = _editable(turn, arguments)
    return _replace(turn, number, marker(f"m{number} omitted; it is stored"), "offloaded", "deleteContext")


async def _summarize(turn: PolicyContext, arguments: Json) -> Json:
    number, summary = _editable(turn, arguments), clean(arguments["summary"])
    await _check(turn, [number], summary, [number])
    heading = marker(f"the model's summary of m{number}; {PAST}")
    return _replace(turn, number, f"{heading}\n{quote(summary)}", "summarized", "summarizeContext")


async def _compress(turn: PolicyContext, arguments: Json) -> Json:
    number, rate, compressor = _editable(turn, arguments), arguments["rate"], turn.compressor
    if not 0 < rate < 1:
        raise ToolError("The rate is the share to keep: above 0 and below 1.")
    instead = "Use summarizeContext or deleteContext."
    if not compressor or not compressor.available:
        _refuse(turn, [number], "this gateway has no compressor", instead)
    text = turn.context.text(number)
    if turn.context.transcript[number].tokens > COMPRESS_TOKENS or not is_prose(text):
        _refuse(turn, [number], f"only prose of up to {COMPRESS_TOKENS} tokens can be compressed", instead)
    for pin in turn.context.pins:  # a result of readChunk may hold a copy
        text = text.replace(pin.text, PINNED) if len(pin.text) > 2 * len(PINNED) else text
    try:
        compressed = await asyncio.wait_for(compress_off_loop(compressor, text, rate), COMPRESS_SECONDS)
    except TimeoutError:
        compressed = None
    if not compressed:
        _refuse(turn, [number], "the compressor failed or found nothing to cut", instead)
    heading = marker(f"m{number} with words left out; the original is stored")
    # Leaving out a word can bring the parts of a marker together.
    return _replace(turn, number, f"{heading}\n{quote(compressed)}", "compressed", "compressContext")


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


async def _fold(turn: PolicyContext, arguments: Json) -> Json:
    context, summary = turn.context, clean(arguments["summary"])
    numbers = [number for item in context.view for number in item.numbers if number not in context.unfoldable]
    if not numbers:
        _refuse(turn, [], "there is no history to fold")
    if summary.strip() and arguments.get("keywords"):
        summary += f"\nKeywords: {clean(', '.join(arguments['keywords']))}"
    # The newest are named; those of earlier folds have their events already.
    shown = [item.number for item in context.view if item.number is not None and item.number not in context.unfoldable]
    await _check(turn, shown, summary, _summary_sources(context))
    runs = to_runs(numbers)
    names = name_runs(runs if len(runs) < 5 else ((runs[0][0], runs[-1][1]),))
    heading = marker(f"the model's summary of {names}; {PAST}. searchContext finds the originals")
    text = "\n".join([heading, quote(summary), marker("end of summary")])
    return _shorten(
        turn, shown, Fold(tuple(numbers), text, "summarized", actor=MODEL, reason="the model called foldHistory")
    )


async def _restore(turn: PolicyContext, arguments: Json) -> Json:
    number = message(turn.context, arguments["ref"])
    edit = Restore(number, actor=MODEL, reason="the model called restoreContext")
    # Any fuller, and the default plan could take it out again before the model has seen it.
    if _outcome(turn, [number], edit).size > WATCH_MARK * turn.context.budget:
        _refuse(turn, [number], f"there is no room to restore m{number}", "readChunk reads it in pages.")
    return _applied(turn, edit)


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
