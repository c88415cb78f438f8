"""Searches a branch for what its newest request or step points at."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from pinfold.compiler.analysis.facts import is_typed
from pinfold.compiler.analysis.passages import names
from pinfold.compiler.line_choice import FAILURE, GUTTER, kind_of
from pinfold.compiler.retrieval.dates import without_stamp
from pinfold.compiler.retrieval.excerpts import FEW, SentenceReader, corrections
from pinfold.compiler.retrieval.index import Index, Matches, Scores
from pinfold.compiler.retrieval.query import Intent, Query, typed_part
from pinfold.compiler.retrieval.ranking import REACH, KeyFinder, Ranking, Reach, in_turns
from pinfold.compiler.retrieval.search import Retriever
from pinfold.compiler.retrieval.terms import ends, keys_in, lowered, other_forms, terms, word_count
from pinfold.compiler.retrieval.vectors import Vector
from pinfold.core.context import NO_EVIDENCE, Context, Evidence, FoundPassage
from pinfold.core.message import Message, Runs, to_runs
from pinfold.core.user_text import is_nudge

# ----------------------------------------------------------------------------------------------------------------------
# Finds the passages that a user's new request points at, and decides how much room they are worth.

MOST_SHARE = 0.45
"""Of the budget, the most that a request may recall. It is what a fold leaves free."""
UNSEEN_SHARE = 0.6
"""Recall's share where the history has only just arrived, so that there is no cache to keep."""

_UNSEEN_MESSAGES = 8  # fewer new messages are a large step, and not a history
_RECENT_MESSAGES, _RECENT_TOKENS = 4, 1500
_SAME_TOPIC = 0.4  # a request carries on with a topic if the recent messages hold this share of its words' weight
_PASTED_TOKENS = 300  # for all the keys in pasted code, logs and documents, most of which ask for nothing
_MOST_TYPED_KEYS, _WORDS_PER_LISTED_KEY = 32, 4
_EXCEPTION_TOKENS = 1000
_SEARCH_TOKENS = 1500
_MOST_SEARCHES = 8
_MOST_CHECKED = 200  # passages. Past these, only keys' lines come, which bring their own newer mentions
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
    typed = typed_part(asking)
    has_paste = _has_unfenced_paste(typed)
    keys = keys_in(query.text if has_paste or query.follows_up else typed)
    pasted = [key for key in keys_in(asking) if key not in keys]
    matches = _matches(index, query, keys + pasted)
    in_hand = matches.held_by(index.within(_recent(context, request)))
    reader = SentenceReader(context, index)
    whole = Ranking(reader, matches, query, in_hand, similar)
    finder = KeyFinder(reader, matches, asking)
    exact = finder.find(keys, whole.scores) + finder.rows(query.text, keys)
    exact += _within(finder.find(pasted, whole.scores), _PASTED_TOKENS)
    if is_unseen(context) and query.intent is not Intent.OTHER:
        room = int(UNSEEN_SHARE * context.budget)
        reach = Reach(least=0, tokens=room, floor=0)
    else:
        reach, room = _reach(query, whole), int(MOST_SHARE * context.budget)
        if has_paste:  # its last lines pass for the user's own, so their keys must not ask for all the room
            room = min(room, reach.tokens)
    parts = [Ranking(reader, matches, part, in_hand, None) for part in query.parts()]
    least = 0 if _names_a_rarity(query, matches, in_hand) else reach.least
    found = [each.passages(reach) for each in parts if each.strength >= reach.least]
    found.append(whole.passages(reach) if whole.strength >= least else [])
    worded = _within(in_turns(found), min(reach.tokens, room))
    if _may_be_in_other_words(query, matches, parts or [whole]):
        worded += _within(reader.exceptions(), _EXCEPTION_TOKENS)
    return Evidence(_corrected(reader, [*exact, *worded]), room, "request", index.dated())


