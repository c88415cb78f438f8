"""Searches a branch for what its newest request or step points at. This runs before planning."""

import asyncio

from pinfold.compiler.analysis.facts import is_typed
from pinfold.compiler.retrieval.dates import without_stamp
from pinfold.compiler.retrieval.excerpts import ends
from pinfold.compiler.retrieval.index import Index, Scores
from pinfold.compiler.retrieval.intent import Intent
from pinfold.compiler.retrieval.keys import keys_in
from pinfold.compiler.retrieval.mentions import KeyFinder
from pinfold.compiler.retrieval.query import Query
from pinfold.compiler.retrieval.ranking import Ranking
from pinfold.compiler.retrieval.reach import REACH, Reach
from pinfold.compiler.retrieval.retriever import Retriever
from pinfold.compiler.retrieval.steps import explaining, new_results
from pinfold.compiler.retrieval.terms import other_forms, terms
from pinfold.compiler.retrieval.vectors import Vector
from pinfold.core.context import Context
from pinfold.core.evidence import NO_EVIDENCE, Evidence, Passage
from pinfold.core.refs import Runs, to_runs

UNSEEN_SHARE = 0.6
MOST_SHARE = 0.45
STEP_SHARE = 0.015
STANDING_SHARE = 0.06
"""Once recalled blocks take this much, a step adds no other."""
_LEAST_TOKENS = 300
_LABEL_TOKENS = 14
_RECENT_MESSAGES, _RECENT_TOKENS = 4, 1500
_SAME_TOPIC = 0.4
_RARE = 2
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
    asking = ends(without_stamp(context.transcript[request].text))
    keys = keys_in(asking if len(asking) >= len(query.text) else query.text)
    forms = [form for term in query.emphasis for form in other_forms(term)]
    matches = index.match(list(dict.fromkeys([*query.emphasis, *forms, *terms(" ".join(keys))])))
    in_hand = matches.held_by(index.within(_recent(context, request))).intersection(query.emphasis)
    ranking = Ranking(index, matches, query, in_hand, similar)
    exact = KeyFinder(context, index, matches, asking).find(keys, ranking.scores)
    if is_unseen(context) and query.intent is not Intent.OTHER:
        room = tokens = int(UNSEEN_SHARE * context.budget)
        reach = REACH[query.intent]._replace(floor=0)
    else:
        reach = _reach(query, ranking)
        # "Go back for the chalice" is mostly new words, but needs the one place where the chalice stood.
        names_rarity = any(0 < matches.frequency[term] <= _RARE for term in query.known - in_hand)
        strength = max(ranking.strength, reach.weak if names_rarity and not query.carries_on else 0)
        room, tokens = int(MOST_SHARE * context.budget), reach.room(strength)
    worded = _within(ranking.passages(context, reach), min(tokens, room)) if tokens else []
    return Evidence((*exact, *worded), room, "request")


def _recent(context: Context, request: int) -> Runs:
    """The messages that set the topic in hand. A long one holds too many words, and may not be shown whole."""
    numbers = range(max(request - _RECENT_MESSAGES, 0), request)
    return to_runs([number for number in numbers if context.transcript[number].tokens <= _RECENT_TOKENS])


def _reach(query: Query, ranking: Ranking) -> Reach:
    """A request that carries on with the topic in hand has most of what it needs in the prompt."""
    reach = REACH[query.intent]
    if not query.carries_on and ranking.share_in_hand < _SAME_TOPIC:
        return reach
    if query.intent in (Intent.PERSONAL, Intent.WHAT_HAPPENED):
        return REACH[Intent.ASKS]
    return reach._replace(tokens=reach.tokens // 2) if ranking.share_in_hand >= _SAME_TOPIC else reach


def _within(passages: list[Passage], tokens: int) -> list[Passage]:
    taken = []
    for passage in passages:
        size = len(passage.text.encode()) // 4 + _LABEL_TOKENS
        if size <= tokens:
            taken.append(passage)
            tokens -= size
    return taken
