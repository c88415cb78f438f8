"""Finds the passages that a user's new request points at, and decides how much room they are worth."""

from pinfold.compiler.analysis.facts import is_typed
from pinfold.compiler.retrieval.index.bm25 import Index, Matches, Scores
from pinfold.compiler.retrieval.query.dates import without_stamp
from pinfold.compiler.retrieval.query.intent import Intent
from pinfold.compiler.retrieval.query.keys import ends, keys_in
from pinfold.compiler.retrieval.query.query import Query, typed_part
from pinfold.compiler.retrieval.query.terms import other_forms, terms
from pinfold.compiler.retrieval.recall.mentions import KeyFinder
from pinfold.compiler.retrieval.recall.ranking import Ranking
from pinfold.compiler.retrieval.recall.reach import REACH, Reach
from pinfold.core.context import Context
from pinfold.core.evidence import NO_EVIDENCE, Evidence, Passage
from pinfold.core.refs import Runs, to_runs
from pinfold.core.user_text import is_nudge

MOST_SHARE = 0.45
"""Of the budget, the most that a request may recall. It is what a fold leaves free."""
UNSEEN_SHARE = 0.6
"""The same where the history has only just arrived, so that there is no cache to keep."""

_UNSEEN_MESSAGES = 8  # fewer new messages are a large step, and not a history
_RECENT_MESSAGES, _RECENT_TOKENS = 4, 1500
_SAME_TOPIC = 0.4  # a request carries on with a topic if the recent messages hold this share of its words' weight
_PASTED_TOKENS = 1000  # for all the keys in pasted code, logs and attachments, most of which ask for nothing
_RARE = 2  # chunks
_LABEL_TOKENS = 14
_BYTES_PER_TOKEN = 4


def new_request(context: Context) -> int | None:
    """The message that ends the view, if a user has just typed it."""
    last = context.view[-1].number if context.view else None
    return last if last is not None and last >= context.arrived and is_typed(context.transcript[last]) else None


def is_unseen(context: Context) -> bool:
    """Whether a user's request comes with more new messages than the window holds."""
    new = context.transcript[context.arrived : -1]
    if len(new) <= _UNSEEN_MESSAGES or new_request(context) is None:
        return False
    return sum(message.tokens for message in new) > context.budget


def query_of(context: Context, request: int) -> Query:
    """A follow-up to a question about the past takes its subject, unless it has a key or a question of its own."""
    query = Query.of(context.transcript[request].text)
    if not query.follows_up or query.is_about_the_past or keys_in(query.text):
        return query
    before = [message for message in context.transcript[max(request - 2, 0) : request] if is_typed(message)]
    earlier = Query.of(before[-1].text) if before else None
    return query.continuing(earlier) if earlier and earlier.is_about_the_past else query


def answering(context: Context, index: Index, request: int, similar: Scores | None) -> Evidence:
    """The lines of the request's exact keys, and then the passages that match its words, or are `similar`."""
    query = query_of(context, request)
    if is_nudge(context.transcript[request].text) and not query.is_about_the_past:
        return NO_EVIDENCE
    asking = ends(without_stamp(context.transcript[request].text))
    keys = keys_in(query.text if query.follows_up else typed_part(asking))
    pasted = [key for key in keys_in(asking) if key not in keys]
    forms = [form for term in query.emphasis for form in other_forms(term)]
    matches = index.match(list(dict.fromkeys([*query.emphasis, *forms, *terms(" ".join(keys + pasted))])))
    in_hand = matches.held_by(index.within(_recent(context, request))).intersection(query.emphasis)
    ranking = Ranking(index, matches, query, in_hand, similar)
    finder = KeyFinder(context, index, matches, asking)
    exact = finder.find(keys, ranking.scores) + finder.rows(query.text, keys)
    exact += _within(finder.find(pasted, ranking.scores), _PASTED_TOKENS)
    if is_unseen(context) and query.intent is not Intent.OTHER:
        reach = REACH[query.intent]._replace(floor=0)
        room = tokens = int(UNSEEN_SHARE * context.budget)
    else:
        reach, room = _reach(query, ranking), int(MOST_SHARE * context.budget)
        tokens = reach.room(max(ranking.strength, reach.weak if _names_a_rarity(query, matches, in_hand) else 0))
    worded = _within(ranking.passages(context, reach), min(tokens, room)) if tokens else []
    return Evidence((*exact, *worded), room, "request", index.dated())


def _recent(context: Context, request: int) -> Runs:
    """The messages that set the topic in hand. A long one holds too many words, and may not be shown whole."""
    numbers = range(max(request - _RECENT_MESSAGES, 0), request)
    return to_runs([number for number in numbers if context.transcript[number].tokens <= _RECENT_TOKENS])


def _reach(query: Query, ranking: Ranking) -> Reach:
    """A request that carries on with the topic in hand has most of what it needs in the prompt."""
    reach, same_topic = REACH[query.intent], ranking.share_in_hand >= _SAME_TOPIC
    if query.intent in (Intent.PERSONAL, Intent.WHAT_HAPPENED) and (same_topic or query.carries_on):
        return REACH[Intent.ASKS]
    return reach._replace(tokens=reach.tokens // 2) if same_topic else reach


def _names_a_rarity(query: Query, matches: Matches, in_hand: frozenset[str]) -> bool:
    """An order such as "Go back for the chalice" is mostly new words, but needs the one place that had the chalice."""
    return not query.carries_on and any(0 < matches.frequency.get(term, 0) <= _RARE for term in query.known - in_hand)


def _within(passages: list[Passage], tokens: int) -> list[Passage]:
    """The first passages that about fit. Those in the prompt count too, so the choice is the same in any view."""
    taken = []
    for passage in passages:
        size = len(passage.text.encode(errors="replace")) // _BYTES_PER_TOKEN + _LABEL_TOKENS
        if size <= tokens:
            taken.append(passage)
            tokens -= size
    return taken
