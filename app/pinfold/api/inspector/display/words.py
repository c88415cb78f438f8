"""How the templates spell numbers, times and text."""

import re
from collections.abc import Callable
from typing import Any

from pinfold.api.manage.schemas import moment
from pinfold.audit.causes import Logged, numbers
from pinfold.core.message import Message
from pinfold.core.refs import name_runs, to_runs
from pinfold.store import ids

_UNSEEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_RUNS = 4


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


def money(amount: float | None) -> str:
    """Without a sign, since `[prices]` may be in any currency."""
    if amount is None:
        return "–"
    if 0 < amount < 0.00005:
        return "<0.0001"
    return f"{amount:,.2f}" if amount >= 1 or not amount else f"{amount:.4f}"


def percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.0%}"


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


_SPELLINGS = (whole, short, counted, money, percent, difference, when, ago, gist, refs, actor, is_long)
FILTERS: dict[str, Callable[..., Any]] = {function.__name__: function for function in _SPELLINGS}
