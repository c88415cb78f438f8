"""The dates that a conversation gives for itself: a stamp that opens a message, or a sentence such as "Today is..."."""

import re
from contextlib import suppress
from datetime import date

from pinfold.compiler.analysis.facts import is_typed
from pinfold.core.message import SYSTEM_ROLES, Message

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
