"""Finds where the rare names in an agent's newest results were explained."""

from collections.abc import Sequence

from pinfold.compiler.analysis.facts import NAME, TRAITS, Trait, facts
from pinfold.compiler.retrieval.index import Index
from pinfold.compiler.retrieval.keys import KeyFinder
from pinfold.compiler.retrieval.terms import terms
from pinfold.compiler.shrink.kinds import kind_of
from pinfold.core.context import Context
from pinfold.core.evidence import Passage

_MOST_RESULTS = 8
_SHORT_RESULT = 150  # tokens. In a longer result, only failures point at anything
_MOST_NAMES = 16  # of each result
_SHORTEST_NAME = 5
_RARE = 2  # mentions


def new_results(context: Context) -> list[int]:
    """The new results that end the view."""
    results: list[int] = []
    for item in reversed(context.view[-_MOST_RESULTS:]):
        if item.number is None or item.number < context.arrived or context.role(item) not in ("tool", "user"):
            break
        results.append(item.number)
    return [number for number in reversed(results) if number not in context.held]


def _names(context: Context, results: Sequence[int]) -> list[str]:
    """Names that short results and failures bring up, and that no other whole message in the prompt holds."""
    found: dict[str, None] = {}
    for number in results:
        message, known = context.transcript[number], facts(context, number)
        rows = known.mentions[known.mentions[:, NAME] >= 0]
        if message.tokens > _SHORT_RESULT or kind_of(message.text) in ("source", "matches"):
            rows = rows[rows[:, TRAITS] & (Trait.FAILURE | Trait.NUMBERED).value == Trait.FAILURE.value]
        found |= dict.fromkeys(known.names[index] for index in rows[:_MOST_NAMES, NAME])
    wanted = [name for name in found if len(name) >= _SHORTEST_NAME]
    for item in reversed(context.view):
        if wanted and item.number is not None and item.text is None and item.number not in results:
            wanted = [name for name in wanted if name not in context.transcript[item.number].body]
    return [name.lower() for name in wanted if terms(name)]


def explaining(context: Context, index: Index, results: Sequence[int]) -> list[Passage]:
    """Where the rare names of these results stood, unless on lines that the results have just repeated."""
    if not (names := _names(context, results)):
        return []
    matches = index.match(list(dict.fromkeys(term for name in names for term in terms(name))))
    finder = KeyFinder(context, index, matches, "\n".join(context.transcript[n].text[:20_000] for n in results))
    found = [finder.mentions(name) for name in names]
    return [mentions[0] for mentions in found if 0 < len({passage.ref.number for passage in mentions}) <= _RARE][:2]
