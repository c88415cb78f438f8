"""Searches a branch for what its newest request or step points at. This runs before planning."""

import asyncio

from pinfold.compiler.analysis.facts import is_typed
from pinfold.compiler.retrieval.index import Index, Scores
from pinfold.compiler.retrieval.keys import KeyFinder, keys_in
from pinfold.compiler.retrieval.query import Intent, Query
from pinfold.compiler.retrieval.retriever import Retriever
from pinfold.compiler.retrieval.steps import explaining, new_results
from pinfold.compiler.retrieval.terms import terms
from pinfold.compiler.retrieval.vectors import Vector
from pinfold.compiler.retrieval.words import REACH, Ranking
from pinfold.core.context import Context
from pinfold.core.evidence import NO_EVIDENCE, Evidence, Passage
from pinfold.core.refs import Runs

UNSEEN_SHARE = 0.6
MOST_SHARE = 0.4
STEP_SHARE = 0.015
STANDING_SHARE = 0.06
"""Once recalled blocks take this much, a step adds no other."""
_LEAST_TOKENS = 300
_LABEL_TOKENS = 24
_RECENT_MESSAGES, _RECENT_CHARACTERS = 4, 4000
_FILLING = 0.7


def may_need_recall(context: Context) -> bool:
    """Whether text has left the prompt, or may in this round."""
    return context.size > _FILLING * context.budget or any(item.text is not None for item in context.view)


def new_request(context: Context) -> int | None:
    """The message that ends the view, if a user has just typed it."""
    last = context.view[-1].number if context.view else None
    return last if last is not None and last >= context.arrived and is_typed(context.transcript[last]) else None


def is_unseen(context: Context) -> bool:
    """Whether a user's request comes with more new messages than the window holds."""
    new = context.transcript[context.arrived : -1]
    return len(new) > 8 and new_request(context) is not None and sum(m.tokens for m in new) > context.budget


async def find_evidence(retriever: Retriever, context: Context, *, by_meaning: bool = True) -> Evidence:
    """As `gather`, off the event loop, and by meaning too where there is an embedder."""
    if not may_need_recall(context):
        return NO_EVIDENCE
    meaning = None
    if by_meaning and (vectors := retriever.vectors):
        vectors.add(context.transcript)
        if (request := new_request(context)) is not None:
            query = _query(context, request)
            if query.is_about_the_past or is_unseen(context):
                await vectors.catch_up()
            meaning = await vectors.of_query(query.text)
    return await asyncio.to_thread(gather, retriever, context, meaning)


def gather(retriever: Retriever, context: Context, meaning: Vector | None = None) -> Evidence:
    """Brings the index up to date, and searches it. `meaning` is the request's vector."""
    request = new_request(context)
    pointing = new_results(context) if request is None else [request]
    index = retriever.index(context.transcript, _recallable(context, pointing))
    if request is not None:
        vectors = retriever.vectors
        similar = vectors.similarity(context.transcript, index, meaning) if vectors and meaning is not None else None
        return _for_request(context, index, request, similar)
    if sum(item.tokens for item in context.view if item.change == "recalled") > STANDING_SHARE * context.budget:
        return NO_EVIDENCE
    tokens = max(int(STEP_SHARE * context.budget), _LEAST_TOKENS)
    return Evidence(tuple(explaining(context, index, pointing)), tokens, "step")


def _recallable(context: Context, pointing: list[int]) -> Runs:
    """What the view stands for. So a message that the client has changed or deleted is never recalled."""
    skipped = context.hidden.union(pointing)
    shown = [
        (item.number, item.number) for item in context.view if item.number is not None and item.number not in skipped
    ]
    return (*shown, *(run for item in context.view for run in item.covers))


def _query(context: Context, request: int) -> Query:
    query = Query.of(context.transcript[request].text)
    if query.follows_up and (before := [m for m in context.transcript[max(request - 2, 0) : request] if is_typed(m)]):
        earlier = Query.of(before[-1].text)
        if earlier.is_about_the_past:
            return query.continuing(earlier)
    return query


def _for_request(context: Context, index: Index, request: int, similar: Scores | None) -> Evidence:
    query = _query(context, request)
    keys = keys_in(query.text)
    matches = index.match(list(dict.fromkeys([*query.emphasis, *(term for key in keys for term in terms(key))])))
    before = context.transcript[max(request - _RECENT_MESSAGES, 0) : request]
    recent = frozenset(terms("\n".join(message.text[:_RECENT_CHARACTERS] for message in before)))
    ranking = Ranking(index, matches, query, recent, similar)
    exact = KeyFinder(context, index, matches, query.text).find(keys, ranking.scores)
    reach, room = REACH[query.intent], int(MOST_SHARE * context.budget)
    if is_unseen(context) and query.intent is not Intent.OTHER:
        room = int(UNSEEN_SHARE * context.budget)
        reach = reach._replace(gate=0, floor=0, tokens=room, wide=True)
    worded = _within(ranking.passages(context, reach), min(reach.tokens, room))
    return Evidence((*exact, *worded), room, "request")


def _within(passages: list[Passage], tokens: int) -> list[Passage]:
    taken = []
    for passage in passages:
        size = len(passage.text.encode()) // 4 + _LABEL_TOKENS
        if size <= tokens:
            taken.append(passage)
            tokens -= size
    return taken
