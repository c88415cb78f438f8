"""Finds the lines that hold exact keys, and which of a key's mentions is the newest."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import accumulate, chain, islice, zip_longest
from typing import NamedTuple

import numpy as np

from pinfold.compiler.retrieval.index.bm25 import Index, Matches, Scores
from pinfold.compiler.retrieval.index.segment import Ints
from pinfold.compiler.retrieval.query.keys import lowered
from pinfold.compiler.retrieval.query.rows import is_row, same_record, template
from pinfold.compiler.retrieval.query.terms import terms
from pinfold.compiler.retrieval.recall.excerpts import answer_to, part
from pinfold.core.context import Context
from pinfold.core.evidence import Passage
from pinfold.core.refs import Ref

_MOST_KEYS = 64  # the rarest of a request's
_RARE = 12  # chunks. A key in no more has all its mentions recalled, up to `_ALL`
_ALL, _NEWEST, _BEST = 20, 3, 2  # mentions. A commoner key has its newest, and those that match the request best
_MOST_ANSWERS = 4
_MOST_SCANNED = 20_000  # chunks, for all keys together. The parts of a key such as 10.0.3.7 may stand in every chunk
_MOST_READ = 100  # lines that hold one key
_ORDER = 400  # characters. In a request of no more, any rare word may be the key of a row
_SHORT_MESSAGE = 150  # tokens. Such a message comes whole
_BEFORE, _AFTER = 300, 500  # characters beside a key
_WORDING = 40  # characters on each side of a key, by which two requests are told to have the same form
_LONGEST_LINE = 900

_PLAIN_WORD = re.compile(r"\b[^\W\d_]{3,}\b")
_DEFINES = re.compile(r"[\"']?\s?(?:[:=\t|]|->)")
_ASKS = re.compile(r"[^.!。\n]{0,200}[?？]")


class _Mention(NamedTuple):
    passage: Passage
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

    def find(self, keys: Sequence[str], scores: Scores) -> list[Passage]:
        """Every key's newest mention, then every key's second, so that no key takes another's room.

        `scores` say how well each chunk matches the rest of the request.
        """
        rarest = sorted(filter(self._frequency, keys), key=self._frequency)[:_MOST_KEYS]
        return _in_turns([self.mentions(key, scores) for key in rarest])

    def rows(self, order: str, keys: Sequence[str]) -> list[Passage]:
        """As `find`, for the rare plain words of a short order, which may be keys too. `keys` are found already."""
        words = dict.fromkeys(_PLAIN_WORD.findall(lowered(order))) if len(order) <= _ORDER else {}
        return _in_turns([self._rows(word) for word in words if word not in keys])

    def mentions(self, key: str, scores: Scores | None = None) -> list[Passage]:
        """Where a key was given a value or spoken of, newest first, and then the answers to questions about it."""
        chunks = self._matches.holding_all(terms(key))
        most = _ALL if len(chunks) <= _RARE else _NEWEST
        stated: list[Passage] = []
        asked: list[Passage] = []
        since: list[Passage] = []  # the requests after the newest statement, any of which may have changed it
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

    def _rows(self, word: str) -> list[Passage]:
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
        body, whole = message.body, Passage(Ref(number), message.body)
        start = body.rfind("\n", 0, key_start) + 1
        end = body.find("\n", key_end) if "\n" in body[key_end : key_end + _LONGEST_LINE] else len(body)
        is_short = message.tokens <= _SHORT_MESSAGE
        asks = is_short and message.role == "user" and bool(_ASKS.match(body, key_end))
        if end - start > _LONGEST_LINE:
            return _Mention(part(whole, max(start, key_start - _BEFORE), min(end, key_end + _AFTER)), asks, False)
        before = body[max(start - 2 * _LONGEST_LINE, 0) : max(start - 1, 0)].split("\n")[::-1] if start else []
        after = body[end + 1 : end + 2 * _LONGEST_LINE].split("\n") if end < len(body) else []
        if is_row(body[start:end], key_start - start, before[:2] + after[:2]):
            # Its neighbours are other keys' values, which may be stale.
            return _Mention(part(whole, start, end), False, bool(_DEFINES.match(body, key_end)), is_row=True)
        if is_short:
            return _Mention(whole, asks or bool(message.calls), False)
        opening = body[start:key_start]
        start -= _fitting(same_record(opening, before), _BEFORE)
        end += _fitting(same_record(opening, after), _AFTER)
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


def _in_turns(found: list[list[Passage]]) -> list[Passage]:
    return [passage for passage in chain.from_iterable(zip_longest(*found)) if passage]


def _linked(found: list[Passage]) -> list[Passage]:
    """Points each of a key's older mentions at the first, which is the newest."""
    places: dict[tuple[Ref, str], Passage] = {}
    distinct = list(dict.fromkeys(places.setdefault((passage.ref, passage.text), passage) for passage in found))
    return distinct[:1] + [passage._replace(newest=distinct[0]) for passage in distinct[1:]]


def _line_of(passage: Passage) -> Passage:
    at = passage.text.rfind(passage.key)
    start, end = passage.text.rfind("\n", 0, at) + 1, passage.text.find("\n", at)
    return part(passage, start, len(passage.text) if end < 0 else end)._replace(newest=passage.newest)


def _fitting(lines: Iterable[str], characters: int) -> int:
    """The size of as many of these lines, from the first, as fit."""
    return max((size for size in accumulate(len(line) + 1 for line in lines) if size <= characters), default=0)
