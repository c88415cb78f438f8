"""Finds the sentences of stored messages that answer a query, that are routine, or that correct others."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pinfold.compiler.analysis.facts import is_typed
from pinfold.compiler.retrieval.index import Index, Matches, best
from pinfold.compiler.retrieval.query import CHANGES, FILLER
from pinfold.compiler.retrieval.terms import ids_in, lowered, positions, template, terms
from pinfold.core.context import Context, FoundPassage
from pinfold.core.message import Ref
from pinfold.core.text import sentence_spans

# ----------------------------------------------------------------------------------------------------------------------
# Cuts messages down to the sentences that say something.

FEW = 3
"""What stands in no more places than this is rare."""
SEVERAL = 12
"""What stands in more places than this is common."""

_LONGEST_SENTENCE = 400  # characters. A longer one is read in pieces
_SURROUNDINGS = 16_000  # characters on each side, by which a sentence is told to be routine
_MOST_SCANNED = 300_000  # characters of repetitive messages
_LETTERS = re.compile(r"\b[^\W\d_]+\b")
TITLE = re.compile(r"^(?:#{1,6} |[-=]{3,} ?|Subject: )\w.{0,120}$", re.M)


class SentenceSpan(NamedTuple):
    """A sentence of a stored message, and its place there."""

    number: int
    start: int
    end: int
    text: str
    is_routine: bool
    """Its wording is all over its message, as that of small print or of a log's usual lines is."""


def part(chunk: FoundPassage, start: int, end: int) -> FoundPassage:
    """Some characters of a passage, with the ref of where they stand."""
    text = chunk.text[start:end]
    if len(text) == len(chunk.text):
        return chunk
    breaks = chunk.text.count("\n", 0, start)
    first = (chunk.ref.first or 1) + breaks
    offset = start - chunk.text.rfind("\n", 0, start) - 1 + (0 if breaks else chunk.offset)
    return FoundPassage(Ref(chunk.ref.number, first, first + text.count("\n")), text, offset)


def start_of(context: Context, passage: FoundPassage) -> int:
    """Where in its message's body a passage starts."""
    body = context.transcript[passage.ref.number].body
    return len(body) - len(body.split("\n", (passage.ref.first or 1) - 1)[-1]) + passage.offset


def _words(text: str) -> list[str]:
    return _LETTERS.findall(text.lower())


