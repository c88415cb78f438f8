"""The marker above a recalled passage: where it stood, who said it, and when."""

import re

from pinfold.compiler.analysis.facts import is_typed
from pinfold.compiler.retrieval.dates import date_given, may_give_date
from pinfold.core.context import Context
from pinfold.core.evidence import Passage
from pinfold.core.markers import marker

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
        self._newest = {passage.newest for passage in context.evidence.passages if passage.newest}
        self._given: dict[int, str] = {}
        """By message, the date that it gives as its own, or nothing."""
        self._dating: dict[int, int | None] = {}

    def of(self, passage: Passage, *, after: Passage | None = None) -> str:
        """`after` is the passage above this one. A date is spelt out once, since it costs as much as a sentence."""
        number = passage.ref.number
        ref = f"{passage.ref}@{passage.offset}" if passage.offset else str(passage.ref)
        parts = [ref, speaker(self._context, number)]
        if date := self.date(number):
            parts.append("same date" if after and self.date(after.ref.number) == date else date)
        keys = {_safe(new.key) for new in self._newest if new.ref.number == number and new.text in passage.text}
        if keys:
            parts.append(f"the newest mention of {' and '.join(sorted(keys))} so far")
        return marker(", ".join(parts))

    def facts(self, number: int) -> list[str]:
        """What a label says that a ref does not: the speaker's name and the date, where there are any."""
        return [fact for fact in (_safe(self._context.transcript[number].name), self.date(number)) if fact]

    def date(self, number: int) -> str:
        dating = self.dating(number)
        return "" if dating is None else self._given[dating]

    def dating(self, number: int) -> int | None:
        """The last message in which a user or an operator gave the date, at or before this one."""
        if number not in self._dating:
            context = self._context
            rank, order = context.rank(number), context.order or range(len(context.transcript))
            earlier = reversed(order[max(rank - _DATE_REACH, 0) : rank + 1])
            self._dating[number] = next(filter(self._gives_date, earlier), None)
        return self._dating[number]

    def _gives_date(self, number: int) -> bool:
        if number not in self._given:
            message = self._context.transcript[number]
            date = date_given(message.text) if message.role not in ("assistant", "tool") else None
            self._given[number] = date if date and may_give_date(message) else ""
        return bool(self._given[number])
