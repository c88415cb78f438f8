"""Ranks passages by a request's words, dates and meaning.

BM25 picks the candidates. The best few are then read sentence by sentence, since words that stand together in one
sentence are a strong match, however long the text around them.
"""

import numpy as np

from pinfold.compiler.retrieval.index.bm25 import Index, Matches, Scores, best
from pinfold.compiler.retrieval.index.segment import Voice
from pinfold.compiler.retrieval.query.intent import Intent
from pinfold.compiler.retrieval.query.periods import periods_asked
from pinfold.compiler.retrieval.query.query import Query
from pinfold.compiler.retrieval.query.rows import template
from pinfold.compiler.retrieval.query.terms import other_forms
from pinfold.compiler.retrieval.recall.excerpts import answer_to, best_sentences
from pinfold.compiler.retrieval.recall.reach import Reach
from pinfold.core.context import Context
from pinfold.core.evidence import Passage
from pinfold.core.refs import Ref

_UNKNOWN = 0.45  # the weight of a word that the conversation has never used, where one used once has 1
_IN_HAND = 0.3  # what is left of the weight of a word that the last few messages used
_OTHER_FORM = 0.8  # the weight of "bought", as a share of that of "buy"
_PERIOD = 1.5  # the weight of having been said in the days that a question asks about
_WORDS, _MEANING = 0.8, 1.8  # the weights of the two, where there are vectors
_UNRELATED = 0.15  # the similarity that chance gives
_IMPERSONAL = 0.5  # for a question about the user, the worth of a message of theirs that tells nothing of them
_FORMULA_COPIES, _FORMULA = 2, 0.5  # a text with so many older copies keeps so much of its score
_ECHO = 0.85  # the share of its words that an earlier request has in common with this one, if it is of the same form

_CANDIDATES, _READ = 160, 10  # chunks
_NEAR, _FADING, _NEARNESS = 8, 0.9, 0.5  # how far a match lends relevance, in messages, and how much
_LEADING = 3  # the best matches, which may bring their whole message and its answer
_WHOLE, _SHORT = 1200, 300  # tokens: the most for such a message to come whole, and for any that a user typed
_SIZE_PENALTY, _OVERHEAD = 0.4, 200  # worth is relevance over (characters + overhead) to this power

_DATED = (Intent.LOOKS_BACK, Intent.ABOUT_SELF, Intent.WHAT_HAPPENED)  # the intents in which a date is a past one
_ABOUT_USER = (Intent.ABOUT_SELF, Intent.PERSONAL)


