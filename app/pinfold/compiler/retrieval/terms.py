"""Cuts text into what is searched: terms, rows and exact keys."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from Stemmer import Stemmer

from pinfold.core.message import clean
from pinfold.core.text import UNSPACED, UNSPACED_RUN

# ----------------------------------------------------------------------------------------------------------------------
# Turns text into search terms: lower case, without accents, and cut to English stems.

_LONGEST_TERM = 128  # characters; enough for a SHA-512 in hex
_ASCII_TERM = re.compile(r"[a-z0-9]+")
_TERM = re.compile(r"(?:[^\W_]|[\u0900-\u0963\u0966-\u0dff])+")  # to `re`, India's vowel signs are not letters
_ACCENT = re.compile(r"(?<=[a-z\u03b1-\u03c9])[\u0300-\u036f]+")
_PLAIN_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})


def plain_letters(text: str) -> str:
    """A text in lower case, without the accents of Latin and Greek letters."""
    if text.isascii():
        return text.lower()
    text = _ACCENT.sub("", unicodedata.normalize("NFKD", clean(text)).casefold()).translate(_PLAIN_LETTERS)
    return unicodedata.normalize("NFC", text)


def terms(text: str) -> list[str]:
    """The terms of a text. A script that is written without spaces gives each character and each pair."""
    if text.isascii():
        return _stems(_ASCII_TERM.findall(text.lower()))
    text = plain_letters(text)
    found = _stems(_TERM.findall(UNSPACED_RUN.sub(" ", text)))
    for run in UNSPACED_RUN.findall(text):
        found += run
        found += map(str.__add__, run, run[1:])
    return found


def _stems(words: list[str]) -> list[str]:
    # Threads may not share a stemmer, and its cache would keep words past their erasure.
    stems: list[str] = Stemmer("english", 0).stemWords([word for word in words if len(word) <= _LONGEST_TERM])
    return stems


def is_unspaced(term: str) -> bool:
    return bool(UNSPACED_RUN.match(term))


def word_count(text: str) -> int:
    """A script without spaces has about two characters to the word."""
    return len(text.split()) + sum(map(len, UNSPACED_RUN.findall(text))) // 2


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


# ----------------------------------------------------------------------------------------------------------------------
# Tells the rows of a log or a table, each of which stands alone, from prose and from the fields of a record.

_FORM_CHARACTERS, _FORM_MARKS = 120, 6  # how much of a line is read, and how much of its form is compared
_DATA_ROWS = 8  # so many rows of one form are pasted data
_LONG_ROW = 48  # characters. A shorter line may be an order, such as "GET K17", or one field of a record
_VARYING = re.compile(r"\b(?=[^\W\d]{0,64}\d)\w+")
_ROW_WORD = re.compile(r"[^\W0]+")
_BRACKETS = re.compile(r"\s*[{}\[\]][{}\[\],\s]*")
_ASSIGNS = re.compile(r"(?:=|->|\t) ?\S")


def template(line: str) -> str:
    """A line without its ids and numbers."""
    return _VARYING.sub("0", line.strip())


def _form(line: str) -> str:
    """The first marks of a line, without its words. Rows of one table have the same, and prose has few."""
    marks = _ROW_WORD.sub("w", template(line[:_FORM_CHARACTERS]))[:_FORM_MARKS]
    return marks if marks.strip("w ,.'") else line


def is_row(line: str, column: int, neighbours: Sequence[str]) -> bool:
    """Whether a line, with a key at `column`, is one of several alike. A record's fields are short and named apart."""
    form = _form(line)
    alike = [other for other in neighbours if _form(other) == form]
    if len(line) <= _LONG_ROW:
        opening = template(line[:column])
        alike = [other for other in alike if template(other).startswith(opening)]
    return len(alike) >= 2


