"""Tells what kind of content a text is, from a sample of its lines."""

import re
from typing import Literal

Kind = Literal["diff", "matches", "html", "source", "prose", "log"]

GUTTER = re.compile(r"^ {0,8}\d{1,7}(?:\t|→|:(?!\d\d\b) ?|\| ?)")
"""The line number that a file viewer puts before each line."""
MATCH = re.compile(r"(?!\[?\d{2,4}[-/.]\d\d)([^\s:]{1,300}[./][^\s:]{0,100}?)[:-]\d{1,7}[:-]")
"""A line of `grep -n`; the group is its file."""
_HUNK = re.compile(r"^@@ -\d+(?:,\d+)? \+\d+(?:,\d+)? @@", re.M)
_HTML = re.compile(r"<(?:!doctype html|html|body|div|p|a|li|td|span)[\s>]", re.I)
_CODE = re.compile(
    r"[;{}]\s*$|\):\s*$|^\s*(?:def|defp|class|import|from|fn|func|function|return|const|let|var|if|for|end|#include)\b"
    r"|^\s*[\w.]+ = "
)
_PLAIN_WORD = re.compile(r"[(\"'“‘*]{0,3}[^\W\d_]+(?:[-'’、，。][^\W\d_]+)*[.,;:!?)\"'”’*。]{0,4}")
_SENTENCE_END = re.compile(r"[^\W\d_][.!?][\"'”)]?(?:\s|$)|[。！？]")
_SAMPLE = 6000


def _sample(text: str) -> str:
    if len(text) <= 3 * _SAMPLE:
        return text
    middle = len(text) // 2
    return "\n".join([text[:_SAMPLE], text[middle : middle + _SAMPLE], text[-_SAMPLE:]])


def kind_of(text: str) -> Kind:
    sample = _sample(text)
    lines = [line[:400] for line in sample.split("\n") if line.strip()]

    def share(pattern: re.Pattern[str]) -> float:
        return sum(bool(pattern.match(line)) for line in lines) / max(len(lines), 1)

    if _HUNK.search(text, 0, _SAMPLE):
        return "diff"
    if share(MATCH) > 0.6:
        return "matches"
    if share(GUTTER) > 0.6:
        return "source"
    if sample.lstrip().startswith("<") and len(_HTML.findall(sample)) >= 5:
        return "html"
    indented = sum(line[0] in " \t" for line in lines) > len(lines) / 2
    if sum(bool(_CODE.search(line)) for line in lines) > (0.12 if indented else 0.25) * len(lines):
        return "source"
    return "prose" if _reads_as_sentences(sample) else "log"


def _reads_as_sentences(sample: str) -> bool:
    words = sample.split()
    plain = sum(len(word) for word in words if _PLAIN_WORD.fullmatch(word))
    return plain > 0.8 * sum(map(len, words)) and len(_SENTENCE_END.findall(sample)) * 80 >= len(words)


def is_prose(text: str) -> bool:
    """Whether a text is sentences throughout, so that dropping words from it breaks no code, data or log."""
    return "```" not in text and not text.lstrip().startswith(("{", '["', "[{")) and kind_of(text) == "prose"
