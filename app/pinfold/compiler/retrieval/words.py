"""Ranks passages by a request's words and meaning, and decides how many of them it is worth.

BM25 picks the candidates. The best few are then read sentence by sentence, since words that stand together in one
sentence are a strong match, however long the text around them.
"""

from typing import NamedTuple

import numpy as np

from pinfold.compiler.analysis.facts import is_typed
from pinfold.compiler.retrieval.excerpts import best_sentences
from pinfold.compiler.retrieval.index import Index, Matches, Scores, best
from pinfold.compiler.retrieval.query import Intent, Query
from pinfold.core.context import Context
from pinfold.core.evidence import Passage
from pinfold.core.refs import Ref


class Reach(NamedTuple):
    """How far a kind of request reaches into the past."""

    gate: float
    """What the best passage must score, or nothing is recalled."""
    floor: float
    """The share of the best passage's relevance that another must have."""
    tokens: int
    typed: float
    """How much more a user's own words count."""
    wide: bool
    """Whether passages come whole, and with what the user said around them, or else as their best sentences."""


REACH = {
    Intent.LOOKS_BACK: Reach(gate=0.3, floor=0.45, tokens=3000, typed=1.2, wide=True),
    Intent.ABOUT_SELF: Reach(gate=0.3, floor=0.12, tokens=4500, typed=3, wide=True),
    Intent.PERSONAL: Reach(gate=0.45, floor=0.3, tokens=1000, typed=3, wide=True),
    Intent.ASKS: Reach(gate=0.6, floor=0.6, tokens=1000, typed=1.2, wide=False),
    Intent.OTHER: Reach(gate=0.7, floor=0.75, tokens=500, typed=1.2, wide=False),
}

_UNKNOWN = 0.45  # the weight of a word that the conversation has never used
_CURRENT = 0.25  # what is left of the weight of a word that the last few messages used
_CANDIDATES, _READ = 200, 10  # chunks
_NEAR, _FADING, _NEARNESS = 8, 0.9, 0.5  # how far a match lends relevance, in messages, and how much
_WORDS, _MEANING, _UNRELATED = 0.8, 2.0, 0.15
_WHOLE = 700  # tokens. A message of no more may come whole for a match in one of its chunks
_SIZE_PENALTY, _OVERHEAD = 0.4, 200  # worth is relevance over (characters + overhead) to this power


class Ranking:
    """`recent` has the terms of the last few messages. `similar` says how near in meaning each chunk is."""

    def __init__(
        self, index: Index, matches: Matches, query: Query, recent: frozenset[str], similar: Scores | None
    ) -> None:
        self._index = index
        # Words of the topic in hand say little about what the prompt lacks, unless the request is about the past.
        current = frozenset() if query.is_about_the_past else recent
        counted = {term: _CURRENT if term in current else 1 for term in query.emphasis}
        weights = {term: emphasis * matches.rarity[term] for term, emphasis in query.emphasis.items()}
        asked = sum(weight or _UNKNOWN * query.emphasis[term] for term, weight in weights.items())
        # A long request matches more by chance, but seldom wholly. The root lies between its weight and 1.
        self._weights = {term: weight * counted[term] / max(asked, 1) ** 0.5 for term, weight in weights.items()}
        self._meaning = np.zeros(len(index.numbers))
        self._words = 1.0
        if similar is not None:
            novelty = sum(counted.values()) / max(len(counted), 1)
            self._words, self._meaning = _WORDS, _MEANING * novelty * np.maximum(similar - _UNRELATED, 0)
        self.scores = self._words * matches.scores(self._weights) + self._meaning

    def passages(self, context: Context, reach: Reach) -> list[Passage]:
        """The passages within reach, the most relevant for their size first."""
        excerpts, close = {}, np.zeros(len(self.scores))
        for chunk in best(self.scores, _READ):
            weight, excerpts[chunk] = best_sentences(self._index.passage(chunk), self._weights)
            close[chunk] = self._words * weight + self._meaning[chunk]
        if not excerpts or close.max() < reach.gate:
            return []
        scores = np.maximum(self.scores, close) if reach.wide else close
        leading = best(scores, 2)
        relevance = scores + _NEARNESS * self._nearby(scores) if reach.wide else scores
        least = reach.floor * relevance.max() * reach.typed
        worth: dict[Passage, float] = {}
        for chunk in best(relevance * self._index.searched, _CANDIDATES):
            number = int(self._index.numbers[chunk])
            message = context.transcript[number]
            if message.role != "user" and (relevance[chunk] < least or not scores[chunk]) and chunk not in leading:
                continue
            typed = is_typed(message)
            value = relevance[chunk] * (reach.typed if typed else 1)
            if chunk != leading[0] and (value < least or not (typed or scores[chunk])):
                continue
            if not reach.wide or (chunk in excerpts and not typed and reach.typed > 2):
                passage = excerpts[chunk]
            elif message.tokens <= _WHOLE and (typed or chunk in leading):
                passage = Passage(Ref(number), message.body)
            else:
                passage = self._index.passage(chunk)
            worth.setdefault(passage, value / (len(passage.text) + _OVERHEAD) ** _SIZE_PENALTY + (chunk == leading[0]))
        return sorted(worth, key=worth.__getitem__, reverse=True)

    def _nearby(self, scores: Scores) -> Scores:
        """For each chunk, the best score among nearby messages, which may say the same thing in other words."""
        chunks, numbers = best(scores, _CANDIDATES), self._index.numbers
        steps = np.array([step for step in range(-_NEAR, _NEAR + 1) if step])
        near = np.zeros(int(numbers[-1]) + 1 + 2 * _NEAR)
        lent = np.outer(scores[chunks], _FADING ** abs(steps))
        np.maximum.at(near, (numbers[chunks][:, None] + steps + _NEAR).ravel(), lent.ravel())
        return near[numbers + _NEAR]
