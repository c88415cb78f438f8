"""The marker above a recalled passage: where it stood, who said it, and when."""

import re
from bisect import bisect_right
from functools import cache, partial

from pinfold.compiler.analysis.facts import is_typed
from pinfold.compiler.retrieval.query.dates import date_given
from pinfold.core.context import Context
from pinfold.core.evidence import Passage
from pinfold.core.markers import marker
from pinfold.core.user_text import prose_spans

_DATE_REACH = 60  # messages. An older date says too little about a message
_LONGEST_NAME = 64
_UNSAFE = re.compile(r"[^\w .@'/#-]+")


def _safe(name: str) -> str:
    """A speaker's name, a tool's or a key, made unable to end its marker."""
    return " ".join(_UNSAFE.sub(" ", name[:_LONGEST_NAME]).split())


def speaker(context: Context, number: int) -> str:
    """Whose words a message holds. A tool's output is never called a user's, in whichever role it came."""
    message = context.transcript[number]
    if message.role == "tool":
        caller = next((m for m in map(context.transcript.__getitem__, range(number, -1, -1)) if m.role != "tool"), None)
        tool = next((call.name for call in (caller.calls if caller else ()) if call.id == message.call_id), "")
        return f"tool {_safe(tool or message.name)}".strip()
    if message.role == "user" and not is_typed(message):
        return "tool output"
    role = message.role if message.role in ("user", "assistant", "system", "developer") else "other"
    return f'{role} "{_safe(message.name)}"' if _safe(message.name) else role


class Labels:
    def __init__(self, context: Context) -> None:
        self._context = context
        newer = {passage.newest for passage in context.evidence.passages if passage.newest}
        self._newest = {passage for passage in newer if passage.is_current}
        self._dated = sorted(context.evidence.dated, key=context.rank)
        self._speaker = cache(partial(speaker, context))
        self._typed_spans = cache(lambda number: prose_spans(context.transcript[number].text))
        self._date_of = cache(lambda number: date_given(context.transcript[number].text) or "")

    def of(self, passage: Passage, *, after: Passage | None = None) -> str:
        """`after` is the passage above this one. A date is spelt out once, since it costs as much as a sentence."""
        number = passage.ref.number
        ref = f"{passage.ref}@{passage.offset}" if passage.offset else str(passage.ref)
        parts = [ref, self._speaker(number)]
        if self._starts_in_wrapper(passage):
            parts.append("starts inside attached text, which is not their own words")
        if date := self.date(number):
            parts.append("same date" if after and self.date(after.ref.number) == date else date)
        keys = {_safe(new.key) for new in self._newest if new.ref.number == number and new.text in passage.text}
        if keys:
            parts.append(f"the newest mention of {' and '.join(sorted(keys))} so far")
        return marker(", ".join(parts))

    def _starts_in_wrapper(self, passage: Passage) -> bool:
        """Cut from a user's message without the tags around it, a document's text would read as typed."""
        number = passage.ref.number
        text = self._context.transcript[number].text
        if not self._speaker(number).startswith("user") or "</" not in text or (start := text.find(passage.text)) <= 0:
            return False
        return not any(first <= start <= end for first, end in self._typed_spans(number))

    def facts(self, number: int) -> list[str]:
        """What a label says that a ref does not: the speaker's name and the date, where there are any."""
        return [fact for fact in (_safe(self._context.transcript[number].name), self.date(number)) if fact]

    def date(self, number: int) -> str:
        dating = self.dating(number)
        return "" if dating is None else self._date_of(dating)

    def dating(self, number: int) -> int | None:
        """The last message in which a user or an operator gave the date, at or before this one."""
        rank = self._context.rank
        before = bisect_right(self._dated, rank(number), key=rank)
        if before and rank(number) - rank(self._dated[before - 1]) <= _DATE_REACH:
            return self._dated[before - 1]
        return None
