"""Finds the passages that a request or a step points at, among messages that are out of the prompt."""

import re
from collections.abc import Sequence

from pinfold.compiler.analysis.facts import NAME, TRAITS, Trait, facts, is_typed
from pinfold.compiler.analysis.names import names
from pinfold.compiler.retrieval.archive import Archive, Passage
from pinfold.compiler.retrieval.search import MOST_TERMS, Phrase, best_lines, terms
from pinfold.compiler.shrink.kinds import kind_of
from pinfold.core.context import Context
from pinfold.core.refs import Ref

Weights = dict[Phrase, float]

_QUERY_CHARACTERS = 600  # from each end of a long request
_COVER = 0.45  # of a request's weight, which the best passage must match
_GATE = 1.2  # what it must score unless the request looks back: more than one rare word
_SHORT_RESULT = 150  # tokens. In a longer result, only failures point at anything
_NEAR = 8  # messages
_RARE = 2  # chunks
_LOOKS_BACK = re.compile(
    r"[?？]|\b(?:remind|remember|recall|earlier|previous\w*|last time|mentioned|told|said|what|which)\b", re.I
)
_FILLER = frozenset(
    terms(
        "a about after all also am an and any are as at be been before but by can could did do does for from get go "
        "had has have he her him his how i if in is it its just know let like m many me much my need no not now of ok "
        "on or our please s she should so some t tell than thanks that the their them then there these they think "
        "this to up us ve want was we were what when where which who why will with wondering would yeah yes you your "
        "remind remember earlier previous conversation mentioned"
    )
)


class Request:
    """What a user has just typed, as a query."""

    def __init__(self, context: Context, number: int) -> None:
        self.context = context
        text = context.transcript[number].text
        if len(text) > 2 * _QUERY_CHARACTERS:
            text = f"{text[-_QUERY_CHARACTERS:]} {text[:_QUERY_CHARACTERS]}"
        self.looks_back = bool(_LOOKS_BACK.search(text))
        named = {phrase: 1.5 for name in names(text) if (phrase := tuple(terms(name)))}
        words = {
            (term,): 0.3 if len(term) < 3 and term.isascii() else 1.0 for term in terms(text) if term not in _FILLER
        }
        self.emphasis = dict(list((named | words | named).items())[:MOST_TERMS])

    def _weights(self, archive: Archive) -> Weights:
        return {phrase: emphasis * archive.rarity(phrase) for phrase, emphasis in self.emphasis.items()}

    def everything(self, archive: Archive) -> list[Passage]:
        """All that might bear on it, best first. What the user said around a match may do so in other words."""
        found = archive.rank(self._weights(archive), 400)
        matched = {passage.ref.number for passage in found}
        around = {passage.ref.number + step for passage in found[:40] for step in range(-_NEAR, _NEAR + 1)}
        messages = {number: self.context.transcript[number] for number in sorted(around & archive.numbers - matched)}
        said = [Passage(Ref(number), message.text, 0) for number, message in messages.items() if is_typed(message)]
        return [*found[:2], *self._reranked(found + said)]

    def passages(self, archive: Archive) -> list[Passage]:
        """Nothing, unless some passage matches much of it in words that the last few messages did not use."""
        weights = self._weights(archive)
        asked = sum(weight or 0.45 * self.emphasis[phrase] for phrase, weight in weights.items())
        recent = [item.number for item in self.context.view[-5:-1] if item.number is not None and item.text is None]
        topic = set(terms("\n".join(self.context.transcript[number].text[:4000] for number in recent)))
        weights = {phrase: weight / (1 + 3 * topic.issuperset(phrase)) for phrase, weight in weights.items()}
        found = archive.rank(weights, 50)
        if not found or found[0].score < max(_COVER * asked, _GATE / (1 + 2 * self.looks_back)):
            return []
        close = [passage for passage in found if passage.score >= (0.3 if self.looks_back else 0.7) * found[0].score]
        longest = max(self.context.budget // 8, 800) if self.looks_back else 800
        return [_focused(self.context, passage, weights, longest) for passage in self._reranked(close)[:16]]

    def _reranked(self, passages: list[Passage]) -> list[Passage]:
        """Prefers the user's own words, short passages, and passages near other matches."""
        best = {passage.ref.number: passage.score for passage in reversed(passages)}

        def worth(passage: Passage) -> float:
            number = passage.ref.number
            near = max(best.get(number + step, 0) * 0.9 ** abs(step) for step in range(-_NEAR, _NEAR + 1) if step)
            typed = 1 + 2 * is_typed(self.context.transcript[number])
            return float((passage.score + near / 2) * typed / (len(passage.text) + 200) ** 0.4)

        return sorted(passages, key=worth, reverse=True)


def step_names(context: Context, results: Sequence[int]) -> list[str]:
    """Names that short results and failures bring up, and that no other whole message in the prompt holds."""
    found: dict[str, None] = {}
    for number in results:
        message, known = context.transcript[number], facts(context, number)
        rows = known.mentions[known.mentions[:, NAME] >= 0]
        if message.tokens > _SHORT_RESULT or kind_of(message.text) in ("source", "matches"):
            rows = rows[rows[:, TRAITS] & (Trait.FAILURE | Trait.NUMBERED).value == Trait.FAILURE.value]
        found |= dict.fromkeys(known.names[index] for index in rows[:16, NAME])
    wanted = [name for name in found if len(name) >= 5]
    for item in reversed(context.view):
        if wanted and item.number is not None and item.text is None and item.number not in results:
            wanted = [name for name in wanted if name not in context.transcript[item.number].body]
    return wanted


def defining(context: Context, archive: Archive, wanted: Sequence[str], said: str) -> list[Passage]:
    """Where the rare ones among these names stood, unless on lines that the step has just `said` again."""
    phrases = [phrase for name in wanted if (phrase := tuple(terms(name)))]
    weights = {phrase: 1.0 for phrase in phrases if 0 < archive.frequency(phrase) <= _RARE}
    passages = [_focused(context, passage, weights, 800) for passage in archive.rank(weights, 2)]

    def adds(line: str) -> bool:
        return any(name in line for name in wanted) and line.strip() not in said

    return [passage for passage in passages if any(map(adds, passage.text.split("\n")))]


def _focused(context: Context, passage: Passage, weights: Weights, longest: int) -> Passage:
    """A passage of more than `longest` characters is cut to the lines around its best match."""
    by_term = {term: weight for phrase, weight in weights.items() for term in phrase if weight}
    if len(passage.text) <= longest or not (best := best_lines(passage.ref, passage.text, by_term, 1)):
        return passage
    number, line, start = passage.ref.number, best[0], passage.ref.first or 1
    body = context.transcript[number].body
    for before, after in ((2, 5), (0, 0)):
        ref = Ref(number, max(line.number - before, start), min(line.number + after, start + passage.text.count("\n")))
        if len(text := ref.cut(body)) <= longest:
            return Passage(ref, text, passage.score)
    return Passage(ref, line.text, passage.score)
