"""Checks text that a model wrote against the text that it claims to stand for."""

import re

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_ESCAPES = re.compile(r"\\[nrt]")  # in JSON, they join themselves to the next word
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_NUMBERING = re.compile(r"^[ \t>#*]*\d{1,2}[.)](?=\s)", re.M)
_REF = re.compile(r"(?<![\w./-])m\d+(?:-m\d+|:\d+(?:-\d+)?)?(?![\w/]|[.-]\w)", re.A)
# Chinese and Japanese set names among words without a space.
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]+")
_TERM = re.compile(r"(?:(?<![\w<*])/)?\w+(?:(?:[-.@:]|::|:?[/\\]{1,2}\.?)\w+)*")
_CODE = re.compile(r"`([^`\n]{1,200})`|\b(\w{1,80})\(\)")
_WORD = re.compile(r"\w+")
_PROSE_JOINT = re.compile(r"-|/")
_EXACT = re.compile(r"[\d_@\\]|[a-z][A-Z]|::|^/|\w\w\.\w|\.\w\w|/.*/")
_QUANTITY = re.compile(r"(\d+(?:\.\d+)?)(?:-?[a-z]{1,8}|[KMG]i?B?)")
_ACRONYMS = frozenset({"ASCII", "DONE", "HTML", "HTTP", "HTTPS", "JSON", "NOTE", "REST", "TODO", "USER", "YAML"})


def unsupported(summary: str, source: str) -> list[str]:
    """The identifiers, numbers and paths in a summary that its source lacks, in order.

    Refs and the numbering of a list are not claims. A false statement in plain words is not caught.
    """
    source = _plain(source)
    source += "\n" + _ESCAPES.sub(" ", source) if "\\" in source else ""
    summary = _REF.sub(" ", _NUMBERING.sub(" ", _plain(summary)))
    in_code = {word for span in _CODE.finditer(summary) for word in _WORD.findall(span[1] or span[2])}
    words = set(_WORD.findall(source.lower()))
    terms = dict.fromkeys(_TERM.findall(summary))
    return [term for term in terms if not _is_supported(term, source, words, in_code)]


def _plain(text: str) -> str:
    return _THOUSANDS.sub("", _UNSPACED.sub(" ", _COLOURS.sub("", text)))


def _is_supported(term: str, source: str, words: set[str], in_code: set[str]) -> bool:
    if not _EXACT.search(term):
        named = [word for word in _WORD.findall(term) if word in in_code or _is_code(word)]
        return all(word.lower() in words for word in named)
    if _stands_in(term, source):
        return True
    if quantity := _QUANTITY.fullmatch(term):  # `30s` for `30 seconds`
        return _stands_in(quantity[1], source)
    name, *rest = _PROSE_JOINT.split(term)
    if len(rest) == 1 and "/" not in term and rest[0].isalpha() and rest[0].islower():  # `parse_date-based`
        return bool(re.search(r"_|[a-z][A-Z]", name)) and _stands_in(name, source)
    return False


def _is_code(word: str) -> bool:
    return len(word) > 3 and word.isupper() and word not in _ACRONYMS


def _stands_in(term: str, source: str) -> bool:
    """As a whole: `12` is in `12ms`, but not in `123` or `1.12`."""
    if term not in source:
        return False
    number = term.replace(".", "").isdigit()
    before = r"(?<!\d)(?<!\d\.)" if number else "" if term[0] == "/" else r"(?<!\w)"
    after = r"(?!\d|\.0*[1-9])" if number else r"(?!\w)"
    return bool(re.search(before + re.escape(term) + after, source))