def _has_unfenced_paste(typed: str) -> bool:
    """Whether a request has more keys than anyone would ask about, other than in a list of them."""
    return _MOST_TYPED_KEYS < len(keys_in(typed)) < word_count(typed) / _WORDS_PER_LISTED_KEY


def searching(context: Context, index: Index, words: str, similar: Scores | None) -> Evidence:
    """What a model's marked line asks for. A semicolon parts the things that it wants."""
    reader, found, rankings = SentenceReader(context, index), [], []
    for wanted in words.split(";")[:_MOST_SEARCHES]:
        query, keys = replace(Query.of(wanted), intent=Intent.ASKS), keys_in(wanted)
        matches = _matches(index, query, keys)
        rankings.append(Ranking(reader, matches, query, frozenset(), similar))
        exact = KeyFinder(reader, matches, "").find(keys, rankings[-1].scores)
        found.append(exact + rankings[-1].passages(REACH[Intent.ASKS]))
    passages = _within(in_turns(found), _SEARCH_TOKENS)
    if any(ranking.strength < 1 / 2 for ranking in rankings):
        passages += _within(reader.exceptions(), _EXCEPTION_TOKENS)
    return Evidence(_corrected(reader, passages), int(MOST_SHARE * context.budget), "search", index.dated())


def _matches(index: Index, query: Query, keys: Sequence[str]) -> Matches:
    forms = [form for term in query.emphasis for form in other_forms(term)]
    return index.match(list(dict.fromkeys([*query.emphasis, *forms, *terms(" ".join(keys))])))


def _may_be_in_other_words(query: Query, matches: Matches, rankings: Sequence[Ranking]) -> bool:
    """Whether a request is about the past, and asks something of which no passage has even half."""
    has_new_word = not all(matches.frequency[term] for term in query.emphasis)
    is_past = query.is_about_the_past or (query.intent is Intent.WHAT_HAPPENED and has_new_word)
    return is_past and any(max(each.strength, each.share_in_hand) < 1 / 2 for each in rankings)


def _corrected(reader: SentenceReader, passages: Sequence[FoundPassage]) -> tuple[FoundPassage, ...]:
    checked = passages[:_MOST_CHECKED]
    later = corrections(reader, checked) if checked else []
    found = [passage._replace(corrections=each) for passage, each in zip(checked, later, strict=True)]
    return (*found, *(passage for passage in passages[_MOST_CHECKED:] if passage.key))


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
    return not query.carries_on and any(0 < matches.frequency.get(term, 0) <= FEW for term in query.known - in_hand)


def _within(passages: list[FoundPassage], tokens: int) -> list[FoundPassage]:
    """The first passages that about fit. Those in the prompt count too, so the choice is the same in any view."""
    taken = []
    for passage in dict.fromkeys(passages):
        size = len(passage.text.encode(errors="replace")) // _BYTES_PER_TOKEN + _LABEL_TOKENS
        if size <= tokens:
            taken.append(passage)
            tokens -= size
    return taken


# ----------------------------------------------------------------------------------------------------------------------
# Finds where the rare names in an agent's newest results were explained.

_MOST_RESULTS = 8
_SHORT_RESULT = 150  # tokens
_LONGEST_LINE = 400
_MOST_NAMES = 16  # of each result
_SHORTEST_NAME = 5
_MOST_RARE = 2  # names
_TERSE = 60  # tokens
_STANDING_SHARE = 0.06  # of the budget


def new_results(context: Context) -> list[int]:
    """The new results that end the view."""
    results: list[int] = []
    for item in reversed(context.view[-_MOST_RESULTS:]):
        if item.number is None or item.number < context.arrived or context.role(item) not in ("tool", "user"):
            break
        results.append(item.number)
    return [number for number in reversed(results) if number not in context.held]


