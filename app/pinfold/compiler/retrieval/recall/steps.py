"""Finds where the rare names in an agent's newest results were explained."""

from collections.abc import Sequence

from pinfold.compiler.analysis.names import names
from pinfold.compiler.retrieval.index.bm25 import Index
from pinfold.compiler.retrieval.query.keys import ends, lowered
from pinfold.compiler.retrieval.query.terms import terms
from pinfold.compiler.retrieval.recall.mentions import KeyFinder
from pinfold.compiler.shrink.kinds import GUTTER, kind_of
from pinfold.compiler.shrink.priority import FAILURE
from pinfold.core.context import Context
from pinfold.core.evidence import Passage
from pinfold.core.message import Message

_MOST_RESULTS = 8
_SHORT_RESULT = 150  # tokens
_LONGEST_LINE = 400
_MOST_NAMES = 16  # of each result
_SHORTEST_NAME = 5
_RARE = 2  # messages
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


def explaining(context: Context, index: Index, results: Sequence[int]) -> list[Passage]:
    """Where the names of these results last stood, unless on lines that the results have just repeated.

    A terse result may be an order that a harness passes on, such as "GET K17", so any of its names counts. Of other
    results only rare names do, and only until recalled blocks have taken their share of the prompt.
    """
    is_terse = sum(context.transcript[number].tokens for number in results) <= _TERSE
    standing = sum(item.tokens for item in context.view if item.change == "recalled")
    if (standing > _STANDING_SHARE * context.budget and not is_terse) or not (wanted := _names(context, results)):
        return []
    matches = index.match(list(dict.fromkeys(term for name in wanted for term in terms(name))))
    finder = KeyFinder(context, index, matches, "\n".join(ends(context.transcript[n].text) for n in results))
    found = list(filter(None, map(finder.mentions, wanted)))
    if not is_terse:
        found = [mentions for mentions in found if len({each.ref.number for each in mentions}) <= _RARE][:_MOST_RARE]
    # Each name's newest line, and then, as far as there is room, what surrounds it.
    return [mentions[0] for mentions in found] + [mentions[1] for mentions in found]
