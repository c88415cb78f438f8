"""Turns text into search terms: lower case, without accents, and cut to English stems."""

import re
import unicodedata

import tantivy

from pinfold.core.message import clean

UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
"""Thai, kana, Han and Hangul, for a character class."""

_LONGEST_TERM = 130  # bytes; enough for a SHA-512 in hex
_UNSPACED = re.compile(f"[{UNSPACED}]+")
_ANALYZER = (
    tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple())
    .filter(tantivy.Filter.remove_long(_LONGEST_TERM))
    .filter(tantivy.Filter.lowercase())
    .filter(tantivy.Filter.ascii_fold())
    .filter(tantivy.Filter.stemmer("english"))
    .build()
)


def terms(text: str) -> list[str]:
    """The terms of a text. A script that is written without spaces gives each character and each pair."""
    if text.isascii():
        return _ANALYZER.analyze(text)
    text = unicodedata.normalize("NFKC", clean(text))
    found = _ANALYZER.analyze(_UNSPACED.sub(" ", text))
    for run in _UNSPACED.findall(text):
        found += run
        found += map(str.__add__, run, run[1:])
    return found


def is_unspaced(term: str) -> bool:
    return bool(_UNSPACED.match(term))
