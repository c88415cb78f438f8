"""The `guided` profile, which leads the model through long documents."""

import dataclasses
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pinfold.compiler.offload import offload
from pinfold.core.context import Context
from pinfold.core.errors import ToolError
from pinfold.core.json import Json
from pinfold.core.message import Call, marker, quote
from pinfold.core.threads import compute
from pinfold.core.view import Fold, Insert, Replace
from pinfold.policies.base import Offer, PolicyContext, Tool, head
from pinfold.policies.default import DefaultPolicy
from pinfold.policies.tools.memory import MEMORY, fitting, line, show_catalogue, store_for
from pinfold.policies.tools.offloading import ANALYZE, PLAN
from pinfold.policies.tools.retrieval import BUILD_INDEX, NO_MATCH, PAST, READ_SEVERAL, RETRIEVAL

# ----------------------------------------------------------------------------------------------------------------------
# The stages of the `guided` profile, and which tool call leads from one to the next.

MOST_SEARCHES = 15
MOST_EMPTY_SEARCHES = 6

_READS = ("readChunk", "readMultiChunks")
_WRITES = ("note", "updateNote", "memorize", "updateMemory")


class Stage(NamedTuple):
    next_stage: dict[str, str]
    """The tools that it allows, each with the stage that follows."""
    advice: str
    """What the model is told to do, after "now"."""


STAGES = {
    "analyze": Stage({"analyzeText": "plan"}, "call analyzeText"),
    "plan": Stage({"plan": "index"}, "call plan, with what you will search for"),
    "index": Stage({"buildIndex": "search"}, "call buildIndex"),
    "search": Stage({"searchContext": "aim"}, "call searchContext"),
    "aim": Stage({"plan": "read"}, "call plan, with the refs that you will read"),
    "read": Stage(dict.fromkeys(_READS, "write"), "call readChunk or readMultiChunks"),
    "write": Stage(
        dict.fromkeys(_WRITES, "choose"), "save what you found with note or updateNote; what you read is then cleared"
    ),
    "choose": Stage(
        {"searchContext": "aim", **dict.fromkeys(_READS, "write"), "readNote": "choose", "readMemory": "choose"},
        "answer, or else call searchContext, readChunk or readNote",
    ),
    "answer": Stage({}, "answer, with no more calls"),
}


class Progress(Struct, frozen=True):
    request: int | None
    """The message that it works on. A new request starts again."""
    stage: str = "analyze"
    searches: int = 0
    empty: int = 0
    """Searches in a row that found nothing."""
    since: int = 0
    """The round after the last call that succeeded."""
    spent: bool = False
    """Whether a write has made the steps before it ready for clean-up."""

    def after(self, tool: str, round: int, *, found: bool) -> "Progress":
        """The progress after a call that succeeded. `found` says whether a search had any match."""
        progress = replace(self, stage=STAGES[self.stage].next_stage[tool], since=round + 1)
        if tool in _WRITES:
            return replace(progress, spent=True)
        if tool != "searchContext":
            return progress
        progress = replace(progress, searches=self.searches + 1, empty=0 if found else self.empty + 1)
        if progress.searches >= MOST_SEARCHES:
            return replace(progress, stage="answer")
        if found:
            return progress
        return replace(progress, stage="choose" if progress.empty >= MOST_EMPTY_SEARCHES else self.stage)

    def resumed(self) -> "Progress":
        """The progress with which a later turn goes on with the same request. The counts start again."""
        return Progress(self.request, "choose" if self.stage == "answer" else self.stage, spent=self.spent)

    def skipping(self, client_tools: Collection[str]) -> "Progress":
        """Skips the stages whose tools are all the client's, since the gateway never runs those."""
        stage = self.stage
        while stage not in ("choose", "answer") and all(tool in client_tools for tool in STAGES[stage].next_stage):
            stage = next(iter(STAGES[stage].next_stage.values()))
        return replace(self, stage=stage)


# ----------------------------------------------------------------------------------------------------------------------
# What the gateway takes out of a `guided` prompt, and what it puts back for the answer.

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


