"""Ranked and exact search over messages. A query is only ever words or text, never syntax."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import tantivy

from pinfold.core.message import clean
from pinfold.core.refs import Ref

CHUNK_CHARACTERS = 1600
LINE_CHARACTERS = 400  # a longer matching line is cut to the part around its match
MOST_TERMS = 128
_WRITER_BYTES = 15_000_000  # tantivy's minimum; one thread, so that equal scores always come in the same order
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
_ANALYZER = (
    tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple())
    .filter(tantivy.Filter.remove_long(130))
    .filter(tantivy.Filter.lowercase())
    .filter(tantivy.Filter.ascii_fold())
    .filter(tantivy.Filter.stemmer("english"))
    .build()
)
_SCHEMA = (
    tantivy.SchemaBuilder()
    .add_text_field("text", tokenizer_name="words")
    .add_unsigned_field("chunk", fast=True)
    .build()
)


Phrase = tuple[str, ...]
"""One term, or several in a row."""


class Line(NamedTuple):
    number: int
    text: str


class Hit(NamedTuple):
    ref: Ref
    score: float
    lines: tuple[Line, ...]
    """The lines that match, in order."""


class Found(NamedTuple):
    total: int
    """Every matching line, listed or not."""
    hits: list[Hit]
    """One for each listed line."""


def _spaced(text: str) -> str:
    """Scripts that are written without spaces are indexed a character at a time."""
    return text if text.isascii() else _UNSPACED.sub(r" \g<0> ", clean(text))


def terms(text: str) -> list[str]:
    return _ANALYZER.analyze(_spaced(text))


def chunks(number: int, text: str, characters: int = CHUNK_CHARACTERS) -> Iterator[tuple[Ref, str]]:
    """Cuts at a paragraph's end where there is one in a chunk's second half, else at a line's end."""
    if len(text) <= characters:
        yield Ref(number), text
        return
    start, first = 0, 1
    while start < len(text):
        end = _chunk_end(text, start, characters)
        last = first + text.count("\n", start, end)
        yield Ref(number, first, last), text[start:end]
        start, first = end + 1, last + 1


def _chunk_end(text: str, start: int, characters: int) -> int:
    limit = start + characters
    if limit >= len(text):
        return len(text)
    if (paragraph := text.rfind("\n\n", start + characters // 2, limit)) >= 0:
        return paragraph + 1
    ends = (text.rfind("\n", start + 1, limit), text.find("\n", limit), len(text))
    return next(end for end in ends if end >= 0)


class Index:
    """BM25 over chunks, in memory. Keep it to search the same texts again."""

    def __init__(self, texts: Mapping[int, str]) -> None:
        self.chunks = [chunk for number, text in texts.items() if text for chunk in chunks(number, text)]
        index = tantivy.Index(_SCHEMA)
        index.config_reader("manual")
        index.register_tokenizer("words", _ANALYZER)
        writer = index.writer(_WRITER_BYTES, 1)
        for position, (_, text) in enumerate(self.chunks):
            document = tantivy.Document()
            document.add_text("text", _spaced(text))
            document.add_unsigned("chunk", position)
            writer.add_document(document)
        writer.commit()
        writer.wait_merging_threads()
        index.reload()
        self._searcher = index.searcher()

    def frequency(self, phrase: Phrase) -> int:
        """How many chunks hold it."""
        if len(phrase) == 1:
            return self._searcher.doc_freq("text", phrase[0])
        return int(self._searcher.search(_clause(phrase, 1), 1, True).count)  # type: ignore[attr-defined]

    def rank(self, weights: Mapping[Phrase, float], limit: int) -> list[tuple[int, float]]:
        """Positions in `chunks` with their scores, best first, for weighted terms and phrases."""
        if not weights or not self.chunks or limit < 1:
            return []
        clauses = [(tantivy.Occur.Should, _clause(phrase, weight)) for phrase, weight in weights.items()]
        hits = self._searcher.search(tantivy.Query.boolean_query(clauses), min(limit, len(self.chunks)), False).hits
        positions = self._searcher.fast_field_values("chunk", [address for _, address in hits])
        ranked = [(int(position or 0), round(score, 4)) for position, (score, _) in zip(positions, hits, strict=True)]
        return sorted(ranked, key=lambda pair: (-pair[1], -pair[0]))

    def phrases(self, query: str) -> list[Phrase]:
        """The query's rarest known terms, and each compound word such as `load_user` as a phrase too."""
        words = [tuple(terms(word)) for word in dict.fromkeys(query.split()[: 32 * MOST_TERMS])]
        frequencies = {term: self.frequency((term,)) for word in words for term in word[:MOST_TERMS]}
        known = sorted(filter(frequencies.__getitem__, frequencies), key=frequencies.__getitem__)
        compounds = [word for word in words if 1 < len(word) <= 16]
        return [(term,) for term in known[:MOST_TERMS]] + compounds[:MOST_TERMS]

    def search(self, query: str, limit: int = 10, lines: int = 5) -> list[Hit]:
        phrases = self.phrases(query)
        rarity = {phrase[0]: 1 / self.frequency(phrase) for phrase in phrases if len(phrase) == 1}
        ranked = self.rank(dict.fromkeys(phrases, 1.0), limit)
        return [Hit(self.chunks[at][0], score, best_lines(*self.chunks[at], rarity, lines)) for at, score in ranked]


def _clause(phrase: Phrase, weight: float) -> tantivy.Query:
    if len(phrase) == 1:
        query = tantivy.Query.term_query(_SCHEMA, "text", phrase[0], "freq")
    else:
        query = tantivy.Query.phrase_query(_SCHEMA, "text", list(phrase))
    return tantivy.Query.boost_query(query, weight)


def best_lines(ref: Ref, text: str, rarity: dict[str, float], most: int) -> tuple[Line, ...]:
    scored = []
    for number, line in enumerate(text.split("\n"), ref.first or 1):
        present = set(terms(line))
        if shared := [term for term in rarity if term in present]:
            # A stem may end in a letter that its word lacks.
            at = line.lower().find(shared[0][:-1] or shared[0])
            scored.append((-sum(map(rarity.__getitem__, shared)), Line(number, _around(line, at))))
    return tuple(sorted(line for _, line in sorted(scored)[:most]))


def _around(line: str, at: int) -> str:
    start = max(0, min(at - LINE_CHARACTERS // 2, len(line) - LINE_CHARACTERS))
    end = start + LINE_CHARACTERS
    return "…" * (start > 0) + line[start:end] + "…" * (end < len(line))


def search(texts: Mapping[int, str], query: str, limit: int = 10) -> list[Hit]:
    return Index(texts).search(query, limit)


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
                hits.append(Hit(Ref(number, line, line), 1.0, (shown,)))
            total, start, line = total + 1, end + 1, line + 1
    return Found(total, hits)
