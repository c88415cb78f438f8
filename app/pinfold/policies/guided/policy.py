"""Leads the model through ContextPilot's steps for a question about long documents, and cleans up after it.

The list of tools never changes, because it is part of the cached prefix. A call out of turn is refused instead.
"""

from dataclasses import replace
from functools import partial

import msgspec

from pinfold.core.errors import ToolError
from pinfold.core.json import Json
from pinfold.core.markers import marker
from pinfold.core.threads import compute
from pinfold.policies.base import Offer, Tool
from pinfold.policies.context import PolicyContext
from pinfold.policies.default import DefaultPolicy
from pinfold.policies.guided import cleanup
from pinfold.policies.guided.procedure import STAGES, Progress
from pinfold.policies.tools.memory.catalogue import show_catalogue
from pinfold.policies.tools.memory.tools import MEMORY
from pinfold.policies.tools.perception import ANALYZE, PLAN
from pinfold.policies.tools.retrieval import BUILD_INDEX, NO_MATCH, READ_SEVERAL, RETRIEVAL

INSTRUCTIONS = marker(
    "long documents are omitted from your context. To answer from omitted text, use your tools, which the user does "
    "not see, one at a time and in this order: analyzeText, plan, buildIndex, searchContext, plan, readChunk, note. "
    "Then search again, or answer. Each result names the next step."
)
IDLE_ROUNDS = 3
"""After this many rounds without a good call the model may answer, and after twice as many it must."""
_PROGRESS, _DOCUMENTS = "guided.progress", "guided.documents"


def _progress(work: PolicyContext) -> Progress:
    saved = work.state.get(_PROGRESS)
    progress = msgspec.json.decode(saved, type=Progress) if saved else None
    if not progress or progress.request != work.context.request:
        progress = Progress(work.context.request)
    if work.round - progress.since >= 2 * IDLE_ROUNDS:
        progress = msgspec.structs.replace(progress, stage="answer")
    return progress.skipping(work.client_tools)


def _save(work: PolicyContext, progress: Progress) -> None:
    work.state[_PROGRESS] = msgspec.json.encode(progress).decode()


def _advice(work: PolicyContext) -> str:
    return STAGES[_progress(work).stage].advice


async def _run_if_allowed(tool: Tool, work: PolicyContext, arguments: Json) -> str | Json:
    progress = _progress(work)
    if tool.name not in STAGES[progress.stage].next_stage:
        raise ToolError(f"It is not the time for {tool.name}. Now {_advice(work)}.")
    result = await tool.run(work, arguments)
    _save(work, progress.after(tool.name, work.round, found=result != NO_MATCH))
    if isinstance(result, str):
        return f"{result}\n{marker(f'now {_advice(work)}')}"
    return {**result, "now": _advice(work)}


TOOLS = tuple(
    replace(tool, run=partial(_run_if_allowed, tool))
    for tool in (ANALYZE, PLAN, BUILD_INDEX, *RETRIEVAL, READ_SEVERAL, *MEMORY)
)


def _tool_choice(work: PolicyContext) -> Json:
    """The request field that makes the model take its next step, or answer. Empty where it is free to choose."""
    if not work.may_call_tools or work.tool_choice == "required":
        return {}
    progress = _progress(work)
    if progress.stage == "answer":
        return {} if work.client_tools else {"tool_choice": "none"}
    # With no document, or with other work to do, only the model can tell whether a request needs the procedure.
    optional = not progress.since and (_DOCUMENTS not in work.state or bool(work.client_tools))
    free = optional or progress.stage == "choose" or work.round - progress.since >= IDLE_ROUNDS
    return {} if free else {"tool_choice": "required"}


class GuidedPolicy(DefaultPolicy):
    def offer(self, work: PolicyContext) -> Offer:
        return Offer(TOOLS, instructions=INSTRUCTIONS, fields=_tool_choice(work))

    async def propose(self, work: PolicyContext) -> None:
        progress = _progress(work) if work.round else _progress(work).resumed()
        _save(work, msgspec.structs.replace(progress, spent=False))
        if work.may_call_tools and (
            edits := await compute(work.context.is_pressed, cleanup.shrink_documents, work.context)
        ):
            work.apply_all(edits)
            work.state[_DOCUMENTS] = "omitted"
        names = {tool.name for tool in TOOLS} - work.client_tools
        if progress.spent:
            work.apply_all(cleanup.fold_spent_steps(work.context, names, f"now {_advice(work)}"))
        elif not work.round and work.context.request is not None and work.context.request >= work.context.arrived:
            work.apply_all(cleanup.fold_spent_steps(work.context, names, "those were for an earlier request"))
        await super().propose(work)
        await show_catalogue(work, cleanup.ACTOR)
        if work.round and (progress.stage == "answer" or work.round + 1 >= self.profile.max_rounds):
            await cleanup.show_notes(work)
