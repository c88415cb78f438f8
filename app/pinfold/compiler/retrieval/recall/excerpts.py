"""Cuts a chunk down to the part that matters."""

import re
from collections.abc import Mapping

from pinfold.compiler.analysis.facts import is_typed
from pinfold.compiler.retrieval.index.segment import spans
from pinfold.compiler.retrieval.query.terms import terms
from pinfold.core.context import Context
from pinfold.core.evidence import Passage
from pinfold.core.refs import Ref

_SENTENCE = re.compile(r"[^\n]{1,400}?(?:[.!?](?= )|[。！？]|$)|[^\n]{1,400}", re.M)
_SHORT = 640  # characters. A chunk of no more is not cut
_WHOLE_ANSWER = 4000  # characters
_BEFORE, _AFTER = 160, 320  # characters of other sentences, around the best
_NEIGHBOUR = 0.7  # what a word counts for in the sentence before or after


def part(chunk: Passage, start: int, end: int) -> Passage:
    """Some characters of a chunk, with the ref of where they stand."""
    text = chunk.text[start:end]
    if len(text) == len(chunk.text):
        return chunk
    breaks = chunk.text.count("\n", 0, start)
    first = (chunk.ref.first or 1) + breaks
    offset = start - chunk.text.rfind("\n", 0, start) - 1 + (0 if breaks else chunk.offset)
    return Passage(Ref(chunk.ref.number, first, first + text.count("\n")), text, offset)


def answer_to(context: Context, number: int, *, whole: bool = False) -> Passage | None:
    """The reply to a user's message, or the result of a call, which seldom repeats the words that it answers."""
    order, message = context.order or range(len(context.transcript)), context.transcript[number]
    following = order[context.rank(number) + 1 : context.rank(number) + 2]
    if not following or following[0] in context.hidden:
        return None
    answer = context.transcript[following[0]]
    if not ((is_typed(message) and answer.role == "assistant") or (len(message.calls) == 1 and answer.role == "tool")):
        return None
    _, end = next(spans(answer.body, _WHOLE_ANSWER if whole else _SHORT), (0, 0))
    return part(Passage(Ref(following[0]), answer.body), 0, end) if end else None


def best_sentences(chunk: Passage, weights: Mapping[str, float]) -> tuple[float, Passage]:
    """The most weight of terms that stands together in a chunk, and the text there."""
    sentences = list(_SENTENCE.finditer(chunk.text))
    held = [set[str](), *(weights.keys() & terms(sentence[0]) for sentence in sentences), set[str]()]
    scores = [
        sum(weights[term] * (1 if term in own else _NEIGHBOUR) for term in sorted(before | own | after)) if own else 0
        for before, own, after in zip(held, held[1:], held[2:], strict=False)
    ]
    score = max(scores, default=0)
    if not score or len(chunk.text) <= _SHORT:
        return score, chunk
    chosen = sentences[scores.index(score)]
    start = min(other.start() for other in sentences if other.start() >= chosen.start() - _BEFORE)
    end = max(other.end() for other in sentences if other.end() <= chosen.end() + _AFTER)
    return score, part(chunk, start, end)
