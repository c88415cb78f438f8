"""Tells the rows of a log or a table, each of which stands alone, from prose and from the fields of a record."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

_FORM_CHARACTERS, _FORM_MARKS = 120, 6  # how much of a line is read, and how much of its form is compared
_DATA_ROWS = 8  # so many rows of one form are pasted data
_LONG_ROW = 48  # characters. A shorter line may be an order, such as "GET K17", or one field of a record
_VARYING = re.compile(r"\b(?=[^\W\d]{0,64}\d)\w+")
_WORD = re.compile(r"[^\W0]+")
_BRACKETS = re.compile(r"\s*[{}\[\]][{}\[\],\s]*")
_ASSIGNS = re.compile(r"(?:=|->|\t) ?\S")


def template(line: str) -> str:
    """A line without its ids and numbers."""
    return _VARYING.sub("0", line.strip())


def _form(line: str) -> str:
    """The first marks of a line, without its words. Rows of one table have the same, and prose has few."""
    marks = _WORD.sub("w", template(line[:_FORM_CHARACTERS]))[:_FORM_MARKS]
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