def _pointing_lines(result: Message) -> list[str]:
    """All of a short result. Of a long one or of source code, the lines that report a failure."""
    lines = ends(result.text).split("\n")
    if result.tokens <= _SHORT_RESULT and kind_of(result.text) not in ("source", "matches"):
        return lines
    return [line for line in lines if FAILURE.search(line[:_LONGEST_LINE]) and not GUTTER.match(line)]


def _names(context: Context, results: Sequence[int]) -> list[str]:
    """Names that short results and failures bring up, and that no other whole message in the prompt holds."""
    found: dict[str, None] = {}
    for number in results:
        found |= dict.fromkeys(names("\n".join(_pointing_lines(context.transcript[number])))[:_MOST_NAMES])
    wanted = [name for name in found if len(name) >= _SHORTEST_NAME]
    for item in reversed(context.view):
        if wanted and item.number is not None and item.text is None and item.number not in results:
            wanted = [name for name in wanted if name not in context.transcript[item.number].body]
    return [lowered(name) for name in wanted if terms(name)]


def explaining(context: Context, index: Index, results: Sequence[int]) -> list[FoundPassage]:
    """Where the names of these results last stood, unless on lines that the results have just repeated.

    A terse result may be an order that a harness passes on, such as "GET K17", so any of its names counts. Of other
    results only rare names do, and only until recalled blocks have taken their share of the prompt.
    """
    is_terse = sum(context.transcript[number].tokens for number in results) <= _TERSE
    standing = sum(item.tokens for item in context.view if item.change == "recalled")
    if (standing > _STANDING_SHARE * context.budget and not is_terse) or not (wanted := _names(context, results)):
        return []
    matches = index.match(list(dict.fromkeys(term for name in wanted for term in terms(name))))
    finder = KeyFinder(
        SentenceReader(context, index), matches, "\n".join(ends(context.transcript[n].text) for n in results)
    )
    found = list(filter(None, map(finder.mentions, wanted)))
    if not is_terse:
        found = [mentions for mentions in found if len({each.ref.number for each in mentions}) <= FEW][:_MOST_RARE]
    # Each name's newest line, and then, as far as there is room, what surrounds it.
    return [mentions[0] for mentions in found] + [mentions[1] for mentions in found]


# ----------------------------------------------------------------------------------------------------------------------
# Searches a branch for what its newest request or step points at. This runs before planning.

_FILLING = 0.7  # of the budget. Below this, no edit will take text out of the prompt in this round
_STEP_SHARE, _LEAST_STEP_TOKENS = 0.015, 300  # an agent takes many steps, so each may recall only a little


def may_need_recall(context: Context) -> bool:
    """Whether text has left the prompt, or may in this round."""
    return context.size > _FILLING * context.budget or any(item.text is not None for item in context.view)


async def find_evidence(retriever: Retriever, context: Context, *, by_meaning: bool = True) -> Evidence:
    """Gathers evidence off the event loop, by meaning too where there is an embedder."""
    if not may_need_recall(context):
        return NO_EVIDENCE
    meaning = None
    if by_meaning and (vectors := retriever.vectors):
        vectors.add(context.transcript)
        if context.sought:
            await vectors.catch_up()
            meaning = await vectors.of_query(context.sought[-1])
        elif (request := new_request(context)) is not None:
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
    similar = retriever.similarity(context.transcript, index, meaning)
    if context.sought:
        return searching(context, index, context.sought[-1], similar)
    if request is None:
        tokens = max(int(_STEP_SHARE * context.budget), _LEAST_STEP_TOKENS)
        return Evidence(tuple(explaining(context, index, pointing)), tokens, "step", index.dated())
    return answering(context, index, request, similar)


def _recallable(context: Context, pointing: list[int]) -> Runs:
    """What the view stands for. So a message that the client has changed or deleted is never recalled."""
    skipped = context.hidden.union(pointing)
    shown = [
        (item.number, item.number) for item in context.view if item.number is not None and item.number not in skipped
    ]
    return (*shown, *(run for item in context.view for run in item.covers))
