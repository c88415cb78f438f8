"""How the templates spell numbers, times and text."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from pinfold.api.manage.schemas import moment
from pinfold.audit.causes import Logged, numbers
from pinfold.core.message import Message
from pinfold.core.refs import name_runs, to_runs
from pinfold.store import ids

_UNSEEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_REF = r"(?P<ref>\bm\d{1,9}(?::\d{1,9}(?:-\d{1,9})?)?\b)"
_VOICE = r"(?P<voice>\[pinfold: [^\]\n]{0,600}\])"
_MOST_PINS = 200
_MOST_RUNS = 4
_MOST_EXCERPTS = 3


def visible(value: Any) -> Any:
    """Spells out characters that would hide or reorder text. Markup, a subclass, has been through this already."""
    return _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], value) if type(value) is str else value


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


def saved(received: int | None, sent: int | None) -> int:
    """In per cent. Pins can make a short prompt longer, which counts as no saving."""
    return max(int(100 - 100 * sent / received), 0) if received and sent else 0


def when(microseconds: int) -> str:
    return f"{moment(microseconds):%Y-%m-%d %H:%M:%S} UTC"


def ago(microseconds: int) -> str:
    seconds = (ids.now() - microseconds) // 10**6
    for length, unit in ((86_400, "day"), (3600, "hour"), (60, "minute")):
        if seconds >= length:
            return f"{counted(seconds // length, unit)} ago"
    return "just now"


def _spoken(message: Message) -> str:
    calls = (call.readable().replace("\n", " · ", 1) for call in message.calls)
    return " ".join([message.text, *(f"→ {call}" for call in calls)]).strip() or message.reasoning


def gist(message: Message, length: int = 140) -> str:
    text = " ".join(_spoken(message)[: 4 * length].split())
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


class Span(NamedTuple):
    text: str
    kind: str = ""
    """`hit`, `pin`, `voice` (the gateway's own words) or `ref`."""


class Highlighter:
    def __init__(self, query: str = "", pins: Sequence[str] = ()) -> None:
        hit = r"\s+".join(map(re.escape, query.split()))
        pinned = "|".join(re.escape(text) for text in sorted(pins[:_MOST_PINS], key=len, reverse=True) if text)
        marks = [
            f"(?P<{name}>{pattern})" for name, pattern in (("hit", hit and f"(?i:{hit})"), ("pin", pinned)) if pattern
        ]
        self._hit = re.compile(hit or "(?!)", re.I)
        self._plain, self._own = re.compile("|".join(marks) or "(?!)"), re.compile("|".join([*marks, _VOICE, _REF]))

    def finds(self, text: str) -> bool:
        return bool(self._hit.search(text))

    def excerpts(self, text: str) -> list[tuple[int, str]]:
        """The first few hits with some of their lines around them, each with its line number."""
        found: dict[int, str] = {}
        for hit in islice(self._hit.finditer(text), _MOST_EXCERPTS):
            before, after = text[: hit.start()].rpartition("\n")[2], text[hit.end() :].partition("\n")[0]
            excerpt = "…" * (len(before) > 80) + before[-80:] + hit[0] + after[:160] + "…" * (len(after) > 160)
            found.setdefault(text.count("\n", 0, hit.start()) + 1, excerpt)
        return list(found.items())

    def spans(self, text: str, own: bool = False) -> Iterator[Span]:
        """`own` text is the gateway's, so its markers and refs are real."""
        for span in _split(self._own if own else self._plain, text):
            yield from _split(re.compile(_REF), span.text, "voice") if span.kind == "voice" else [span]


def _split(pattern: re.Pattern[str], text: str, rest: str = "") -> Iterator[Span]:
    at = 0
    for match in pattern.finditer(text):
        yield from (Span(text[at : match.start()], rest), Span(match[0], match.lastgroup or ""))
        at = match.end()
    yield Span(text[at:], rest)


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (whole, short, counted, saved, when, ago, gist, refs, actor, is_long)
}
