"""Finds the passages that match a query: by exact keys, by words, by dates and by meaning."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import accumulate, chain, islice, zip_longest
from typing import NamedTuple

import numpy as np

from pinfold.compiler.analysis.facts import is_typed
from pinfold.compiler.retrieval.dates import periods_asked
from pinfold.compiler.retrieval.index import Index, Ints, Matches, Scores, Voice, best, spans
from pinfold.compiler.retrieval.query import Intent, Query
from pinfold.compiler.retrieval.terms import is_row, lowered, other_forms, same_record, template, terms
from pinfold.core.context import Context, FoundPassage
from pinfold.core.message import Ref
from pinfold.core.text import sentence_ends, sentence_spans

# ----------------------------------------------------------------------------------------------------------------------
# How much a request may recall. Room follows need: the surer the request and the stronger its match, the more.


class Reach(NamedTuple):
    """A match's strength is the share of the request's weight that stands together in it, from 0 to about 1."""

    weak: float
    """Below this strength of the best match, nothing is recalled."""
    strong: float
    """From this strength on, the request gets all its tokens."""
    tokens: int
    floor: float
    """The share of the best passage's relevance that another must have."""
    typed: float
    """How much more a user's own words count than others'."""
    around: bool = True
    """Whether what the user said near a match comes too."""
    whole: bool = False
    """Whether the best matches come as whole messages with their answers, or only as their best sentences."""

    def room(self, strength: float) -> int:
        """The tokens that a best match of this strength is worth."""
        if strength >= self.strong:
            return self.tokens
        if strength < self.weak:
            return 0
        return max(int(self.tokens * (strength - self.weak) / (self.strong - self.weak)), _ONE_PASSAGE)


_ONE_PASSAGE = 250  # tokens

REACH = {
    # What the assistant said is long, and stands in one or two places.
    Intent.LOOKS_BACK: Reach(weak=0.1, strong=0.1, tokens=2800, floor=0.45, typed=1.2, whole=True),
    # What users say of themselves is short, scattered, and seldom in the question's words.
    Intent.ABOUT_SELF: Reach(weak=0.02, strong=0.02, tokens=5500, floor=0.08, typed=3),
    Intent.PERSONAL: Reach(weak=0.15, strong=0.3, tokens=1100, floor=0.2, typed=3),
    Intent.WHAT_HAPPENED: Reach(weak=0.2, strong=0.6, tokens=2000, floor=0.2, typed=2),
    Intent.ASKS: Reach(weak=0.45, strong=0.9, tokens=1800, floor=0.3, typed=1.5),
    Intent.OTHER: Reach(weak=0.42, strong=0.9, tokens=700, floor=0.7, typed=1.2, around=False),
}


# ----------------------------------------------------------------------------------------------------------------------
# Cuts a chunk down to the part that matters.

_LONGEST_SENTENCE = 400  # characters. A longer one is read in pieces
_UNCUT_CHARACTERS = 640  # characters. A chunk of no more is not cut
_WHOLE_ANSWER = 4000  # characters
_BEFORE_SENTENCE, _AFTER_SENTENCE = 160, 320  # characters of other sentences, around the best
_NEIGHBOUR = 0.7  # what a word counts for in the sentence before or after


def part(chunk: FoundPassage, start: int, end: int) -> FoundPassage:
    """Some characters of a chunk, with the ref of where they stand."""
    text = chunk.text[start:end]
    if len(text) == len(chunk.text):
        return chunk
    breaks = chunk.text.count("\n", 0, start)
    first = (chunk.ref.first or 1) + breaks
    offset = start - chunk.text.rfind("\n", 0, start) - 1 + (0 if breaks else chunk.offset)
    return FoundPassage(Ref(chunk.ref.number, first, first + text.count("\n")), text, offset)


def answer_to(context: Context, number: int, *, whole: bool = False) -> FoundPassage | None:
    """The reply to a user's message, or the result of a call, which seldom repeats the words that it answers."""
    order, message = context.order or range(len(context.transcript)), context.transcript[number]
    following = order[context.rank(number) + 1 : context.rank(number) + 2]
    if not following or following[0] in context.hidden:
        return None
    answer = context.transcript[following[0]]
    if not ((is_typed(message) and answer.role == "assistant") or (len(message.calls) == 1 and answer.role == "tool")):
        return None
    _, end = next(spans(answer.body, _WHOLE_ANSWER if whole else _UNCUT_CHARACTERS), (0, 0))
    return part(FoundPassage(Ref(following[0]), answer.body), 0, end) if end else None


