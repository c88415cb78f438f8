"""ContextBudget (arXiv 2604.01664): a new result is held back while the model chooses what to merge for it."""

import re
from typing import NamedTuple

from pinfold.compiler.edits import apply
from pinfold.core.context import Context
from pinfold.core.edit import Replace
from pinfold.core.markers import marker
from pinfold.core.view import Item
from pinfold.policies.context import PolicyContext, SideCalls
from pinfold.policies.model_advised.asking import AskingPolicy, Unusable, ask, summary_fold

_BLOCKS = 6  # about how many the model chooses among
_OPENING = 60  # characters, by which the model can find a block in its prompt
_CHOICE = re.compile(r"^\W{0,4}merge\W{1,8}(none|all|\d[\d, -]{0,80})\W{0,4}$", re.I | re.M)
_RANGE = re.compile(r"(\d+)(?: ?- ?(\d+))?")


class _Block(NamedTuple):
    numbers: list[int]
    tokens: int


class BudgetedPolicy(AskingPolicy):
    MARK = 0.7

    async def consult(self, work: PolicyContext, side: SideCalls) -> None:
        context = work.context
        waiting, blocks = self._hold_back(context), _blocks(context)
        answer = await ask(side, "choose blocks", waiting, _question(context, waiting, blocks))
        if numbers := [number for index in _chosen(answer, len(blocks)) for number in blocks[index - 1].numbers]:
            work.apply(await summary_fold(work, side, numbers, self.actor, "the model chose these blocks to merge"))

    def _hold_back(self, context: Context) -> Context:
        """A copy of the context without the newest result, for the question. The real prompt keeps the result."""
        for item in context.steps[-1]:
            if item.number is not None and item.number not in context.fixed and context.role(item) != "assistant":
                note = marker(f"m{item.number} is held back")
                context = apply(context, Replace(item.number, note, images=False, actor=self.actor, reason=""))
        return context


def _blocks(context: Context) -> list[_Block]:
    """The earlier steps, in a few runs of about equal size. An earlier fold is a block of its own."""
    steps = [step for step in context.steps[:-1] if step[0].numbers and step[0].number not in context.unfoldable]
    size = sum(context.tokens(item) for step in steps for item in step) / (_BLOCKS + 0.5)
    runs: list[list[Item]] = []
    for step in steps:
        if not runs or step[0].covers or runs[-1][0].covers or sum(map(context.tokens, runs[-1])) >= size:
            runs.append([])
        runs[-1] += step
    return [_Block([n for item in run for n in item.numbers], sum(map(context.tokens, run))) for run in runs]


def _question(context: Context, waiting: Context, blocks: list[_Block]) -> str:
    rows = [
        marker("pause the task, and make room for the result that is held back"),
        f"Your context has {waiting.size} tokens of {context.budget}. The result has {context.size - waiting.size}, "
        f"which would leave {context.budget - context.size}. These earlier blocks can be merged into one summary:",
    ]
    shown = {item.number for item in context.view}
    for index, (numbers, tokens) in enumerate(blocks, 1):
        opening = " ".join(context.body(numbers[0])[:_OPENING].split())
        rows.append(f"{index}. {tokens} tokens, " + (f"from: {opening}" if numbers[0] in shown else "folded already"))
    return "\n".join([*rows, "Answer with one line: MERGE: none, or MERGE: all, or block numbers as in MERGE: 1, 2"])


def _chosen(answer: str, blocks: int) -> list[int]:
    choices = _CHOICE.findall(answer.lower())
    if not choices:
        raise Unusable("the model did not say what to merge")
    choice = {"none": "", "all": f"1-{blocks}"}.get(choices[-1], choices[-1])
    ranges = [(int(first), int(last or first)) for first, last in _RANGE.findall(choice)]
    if not all(1 <= first <= last <= blocks for first, last in ranges):
        raise Unusable("the model chose a block that does not exist")
    return sorted({index for first, last in ranges for index in range(first, last + 1)})
