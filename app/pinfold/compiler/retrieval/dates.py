"""The dates that a conversation gives for itself, and the days that a question asks about."""

import re
from contextlib import suppress
from datetime import date
from typing import NamedTuple

from pinfold.compiler.analysis.facts import is_typed
from pinfold.core.message import SYSTEM_ROLES, Message

# ----------------------------------------------------------------------------------------------------------------------
# The dates that a conversation gives for itself: a stamp that opens a message, or a sentence such as "Today is...".

MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
UNCLEAR_DAY = -1
"""Stands for a date that can be read in two ways, such as 03/04/2026, or in none."""

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATE = (
    rf"(?:{_WEEKDAY},? )?(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d{{4}}年\d\d?月\d\d?日"
    rf"|{_DAY} {_MONTH},? \d{{4}}|{_MONTH} {_DAY},? \d{{4}})"
    rf"(?: \({_WEEKDAY}\))?(?:(?:T|,? |,? at )\d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?)?"
)
_STAMP = re.compile(
    rf"\s{{0,4}}(?:[\[(【](?:[a-z ]{{1,16}}[: ] ?)??(?P<stamp>{_DATE})[^\])】\n]{{0,20}}[\])】]"
    rf"|(?P<heading>{_DATE}) ?(?:[:：|]\D|[-–—] |\n))",
    re.I,
)
_TODAY = re.compile(
    rf"(?:today is|today's date(?: is)?|current (?:date|time)(?: is)?|^date|今天是|今日は):? ?({_DATE})", re.I
)
_YEAR = re.compile(r"[12][0-9]{3}(?![0-9])")
_OPENING = 200  # characters
_MOST_DAYS = 31


def may_give_date(message: Message) -> bool:
    """A date in a tool's output or a reply is what that text is about, and not when it was said."""
    return message.role in SYSTEM_ROLES or is_typed(message)


def date_given(text: str) -> str | None:
    """The date, as written, that a message gives as its own. One that it merely mentions does not count."""
    if not _YEAR.search(text, 0, _OPENING):  # a quick way out, since a label looks at dozens of messages
        return None
    if stamp := _STAMP.match(text):
        return stamp["stamp"] or stamp["heading"]
    today = _TODAY.search(text, 0, _OPENING)
    return today[1] if today else None


def day_given(text: str) -> int:
    """The date that a message gives as its own, as an ordinal. It is 0 if there is none, or else `UNCLEAR_DAY`."""
    if not (written := (date_given(text) or "").lower()):
        return 0
    numbers = [int(digits) for digits in re.findall(r"\d+", written)]
    month = next((number for number, name in enumerate(MONTHS, 1) if name[:3] in written), None)
    with suppress(ValueError):  # too few numbers, or no such day
        if month:
            day, year, *_ = numbers
        elif numbers and numbers[0] > _MOST_DAYS:
            year, month, day, *_ = numbers
        else:
            first, second, year, *_ = numbers
            month, day = sorted((first, second))
            if month != day and day <= len(MONTHS):
                return UNCLEAR_DAY
        return date(year, month, day).toordinal()
    return UNCLEAR_DAY


def without_stamp(text: str) -> str:
    """A stamp in brackets says when a request was made, and nothing of what it asks for."""
    stamp = _STAMP.match(text)
    return text[stamp.end() :] if stamp and stamp["stamp"] else text


# ----------------------------------------------------------------------------------------------------------------------
# The days that a question asks about: "yesterday", "last Saturday", "two weeks ago", "in March".


class DayRange(NamedTuple):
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
_ASKED_MONTH = re.compile(rf"\b(?:in|on|during|of|last) ({'|'.join(MONTHS)})\b(?: (\d\d?)(?!\d))?")


def periods_asked(text: str, today: int) -> list[DayRange]:
    """When the user would have told of what a question asks about: at the likeliest, and at the outside."""
    text = text.lower()
    if ago := _AGO.search(text):
        length, rounding = _UNITS[ago[2]]
        day = today - length * (int(ago[1]) if ago[1].isdecimal() else _COUNTS[ago[1]])
        return [DayRange(day - rounding // 3, day + rounding // 3), DayRange(day - rounding, day + rounding)]
    if _YESTERDAY.search(text):
        return _told_of(today - 1)
    if last := _LAST.search(text):
        if last[2]:
            length = _UNITS[last[2]][0]
            return [DayRange(today - length, today), DayRange(today - 2 * length, today)]
        weekday = _SATURDAY if last[1] == "weekend" else _WEEKDAYS.index(last[1])
        return _told_of(today - ((date.fromordinal(today).weekday() - weekday) % 7 or 7))
    if named := _ASKED_MONTH.search(text):
        now, month = date.fromordinal(today), MONTHS.index(named[1]) + 1
        first = date(max(now.year - (month > now.month), 1), month, 1).toordinal()
        return _told_of(first + int(named[2]) - 1) if named[2] else [DayRange(first, first + _UNITS["month"][0])]
    return []


def without_periods(text: str) -> str:
    """The text without its words for days."""
    for pattern in (_AGO, _YESTERDAY, _LAST, _ASKED_MONTH):
        text = re.sub(pattern.pattern, " ", text, flags=re.IGNORECASE)
    return text


def _told_of(day: int) -> list[DayRange]:
    return [DayRange(day, day), DayRange(day, day + _TOLD_WITHIN)]
