"""Finds the passages that match a query: by exact keys, by words, by dates and by meaning."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import accumulate, chain, islice, zip_longest
from typing import NamedTuple

import numpy as np

from pinfold.compiler.analysis.facts import is_typed
from pinfold.compiler.retrieval.dates import periods_asked
from pinfold.compiler.retrieval.excerpts import FEW, SEVERAL, SentenceReader, part
from pinfold.compiler.retrieval.index import Ints, Matches, Scores, Voice, best, spans
from pinfold.compiler.retrieval.query import Intent, Query
from pinfold.compiler.retrieval.terms import is_row, lowered, other_forms, positions, same_record, template, terms
from pinfold.core.context import Context, FoundPassage
from pinfold.core.message import Ref
from pinfold.core.text import sentence_ends

# ----------------------------------------------------------------------------------------------------------------------
# How much a request may recall. Room follows need: the surer the request and the stronger its match, the more.


class Reach(NamedTuple):
    least: float
    """The share of a question's weight that must stand together in its best match, or nothing is recalled."""
    tokens: int
    floor: float
    """The share of the best passage's relevance that another must have."""


REACH = {
    # What the assistant said is long, and stands in one or two places.
    Intent.LOOKS_BACK: Reach(least=0, tokens=2800, floor=1 / 2),
    # What users say of themselves is short, scattered, and seldom in the question's words.
    Intent.ABOUT_SELF: Reach(least=0, tokens=5500, floor=0.08),
    Intent.PERSONAL: Reach(least=0.15, tokens=1000, floor=0.2),
    Intent.WHAT_HAPPENED: Reach(least=0.2, tokens=1000, floor=0.2),
    Intent.ASKS: Reach(least=1 / 2, tokens=1000, floor=1 / 2),
    Intent.OTHER: Reach(least=1 / 2, tokens=400, floor=3 / 4),
}


# ----------------------------------------------------------------------------------------------------------------------
# The answer that follows a message.

_ANSWER, _WHOLE_ANSWER = 640, 4000  # characters


def answer_to(context: Context, number: int, *, whole: bool = False) -> FoundPassage | None:
    """The reply to a user's message, or the result of a call, which seldom repeats the words that it answers."""
    order, message = context.order or range(len(context.transcript)), context.transcript[number]
    following = order[context.rank(number) + 1 : context.rank(number) + 2]
    if not following or following[0] in context.hidden:
        return None
    answer = context.transcript[following[0]]
    if not ((is_typed(message) and answer.role == "assistant") or (len(message.calls) == 1 and answer.role == "tool")):
        return None
    _, end = next(spans(answer.body, _WHOLE_ANSWER if whole else _ANSWER), (0, 0))
    return part(FoundPassage(Ref(following[0]), answer.body), 0, end) if end else None


# ----------------------------------------------------------------------------------------------------------------------
# Finds the lines that hold exact keys, and which of a key's mentions is the newest.

