"""Cuts a text into spans: what was searched for, pins, and the gateway's own markers and refs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Literal, NamedTuple

from pinfold.audit.needle import Needle, readings

Author = Literal["client", "edited", "block"]
"""Who wrote a text: a client or a model; the same, with the gateway's markers in it; or the gateway."""

_REF = r"m\d{1,9}(?::\d{1,9}(?:-\d{1,9})?)?\b"
_MARKER = r"(?P<voice>\[pinfold: [^\]\n]{0,600}\])"
_REF_IN_MARKER = re.compile(rf"(?<![\w./])(?P<ref>{_REF})")
# Outside its markers, the gateway puts a ref only at the start of a line, or after an arrow or a bracket.
_REF_AS_LABEL = rf"(?:(?<![^\n(])|(?<=→ ))(?P<ref>{_REF})"
_REF_AND_NEXT = re.compile(rf"{_REF}(?=(?P<next>[^\n]{{0,2}}))")
_MOST_PINS = 200
_MOST_EXCERPTS = 3


class Span(NamedTuple):
    text: str
    kind: str = ""
    """`hit`, `pin`, `voice` (the gateway's own words) or `ref`."""


class Highlighter:
    def __init__(self, query: str = "", pins: Sequence[str] = (), originals: Iterable[str] = ()) -> None:
        """`originals` are the texts that a block may quote. What looks like a ref in one of them is not a link."""
        hit = r"\s+".join(map(re.escape, query.split()))
        pinned = "|".join(re.escape(text) for text in sorted(pins[:_MOST_PINS], key=len, reverse=True) if text)
        marks = [
            f"(?P<{name}>{pattern})" for name, pattern in (("hit", hit and f"(?i:{hit})"), ("pin", pinned)) if pattern
        ]
        self._hit, self._needle = re.compile(hit or "(?!)", re.I), Needle(query)
        self._patterns = {
            "client": re.compile("|".join(marks) or "(?!)"),
            "edited": re.compile("|".join([*marks, _MARKER])),
            "block": re.compile("|".join([*marks, _MARKER, _REF_AS_LABEL])),
        }
        self._lookalikes = {found[0] + found["next"] for text in originals for found in _REF_AND_NEXT.finditer(text)}

    def finds(self, text: str) -> bool:
        return self._needle.is_in(text)

    def excerpts(self, text: str) -> list[tuple[int, str]]:
        """The first few hits with some of their lines around them, each with its line number."""
        found: dict[int, str] = {}
        for hit in islice(self._hit.finditer(text), _MOST_EXCERPTS):
            found.setdefault(text.count("\n", 0, hit.start()) + 1, _around(hit))
        return list(found.items() or islice(self._decoded_excerpts(text), _MOST_EXCERPTS))

    def _decoded_excerpts(self, text: str) -> Iterator[tuple[int, str]]:
        """For hits that show only once colour codes or escapes are undone."""
        for number, line in enumerate(text.split("\n"), 1):
            if hit := next(filter(None, map(self._hit.search, readings(line))), None):
                yield number, _around(hit)

    def spans(self, text: str, author: Author = "client") -> Iterator[Span]:
        at = 0
        for match in self._patterns[author].finditer(text):
            if match.lastgroup == "ref" and self._is_quoted(match):
                continue
            yield Span(text[at : match.start()])
            yield from (
                _marker_spans(match[0]) if match.lastgroup == "voice" else [Span(match[0], match.lastgroup or "")]
            )
            at = match.end()
        yield Span(text[at:])

    def _is_quoted(self, ref: re.Match[str]) -> bool:
        following = ref.string[ref.end() : ref.end() + 2].partition("\n")[0]
        return ref[0] + following in self._lookalikes


def _marker_spans(marker: str) -> Iterator[Span]:
    for index, text in enumerate(_REF_IN_MARKER.split(marker)):
        yield Span(text, "ref" if index % 2 else "voice")


def _around(hit: re.Match[str]) -> str:
    before, after = hit.string[: hit.start()].rpartition("\n")[2], hit.string[hit.end() :].partition("\n")[0]
    opening = "…" + before[-80:] if len(before) > 80 else before
    ending = after[:160] + "…" if len(after) > 160 else after
    return opening + hit[0] + ending
