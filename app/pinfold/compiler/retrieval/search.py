"""Ranked and exact search of a branch, and the indexes of the branches that are live."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pinfold.compiler.analysis.facts import is_typed
from pinfold.compiler.retrieval.dates import day_given, may_give_date
from pinfold.compiler.retrieval.index import Index, Scores, Segment, best
from pinfold.compiler.retrieval.query import FILLER
from pinfold.compiler.retrieval.terms import terms
from pinfold.compiler.retrieval.vectors import Embedder, Vector, Vectors
from pinfold.core.caches import Cache, Caches
from pinfold.core.context import FoundPassage
from pinfold.core.message import Message, Ref, Runs

# ----------------------------------------------------------------------------------------------------------------------
# Keeps the index of every live branch, for recall and for the search tools.

_SIZES = (1024, 256, 64, 16, 4, 1)
"""The sizes of segments, in messages. Each is joined from those of the next size, so a message is read only once."""


class Retriever:
    """A cache of segments, known by the messages that they index. Branches share those of their common past."""

    def __init__(self, caches: Caches | None = None, embedder: Embedder | None = None) -> None:
        caches = caches or Caches()
        self._segments: Cache[int, Segment] = caches.new()
        self.vectors: Vectors | None = None
        if embedder:  # vectors are slow to make, so other entries must not push them out
            room = caches.budget // 8
            self.vectors = Vectors(embedder, room)
            caches.include(self.vectors.forget, room)

    def index(self, transcript: Sequence[Message], among: Runs) -> Index:
        """An index that searches the messages `among`. It reads any that are new, so call it off the event loop."""
        segments, start = [], 0
        for level, size in enumerate(_SIZES):
            while start + size <= len(transcript):
                segments.append(self._segment(transcript[start : start + size], level, keep=True))
                start += size
        return Index(segments, lambda number: transcript[number].body, among)

    def similarity(self, transcript: Sequence[Message], index: Index, meaning: Vector | None) -> Scores | None:
        """How near each chunk is to a query's vector. None where there is no vector, and so only words count."""
        return self.vectors.similarity(transcript, index, meaning) if self.vectors and meaning is not None else None

    def _segment(self, messages: Sequence[Message], level: int, *, keep: bool) -> Segment:
        """Without `keep` the segment is wanted as a part of a larger one, which takes its place in the cache."""
        key = hash(tuple([message.raw for message in messages]))
        segment = self._segments.get(key) if keep else self._segments.pop(key)
        if segment is not None:
            return segment
        if len(messages) == 1:
            message = messages[0]
            day = day_given(message.text) if may_give_date(message) else 0
            segment = Segment.of([message.body], typed=is_typed(message), day=day)
        else:
            size = _SIZES[level + 1]
            parts = (messages[start : start + size] for start in range(0, len(messages), size))
            segment = Segment.joined([self._segment(part, level + 1, keep=False) for part in parts])
        return self._segments.put(key, segment, segment.bytes) if keep else segment


# ----------------------------------------------------------------------------------------------------------------------
# Ranked and exact search, as the tools and the API offer them. A query is only ever words or text, never syntax.

LINE_CHARACTERS = 400  # a longer matching line is cut to the part around its match
_MOST_QUERY = 4000  # characters
_MOST_COMPOUNDS = 16
_MOST_CHECKED = 500  # chunks that are read, for each compound word
_RELATED = 0.25  # the least similarity that makes a hit without any of the words


class HitLine(NamedTuple):
    number: int
    text: str


class Hit(NamedTuple):
    ref: Ref
    lines: tuple[HitLine, ...]
    """The lines that match, in order."""
    offset: int = 0
    """How far into its first line the hit starts."""
    chunk: int = 0
    """For a ranked hit, its place in the index."""


class Found(NamedTuple):
    total: int
    """Every matching line, listed or not."""
    hits: list[Hit]
    """One for each listed line."""


def telling_terms(query: str) -> list[str]:
    """A query's distinct terms without the likes of "the", which would match everything, unless it has no others."""
    found = list(dict.fromkeys(terms(query)))
    return [term for term in found if term not in FILLER] or found


def ranked(index: Index, query: str, limit: int = 10, lines: int = 5, similar: Scores | None = None) -> list[Hit]:
    """Best first. A compound word, such as `load_user`, counts twice where it stands in one piece.

    `similar` says how near each chunk is to the query in meaning.
    """
    query = query[:_MOST_QUERY]
    matches = index.match(telling_terms(query))
    scores = matches.scores(matches.rarity)
    words = {word.strip("\"'`.,;:!?()").casefold(): terms(word) for word in query.split()}
    for word, pieces in [(word, pieces) for word, pieces in words.items() if len(pieces) > 1][:_MOST_COMPOUNDS]:
        parts = [piece for piece in pieces if piece in matches.rarity]
        for chunk in matches.holding_all(parts)[-_MOST_CHECKED:].tolist() if parts else ():
            if word in index.text(chunk).casefold():
                scores[chunk] += sum(matches.rarity[part] for part in parts)
    if similar is not None:
        # The same meaning counts as much as all of the words.
        scores += max(sum(matches.rarity.values()), 1) * similar * (similar > _RELATED)
    passages = {chunk: index.passage(chunk) for chunk in best(scores, limit)}
    return [Hit(p.ref, best_lines(p, matches.rarity, lines), p.offset, chunk) for chunk, p in passages.items()]


def best_lines(passage: FoundPassage, weights: Mapping[str, float], most: int) -> tuple[HitLine, ...]:
    """The lines that hold the most weight of terms, in order. Where none holds any, the first line."""
    scored = []
    for number, line in enumerate(passage.text.split("\n"), passage.ref.first or 1):
        if shared := sorted(weights.keys() & terms(line), key=lambda term: (-weights[term], term)):
            # A stem may end in a letter that its word lacks.
            at = line.lower().find(shared[0][:-1] or shared[0])
            scored.append((-sum(map(weights.__getitem__, shared)), HitLine(number, _around(line, at))))
    if not scored:
        skipped = len(passage.text) - len(passage.text.lstrip("\n"))
        return (HitLine((passage.ref.first or 1) + skipped, _around(passage.text[skipped:].partition("\n")[0], 0)),)
    return tuple(sorted(line for _, line in sorted(scored)[:most]))


def _around(line: str, at: int) -> str:
    start = max(0, min(at - LINE_CHARACTERS // 2, len(line) - LINE_CHARACTERS))
    end = start + LINE_CHARACTERS
    return ("…" if start else "") + line[start:end] + ("…" if end < len(line) else "")


def search(texts: Sequence[str], query: str, limit: int = 10) -> list[Hit]:
    """Ranks texts that are no branch. A hit's ref numbers them from 0."""
    return ranked(Index.of(texts), query, limit)


def find(texts: Mapping[int, str], needle: str, limit: int = 50, offset: int = 0) -> Found:
    """The lines on which this exact text starts, ignoring case, in the order of `texts`."""
    if not needle:
        return Found(0, [])
    pattern = re.compile(re.escape(needle), re.IGNORECASE)
    total, hits = 0, []
    for number, text in texts.items():
        start, line = 0, 1
        while match := pattern.search(text, start):
            line += text.count("\n", start, match.start())
            begin, end = text.rfind("\n", 0, match.start()) + 1, text.find("\n", match.start())
            end = len(text) if end < 0 else end
            if offset <= total < offset + limit:
                shown = HitLine(line, _around(text[begin:end], match.start() - begin))
                hits.append(Hit(Ref(number, line, line), (shown,)))
            total, start, line = total + 1, end + 1, line + 1
    return Found(total, hits)