class Ranking:
    """`in_hand` has the terms that the last few messages used too. `similar` is each chunk's nearness in meaning."""

    def __init__(
        self, index: Index, matches: Matches, query: Query, in_hand: frozenset[str], similar: Scores | None
    ) -> None:
        self._index, self._query = index, query
        weights = {term: emphasis * matches.rarity[term] for term, emphasis in query.emphasis.items()}
        asked = max(sum(weight or _UNKNOWN * query.emphasis[term] for term, weight in weights.items()), 1)
        self.share_in_hand = sum(weights[term] for term in in_hand) / asked
        """How much of the request is about the topic in hand."""
        for term, emphasis in query.emphasis.items():
            for form in other_forms(term):
                weights.setdefault(form, _OTHER_FORM * emphasis * matches.rarity[form])
        # Words of the topic in hand say little about what the prompt lacks, unless the request is about the past.
        discounted = frozenset() if query.is_about_the_past else in_hand
        share = 1 if similar is None else _WORDS
        self._weights = {
            term: share * weight * (_IN_HAND if term in discounted else 1) / asked for term, weight in weights.items()
        }
        self._wordless = self._in_period() / asked
        if similar is not None:
            novelty = 1 if query.is_about_the_past else 1 - self.share_in_hand
            self._wordless += _MEANING * novelty * np.maximum(similar - _UNRELATED, 0)
        self.scores = matches.scores(self._weights) + self._wordless
        self._formulas: set[int] = set()
        if query.intent is not Intent.ABOUT_SELF:  # there, how often a thing was said may be the answer
            self._discount_repeats()
        self._excerpts, self._close = self._read_best()
        self.strength = float(self._close.max(initial=0))
        """The share of the request's weight that stands together in the best match."""

    def _in_period(self) -> Scores:
        """The days that a question asks about count as one more word, which each message of those days holds."""
        index, scores = self._index, np.zeros(len(self._index.numbers))
        if len(scores) and self._query.intent in _DATED and (days := index.days())[-1]:
            for period in periods_asked(self._query.text, today=int(days[-1])):
                inside = (days >= period.first) & (days <= period.last) & index.searched
                rarity = np.log((index.size + 1) / (inside.sum() + 1)) / np.log(index.size + 2)
                scores += inside * _PERIOD * rarity
        return scores

    def _discount_repeats(self) -> None:
        """Of chunks with the same text only the newest counts, and for less if it is a formula such as "Go on".

        An earlier request in nearly this one's words does not count at all: it matches well, and tells nothing new.
        """
        copies: dict[str, list[int]] = {}
        for chunk in best(self.scores, _CANDIDATES):
            copies.setdefault(self._index.text(chunk), []).append(chunk)
        asked = frozenset(template(self._query.text).lower().split())
        for text, (newest, *older) in copies.items():
            self.scores[older] = 0
            if len(older) >= _FORMULA_COPIES:
                self.scores[newest] *= _FORMULA
                self._formulas.add(newest)
            if len(text) * _ECHO <= len(self._query.text) and self._index.voices[newest] != Voice.OTHER:
                words = template(text).lower().split()
                if sum(word in asked for word in words) >= _ECHO * len(words):
                    self.scores[newest] = 0

    def _read_best(self) -> tuple[dict[int, Passage], Scores]:
        """For the best chunks: their best sentences, and what those score."""
        excerpts, close = {}, np.zeros(len(self.scores))
        for chunk in best(self.scores, _READ):
            weight, excerpts[chunk] = best_sentences(self._index.passage(chunk), self._weights)
            close[chunk] = (weight + self._wordless[chunk]) * (_FORMULA if chunk in self._formulas else 1)
        return excerpts, close

    def passages(self, context: Context, reach: Reach) -> list[Passage]:
        """The passages within reach, the most relevant for their size first."""
        if not self.strength:
            return []
        scores = np.maximum(self.scores, self._close) if reach.around else self._close
        about_user = self._query.intent in _ABOUT_USER or self._index.voices[scores.argmax()] != Voice.OTHER
        relevance = scores + _NEARNESS * self._nearby(scores) if reach.around and about_user else scores.copy()
        least = reach.floor * reach.typed * relevance.max()
        relevance *= self._index.searched * self._worth_of_speakers(reach)
        leading = best(scores, _LEADING if reach.whole else 1)
        worth: dict[Passage, float] = {}
        for chunk in dict.fromkeys(leading + best(relevance * self._may_come(reach, scores), _CANDIDATES)):
            if relevance[chunk] < least and chunk != leading[0]:
                continue
            passage = self._passage(context, chunk, reach, is_leading=chunk in leading)
            worth.setdefault(passage, relevance[chunk] / (len(passage.text) + _OVERHEAD) ** _SIZE_PENALTY)
            if chunk in leading:
                worth[passage] += scores[chunk]  # the best matches come first, whatever their size
                wants_answer = reach.whole or context.transcript[passage.ref.number].calls
                if wants_answer and (answer := answer_to(context, passage.ref.number, whole=reach.whole)):
                    worth[answer] = max(worth.get(answer, 0), 0.9 * worth[passage])
        return sorted(worth, key=worth.__getitem__, reverse=True)

    def _worth_of_speakers(self, reach: Reach) -> Scores:
        worth = np.ones(len(Voice))
        worth[Voice.USER] = reach.typed * (_IMPERSONAL if self._query.intent in _ABOUT_USER else 1)
        worth[Voice.USER_OF_SELF] = reach.typed
        return worth[self._index.voices]

    def _may_come(self, reach: Reach, scores: Scores) -> Scores:
        """A user's words may come for standing near a match. Other text is long, and must be a good match itself."""
        matched = scores if reach.whole else self._close
        return np.asarray((self._index.voices != Voice.OTHER) | (matched > 0), np.float64)

    def _passage(self, context: Context, chunk: int, reach: Reach, *, is_leading: bool) -> Passage:
        number = int(self._index.numbers[chunk])
        message = context.transcript[number]
        is_short_request = self._index.voices[chunk] != Voice.OTHER and message.tokens <= _SHORT
        if is_short_request or (reach.whole and is_leading and message.tokens <= _WHOLE):
            return Passage(Ref(number), message.body)
        return self._excerpts[chunk] if chunk in self._excerpts and not reach.whole else self._index.passage(chunk)

    def _nearby(self, scores: Scores) -> Scores:
        """For each chunk, the best score among nearby messages, which may say the same thing in other words."""
        chunks, numbers = best(scores, _CANDIDATES), self._index.numbers
        steps = np.array([step for step in range(-_NEAR, _NEAR + 1) if step])
        near = np.zeros(int(numbers[-1]) + 1 + 2 * _NEAR)
        lent = np.outer(scores[chunks], _FADING ** abs(steps))
        np.maximum.at(near, (numbers[chunks][:, None] + steps + _NEAR).ravel(), lent.ravel())
        # The request is its own best match, so what the user has just told of themselves counts too.
        distance = numbers[-1] - numbers
        just_told = (distance <= _NEAR) & (self._index.voices == Voice.USER_OF_SELF)
        lent_scores = near[numbers + _NEAR]
        lent_scores[just_told] = np.maximum(lent_scores[just_told], scores.max() * _FADING ** distance[just_told])
        return lent_scores