def best_sentences(chunk: FoundPassage, weights: Mapping[str, float]) -> tuple[float, FoundPassage]:
    """The most weight of terms that stands together in a chunk, and the text there."""
    sentences = [
        (at, min(at + _LONGEST_SENTENCE, end))
        for start, end in sentence_spans(chunk.text)
        for at in range(start, end, _LONGEST_SENTENCE)
    ]
    held = [set[str](), *(weights.keys() & terms(chunk.text[start:end]) for start, end in sentences), set[str]()]
    scores = [
        sum(weights[term] * (1 if term in own else _NEIGHBOUR) for term in sorted(before | own | after)) if own else 0
        for before, own, after in zip(held, held[1:], held[2:], strict=False)
    ]
    score = max(scores, default=0)
    if not score or len(chunk.text) <= _UNCUT_CHARACTERS:
        return score, chunk
    first, last = sentences[scores.index(score)]
    start = min(start for start, _ in sentences if start >= first - _BEFORE_SENTENCE)
    end = max(end for _, end in sentences if end <= last + _AFTER_SENTENCE)
    return score, part(chunk, start, end)


# ----------------------------------------------------------------------------------------------------------------------
# Finds the lines that hold exact keys, and which of a key's mentions is the newest.

_MOST_KEYS = 64  # the rarest of a request's
_RARE = 12  # chunks. A key in no more has all its mentions recalled, up to `_ALL`
_ALL, _NEWEST, _BEST = 20, 3, 2  # mentions. A commoner key has its newest, and those that match the request best
_MOST_ANSWERS = 4
_MOST_SCANNED = 20_000  # chunks, for all keys together. The parts of a key such as 10.0.3.7 may stand in every chunk
_MOST_READ = 100  # lines that hold one key
_ORDER = 400  # characters. In a request of no more, any rare word may be the key of a row
_SHORT_MESSAGE = 150  # tokens. Such a message comes whole
_BEFORE_KEY, _AFTER_KEY = 300, 500  # characters beside a key
_WORDING = 40  # characters on each side of a key, by which two requests are told to have the same form
_LONGEST_LINE = 900

_PLAIN_WORD = re.compile(r"\b[^\W\d_]{3,}\b")
_DEFINES = re.compile(r"[\"']?\s?(?:[:=\t|]|->)")


class _Mention(NamedTuple):
    passage: FoundPassage
    asks: bool
    """It is a question or a call. It may ask for a value, which then comes after it, or for a change."""
    defines: bool
    """It is a row, and the key is that row's own, as in `walrus = 7`."""
    is_row: bool = False


