"""The policies that ask the served model when or how to fold: `selfcompact`, `budgeted` and `routed`."""

import asyncio
import re
from collections.abc import Sequence
from functools import reduce
from typing import ClassVar, NamedTuple

from pinfold.compiler.edits import apply
from pinfold.compiler.fold.choice import fold
from pinfold.compiler.plan import NEW_SHARE, next_fold
from pinfold.core.context import Context
from pinfold.core.errors import ApiError
from pinfold.core.json import Json
from pinfold.core.message import clean, marker, name_runs, quote, to_runs
from pinfold.core.threads import compute
from pinfold.core.view import Edit, Fold, Item, Rejected, Replace, View
from pinfold.policies.background import answer_text, summarize
from pinfold.policies.base import PolicyContext, SideCalls
from pinfold.policies.default import DefaultPolicy
from pinfold.wire.chat.reply import Reply

# ----------------------------------------------------------------------------------------------------------------------
# What the policies share that ask the served model when or how to fold.

_WORTH_ASKING = 0.25  # of the budget, in steps that no fold has taken yet
_LEAST_ANSWER_TOKENS = 200
_MOST_ANSWER_TOKENS = 2000
_PAUSE = 2  # replies
_LONGEST_PAUSE = 64
_FOLD_SHARE = 0.4


class Unusable(Exception):
    """The model's answer cannot be acted on. The message is logged, so it quotes nothing."""


class NoRoom(Unusable):
    """The prompt is too full for a question. That is no fault of the model's, so it is not asked less often."""


class AskingPolicy(DefaultPolicy):
    """Asks at most every second reply, and half as often after each failure. The default plan always runs after it."""

    MARK: ClassVar[float]
    """The share of the budget from which it asks."""

    @property
    def actor(self) -> str:
        return f"policy:{self.profile.policy}"

    async def consult(self, turn: PolicyContext, side: SideCalls) -> None:
        """Asks the model and applies its choice. Raises Unusable or ApiError to leave it all to the default plan."""
        raise NotImplementedError

    async def propose(self, turn: PolicyContext) -> None:
        if turn.side and self._is_due(turn):
            pause = int(turn.state.get("asking.pause", _PAUSE))
            try:
                await self.consult(turn, turn.side)
                pause = _PAUSE
            except (ApiError, Rejected, Unusable) as error:
                cause = "a side call failed" if isinstance(error, ApiError) else str(error)
                turn.report_failure(self.actor, f"{cause}, so the default plan takes over")
                pause = pause if isinstance(error, NoRoom) else min(2 * pause, _LONGEST_PAUSE)
            turn.state.update({"asking.pause": str(pause), "asking.next": str(_replies(turn.context) + pause)})
        await super().propose(turn)

    def _is_due(self, turn: PolicyContext) -> bool:
        context = turn.context
        if context.budget <= 0 or fullness(context) < self.MARK or context.role(context.view[-1]) == "assistant":
            return False
        if _replies(context) < int(turn.state.get("asking.next", 0)):
            return False
        foldable = set(next_fold(context))
        fresh = sum(context.tokens(item) for item in context.view if item.number in foldable)
        return fresh >= _WORTH_ASKING * context.budget


def _replies(context: Context) -> int:
    return sum(message.role == "assistant" for message in context.transcript)


def fullness(context: Context) -> float:
    """The share of the budget in use, once the default plan has shrunk a new step that is too large to send."""
    newest = sum(map(context.tokens, context.steps[-1])) if context.size > context.budget else 0
    return (context.size - max(newest - NEW_SHARE * context.budget, 0)) / context.budget


async def look_ahead(side: SideCalls, purpose: str, context: Context, question: str = "") -> Reply:
    """Sends a view, to be continued or with a question after it. Nothing of this joins the conversation."""
    spare = context.budget - context.size - context.count(question)
    if spare < 0:
        raise NoRoom("the prompt has no room for a side call")
    fields: Json = {"tool_choice": "none"} if question else {}
    if spare >= _LEAST_ANSWER_TOKENS:  # otherwise the answer shares the room that is kept for the real reply
        fields["max_tokens"] = min(spare, _MOST_ANSWER_TOKENS)
    return await side.look_ahead(purpose, context, question, **fields)


async def ask(side: SideCalls, purpose: str, context: Context, question: str) -> str:
    return answer_text(await look_ahead(side, purpose, context, question))