def same_record(opening: str, lines: Iterable[str]) -> Iterator[str]:
    """Of the lines that lead away from a key's, those up to the edge of its record. `opening` stands before the key."""
    indent, field = _indent(opening), template(opening)
    for line in lines:
        is_next_record = field and template(line).startswith(field)
        if is_next_record or (_indent(line) < indent and _BRACKETS.fullmatch(line)):
            return
        yield line


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def without_data(text: str) -> str:
    """Leaves out rows of pasted data, whose keys ask for nothing."""
    lines = text.split("\n")
    forms = [_form(line) if _may_be_data(line) else None for line in lines]
    counts = Counter(forms)
    return "\n".join(line for line, form in zip(lines, forms, strict=True) if not form or counts[form] < _DATA_ROWS)


def _may_be_data(line: str) -> bool:
    return (len(line) > _LONG_ROW or bool(_ASSIGNS.search(line))) and not line.rstrip().endswith(("?", "？"))


# ----------------------------------------------------------------------------------------------------------------------
# The exact keys of a request: ids, numbers, paths and quoted phrases.

_END = 20_000  # characters
_MOST_KEYS = 256
_LONGEST_KEY = 200  # characters

_LETTER = rf"[^\W{UNSPACED}]"
_QUOTED = re.compile(r"[\"“„«「『`]([^\"“”«»「」『』`\n]{2,120})[\"”“»」』`]|(?<!\w)['‘]([^'‘’\n]{3,120})['’](?!\w)")
_WORD = re.compile(rf"{_LETTER}+(?:(?:[-./\\:@+]{{1,3}}|(?<=\d),(?=\d{{3}})){_LETTER}+)*")
_CODE = re.compile(r"\d|_|[a-z][A-Z]|^[A-Z]{5,}$|\w\w[.@]\w\w|\w\w\.[a-z]$|/.*/|-.*-")
_EVERYDAY_NUMBER = re.compile(r"(?:\d\d?(?:[-.:/]\d\d?)?|(?:19|20)\d\d|\d{1,2},?0{2,3})(?:[a-z]{1,2}|(?:-[a-z]+)+)?")
_ID = re.compile(r"(?=.{4,64}$)(?:[^\W\d].*\d.*|\d+[^\W\d]+\d.*|(?!(?:19|20)\d\d$|.*00$)\d+|\d+(?:\.\d+){2}.*)")
_NUMBERED = re.compile(rf"(?<!\w)(?:{_LETTER}{{3,20}} #?|#)\d{{1,4}}(?![-.,:/]?\w)")


def ends(text: str) -> str:
    """The part of a new message that is read for keys: all of it, or both ends of a huge one."""
    return text if len(text) <= 2 * _END else f"{text[:_END]}\n{text[-_END:]}"


def keys_in(text: str) -> list[str]:
    """A request's keys, in lower case. A small number is one only with the word before it, as in "room 12"."""
    text = without_data(text)
    quoted = [double or single for double, single in _QUOTED.findall(text)]
    words = [word for word in dict.fromkeys(_WORD.findall(text)) if len(word) <= _LONGEST_KEY]
    codes = [word for word in words if _CODE.search(word) and not _EVERYDAY_NUMBER.fullmatch(word)]
    file_names = [name for code in codes if "." in (name := code.rpartition("/")[2])]
    whole = frozenset(codes)
    numbered = [phrase for phrase in _NUMBERED.findall(text) if phrase.split()[-1].lstrip("#") not in whole]
    found = dict.fromkeys(lowered(key.strip(" .,?!")) for key in (*codes, *quoted, *file_names, *numbered))
    return [key for key in list(found)[:_MOST_KEYS] if terms(key)]


def ids_in(text: str) -> list[str]:
    """The words of a text that name one thing, in lower case: letters with digits, or a long number."""
    return [lowered(word) for word in _WORD.findall(text) if _ID.fullmatch(word)]


def positions(text: str, key: str) -> Iterator[int]:
    """Where a key stands other than as a part of a longer word or number, last first."""
    at = len(text)
    while (at := text.rfind(key, 0, at)) >= 0:
        beside = text[max(at - 1, 0) : at] + text[at + len(key) : at + len(key) + 1]
        if not key.isascii() or not any(mark.isascii() and (mark.isalnum() or mark == "_") for mark in beside):
            yield at


def lowered(text: str) -> str:
    """In lower case and of the same length, so that a position in it is a position in the text."""
    return text.replace("İ", "i").lower()
