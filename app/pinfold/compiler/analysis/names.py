"""Names: the words that a model cannot guess, such as identifiers, file names, codes and long numbers."""

import re

LONGEST = 80

_WORD = re.compile(r"\w+(?:[-.]\w+)*\(?")
_SUFFIXED = re.compile(r"(?<![\w-])[\w-]+\.[a-z]{1,4}\b(?!\()")  # a file or a short attribute, but no method
_UNGUESSABLE = re.compile(r"[_\d]|[a-z][A-Z]")
_CODE = re.compile(r"(?=.*\d)[^\W_]+(?:-[^\W_]+)+")  # ticket numbers, dates and UUIDs stay in one piece
_RANGE_OR_STYLE = re.compile(r"\d{1,3}-\d{1,3}|[a-z]{1,3}-\d")  # 1-260 and px-4
_PART = re.compile(r"\w{5,}")
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_FILE = re.compile(r"(?<![\w.-])[\w-][\w.-]{0,79}\.[A-Za-z][A-Za-z0-9]{0,5}(?![\w(/.-])")


def names(text: str) -> list[str]:
    """In order of first appearance. A compound name is followed by those of its parts that are names too."""
    found: dict[str, None] = {}
    for word in dict.fromkeys(_WORD.findall(_COLOURS.sub(" ", text) if "\x1b" in text else text)):
        if len(word) < 3 or (word.isalpha() and word[1:].islower()) or len(word) > 2 * LONGEST:
            continue
        if "." in word:
            found.update(dict.fromkeys(_SUFFIXED.findall(word)))
        elif "-" in word and _CODE.fullmatch(word := word.rstrip("(")) and not _RANGE_OR_STYLE.fullmatch(word):
            found[word] = None
        for part in _PART.findall(word):
            if _UNGUESSABLE.search(part) and len(part) <= LONGEST:
                found[part] = None
    return list(found)


def files(text: str) -> list[str]:
    """The last parts of what look like paths of files."""
    return list(dict.fromkeys(_FILE.findall(text)))


def paths(text: str) -> list[str]:
    """What look like paths of files, with up to two of their directories."""
    words = (word.strip("\"'`,:;()").rstrip(".") for word in text.split())
    return list(
        dict.fromkeys("/".join(word.split("/")[-3:]) for word in words if _FILE.fullmatch(word.rpartition("/")[2]))
    )
