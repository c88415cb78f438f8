"""Parallel context routing (arXiv 2603.27490): three views are each continued by one reply, and the model picks one."""

import asyncio
import re
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from pinfold.compiler.edits import apply
from pinfold.compiler.plan import next_fold
from pinfold.core.context import Context
from pinfold.core.edit import Edit, Fold
from pinfold.core.markers import marker, quote
from pinfold.core.message import clean
from pinfold.core.refs import name_runs, to_runs
from pinfold.core.threads import compute
from pinfold.core.view import View
from pinfold.policies.background.writing import answer_text
from pinfold.policies.context import PolicyContext, SideCalls
from pinfold.policies.model_advised.asking import AskingPolicy, Unusable, ask, look_ahead, summary_fold
from pinfold.wire.chat.reply import Reply

VIEWS = {"A": "the task alone", "B": "the last few steps", "C": "a summary"}
_LAST_STEPS = 3
_LAST_SHARE = 0.35
_CHOICE = re.compile(r"^\W{0,4}(?:(?i:choice)\W{1,8})?([ABC])\W{0,4}$", re.M)


class _Route(NamedTuple):
    edits: list[Edit]
    context: Context


class RoutedPolicy(AskingPolicy):
    MARK = 0.85

    async def consult(self, work: PolicyContext, side: SideCalls) -> None:
        context = work.context
        folds = [
            self._drop(context, [], _reason("A")),
            self._drop(context, _last_steps(context), _reason("B")),
            await summary_fold(work, side, next_fold(context), self.actor, _reason("C")),
        ]
        routes = {
            name: await compute(True, self._route, context, fold) for name, fold in zip(VIEWS, folds, strict=True)
        }
        replies = await _continue(side, [route.context for route in routes.values()])
        judging = routes["C"].context
        choices = _CHOICE.findall(await ask(side, "choose a view", judging, _question(judging, replies)))
        if not choices:
            raise Unusable("the model did not choose a view")
        work.apply_all(routes[choices[-1]].edits)

    def _drop(self, context: Context, kept: Sequence[View], reason: str) -> Fold:
        staying = context.unfoldable.union(item.number for step in kept for item in step)
        numbers = [number for item in context.view for number in item.numbers if number not in staying]
        runs = to_runs(numbers)
        named = name_runs(runs) if len(runs) < 5 else "earlier messages"
        tools = "; searchContext and readChunk reach them" if context.readable else ""
        text = marker(f"{named} are set aside. The originals are intact{tools}")
        return Fold(tuple(numbers), text, actor=self.actor, reason=reason)

    def _route(self, context: Context, fold: Fold) -> _Route:
        """The view after this fold and the default plan, which shrinks a large result as it would be when sent."""
        folded = apply(context, fold)
        edits = self.plan(folded, {})
        return _Route([fold, *edits], reduce(apply, edits, folded))


def _reason(view: str) -> str:
    return f"the model chose the view with {VIEWS[view]}"


def _last_steps(context: Context) -> list[View]:
    steps = [step for step in context.steps if step[0].number is not None][-_LAST_STEPS:]
    while steps[1:] and sum(context.tokens(item) for step in steps for item in step) > _LAST_SHARE * context.budget:
        del steps[0]
    return steps


async def _continue(side: SideCalls, views: list[Context]) -> list[Reply]:
    """Gets one reply for each view, and runs none of its calls. A failure is raised only once all have ended."""
    calls = [look_ahead(side, "continue a view", view) for view in views]
    replies = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        replies.append(result)
    return replies


def _question(context: Context, replies: list[Reply]) -> str:
    characters = max(context.budget - context.size, 0) // 4
    rows = [marker("pause the task. Your context must shrink, and here is your next reply under each way to do it")]
    for (name, view), reply in zip(VIEWS.items(), replies, strict=True):
        text = clean("\n".join([*(call.readable() for call in reply.calls), answer_text(reply)])).strip()
        rows += [marker(f"{name}, with {view}"), quote(text[:characters])]
    return "\n".join([*rows, marker("which is the most promising? Answer with one line: CHOICE: and its letter")])
