"""What the policies share that ask the served model when or how to fold."""

from collections.abc import Sequence
from typing import ClassVar

from pinfold.compiler.fold.block import fold
from pinfold.compiler.plan import NEW_SHARE, next_fold
from pinfold.core.context import Context
from pinfold.core.edit import Fold, Rejected
from pinfold.core.errors import ApiError
from pinfold.core.json import Json
from pinfold.core.threads import compute
from pinfold.policies.background.summaries import summarize
from pinfold.policies.background.writing import answer_text
from pinfold.policies.context import PolicyContext, SideCalls
from pinfold.policies.default import DefaultPolicy
from pinfold.wire.chat.reply import Reply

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

    async def consult(self, work: PolicyContext, side: SideCalls) -> None:
        """Asks the model and applies its choice. Raises Unusable or ApiError to leave it all to the default plan."""
        raise NotImplementedError

    async def propose(self, work: PolicyContext) -> None:
        if work.side and self._is_due(work):
            pause = int(work.state.get("asking.pause", _PAUSE))
            try:
                await self.consult(work, work.side)
                pause = _PAUSE
            except (ApiError, Rejected, Unusable) as error:
                cause = "a side call failed" if isinstance(error, ApiError) else str(error)
                work.report_failure(self.actor, f"{cause}, so the default plan takes over")
                pause = pause if isinstance(error, NoRoom) else min(2 * pause, _LONGEST_PAUSE)
            work.state.update({"asking.pause": str(pause), "asking.next": str(_replies(work.context) + pause)})
        await super().propose(work)

    def _is_due(self, work: PolicyContext) -> bool:
        context = work.context
        if context.budget <= 0 or fullness(context) < self.MARK or context.role(context.view[-1]) == "assistant":
            return False
        if _replies(context) < int(work.state.get("asking.next", 0)):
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


async def summary_fold(work: PolicyContext, side: SideCalls, numbers: Sequence[int], actor: str, reason: str) -> Fold:
    """A fold that is about half checked summaries, and half the usual notes."""
    context, cache, taken = work.context, work.prepared, set(numbers)
    await summarize(side, cache, context, numbers, now=True)
    work.report_rejected_texts()
    digests = {digest.numbers[0]: digest for digest in cache.find(context, "summarized", numbers) if digest.text}
    if not any(item.number in digest.numbers for digest in digests.values() for item in context.view):
        raise Unusable("no summary could be used")
    replaced = sum(context.tokens(item) for item in context.view if taken.intersection(item.numbers))
    wanted = 2 * sum(context.count(digest.text) + 30 for digest in digests.values()) + 100
    tokens = int(min(max(wanted, replaced / 4), 0.8 * replaced, _FOLD_SHARE * context.budget))
    return await compute(True, fold, context, numbers, tokens, actor=actor, reason=reason, digests=digests)
