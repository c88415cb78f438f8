"""Names: the words that a model cannot guess, such as identifiers, file names, codes and long numbers."""

import re

LONGEST = 80

_WORD = re.compile(r"\w+(?:[-.]\w+)*")
_FILE = re.compile(r"[\w-]{2,}(?:\.[\w-]+)*\.[a-z][a-z0-9]{0,4}")
_UNGUESSABLE = re.compile(r"[_\d]|[a-z][A-Z]")
_CODE = re.compile(r"(?=.*\d)[^\W_]+(?:-[^\W_]+)+")  # ticket numbers, dates and UUIDs stay in one piece
_PART = re.compile(r"\w{5,}")
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def names(text: str) -> list[str]:
    """In order of first appearance. A dotted name of a file is listed whole, and its parts too."""
    found: dict[str, None] = {}
    for word in _WORD.findall(_ESCAPES.sub(" ", text) if "\x1b" in text else text):
        if len(word) < 4 or len(word) > LONGEST or (word.isalpha() and (word.islower() or word.istitle())):
            continue
        if is_file(word) or _CODE.fullmatch(word):
            found[word] = None
        for part in _PART.findall(word):
            if _UNGUESSABLE.search(part):
                found[part] = None
    return list(found)


def is_file(name: str) -> bool:
    return "." in name and bool(_FILE.fullmatch(name))
