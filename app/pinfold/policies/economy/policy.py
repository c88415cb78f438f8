"""The default policy, after the edits that lower the bill: first to new results, which miss no cache, then a fold."""

from collections.abc import Sequence
from functools import partial, reduce

from pinfold.compiler.analysis.facts import facts
from pinfold.compiler.edits import apply
from pinfold.compiler.offload import offload
from pinfold.compiler.plan import WATCH_MARK, compact
from pinfold.compiler.prepared_text import PreparedTexts
from pinfold.compiler.ranking.strategy import FoldShape
from pinfold.compiler.shrink.kinds import kind_of
from pinfold.core.context import Context
from pinfold.core.edit import Edit, Fold, Replace
from pinfold.core.threads import compute
from pinfold.policies.base import Offer
from pinfold.policies.context import PolicyContext
from pinfold.policies.default import DefaultPolicy
from pinfold.policies.economy.ledger import Ledger, lacks_text
from pinfold.policies.economy.repeats import cut_repeats, is_repeat, with_repeats_restored

ACTOR = "policy:economy"

# Sizes, as shares of the profile's `keep_tokens`. They were tuned on recorded runs of coding agents.
SHORT = 0.5
"""A view below this is left alone."""
LEAST_KEPT = 0.55
"""A fold keeps less than it would like where the branch cannot bear the miss of more, but never less than this."""
LEAST_FREED = 1.25
"""More frequent folds save little more, and each hides something."""
MOST_WHILE_WRITING = 4.5
"""An agent that is changing files copies from the code that it read, so a fold waits for a view of this size."""
RECENT_SHARE = 0.4
"""Of what a fold keeps. The rest goes to its notes."""
SKIMMED_RESULT, STUDIED_RESULT = 0.1, 0.2
"""A new result above this is shrunk. Code and prose get more room, because an agent often needs every line of them."""

_STUDIED_KINDS = ("source", "diff", "prose")
_RESULT_BASE, _RESULT_SLOPE = 0.75, 0.2  # a shrunk result has this much of its threshold, and of what lay above it
_MOST_OF_ROOM = 0.5  # in a window so small that a fold would keep more, the default's folds are as cheap
_LEAST_TURNS = 5
_WRITING_REPLIES = 8  # an agent that wrote in one of so many replies is still at it


class EconomyPolicy(DefaultPolicy):
    def offer(self, work: PolicyContext) -> Offer:
        # Adding the tools misses the whole cache, and they are not needed while only repeats have been cut.
        return Offer() if _has_only_repeats_cut(work.context) else super().offer(work)

    async def propose(self, work: PolicyContext) -> None:
        ledger = Ledger(work)
        if work.context.size > SHORT * self.profile.keep_tokens:
            can_read = bool(work.client_tools) and work.may_call_tools
            context = work.context.budgeted(work.context.budget, can_read)
            work.apply_all(await compute(True, self._paying_edits, context, ledger))
        # Otherwise recall would fetch what the prompt still shows.
        if not _has_only_repeats_cut(work.context) or work.context.size > WATCH_MARK * work.context.budget:
            await super().propose(work)
        ledger.close()

    def plan(self, context: Context, digests: PreparedTexts) -> list[Edit]:
        default_plan = partial(super().plan, digests=digests)
        edits = default_plan(context)
        if any(isinstance(edit, Fold | Replace) for edit in edits) and any(map(is_repeat, context.view)):
            return with_repeats_restored(context, ACTOR, default_plan)
        return edits

    def _paying_edits(self, context: Context, ledger: Ledger) -> list[Edit]:
        # A branch is expected to go on for as long again as it has since its last fold.
        turns = max(sum(context.role(item) == "assistant" for item in context.view), _LEAST_TURNS)
        results = _new_results(context)
        edits = cut_repeats(context, results, ACTOR)
        draft = _applied(context, edits)
        if (shrinks := self._shrinks(draft, results)) and ledger.pays(draft, _applied(draft, shrinks), turns):
            edits = list({edit.number: edit for edit in (*edits, *shrinks)}.values())
            draft = _applied(context, edits)
        may_wait = ledger.is_warm and draft.size < MOST_WHILE_WRITING * self.profile.keep_tokens
        fold = [] if may_wait and _is_writing(draft) else self._fold(draft, ledger.most_kept(draft, turns))
        return [*edits, *fold] if fold and ledger.pays(draft, _applied(draft, fold), turns) else [*edits]

    def _shrinks(self, context: Context, results: Sequence[int]) -> list[Replace]:
        """Only where the model can read the rest. A result that the agent has fetched again stays whole."""
        edits, keep = [], self.profile.keep_tokens
        sizes = {item.number: context.tokens(item) for item in context.view}
        for number in results if context.readable else ():
            if sizes[number] <= SKIMMED_RESULT * keep or _came_before(context, number):
                continue
            is_studied = kind_of(context.transcript[number].text) in _STUDIED_KINDS
            most = keep * (STUDIED_RESULT if is_studied else SKIMMED_RESULT)
            if sizes[number] > most:
                tokens = int(_RESULT_BASE * most + _RESULT_SLOPE * (sizes[number] - most))
                edits += offload(context, [number], tokens, ACTOR, "a large new result would be paid for on every turn")
        return edits

    def _fold(self, context: Context, most_kept: int) -> list[Edit]:
        """A fold that leaves a view of at most `most_kept`, or none if that would be too small or free too little."""
        keep = self.profile.keep_tokens
        largest = min(most_kept, context.size - LEAST_FREED * keep)
        if largest < LEAST_KEPT * keep:
            return []
        standing = sum(context.tokens(item) for item in context.view if item.number in context.unfoldable)
        standing += context.carried_tokens(context.pins)
        # The newest step stays whole, even where it is larger than the recent steps' share.
        excess = max(sum(map(context.tokens, context.steps[-1])) - RECENT_SHARE * keep, 0)
        kept, room = min(keep, largest - standing - excess), context.budget - standing
        if not LEAST_KEPT * keep <= kept <= _MOST_OF_ROOM * room:
            return []
        shape = FoldShape(recent=RECENT_SHARE * kept / room, notes=(1 - RECENT_SHARE) * kept / room)
        reason = "a fold saves more than its cache miss costs"
        fold = partial(compact, profile=self.profile, actor=ACTOR, reason=reason, move=shape)
        return with_repeats_restored(context, ACTOR, fold)


def _applied(context: Context, edits: Sequence[Edit]) -> Context:
    return reduce(apply, edits, context)


def _has_only_repeats_cut(context: Context) -> bool:
    return any(map(is_repeat, context.view)) and not lacks_text(context)


def _new_results(context: Context) -> list[int]:
    """The client's tool results that have not been sent yet, and may be edited."""
    last = context.steps[-1]
    whole = [item.numbers[0] for item in last if item.change == "kept" and context.role(item) == "tool"]
    spared = context.fixed | context.held | context.hidden
    return [number for number in whole if number >= context.arrived and number not in spared]


def _came_before(context: Context, number: int) -> bool:
    text = context.transcript[number].text
    return any(message.text == text for message in context.transcript[: context.arrived])


def _is_writing(context: Context) -> bool:
    """Whether the agent is in the middle of changing files. A user's new request ends that."""
    replies = [item.numbers[0] for item in context.view if context.role(item) == "assistant"]
    actions = (action for number in replies[-_WRITING_REPLIES:] for action in facts(context, number).actions)
    return context.view[-1].number != context.request and any(action.writes for action in actions)