async def summary_fold(turn: PolicyContext, side: SideCalls, numbers: Sequence[int], actor: str, reason: str) -> Fold:
    """A fold that is about half checked summaries, and half the usual notes."""
    context, cache, taken = turn.context, turn.prepared, set(numbers)
    await summarize(side, cache, context, numbers, now=True)
    turn.report_rejected_texts()
    prepared = {ready.numbers[0]: ready for ready in cache.find(context, "summarized", numbers) if ready.text}
    if not any(item.number in ready.numbers for ready in prepared.values() for item in context.view):
        raise Unusable("no summary could be used")
    replaced = sum(context.tokens(item) for item in context.view if taken.intersection(item.numbers))
    wanted = 2 * sum(context.count(ready.text) + 30 for ready in prepared.values()) + 100
    tokens = int(min(max(wanted, replaced / 4), 0.8 * replaced, _FOLD_SHARE * context.budget))
    return await compute(True, fold, context, numbers, tokens, actor=actor, reason=reason, prepared=prepared)


# ----------------------------------------------------------------------------------------------------------------------
# SelfCompact (arXiv 2606.23525): the model answers a rubric, with evidence, on whether this is the time to fold.

BACKSTOP = 0.9
RUBRIC = f"""{marker("pause the task, and say whether your earlier steps can be summarized now")}
Write four lines. Each has yes or no, then a short exact quotation from above as evidence: CLOSED: yes "..."
CLOSED: is your last step finished?
FACTS: would three to five facts carry all that you still need?
PROGRESS: have you made progress since the last summary, or the start?
STUCK: did three of your last four searches or attempts find nothing new?"""

_TO_FOLD = {"closed": "yes", "facts": "yes", "progress": "yes", "stuck": "no"}
_ANSWER = re.compile(r"^[\W\d]{0,8}(closed|facts|progress|stuck)\W{1,8}(yes|no)\b(.*)", re.I | re.M)
_QUOTATION = re.compile(r"[\"“«](.{8,})[\"”»]")


class SelfcompactPolicy(AskingPolicy):
    MARK = 0.6

    async def consult(self, turn: PolicyContext, side: SideCalls) -> None:
        context = turn.context
        if fullness(context) >= BACKSTOP:
            reason = "the prompt reached the backstop"
        elif _says_fold(await ask(side, "rubric", context, RUBRIC), context):
            reason = "the model's answers to the rubric call for a fold"
        else:
            return
        turn.apply(await summary_fold(turn, side, next_fold(context), self.actor, reason))


def _says_fold(answer: str, context: Context) -> bool:
    lines = {name.lower(): (verdict.lower(), rest) for name, verdict, rest in _ANSWER.findall(answer)}
    if lines.keys() != _TO_FOLD.keys():
        raise Unusable("the model did not answer the rubric")
    if any(lines[name][0] != verdict for name, verdict in _TO_FOLD.items()):
        return False
    shown = [context.transcript[item.numbers[0]].body if item.text is None else item.text for item in context.view]
    prompt = " ".join(" ".join(shown).split())
    for _, rest in lines.values():
        quotation = _QUOTATION.search(rest)
        words = " ".join(quotation[1].split()).strip(".… ") if quotation else ""
        if not words or words not in prompt:
            raise Unusable("an answer to the rubric has no quotation from the prompt")
    return True


# ----------------------------------------------------------------------------------------------------------------------
# ContextBudget (arXiv 2604.01664): a new result is held back while the model chooses what to merge for it.

_BLOCKS = 6  # about how many the model chooses among
_OPENING = 60  # characters, by which the model can find a block in its prompt
_BLOCKS_CHOICE = re.compile(r"^\W{0,4}merge\W{1,8}(none|all|\d[\d, -]{0,80})\W{0,4}$", re.I | re.M)
_RANGE = re.compile(r"(\d+)(?: ?- ?(\d+))?")


class _StepGroup(NamedTuple):
    numbers: list[int]
    tokens: int


class BudgetedPolicy(AskingPolicy):
    MARK = 0.7

    async def consult(self, turn: PolicyContext, side: SideCalls) -> None:
        context = turn.context
        waiting, blocks = self._hold_back(context), _blocks(context)
        answer = await ask(side, "choose blocks", waiting, _blocks_question(context, waiting, blocks))
        if numbers := [number for index in _chosen(answer, len(blocks)) for number in blocks[index - 1].numbers]:
            turn.apply(await summary_fold(turn, side, numbers, self.actor, "the model chose these blocks to merge"))

    def _hold_back(self, context: Context) -> Context:
        """A copy of the context without the newest result, for the question. The real prompt keeps the result."""
        for item in context.steps[-1]:
            if item.number is not None and item.number not in context.fixed and context.role(item) != "assistant":
                note = marker(f"m{item.number} is held back")
                context = apply(context, Replace(item.number, note, images=False, actor=self.actor, reason=""))
        return context


