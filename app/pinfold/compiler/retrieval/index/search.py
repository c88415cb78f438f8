"""Ranked and exact search, as the tools and the API offer them. A query is only ever words or text, never syntax."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pinfold.compiler.retrieval.index.bm25 import Index, Scores, best
from pinfold.compiler.retrieval.query.terms import terms
from pinfold.core.evidence import Passage
from pinfold.core.refs import Ref

LINE_CHARACTERS = 400  # a longer matching line is cut to the part around its match
_MOST_QUERY = 4000  # characters
_MOST_COMPOUNDS = 16
_MOST_CHECKED = 500  # chunks that are read, for each compound word
_RELATED = 0.25  # the least similarity that makes a hit without any of the words
_MEANING = 1.0  # the same meaning counts as much as all of the words


class Line(NamedTuple):
    number: int
    text: str


class Hit(NamedTuple):
    ref: Ref
    lines: tuple[Line, ...]
    """The lines that match, in order."""
    offset: int = 0
    """How far into its first line the hit starts."""


class Found(NamedTuple):
    total: int
    """Every matching line, listed or not."""
    hits: list[Hit]
    """One for each listed line."""


def ranked(index: Index, query: str, limit: int = 10, lines: int = 5, similar: Scores | None = None) -> list[Hit]:
    """Best first. A compound word, such as `load_user`, counts twice where it stands in one piece.

    `similar` says how near each chunk is to the query in meaning.
    """
    query = query[:_MOST_QUERY]
    matches = index.match(list(dict.fromkeys(terms(query))))
    scores = matches.scores(matches.rarity)
    words = {word.strip("\"'`.,;:!?()").casefold(): terms(word) for word in query.split()}
    for word, parts in [(word, parts) for word, parts in words.items() if len(parts) > 1][:_MOST_COMPOUNDS]:
        for chunk in matches.holding_all(parts)[-_MOST_CHECKED:].tolist():
            if word in index.text(chunk).casefold():
                scores[chunk] += sum(matches.rarity[part] for part in parts)
    if similar is not None:
        scores += _MEANING * max(sum(matches.rarity.values()), 1) * similar * (similar > _RELATED)
    passages = map(index.passage, best(scores, limit))
    return [Hit(passage.ref, best_lines(passage, matches.rarity, lines), passage.offset) for passage in passages]


def best_lines(passage: Passage, weights: Mapping[str, float], most: int) -> tuple[Line, ...]:
    """The lines that hold the most weight of terms, in order. Where none holds any, the first line."""
    scored = []
    for number, line in enumerate(passage.text.split("\n"), passage.ref.first or 1):
        if shared := sorted(weights.keys() & terms(line), key=lambda term: (-weights[term], term)):
            # A stem may end in a letter that its word lacks.
            at = line.lower().find(shared[0][:-1] or shared[0])
            scored.append((-sum(map(weights.__getitem__, shared)), Line(number, _around(line, at))))
    if not scored:
        skipped = len(passage.text) - len(passage.text.lstrip("\n"))
        return (Line((passage.ref.first or 1) + skipped, _around(passage.text[skipped:].partition("\n")[0], 0)),)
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
                shown = Line(line, _around(text[begin:end], match.start() - begin))
                hits.append(Hit(Ref(number, line, line), (shown,)))
            total, start, line = total + 1, end + 1, line + 1
    return Found(total, hits)