_MOST_KEYS = 64  # the rarest of a request's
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

    def __init__(self, reader: SentenceReader, matches: Matches, asking: str) -> None:
        self._reader, self._context, self._index, self._matches = reader, reader.context, reader.index, matches
        self._asking = lowered(asking)
        self._may_scan = _MOST_SCANNED

    def find(self, keys: Sequence[str], scores: Scores) -> list[FoundPassage]:
        """Every key's newest mention, then every key's second, so that no key takes another's room.

        `scores` say how well each chunk matches the rest of the request.
        """
        rarest = sorted(filter(self._frequency, keys), key=self._frequency)[:_MOST_KEYS]
        return in_turns([self.mentions(key, scores) for key in rarest])

    def rows(self, order: str, keys: Sequence[str]) -> list[FoundPassage]:
        """The rows with the rare plain words of a short order, which may be keys too. `keys` are found already."""
        words = dict.fromkeys(_PLAIN_WORD.findall(lowered(order))) if len(order) <= _ORDER else {}
        return in_turns([self._rows(word) for word in words if word not in keys])

    def mentions(self, key: str, scores: Scores | None = None) -> list[FoundPassage]:
        """Where a key was given a value or spoken of, newest first, and then the answers to questions about it."""
        chunks = self._matches.holding_all(terms(key))
        most = SEVERAL if len(chunks) <= SEVERAL else FEW
        stated: list[FoundPassage] = []
        asked: list[FoundPassage] = []
        since: list[FoundPassage] = []  # the requests after the newest statement, any of which may have changed it
        for mention in self._read(key, self._newest_first(chunks)):
            (asked if mention.asks else stated).append(mention.passage)
            if not stated and len(since) < FEW:
                since.append(mention.passage)
            if len(stated) == most:
                break
        if len(stated) == most and scores is not None:
            best_first = chunks[np.argsort(-scores[chunks], kind="stable")[:_MOST_READ]].tolist()
            stated += [mention.passage for mention in islice(self._read(key, best_first, newest_first=False), FEW)]
        if stated and since:
            change = reduce(lambda newer, older: older._replace(newest=newer), since)
            stated = [passage for passage in stated if passage not in since]
            stated[0] = stated[0]._replace(newest=change)
        found = _linked(stated)
        if found:  # its line alone comes first, in case there is no room for what surrounds it
            found.insert(0, _line_of(found[0]))
        for question in asked[:FEW]:
            found += filter(None, (question, answer_to(self._context, question.ref.number)))
        return found

    def _rows(self, word: str) -> list[FoundPassage]:
        """Where a plain word is the key of a row, newest first."""
        if not 0 < self._frequency(word) <= SEVERAL:
            return []
        chunks = self._newest_first(self._matches.holding_all(terms(word)))
        rows = (mention.passage for mention in self._read(word, chunks) if mention.defines)
        given = (row for row in rows if self._context.transcript[row.ref.number].role != "assistant")
        return _linked(list(islice(given, FEW)))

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
            _wording(self._asking, at, at + len(key)) for at in islice(positions(self._asking, key), _MOST_READ)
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
            self._may_scan = max(self._may_scan - 1, SEVERAL)
            number, start, _ = self._index.span(chunk)
            for at in positions(lowered(self._index.text(chunk)), key):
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
            start, end = max(start, key_start - _BEFORE_KEY), min(end, key_end + _AFTER_KEY)
            return _Mention(self._telling(number, start, end, key_start), asks, False)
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
        return _Mention(self._telling(number, start, end, key_start), False, False)

    def _telling(self, number: int, start: int, end: int, key_start: int) -> FoundPassage:
        """Some characters around a key, up to the routine sentences on each side. A record's fields are all routine."""
        body, sentences = self._context.transcript[number].body, self._reader.sentences(number, start, end)
        routine = [each for each in sentences if each.is_routine]
        if not any(each.start <= key_start < each.end for each in routine):
            start = max((each.end for each in routine if each.end <= key_start), default=start)
            end = min((each.start for each in routine if each.start > key_start), default=end)
            if routine:
                return self._reader.joined(each for each in sentences if start <= each.start < end)[0]
        return part(FoundPassage(Ref(number), body), start, end)


def _wording(text: str, key_start: int, key_end: int) -> tuple[str, str]:
    """What stands next to a key on its line. A number before it may just count requests; one after it is a value."""
    before = template(text[max(key_start - 2 * _WORDING, 0) : key_start].rpartition("\n")[2])
    return lowered(before[-_WORDING:]), lowered(text[key_end : key_end + _WORDING].partition("\n")[0].rstrip())


def in_turns(found: list[list[FoundPassage]]) -> list[FoundPassage]:
    """The first of each list, then the second of each, so that no list takes another's room."""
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

_UNKNOWN = 1 / 2  # the weight of a word that the conversation has never used, where one used once has 1
_MEANING = 2  # the weight of the same meaning, where all of the words have 1
_UNRELATED = 0.15  # the similarity that chance gives
_ECHO = 0.85  # the share of its words that an earlier request has in common with this one, if it is of the same form
_OWN_WORDS = 3  # in a question about the user, what their own words count for
_SIZE_PENALTY = 0.4  # a passage is worth its relevance over its length to this power

_CANDIDATES, _READ = 160, 24  # chunks
_NEAR, _NEARNESS = 8, 1 / 2  # how far a match lends relevance, in messages, and how much
_WHOLE, _SHORT = 1200, 300  # tokens: the most for a best match to come whole, and for any that a user typed

_DATED = (Intent.LOOKS_BACK, Intent.ABOUT_SELF, Intent.WHAT_HAPPENED)  # the intents in which a date is a past one
_ABOUT_USER = (Intent.ABOUT_SELF, Intent.PERSONAL)


