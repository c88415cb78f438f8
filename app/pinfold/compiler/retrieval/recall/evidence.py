"""Searches a branch for what its newest request or step points at. This runs before planning."""

import asyncio

from pinfold.compiler.retrieval.index.retriever import Retriever
from pinfold.compiler.retrieval.index.vectors import Vector
from pinfold.compiler.retrieval.recall.requests import answering, is_unseen, new_request, query_of
from pinfold.compiler.retrieval.recall.steps import explaining, new_results
from pinfold.core.context import Context
from pinfold.core.evidence import NO_EVIDENCE, Evidence
from pinfold.core.refs import Runs

_FILLING = 0.7  # of the budget. Below this, no edit will take text out of the prompt in this round
_STEP_SHARE, _LEAST_STEP_TOKENS = 0.015, 300  # an agent takes many steps, so each may recall only a little


def may_need_recall(context: Context) -> bool:
    """Whether text has left the prompt, or may in this round."""
    return context.size > _FILLING * context.budget or any(item.text is not None for item in context.view)


async def find_evidence(retriever: Retriever, context: Context, *, by_meaning: bool = True) -> Evidence:
    """As `gather`, off the event loop, and by meaning too where there is an embedder."""
    if not may_need_recall(context):
        return NO_EVIDENCE
    meaning = None
    if by_meaning and (vectors := retriever.vectors):
        vectors.add(context.transcript)
        if (request := new_request(context)) is not None:
            query = query_of(context, request)
            if query.is_about_the_past or is_unseen(context):
                await vectors.catch_up()
            meaning = await vectors.of_query(query.text)
    return await asyncio.to_thread(gather, retriever, context, meaning)


def gather(retriever: Retriever, context: Context, meaning: Vector | None = None) -> Evidence:
    """Brings the index up to date, and searches it. `meaning` is the request's vector."""
    request = new_request(context)
    pointing = new_results(context) if request is None else [request]
    index = retriever.index(context.transcript, _recallable(context, pointing))
    if request is None:
        tokens = max(int(_STEP_SHARE * context.budget), _LEAST_STEP_TOKENS)
        return Evidence(tuple(explaining(context, index, pointing)), tokens, "step", index.dated())
    return answering(context, index, request, retriever.similarity(context.transcript, index, meaning))


def _recallable(context: Context, pointing: list[int]) -> Runs:
    """What the view stands for. So a message that the client has changed or deleted is never recalled."""
    skipped = context.hidden.union(pointing)
    shown = [
        (item.number, item.number) for item in context.view if item.number is not None and item.number not in skipped
    ]
    return (*shown, *(run for item in context.view for run in item.covers))
