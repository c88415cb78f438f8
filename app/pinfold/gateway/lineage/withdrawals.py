"""Tells the messages that a client took back, by redacting, editing or deleting them, from those that it only trimmed.

A trimmed message stays searchable. A withdrawn one is blank on its branch from then on, so that no search, recall or
fold can bring it back. Earlier turns still replay as they were.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pinfold.core.json import dump
from pinfold.core.markers import WITHDRAWN
from pinfold.core.message import Message
from pinfold.core.snapshot import Snapshot
from pinfold.gateway.lineage.client_summaries import is_summary

_CLEARED = "[Old tool result content cleared]"  # how Claude Code and opencode make room
_WORD = re.compile(r"\w{3,}")
_KEPT_REPLIES = 1  # a client that trims may keep its opening exchange


class _Gap(NamedTuple):
    """A place where two histories differ, between messages that both have."""

    old: list[int]
    new: list[int]
    replies_before: int


def blank(role: str) -> bytes:
    return dump({"role": role, "content": WITHDRAWN})


def withdrawn(
    base: Snapshot, numbers: Sequence[int], reply: int, transcript: Sequence[Message], *, proven: bool
) -> set[int]:
    """The base's messages that the history `numbers` takes back, with the gateway's results that repeat them.

    `reply` is the place of the base's reply in that history. Without proof, all that was dropped counts.
    """
    if proven:
        gone = {number for gap in _gaps(base, numbers[:reply], transcript) for number in _taken_back(gap, transcript)}
    else:
        gone = set(base.history).difference(numbers)
    return gone.union(_repeating(gone, base, numbers, transcript)) if gone else gone


def _gaps(base: Snapshot, numbers: Sequence[int], transcript: Sequence[Message]) -> Iterator[_Gap]:
    places, retained = {number: place for place, number in enumerate(base.history)}, set(numbers)
    start, replies, new = 0, 0, list[int]()
    for number in (*numbers, None):
        if number is not None and number not in places:
            new.append(number)
            continue
        end = len(base.history) if number is None else places[number]
        if old := [each for each in base.history[start:end] if each not in retained]:
            yield _Gap(old, new, replies)
        start, new = max(start, end + 1), []
        replies += number is not None and transcript[number].role == "assistant"


def _taken_back(gap: _Gap, transcript: Sequence[Message]) -> list[int]:
    new = [transcript[number] for number in gap.new]
    cleared = {message.call_id for message in new if message.text.strip() == _CLEARED}
    old = [
        number for number in gap.old if transcript[number].role != "tool" or transcript[number].call_id not in cleared
    ]
    if not any(message.role != "tool" and is_summary(message.text) for message in new):
        roles = [transcript[number].role for number in gap.old]
        in_place = roles == [message.role for message in new]
        # A client trims whole steps, and the oldest first.
        if in_place or gap.replies_before > _KEPT_REPLIES or (gap.replies_before and "assistant" not in roles):
            return old
    # A request that trims may redact too. What it kept stands at one end of the gap.
    ends = (*zip(gap.old, new, strict=False), *zip(reversed(gap.old), reversed(new), strict=False))
    return [number for number, message in ends if number in old and _is_version(transcript[number], message)]


def _is_version(old: Message, new: Message) -> bool:
    if old.role != new.role or is_summary(new.text):
        return False
    if old.call_id or old.call_ids:
        return (old.call_id, old.call_ids) == (new.call_id, new.call_ids)
    before, after = _words(old), _words(new)
    return 2 * len(before & after) >= max(len(before), len(after))


def _repeating(gone: set[int], base: Snapshot, numbers: Sequence[int], transcript: Sequence[Message]) -> Iterator[int]:
    """The hidden steps that hold a word which has left the client's history with the `gone` messages."""
    sent = {*numbers, *base.history}
    later = range(min(gone), len(base.transcript))
    results = [n for n in later if n not in sent and transcript[n].role == "tool" and transcript[n].imitates]
    if not results:
        return
    words = {number: _words(transcript[number]) for number in results}
    lost = set[str]().union(*(_words(transcript[number]) for number in gone)) & set[str]().union(*words.values())
    lost = {word for word in lost if not any(word in transcript[number].body for number in reversed(numbers))}
    for number in results:
        if not lost.isdisjoint(words[number]):
            call = next(n for n in range(number, -1, -1) if transcript[n].role != "tool")
            yield from range(call, call + 1 + len(transcript[call].calls))


def _words(message: Message) -> set[str]:
    return set(_WORD.findall(message.body))