class Ranking:
    """`in_hand` has the terms that the last few messages used too. `similar` is each chunk's nearness in meaning."""

    def __init__(
        self, reader: SentenceReader, matches: Matches, query: Query, in_hand: frozenset[str], similar: Scores | None
    ) -> None:
        self._reader, self._index, self._query = reader, reader.index, query
        in_hand = in_hand.intersection(query.emphasis)
        weights = {term: emphasis * matches.rarity[term] for term, emphasis in query.emphasis.items()}
        asked = max(sum(weight or _UNKNOWN * query.emphasis[term] for term, weight in weights.items()), 1)
        self.share_in_hand = sum(weights[term] for term in in_hand) / asked
        """How much of the request is about the topic in hand."""
        for term, emphasis in query.emphasis.items():
            for form in other_forms(term):
                weights.setdefault(form, emphasis * matches.rarity[form])
        # Words of the topic in hand say little about what the prompt lacks, unless the request is about the past.
        discounted = frozenset() if query.is_about_the_past else in_hand
        self._weights = {term: weight / asked for term, weight in weights.items() if term not in discounted}
        self._wordless = self._in_period() / asked
        if similar is not None:
            novelty = 1 if query.is_about_the_past else 1 - self.share_in_hand
            self._wordless += _MEANING * novelty * np.maximum(similar - _UNRELATED, 0)
        self.scores = matches.scores(self._weights) + self._wordless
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
                scores += inside * rarity
        return scores

    def _discount_repeats(self) -> None:
        """Of chunks with the same text only the newest counts.

        An earlier request in nearly this one's words does not count at all: it matches well, and tells nothing new.
        """
        copies: dict[str, list[int]] = {}
        for chunk in best(self.scores, _CANDIDATES):
            copies.setdefault(self._index.text(chunk), []).append(chunk)
        asked = frozenset(template(self._query.text).lower().split())
        for text, (newest, *older) in copies.items():
            self.scores[older] = 0
            if len(text) * _ECHO <= len(self._query.text) and self._index.voices[newest] != Voice.OTHER:
                words = template(text).lower().split()
                if sum(word in asked for word in words) >= _ECHO * len(words):
                    self.scores[newest] = 0

    def _read_best(self) -> tuple[dict[int, list[FoundPassage]], Scores]:
        """For the best chunks: their best sentences, and what those score."""
        excerpts, close = {}, np.zeros(len(self.scores))
        for chunk in best(self.scores, _READ):
            weight, excerpts[chunk] = self._reader.answering(chunk, self._weights)
            if not weight and self._wordless[chunk]:
                excerpts[chunk] = self._reader.without_routine(*self._index.span(chunk))
            close[chunk] = weight + self._wordless[chunk]
        return excerpts, close

    def passages(self, reach: Reach) -> list[FoundPassage]:
        """The passages within reach, the best matches first and then the most relevant for their size."""
        if not self.strength:
            return []
        relevance = self._about_user() if self._query.intent in _ABOUT_USER else self._close
        looks_back = self._query.intent is Intent.LOOKS_BACK
        leading = best(self._close, FEW if looks_back else 1)
        worth: list[tuple[float, list[FoundPassage]]] = []
        for chunk in dict.fromkeys(
            leading + best(relevance * (relevance >= reach.floor * relevance.max()), _CANDIDATES)
        ):
            number = int(self._index.numbers[chunk])
            whole = looks_back and chunk in leading
            found = self._passages_of(chunk, whole=whole)
            wants_answer = whole or (chunk in leading and self._reader.context.transcript[number].calls)
            if wants_answer and (answer := answer_to(self._reader.context, number, whole=whole)):
                found = found + self._reader.without_routine(answer.ref.number, 0, len(answer.text))
            size = sum(len(each.text) for each in found) or 1
            worth.append((np.inf if chunk in leading else relevance[chunk] / size**_SIZE_PENALTY, found))
        return list(dict.fromkeys(each for _, found in sorted(worth, key=lambda pair: -pair[0]) for each in found))

    def _about_user(self) -> Scores:
        """A user's words may come for standing near a match. Other text is long, and must be a good match itself."""
        scores, voices = np.maximum(self.scores, self._close), self._index.voices
        own = scores + _NEARNESS * self._nearby(scores)
        return np.asarray(np.where(voices == Voice.OTHER, self._close / _OWN_WORDS, own) * self._index.searched)

    def _passages_of(self, chunk: int, *, whole: bool) -> list[FoundPassage]:
        """A user's short message, or a chunk's best sentences. With `whole`, all that is not routine."""
        number, start, end = self._index.span(chunk)
        message = self._reader.context.transcript[number]
        if self._index.voices[chunk] != Voice.OTHER and message.tokens <= _SHORT:
            return [FoundPassage(Ref(number), message.body)]
        if whole and message.tokens <= _WHOLE:
            start, end = 0, len(message.body)
        excerpts = self._excerpts.get(chunk, [])
        if excerpts and not whole:
            return excerpts
        rest = self._reader.without_routine(number, start, end)
        return [each for each in excerpts if not any(each.text in other.text for other in rest)] + rest

    def _nearby(self, scores: Scores) -> Scores:
        """For each chunk, the best score among nearby messages, which may say the same thing in other words."""
        chunks, numbers = best(scores, _CANDIDATES), self._index.numbers
        steps = np.array([step for step in range(-_NEAR, _NEAR + 1) if step])
        near = np.zeros(int(numbers[-1]) + 1 + 2 * _NEAR)
        lent = scores[chunks].repeat(len(steps))
        np.maximum.at(near, (numbers[chunks][:, None] + steps + _NEAR).ravel(), lent)
        # The request is its own best match, so what the user has just told of themselves counts too.
        just_told = (numbers[-1] - numbers <= _NEAR) & (self._index.voices == Voice.USER_OF_SELF)
        return np.where(just_told, scores.max(), near[numbers + _NEAR])
