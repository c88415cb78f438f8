"""Turns text into search terms: lower case, without accents, and cut to English stems."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache

from pinfold.core.message import clean

UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
"""Thai, kana, Han and Hangul, for a character class."""

_LONGEST_TERM = 130  # bytes; enough for a SHA-512 in hex
_UNSPACED = re.compile(f"[{UNSPACED}]+")


@cache
def _analyzer() -> Callable[[str], list[str]]:
    import tantivy  # it takes 3 MB, and a gateway whose prompts all fit never searches

    return (
        tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple())
        .filter(tantivy.Filter.remove_long(_LONGEST_TERM))
        .filter(tantivy.Filter.lowercase())
        .filter(tantivy.Filter.ascii_fold())
        .filter(tantivy.Filter.stemmer("english"))
        .build()
        .analyze
    )


def terms(text: str) -> list[str]:
    """The terms of a text. A script that is written without spaces gives each character and each pair."""
    if text.isascii():
        return _analyzer()(text)
    text = unicodedata.normalize("NFKC", clean(text))
    found = _analyzer()(_UNSPACED.sub(" ", text))
    for run in _UNSPACED.findall(text):
        found += run
        found += map(str.__add__, run, run[1:])
    return found


def is_unspaced(term: str) -> bool:
    return bool(_UNSPACED.match(term))


def word_count(text: str) -> int:
    """A script without spaces has about two characters to the word."""
    return len(text.split()) + sum(map(len, _UNSPACED.findall(text))) // 2


def other_forms(term: str) -> list[str]:
    """The terms for the same word that stemming does not join: "What did I buy?" must find "I bought"."""
    return _OTHER_FORMS.get(term, [])


_IRREGULAR = (
    "buy bought, spend spent, pay paid, sell sold, take took taken, make made, give gave given, meet met, find found, "
    "see saw seen, run ran, drive drove driven, fly flew flown, ride rode ridden, wear wore worn, eat ate eaten, "
    "drink drank, win won, lose lost, lead led, leave left, keep kept, build built, bring brought, catch caught, "
    "teach taught, send sent, write wrote written, speak spoke spoken, begin began begun, choose chose chosen, "
    "break broke broken, grow grew grown, sleep slept, wake woke, swim swam, sing sang, draw drew drawn, hold held, "
    "hide hid hidden, steal stole stolen, fall fell, feed fed, lend lent, hear heard, come came, throw threw thrown, "
    "child children, person people, woman women, man men, mother mom mum, father dad"
)
_OTHER_FORMS = {
    form: [other for other in forms if other != form] for forms in map(terms, _IRREGULAR.split(",")) for form in forms
}
