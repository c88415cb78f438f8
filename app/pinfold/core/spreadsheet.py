"""CSV that is safe to open in a spreadsheet."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_FORMULA_STARTS = ("=", "+", "-", "@")


def as_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    """Rows as CSV. Text is always quoted, so a spreadsheet that splits at semicolons or tabs keeps it whole."""
    written = io.StringIO()
    writer = csv.writer(written, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows([_as_text(row[name]) for name in columns] for row in rows)
    return written.getvalue()


def _as_text(value: Any) -> Any:
    """A cell's value, with an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    runs = unicodedata.normalize("NFKC", value).lstrip().startswith(_FORMULA_STARTS) or not value[:1].isprintable()
    return f"'{value}" if runs else value