class KeyFinder:
    """Looks up the keys of one request or step, whose text is `asking`. `matches` must have all their terms."""

    def __init__(self, context: Context, index: Index, matches: Matches, asking: str) -> None:
        self._context, self._index, self._matches = context, index, matches
        self._asking = lowered(asking)
        self._may_scan = _MOST_SCANNED

    def find(self, keys: Sequence[str], scores: Scores) -> list[FoundPassage]:
        """Every key's newest mention, then every key's second, so that no key takes another's room.

        `scores` say how well each chunk matches the rest of the request.
        """
        rarest = sorted(filter(self._frequency, keys), key=self._frequency)[:_MOST_KEYS]
        return _in_turns([self.mentions(key, scores) for key in rarest])

    def rows(self, order: str, keys: Sequence[str]) -> list[FoundPassage]:
        """The rows with the rare plain words of a short order, which may be keys too. `keys` are found already."""
        words = dict.fromkeys(_PLAIN_WORD.findall(lowered(order))) if len(order) <= _ORDER else {}
        return _in_turns([self._rows(word) for word in words if word not in keys])

    def mentions(self, key: str, scores: Scores | None = None) -> list[FoundPassage]:
        """Where a key was given a value or spoken of, newest first, and then the answers to questions about it."""
        chunks = self._matches.holding_all(terms(key))
        most = _ALL if len(chunks) <= _RARE else _NEWEST
        stated: list[FoundPassage] = []
        asked: list[FoundPassage] = []
        since: list[FoundPassage] = []  # the requests after the newest statement, any of which may have changed it
        for mention in self._read(key, self._newest_first(chunks)):
            (asked if mention.asks else stated).append(mention.passage)
            if not stated and len(since) < _MOST_ANSWERS:
                since.append(mention.passage)
            if len(stated) == most:
                break
        if len(stated) == most and scores is not None:
            best_first = chunks[np.argsort(-scores[chunks], kind="stable")[:_MOST_READ]].tolist()
            stated += [mention.passage for mention in islice(self._read(key, best_first, newest_first=False), _BEST)]
        if stated and since:
            change = reduce(lambda newer, older: older._replace(newest=newer), since)
            stated = [passage for passage in stated if passage not in since]
            stated[0] = stated[0]._replace(newest=change)
        found = _linked(stated)
        if found:  # its line alone comes first, in case there is no room for what surrounds it
            found.insert(0, _line_of(found[0]))
        for question in asked[:_MOST_ANSWERS]:
            found += filter(None, (question, answer_to(self._context, question.ref.number)))
        return found

    def _rows(self, word: str) -> list[FoundPassage]:
        """Where a plain word is the key of a row, newest first."""
        if not 0 < self._frequency(word) <= _RARE:
            return []
        chunks = self._newest_first(self._matches.holding_all(terms(word)))
        rows = (mention.passage for mention in self._read(word, chunks) if mention.defines)
        given = (row for row in rows if self._context.transcript[row.ref.number].role != "assistant")
        return _linked(list(islice(given, _NEWEST)))

    def _frequency(self, key: str) -> int:
        """The most chunks that can hold a key."""
        return min((self._matches.frequency.get(term, 0) for term in terms(key)), default=0)

    def _newest_first(self, chunks: Ints) -> list[int]:
        """By their messages' true order, in which one that the client has changed keeps its old place."""
        newest = chunks[::-1][: self._may_scan]
        if self._context.order:
            ranks = [-self._context.rank(number) for number in self._index.numbers[newest].tolist()]
            newest = newest[np.argsort(ranks, kind="stable")]
        return list(newest.tolist())

    def _read(self, key: str, chunks: Iterable[int], *, newest_first: bool = True) -> Iterator[_Mention]:
        asked_as = {
            _wording(self._asking, at, at + len(key)) for at in islice(_positions(self._asking, key), _MOST_READ)
        }
        asked_as.discard(("", ""))  # a key alone on its line may be a heading
        for seen, (number, at) in enumerate(islice(self._places(key, chunks), _MOST_READ)):
            body, end = self._context.transcript[number].body, at + len(key)
            if _wording(body, at, end) not in asked_as:  # an earlier request of the same form holds no answer
                mention = self._mention(number, at, end)
                is_current = newest_first and mention.is_row and not seen
                yield mention._replace(passage=mention.passage._replace(key=body[at:end], is_current=is_current))

    def _places(self, key: str, chunks: Iterable[int]) -> Iterator[tuple[int, int]]:
        """The message and the position of each occurrence in these chunks."""
        for chunk in chunks:
            self._may_scan = max(self._may_scan - 1, _RARE)
            number, start, _ = self._index.span(chunk)
            for at in _positions(lowered(self._index.text(chunk)), key):
                yield number, start + at

    def _mention(self, number: int, key_start: int, key_end: int) -> _Mention:
        """As much as makes sense of a key's line."""
        message = self._context.transcript[number]
        body, whole = message.body, FoundPassage(Ref(number), message.body)
        start = body.rfind("\n", 0, key_start) + 1
        end = body.find("\n", key_end) if "\n" in body[key_end : key_end + _LONGEST_LINE] else len(body)
        is_short = message.tokens <= _SHORT_MESSAGE
        asks = is_short and message.role == "user" and body[next(sentence_ends(body, key_end), 0) - 1] in "?？"
        if end - start > _LONGEST_LINE:
            return _Mention(
                part(whole, max(start, key_start - _BEFORE_KEY), min(end, key_end + _AFTER_KEY)), asks, False
            )
        before = body[max(start - 2 * _LONGEST_LINE, 0) : max(start - 1, 0)].split("\n")[::-1] if start else []
        after = body[end + 1 : end + 2 * _LONGEST_LINE].split("\n") if end < len(body) else []
        if is_row(body[start:end], key_start - start, before[:2] + after[:2]):
            # Its neighbours are other keys' values, which may be stale.
            return _Mention(part(whole, start, end), False, bool(_DEFINES.match(body, key_end)), is_row=True)
        if is_short:
            return _Mention(whole, asks or bool(message.calls), False)
        opening = body[start:key_start]
        start -= _fitting(same_record(opening, before), _BEFORE_KEY)
        end += _fitting(same_record(opening, after), _AFTER_KEY)
        return _Mention(part(whole, start, end), False, False)


