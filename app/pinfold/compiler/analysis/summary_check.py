"""Checks a model's summary against the text that it stands for, one sentence at a time.

What can be checked with no model is what a summary should have copied: paths, identifiers, proper names and numbers.
A false statement in plain words, or a real name in the wrong place, is not caught.
"""

import re
from typing import NamedTuple

from pinfold.compiler.analysis.summary_source import Source

UNVERIFIED = "(unverified)"
"""Stands in for a term that the source lacks. The rest of its sentence is usually right, and is kept."""

_LIST_MARKER = r"^[ \t>#]*(?:[-*+•] +|\d{1,2}[.)] +)?(?:\[[ xX]\] +)?"
_CODE_OR_CHARACTER = r"(?>`[^`\n]{1,300}`|[^\n])"  # a stop inside `code` ends nothing
_STOP = r"(?<!\b[a-z]\.[a-z])(?<!\bvs)[.!?][*\")]*(?= |$)|[。！？]"
_SENTENCE = re.compile(rf"(?:{_LIST_MARKER})?(?P<text>(?=\S){_CODE_OR_CHARACTER}+?(?:{_STOP}|$))", re.M)


class CheckedSummary(NamedTuple):
    text: str
    """The summary, with `UNVERIFIED` in place of each term that its source lacks."""
    sentences: int
    marked: tuple[int, ...]
    """The sentences that had such a term, counting from 1."""


def sentences(summary: str) -> list[tuple[int, int]]:
    """Where each sentence starts and ends. A heading, or a list item with no stop, is one too."""
    return [found.span("text") for found in _SENTENCE.finditer(summary)]


def check_summary(summary: str, source: str) -> CheckedSummary:
    lacking = _lacking_by_sentence(summary, source)
    for start, end in sorted((span for spans in lacking for span in spans), reverse=True):
        summary = summary[:start] + UNVERIFIED + summary[end:]
    return CheckedSummary(summary, len(lacking), tuple(place for place, spans in enumerate(lacking, 1) if spans))


def unsupported(summary: str, source: str) -> list[str]:
    """The terms of a summary that its source lacks, in order."""
    terms = (summary[start:end] for spans in _lacking_by_sentence(summary, source) for start, end in spans)
    return list(dict.fromkeys(terms))


def _lacking_by_sentence(summary: str, source: str) -> list[list[tuple[int, int]]]:
    known = Source(source)
    return [
        [(start + term.start, start + term.end) for term in known.lacks(summary[start:end])]
        for start, end in sentences(summary)
    ]