async def show_notes(turn: PolicyContext) -> None:
    """Puts the model's notes in the prompt, since one that must answer has no round left to read them in."""
    context = turn.context
    if any((item.text or "").startswith(_NOTES) for item in context.view[-8:]):
        return
    notes = await store_for(turn, "note").newest()
    tokens = min((context.budget - context.size) * 3 // 4, context.budget // 3) - _FRAME_TOKENS
    share = max(tokens // max(len(notes), 1) - 2, 60)
    texts = (head(f"{line('note', note)}\n{quote(note.content)}", share, context.count) for note in notes)
    if shown := fitting(texts, tokens, context.count):
        text = "\n".join([_NOTES, *reversed(shown), marker("end of notes. Now answer")])
        turn.apply(Insert((len(context.transcript) - 1,), text, actor=ACTOR, reason="the model must answer now"))


# ----------------------------------------------------------------------------------------------------------------------
# Leads the model through ContextPilot's steps for a question about long documents, and cleans up after it.
#
# The list of tools never changes, because it is part of the cached prefix. A call out of turn is refused instead.

INSTRUCTIONS = marker(
    "long documents are omitted from your context. To answer from omitted text, use your tools, which the user does "
    "not see, one at a time and in this order: analyzeText, plan, buildIndex, searchContext, plan, readChunk, note. "
    "Then search again, or answer. Each result names the next step."
)
IDLE_ROUNDS = 3
"""After this many rounds without a good call the model may answer, and after twice as many it must."""
_PROGRESS, _DOCUMENTS = "guided.progress", "guided.documents"


def _progress(turn: PolicyContext) -> Progress:
    saved = turn.state.get(_PROGRESS)
    progress = msgspec.json.decode(saved, type=Progress) if saved else None
    if not progress or progress.request != turn.context.request:
        progress = Progress(turn.context.request)
    if turn.round - progress.since >= 2 * IDLE_ROUNDS:
        progress = msgspec.structs.replace(progress, stage="answer")
    return progress.skipping(turn.client_tools)


def _save(turn: PolicyContext, progress: Progress) -> None:
    turn.state[_PROGRESS] = msgspec.json.encode(progress).decode()


def _advice(turn: PolicyContext) -> str:
    return STAGES[_progress(turn).stage].advice


async def _run_if_allowed(tool: Tool, turn: PolicyContext, arguments: Json) -> str | Json:
    progress = _progress(turn)
    if tool.name not in STAGES[progress.stage].next_stage:
        raise ToolError(f"It is not the time for {tool.name}. Now {_advice(turn)}.")
    result = await tool.run(turn, arguments)
    _save(turn, progress.after(tool.name, turn.round, found=result != NO_MATCH))
    if isinstance(result, str):
        return f"{result}\n{marker(f'now {_advice(turn)}')}"
    return {**result, "now": _advice(turn)}


TOOLS = tuple(
    dataclasses.replace(tool, run=partial(_run_if_allowed, tool))
    for tool in (ANALYZE, PLAN, BUILD_INDEX, *RETRIEVAL, READ_SEVERAL, *MEMORY)
)


def _tool_choice(turn: PolicyContext) -> Json:
    """The request field that makes the model take its next step, or answer. Empty where it is free to choose."""
    if not turn.may_call_tools or turn.tool_choice == "required":
        return {}
    progress = _progress(turn)
    if progress.stage == "answer":
        return {} if turn.client_tools else {"tool_choice": "none"}
    # With no document, or with other work to do, only the model can tell whether a request needs the procedure.
    optional = not progress.since and (_DOCUMENTS not in turn.state or bool(turn.client_tools))
    free = optional or progress.stage == "choose" or turn.round - progress.since >= IDLE_ROUNDS
    return {} if free else {"tool_choice": "required"}


class GuidedPolicy(DefaultPolicy):
    def offer(self, turn: PolicyContext) -> Offer:
        return Offer(TOOLS, instructions=INSTRUCTIONS, fields=_tool_choice(turn))

    async def propose(self, turn: PolicyContext) -> None:
        progress = _progress(turn) if turn.round else _progress(turn).resumed()
        _save(turn, msgspec.structs.replace(progress, spent=False))
        if turn.may_call_tools and (edits := await compute(turn.context.is_pressed, shrink_documents, turn.context)):
            turn.apply_all(edits)
            turn.state[_DOCUMENTS] = "omitted"
        names = {tool.name for tool in TOOLS} - turn.client_tools
        if progress.spent:
            turn.apply_all(fold_spent_steps(turn.context, names, f"now {_advice(turn)}"))
        elif not turn.round and turn.context.request is not None and turn.context.request >= turn.context.arrived:
            turn.apply_all(fold_spent_steps(turn.context, names, "those were for an earlier request"))
        await super().propose(turn)
        await show_catalogue(turn, ACTOR)
        if turn.round and (progress.stage == "answer" or turn.round + 1 >= self.profile.max_rounds):
            await show_notes(turn)
