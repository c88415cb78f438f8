"""Reads from the newest steps whether this is a good time to fold (a model-free form of SelfCompact's rubric)."""

import re

from pinfold.compiler.analysis.facts import KEY, NAME, TRAITS, facts
from pinfold.compiler.analysis.layout import AGENT
from pinfold.compiler.ranking.features import scale
from pinfold.compiler.ranking.strategy import FoldSignals
from pinfold.compiler.shrink.priority import FAILURE
from pinfold.core.context import Context

_FINISHED = re.compile(r"\b\d+ passed\b|\b0 fail|\ball tests pass|(?-i:^OK$)|\b\d+ files? changed\b", re.I | re.M)
_MESSAGES = 400
_STUDIED = 60  # messages
_BULKY = 0.1  # of the budget
_LOOKED_AT = 600  # characters at a result's end


def read_signals(context: Context) -> FoldSignals:
    numbers = [item.number for item in context.view if item.number is not None]
    sizes = [message.tokens for message in context.transcript[-_MESSAGES:]]
    bulky = 1 - sum(min(size, _BULKY * context.budget) for size in sizes) / max(sum(sizes), 1)
    asked = bool(numbers) and numbers[-1] == context.request
    ending = context.transcript[numbers[-1]].text[-_LOOKED_AT:] if numbers else ""
    finished = bool(_FINISHED.search(ending)) and not FAILURE.search(ending.replace("0 failed", ""))
    replies = [number for number in numbers[-12:] if context.transcript[number].role == "assistant"][-3:]
    editing = any(action.writes for number in replies[-1:] for action in facts(context, number).actions)
    repeating = len({context.transcript[number].key for number in replies}) < len(replies)
    busy = not asked and (repeating or (editing and not finished))
    return FoldSignals(
        context.size / context.budget, bulky, _reuse(context, numbers), scale(context), asked or finished, busy
    )


def _reuse(context: Context, numbers: list[int]) -> float:
    first: dict[int, int] = {}
    reused = []
    for number in range(max(numbers[-1] - _STUDIED, 0), numbers[-1] + 1) if numbers else ():
        rows = facts(context, number).mentions
        rows = rows[rows[:, NAME] < 0]
        if context.transcript[number].role == "assistant":
            own = rows[rows[:, TRAITS] & AGENT.value != 0, KEY].tolist()
            reused.append(any(first.get(key, number) < number - 8 for key in own))
        first |= dict.fromkeys(rows[:, KEY].tolist(), number)
    return sum(reused) / max(len(reused), 1)