class SentenceReader:
    """Cuts the messages of one index into sentences. It keeps them, so it lasts for one search only."""

    def __init__(self, context: Context, index: Index) -> None:
        self.context, self.index = context, index
        self._usual: dict[tuple[int, int], tuple[Counter[str], Counter[tuple[str, str]]]] = {}
        self._read: dict[tuple[int, int, int], list[SentenceSpan]] = {}
        self.terms_of = cache(lambda text: frozenset(terms(text)))

    def sentences(self, number: int, start: int, end: int) -> list[SentenceSpan]:
        """The sentences between two positions in a message's body."""
        if (number, start, end) not in self._read:
            body = self.context.transcript[number].body
            pieces = (
                (at, min(at + _LONGEST_SENTENCE, last))
                for first, last in sentence_spans(body, start, end)
                for at in range(first, last, _LONGEST_SENTENCE)
            )
            self._read[number, start, end] = [
                SentenceSpan(number, first, last, body[first:last], self._is_routine(number, first, body[first:last]))
                for first, last in pieces
            ]
        return self._read[number, start, end]

    def _is_routine(self, number: int, at: int, sentence: str) -> bool:
        """Whether all its words, and most of its pairs of words, are common around it. Numbers and ids do not count."""
        if not self.index.is_repetitive(number) or not (words := _words(sentence)):
            return False
        block = at // _SURROUNDINGS
        if (number, block) not in self._usual:
            body = self.context.transcript[number].body
            around = _words(body[max(block - 1, 0) * _SURROUNDINGS : (block + 2) * _SURROUNDINGS])
            self._usual[number, block] = Counter(around), Counter(pairwise(around))
        singles, pairs = self._usual[number, block]
        usual_pairs = sum(pairs[pair] >= FEW for pair in pairwise(words))
        return all(singles[word] >= FEW for word in words) and 2 * usual_pairs >= len(words) - 1

    def joined(self, sentences: Iterable[SentenceSpan]) -> list[FoundPassage]:
        """Passages for these sentences of one message. Those with only space between them make one."""
        ordered = sorted(set(sentences))
        if not ordered:
            return []
        whole = FoundPassage(Ref(ordered[0].number), self.context.transcript[ordered[0].number].body)
        runs: list[tuple[int, int]] = []
        for sentence in ordered:
            if runs and not whole.text[runs[-1][1] : sentence.start].strip():
                runs[-1] = runs[-1][0], max(sentence.end, runs[-1][1])
            else:
                runs.append((sentence.start, sentence.end))
        return [part(whole, *_with_margins(whole.text, start, end)) for start, end in runs]

    def without_routine(self, number: int, start: int, end: int) -> list[FoundPassage]:
        return self.joined(sentence for sentence in self.sentences(number, start, end) if not sentence.is_routine)

    def answering(self, chunk: int, weights: Mapping[str, float]) -> tuple[float, list[FoundPassage]]:
        """The most weight of terms that one sentence of a chunk holds, and the best sentences with their neighbours.

        The weights are shares of a query. A routine sentence must hold half of it, since chance gives it some.
        """
        sentences = self.sentences(*self.index.span(chunk))
        held = [weights.keys() & self.terms_of(sentence.text) for sentence in sentences]
        own = [sum(weights[term] for term in sorted(each)) for each in held]
        own = [0 if each.is_routine and weight < 1 / 2 else weight for each, weight in zip(sentences, own, strict=True)]
        if not any(own):
            return 0, []
        chosen, strength = list[SentenceSpan](), 0.0
        for at in sorted(range(len(own)), key=lambda at: -own[at])[:FEW]:
            if 2 * own[at] > max(own):
                beside = range(max(at - 1, 0), min(at + 2, len(own)))
                near = [n for n in beside if n == at or not sentences[n].is_routine]
                chosen += [sentences[n] for n in near]
                # A subject is often named in one sentence, and spoken of in the next.
                strength = max(strength, sum(weights[term] for term in sorted(set().union(*(held[n] for n in near)))))
        return strength, self.joined([*chosen, *self._title(chosen[0])])

    def _title(self, sentence: SentenceSpan) -> list[SentenceSpan]:
        """The heading above a sentence, which says what its values are of."""
        body = self.context.transcript[sentence.number].body
        titles = list(TITLE.finditer(body, max(sentence.start - _SURROUNDINGS, 0), sentence.start))[-1:]
        return [SentenceSpan(sentence.number, *title.span(), title[0], False) for title in titles]

    def exceptions(self) -> list[FoundPassage]:
        """The few sentences that stand out in messages that are nearly all routine, the rarest wording first.

        They are all that such messages say, so they answer a question in whatever words it is put.
        """
        found, copies, scanned = list[SentenceSpan](), Counter[str](), 0
        for number in reversed(self.index.repetitive()):
            size = len(self.context.transcript[number].body)
            if scanned + size <= _MOST_SCANNED:
                scanned += size
                said = self.sentences(number, 0, size)
                copies.update(template(sentence.text) for sentence in said)
                rare = [sentence for sentence in said if not sentence.is_routine]
                if sum(len(sentence.text) for sentence in rare) * (FEW + 1) < size:
                    found += rare
        same = Counter(sentence.text for sentence in found)
        rare = [each for each in reversed(found) if same[each.text] <= FEW and copies[template(each.text)] <= SEVERAL]
        rare.sort(key=lambda sentence: copies[template(sentence.text)])
        return [passage for sentence in rare for passage in self.joined([sentence])]

    def with_sequel(self, sentence: SentenceSpan) -> FoundPassage:
        """A sentence with the next on its line, which often has the new value: "It comes to 35 more"."""
        body = self.context.transcript[sentence.number].body
        rest = body[sentence.end : sentence.end + _LONGEST_SENTENCE].partition("\n")[0]
        sequel = self.sentences(sentence.number, sentence.end, sentence.end + len(rest))[:1]
        return self.joined([sentence, *(each for each in sequel if not each.is_routine)])[0]


def _with_margins(text: str, start: int, end: int) -> tuple[int, int]:
    """Takes in the space to the edges of the line, where nothing else stands there. An edit needs a line exactly."""
    left, right = text.rfind("\n", 0, start) + 1, text.find("\n", end)
    right = len(text) if right < 0 else right
    return start if text[left:start].strip() else left, end if text[end:right].strip() else right


# ----------------------------------------------------------------------------------------------------------------------
# Finds the later sentences that may correct or withdraw what a passage says.

_CODE = re.compile(r"[{}]|;$|\w\(|^(?:\d+\W+)?(?:#|//)")
_MOST_TERMS = 2000
_MOST_CHUNKS = 100  # that are read for corrections