def _positions(text: str, key: str) -> Iterator[int]:
    """Where a key stands other than as a part of a longer word or number, last first."""
    at = len(text)
    while (at := text.rfind(key, 0, at)) >= 0:
        beside = text[max(at - 1, 0) : at] + text[at + len(key) : at + len(key) + 1]
        if not key.isascii() or not any(mark.isascii() and (mark.isalnum() or mark == "_") for mark in beside):
            yield at


def _wording(text: str, key_start: int, key_end: int) -> tuple[str, str]:
    """What stands next to a key on its line. A number before it may just count requests; one after it is a value."""
    before = template(text[max(key_start - 2 * _WORDING, 0) : key_start].rpartition("\n")[2])
    return lowered(before[-_WORDING:]), lowered(text[key_end : key_end + _WORDING].partition("\n")[0].rstrip())


def _in_turns(found: list[list[FoundPassage]]) -> list[FoundPassage]:
    return [passage for passage in chain.from_iterable(zip_longest(*found)) if passage]


def _linked(found: list[FoundPassage]) -> list[FoundPassage]:
    """Points each of a key's older mentions at the first, which is the newest."""
    places: dict[tuple[Ref, str], FoundPassage] = {}
    distinct = list(dict.fromkeys(places.setdefault((passage.ref, passage.text), passage) for passage in found))
    return distinct[:1] + [passage._replace(newest=distinct[0]) for passage in distinct[1:]]


def _line_of(passage: FoundPassage) -> FoundPassage:
    at = passage.text.rfind(passage.key)
    start, end = passage.text.rfind("\n", 0, at) + 1, passage.text.find("\n", at)
    return part(passage, start, len(passage.text) if end < 0 else end)._replace(newest=passage.newest)


def _fitting(lines: Iterable[str], characters: int) -> int:
    """The size of as many of these lines, from the first, as fit."""
    return max((size for size in accumulate(len(line) + 1 for line in lines) if size <= characters), default=0)


# ----------------------------------------------------------------------------------------------------------------------
# Ranks passages by a request's words, dates and meaning.
#
# BM25 picks the candidates. The best few are then read sentence by sentence, since words that stand together in one
# sentence are a strong match, however long the text around them.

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

    def _read_best(self) -> tuple[dict[int, FoundPassage], Scores]:
        """For the best chunks: their best sentences, and what those score."""
        excerpts, close = {}, np.zeros(len(self.scores))
        for chunk in best(self.scores, _READ):
            weight, excerpts[chunk] = best_sentences(self._index.passage(chunk), self._weights)
            close[chunk] = (weight + self._wordless[chunk]) * (_FORMULA if chunk in self._formulas else 1)
        return excerpts, close

    def passages(self, context: Context, reach: Reach) -> list[FoundPassage]:
        """The passages within reach, the most relevant for their size first."""
        if not self.strength:
            return []
        scores = np.maximum(self.scores, self._close) if reach.around else self._close
        about_user = self._query.intent in _ABOUT_USER or self._index.voices[scores.argmax()] != Voice.OTHER
        relevance = scores + _NEARNESS * self._nearby(scores) if reach.around and about_user else scores.copy()
        least = reach.floor * reach.typed * relevance.max()
        relevance *= self._index.searched * self._worth_of_speakers(reach)
        leading = best(scores, _LEADING if reach.whole else 1)
        worth: dict[FoundPassage, float] = {}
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

    def _passage(self, context: Context, chunk: int, reach: Reach, *, is_leading: bool) -> FoundPassage:
        number = int(self._index.numbers[chunk])
        message = context.transcript[number]
        is_short_request = self._index.voices[chunk] != Voice.OTHER and message.tokens <= _SHORT
        if is_short_request or (reach.whole and is_leading and message.tokens <= _WHOLE):
            return FoundPassage(Ref(number), message.body)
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
