"""The days that a question asks about: "yesterday", "last Saturday", "two weeks ago", "in March"."""

import re
from datetime import date
from typing import NamedTuple

from pinfold.compiler.retrieval.query.dates import MONTHS


class Period(NamedTuple):
    """Days as ordinals, both included."""

    first: int
    last: int


_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_SATURDAY = _WEEKDAYS.index("saturday")
_NUMERALS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_COUNTS = {"a": 1, "a couple of": 2, "a few": 3} | {word: count for count, word in enumerate(_NUMERALS, 1)}
_UNITS = {"day": (1, 1), "week": (7, 3), "month": (30, 7)}
"""Each unit's length in days, and by how many days people round when they count in it."""
_TOLD_WITHIN = 2  # days. People speak of a thing on the day, or soon after

_AGO = re.compile(rf"\b(\d{{1,3}}|{'|'.join(_COUNTS)}) (day|week|month)s? ago\b")
_LAST = re.compile(rf"\b(?:last|past|on) ({'|'.join(_WEEKDAYS)}|weekend)\b|\b(?:last|past) (week|month)\b")
_YESTERDAY = re.compile(r"\b(?:yesterday|last night)\b|昨[天日]")
_MONTH = re.compile(rf"\b(?:in|on|during|of|last) ({'|'.join(MONTHS)})\b(?: (\d\d?)(?!\d))?")


def periods_asked(text: str, today: int) -> list[Period]:
    """When the user would have told of what a question asks about: at the likeliest, and at the outside."""
    text = text.lower()
    if ago := _AGO.search(text):
        length, rounding = _UNITS[ago[2]]
        day = today - length * (int(ago[1]) if ago[1].isdecimal() else _COUNTS[ago[1]])
        return [Period(day - rounding // 3, day + rounding // 3), Period(day - rounding, day + rounding)]
    if _YESTERDAY.search(text):
        return _told_of(today - 1)
    if last := _LAST.search(text):
        if last[2]:
            length = _UNITS[last[2]][0]
            return [Period(today - length, today), Period(today - 2 * length, today)]
        weekday = _SATURDAY if last[1] == "weekend" else _WEEKDAYS.index(last[1])
        return _told_of(today - ((date.fromordinal(today).weekday() - weekday) % 7 or 7))
    if named := _MONTH.search(text):
        now, month = date.fromordinal(today), MONTHS.index(named[1]) + 1
        first = date(max(now.year - (month > now.month), 1), month, 1).toordinal()
        return _told_of(first + int(named[2]) - 1) if named[2] else [Period(first, first + _UNITS["month"][0])]
    return []


def without_periods(text: str) -> str:
    """The text without its words for days."""
    for pattern in (_AGO, _YESTERDAY, _LAST, _MONTH):
        text = re.sub(pattern.pattern, " ", text, flags=re.IGNORECASE)
    return text


def _told_of(day: int) -> list[Period]:
    return [Period(day, day), Period(day, day + _TOLD_WITHIN)]
