"""The exact keys of a request: ids, numbers, paths and quoted phrases."""

import re

from pinfold.compiler.retrieval.query.rows import without_data
from pinfold.compiler.retrieval.query.terms import UNSPACED, terms

_END = 20_000  # characters
_MOST_KEYS = 256
_LONGEST_KEY = 200  # characters

_LETTER = rf"[^\W{UNSPACED}]"
_QUOTED = re.compile(r"[\"“„«「『`]([^\"“”«»「」『』`\n]{2,120})[\"”“»」』`]|(?<!\w)['‘]([^'‘’\n]{3,120})['’](?!\w)")
_WORD = re.compile(rf"{_LETTER}+(?:(?:[-./\\:@+]{{1,3}}|(?<=\d),(?=\d{{3}})){_LETTER}+)*")
_CODE = re.compile(r"\d|_|[a-z][A-Z]|^[A-Z]{5,}$|\w\w[.@]\w\w|\w\w\.[a-z]$|/.*/|-.*-")
_EVERYDAY_NUMBER = re.compile(r"(?:\d\d?(?:[-.:/]\d\d?)?|(?:19|20)\d\d|\d{1,2},?0{2,3})(?:[a-z]{1,2}|(?:-[a-z]+)+)?")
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


def lowered(text: str) -> str:
    """In lower case and of the same length, so that a position in it is a position in the text."""
    return text.replace("İ", "i").lower()
