"""How pages show text: numbers, times, and the spans that are highlighted."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

from pinfold.api.manage.schemas import moment
from pinfold.audit.commits import Logged, numbers
from pinfold.audit.trail import Needle, meant_by, pretty, readings, spelled_out, spoken
from pinfold.core.message import Message, name_runs, to_runs
from pinfold.store import ids

# ----------------------------------------------------------------------------------------------------------------------
# How the templates spell numbers, times and text.

_MOST_RUNS = 4


def visible(value: Any) -> Any:
    """Spells out characters that would hide or reorder text. Markup, a subclass, has been through this already."""
    return spelled_out(value) if type(value) is str else value


def whole(value: int | None) -> str:
    return "–" if value is None else f"{value:,}"


def short(value: float | None) -> str:
    if value is None or value < 1000:
        return whole(None if value is None else round(value))
    size, unit = next(
        (float(value) / base, unit) for base, unit in ((1e9, "B"), (1e6, "M"), (1e3, "K")) if value >= base
    )
    return (f"{size:.1f}".removesuffix(".0") if size < 100 else f"{size:.0f}") + unit


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def money(amount: float | None) -> str:
    """Without a sign, since `[prices]` may be in any currency."""
    if amount is None:
        return "–"
    if 0 < amount < 0.00005:
        return "<0.0001"
    return f"{amount:,.2f}" if amount >= 1 or not amount else f"{amount:.4f}"


def percent(share: float | None) -> str:
    return "Unknown" if share is None else f"{share:.0%}"


def difference(amount: float, against: float) -> str:
    """Such as "12% more". A loss shows as a loss."""
    change = amount / against - 1
    if abs(change) < 0.0005:
        return "the same"
    return f"{abs(change):.{0 if abs(change) >= 0.1 else 1}%} {'more' if change > 0 else 'less'}"


def when(microseconds: int) -> str:
    return f"{moment(microseconds):%Y-%m-%d %H:%M:%S} UTC"


def ago(microseconds: int) -> str:
    seconds = (ids.now() - microseconds) // 10**6
    for length, unit in ((86_400, "day"), (3600, "hour"), (60, "minute")):
        if seconds >= length:
            return f"{counted(seconds // length, unit)} ago"
    return "just now"


def gist(message: Message, length: int = 140) -> str:
    text = " ".join(spoken(message)[: 4 * length].split())
    return text[:length] + "…" * (len(text) > length) or "(image)" * bool(message.images) or "(empty)"


def refs(event: Logged) -> str:
    runs = to_runs(numbers(event))
    return name_runs(runs[:_MOST_RUNS]) + " and more" * (len(runs) > _MOST_RUNS)


def actor(name: str) -> str:
    """Alone, "default" would read as "by default"."""
    policy = name.removeprefix("policy:")
    return f"by the {policy} policy" if policy != name or name == "default" else f"by the {name}"


def is_long(text: str) -> bool:
    return len(text) > 1100 or text.count("\n") > 14


_SPELLINGS = (whole, short, counted, money, percent, difference, when, ago, gist, refs, actor, is_long, pretty)
FILTERS: dict[str, Callable[..., Any]] = {function.__name__: function for function in _SPELLINGS}


# ----------------------------------------------------------------------------------------------------------------------
# Cuts a text into spans: what was searched for, pins, and the gateway's own markers and refs.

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


class MarkedText(NamedTuple):
    text: str
    kind: str = ""
    """`hit`, `pin`, `voice` (the gateway's own words) or `ref`."""


class Highlighter:
    def __init__(self, query: str = "", pins: Sequence[str] = (), originals: Iterable[str] = ()) -> None:
        """`originals` are the texts that a block may quote. What looks like a ref in one of them is not a link."""
        hit = "|".join(r"\s+".join(map(re.escape, form.split())) for form in meant_by(query))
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

    def finds(self, said: Message | str) -> bool:
        return self._needle.is_in(said)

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

    def spans(self, text: str, author: Author = "client") -> Iterator[MarkedText]:
        at = 0
        for match in self._patterns[author].finditer(text):
            if match.lastgroup == "ref" and self._is_quoted(match):
                continue
            yield MarkedText(text[at : match.start()])
            yield from (
                _marker_spans(match[0]) if match.lastgroup == "voice" else [MarkedText(match[0], match.lastgroup or "")]
            )
            at = match.end()
        yield MarkedText(text[at:])

    def _is_quoted(self, ref: re.Match[str]) -> bool:
        following = ref.string[ref.end() : ref.end() + 2].partition("\n")[0]
        return ref[0] + following in self._lookalikes


def _marker_spans(marker: str) -> Iterator[MarkedText]:
    for index, text in enumerate(_REF_IN_MARKER.split(marker)):
        yield MarkedText(text, "ref" if index % 2 else "voice")


def _around(hit: re.Match[str]) -> str:
    before, after = hit.string[: hit.start()].rpartition("\n")[2], hit.string[hit.end() :].partition("\n")[0]
    opening = "…" + before[-80:] if len(before) > 80 else before
    ending = after[:160] + "…" if len(after) > 160 else after
    return opening + hit[0] + ending
