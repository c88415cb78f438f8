"""The marker above a recalled passage: where it stood, who said it, and when."""

import re

from pinfold.compiler.analysis.facts import is_typed
from pinfold.compiler.retrieval.dates import date_given
from pinfold.core.context import Context
from pinfold.core.evidence import Passage
from pinfold.core.markers import marker

_DATE_REACH = 60  # messages. An older date says too little about a message
_LONGEST_NAME = 64
_UNSAFE = re.compile(r"[^\w .@'-]+")


def _safe(name: str) -> str:
    """A client's name for a speaker or a tool, made unable to end its marker."""
    return _UNSAFE.sub(" ", name[:_LONGEST_NAME]).strip()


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
        self._dates: dict[int, str | None] = {}

    def of(self, passage: Passage, *, is_newest: bool = False) -> str:
        number = passage.ref.number
        parts = [
            f"{passage.ref}@{passage.offset}" if passage.offset else str(passage.ref),
            speaker(self._context, number),
        ]
        if date := self._date(number):
            parts.append(date)
        if is_newest:
            parts.append("the newest mention so far")
        return marker(", ".join(parts))

    def _date(self, number: int) -> str | None:
        """The last date that a user or an operator gave, at or before a message."""
        context = self._context
        rank, order = context.rank(number), context.order or range(len(context.transcript))
        for earlier in reversed(order[max(rank - _DATE_REACH, 0) : rank + 1]):
            if earlier not in self._dates:
                message = context.transcript[earlier]
                date = date_given(message.text) if message.role in ("user", "system", "developer") else None
                self._dates[earlier] = date if date and (message.role != "user" or is_typed(message)) else None
            if self._dates[earlier]:
                return self._dates[earlier]
        return None