def corrections(
    reader: SentenceReader, passages: Sequence[FoundPassage], most: int = FEW
) -> list[tuple[FoundPassage, ...]]:
    """For each passage, the last few sentences after it that name one of its ids, or that change what it speaks of."""
    said = [_sentences_of(reader, passage) for passage in passages]
    wanted = dict.fromkeys(
        term for each in said for sentence in each for term in sorted(reader.terms_of(sentence.text))
    )
    matches = reader.index.match(list(wanted)[:_MOST_TERMS])
    finder = _Corrections(reader, matches, {lowered(passage.key) for passage in passages})
    found = []
    for own in said:
        later = {other for sentence in own for other in finder.of(sentence)}.difference(own)
        if len(own) > SEVERAL:  # a page of a log has many ids, and the next page has some of them again
            later = {other for other in later if not other.is_routine}
        newest = {other.text: other for other in sorted(later, key=finder.place)}
        found.append(tuple(map(reader.with_sequel, list(newest.values())[-most:])))
    return found


def _sentences_of(reader: SentenceReader, passage: FoundPassage) -> list[SentenceSpan]:
    start = start_of(reader.context, passage)
    return reader.sentences(passage.ref.number, start, start + len(passage.text))


class _Corrections:
    def __init__(self, reader: SentenceReader, matches: Matches, followed: set[str]) -> None:
        """`followed` are the keys whose newer mentions have been looked up already."""
        self._followed = followed
        self._reader, self._matches, self._context = reader, matches, reader.context
        self._rarity = {term: rarity for term, rarity in matches.rarity.items() if term not in FILLER}
        self._changes: dict[str, list[SentenceSpan]] = defaultdict(list)
        """By term, the sentences that hold it and announce a change."""
        for chunk in best(matches.scores(self._rarity) * reader.index.announces_change, _MOST_CHUNKS):
            for sentence in filter(_announces_change, reader.sentences(*reader.index.span(chunk))):
                for term in self._rarity.keys() & reader.terms_of(sentence.text):
                    self._changes[term].append(sentence)

    def place(self, sentence: SentenceSpan) -> tuple[int, int]:
        return self._context.rank(sentence.number), sentence.start

    def of(self, sentence: SentenceSpan) -> Iterator[SentenceSpan]:
        found = (*self._naming(sentence), *self._changing(sentence), *self._next_words(sentence))
        return (other for other in found if self.place(other) > self.place(sentence) and other.text != sentence.text)

    def _naming(self, sentence: SentenceSpan) -> Iterator[SentenceSpan]:
        """Other lines with one of its ids. The model's own only repeat what it was told, unless they say otherwise."""
        for key in set(ids_in(sentence.text)) - self._followed:
            chunks = self._matches.holding_all(terms(key)).tolist()
            for chunk in chunks if len(chunks) <= SEVERAL else ():  # a common id is a label, such as a host's name
                for other in self._reader.sentences(*self._reader.index.span(chunk)):
                    is_echo = self._context.transcript[other.number].role == "assistant"
                    if any(True for _ in positions(lowered(other.text), key)):
                        yield from () if is_echo and not _announces_change(other) else (other,)

    def _changing(self, sentence: SentenceSpan) -> Iterator[SentenceSpan]:
        """Announced changes that share more words with it than chance would give, or a rare word of a user's."""
        shared: dict[SentenceSpan, list[str]] = defaultdict(list)
        for term in () if sentence.is_routine else sorted(self._reader.terms_of(sentence.text)):
            for other in self._changes.get(term, ()):
                shared[other].append(term)
        own_ids = set(ids_in(sentence.text))
        for other, common in shared.items():
            if own_ids and (ids := set(ids_in(other.text))) and _name_other_things(own_ids, ids):
                continue
            is_rare = min(self._matches.frequency[term] for term in common) <= FEW
            if sum(map(self._rarity.__getitem__, common)) >= 1 or (is_rare and self._is_typed(other.number)):
                yield other

    def _next_words(self, sentence: SentenceSpan) -> Iterator[SentenceSpan]:
        """ "Sorry, make that 9" names nothing, and is about what its user said last."""
        if not self._is_typed(sentence.number):
            return
        order, rank = self._context.order or range(len(self._context.transcript)), self._context.rank(sentence.number)
        for number in filter(self._is_typed, order[rank + 1 : rank + FEW]):
            for chunk in np.flatnonzero((self._reader.index.numbers == number) & self._reader.index.searched)[:1]:
                yield from filter(_announces_change, self._reader.sentences(*self._reader.index.span(chunk))[:1])

    def _is_typed(self, number: int) -> bool:
        return is_typed(self._context.transcript[number])


def _announces_change(sentence: SentenceSpan) -> bool:
    return not sentence.is_routine and bool(CHANGES.search(sentence.text)) and not _CODE.search(sentence.text)


def _name_other_things(first: set[str], second: set[str]) -> bool:
    """Whether two sentences have ids of one form but none in common, as those of two invoices do."""
    forms = [{re.sub(r"\d+", "0", key) for key in ids if not key.isdigit()} for ids in (first, second)]
    return first.isdisjoint(second) and not forms[0].isdisjoint(forms[1])