def _blocks(context: Context) -> list[_StepGroup]:
    """The earlier steps, in a few runs of about equal size. An earlier fold is a block of its own."""
    steps = [step for step in context.steps[:-1] if step[0].numbers and step[0].number not in context.unfoldable]
    size = sum(context.tokens(item) for step in steps for item in step) / (_BLOCKS + 0.5)
    runs: list[list[Item]] = []
    for step in steps:
        if not runs or step[0].covers or runs[-1][0].covers or sum(map(context.tokens, runs[-1])) >= size:
            runs.append([])
        runs[-1] += step
    return [_StepGroup([n for item in run for n in item.numbers], sum(map(context.tokens, run))) for run in runs]


def _blocks_question(context: Context, waiting: Context, blocks: list[_StepGroup]) -> str:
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
    choices = _BLOCKS_CHOICE.findall(answer.lower())
    if not choices:
        raise Unusable("the model did not say what to merge")
    choice = {"none": "", "all": f"1-{blocks}"}.get(choices[-1], choices[-1])
    ranges = [(int(first), int(last or first)) for first, last in _RANGE.findall(choice)]
    if not all(1 <= first <= last <= blocks for first, last in ranges):
        raise Unusable("the model chose a block that does not exist")
    return sorted({index for first, last in ranges for index in range(first, last + 1)})


# ----------------------------------------------------------------------------------------------------------------------
# Parallel context routing (arXiv 2603.27490): three views are each continued by one reply, and the model picks one.

VIEWS = {"A": "the task alone", "B": "the last few steps", "C": "a summary"}
_LAST_STEPS = 3
_LAST_SHARE = 0.35
_VIEW_CHOICE = re.compile(r"^\W{0,4}(?:(?i:choice)\W{1,8})?([ABC])\W{0,4}$", re.M)


class _CandidateView(NamedTuple):
    """One of the views that the model chooses among, and the edits that lead to it."""

    edits: list[Edit]
    context: Context


class RoutedPolicy(AskingPolicy):
    MARK = 0.85

    async def consult(self, turn: PolicyContext, side: SideCalls) -> None:
        context = turn.context
        folds = [
            self._drop(context, [], _reason("A")),
            self._drop(context, _last_steps(context), _reason("B")),
            await summary_fold(turn, side, next_fold(context), self.actor, _reason("C")),
        ]
        routes = {
            name: await compute(True, self._route, context, fold) for name, fold in zip(VIEWS, folds, strict=True)
        }
        replies = await _continue(side, [route.context for route in routes.values()])
        judging = routes["C"].context
        choices = _VIEW_CHOICE.findall(await ask(side, "choose a view", judging, _views_question(judging, replies)))
        if not choices:
            raise Unusable("the model did not choose a view")
        turn.apply_all(routes[choices[-1]].edits)

    def _drop(self, context: Context, kept: Sequence[View], reason: str) -> Fold:
        staying = context.unfoldable.union(item.number for step in kept for item in step)
        numbers = [number for item in context.view for number in item.numbers if number not in staying]
        runs = to_runs(numbers)
        named = name_runs(runs) if len(runs) < 5 else "earlier messages"
        tools = "; searchContext and readChunk reach them" if context.readable else ""
        text = marker(f"{named} are set aside. The originals are intact{tools}")
        return Fold(tuple(numbers), text, actor=self.actor, reason=reason)

    def _route(self, context: Context, fold: Fold) -> _CandidateView:
        """The view after this fold and the default plan, which shrinks a large result as it would be when sent."""
        folded = apply(context, fold)
        edits = self.plan(folded, {})
        return _CandidateView([fold, *edits], reduce(apply, edits, folded))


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


def _views_question(context: Context, replies: list[Reply]) -> str:
    characters = max(context.budget - context.size, 0) // 4
    rows = [marker("pause the task. Your context must shrink, and here is your next reply under each way to do it")]
    for (name, view), reply in zip(VIEWS.items(), replies, strict=True):
        text = clean("\n".join([*(call.readable() for call in reply.calls), answer_text(reply)])).strip()
        rows += [marker(f"{name}, with {view}"), quote(text[:characters])]
    return "\n".join([*rows, marker("which is the most promising? Answer with one line: CHOICE: and its letter")])
