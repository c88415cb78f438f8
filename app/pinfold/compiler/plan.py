"""The default policy's plan: which edits a view needs now."""

from pinfold.compiler.digest import NO_DIGESTS, Digests
from pinfold.compiler.edits import apply
from pinfold.compiler.fold import fold, usable
from pinfold.compiler.moment import moment
from pinfold.compiler.offload import offload, tidy
from pinfold.compiler.recall import recall
from pinfold.compiler.strategy import DEFAULT, Move, Strategy
from pinfold.core.context import Context
from pinfold.core.edit import Edit, Fold, Replace, Withdraw
from pinfold.core.markers import quote
from pinfold.core.profile import Profile
from pinfold.wire.message import call_tokens

WATCH_MARK = 0.8
"""Below this share of the budget, no strategy is asked whether to fold."""
LEAST_GAIN = 0.1
"""A fold of a view that fits must free this share of the budget, or it would soon be needed again."""
NEW_SHARE = 0.4
TASK_SHARE = 0.3
FULLEST = 0.85


class _Draft:
    """Edits so far, and the context that they lead to."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.edits: list[Edit] = []

    def add(self, *edits: Edit) -> None:
        for edit in edits:
            self.context = apply(self.context, edit)
            self.edits.append(edit)


def plan(context: Context, profile: Profile, digests: Digests = NO_DIGESTS, strategy: Strategy = DEFAULT) -> list[Edit]:
    """Edits to apply in order. Called before every round, so it is quick when there is nothing to do."""
    draft = _Draft(context)
    if context.budget > 0 and context.size > WATCH_MARK * context.budget:
        if context.size > context.budget:
            draft.add(*_arrivals(context, strategy.actor))
        if move := strategy.move(moment(draft.context)):
            over = draft.context.size > context.budget
            reason = "the prompt was over its budget" if over else "the prompt was nearly full at a natural break"
            edits = compact(
                context, profile, digests, actor=strategy.actor, reason=reason, strategy=strategy, move=move
            )
            trial = _Draft(context)
            trial.add(*edits)
            if over or trial.context.size <= draft.context.size - LEAST_GAIN * context.budget:
                draft = trial
    if profile.recall:
        draft.add(*recall(draft.context, strategy.actor))
    return draft.edits


def _arrivals(context: Context, actor: str) -> list[Replace]:
    """Shrinks a large new result. Nothing that was sent before changes, so the cache holds."""
    step = [
        n for step in context.steps[-1:] for item in step if (n := item.number) is not None and n >= context.arrived
    ]
    step = [number for number in step if number not in (context.task, context.request)]
    return offload(context, step, int(NEW_SHARE * context.budget), actor, "a new result was too large to send whole")


def compact(
    context: Context,
    profile: Profile,
    digests: Digests = NO_DIGESTS,
    *,
    actor: str = DEFAULT.actor,
    reason: str = "compaction was asked for",
    strategy: Strategy = DEFAULT,
    move: Move | None = None,
) -> list[Edit]:
    """Folds the older steps and shrinks what is too large among the rest, however full the view is."""
    move = move or strategy.MOVE
    draft = _Draft(context)
    for anchor, share in ((context.task, TASK_SHARE), (context.request, NEW_SHARE)):
        if anchor is not None and (anchor == context.request) == (share == NEW_SHARE):
            newest = context.view[-1].number == anchor
            tokens = int(context.budget * (0.7 if newest else TASK_SHARE))
            draft.add(*offload(draft.context, [anchor], tokens, actor, "a user message was too large to send whole"))
    numbers = next_fold(draft.context, move)
    taken = set(numbers)
    recent = [n for item in context.view if (n := item.number) is not None and n not in taken | context.unfoldable]
    if numbers:
        draft.add(
            *(
                Withdraw(item, actor=actor, reason=reason)
                for item in context.view
                if not item.numbers and item.change == "recalled"
            )
        )
        draft.add(*tidy(draft.context, recent, actor))
    left = context.budget * FULLEST - _standing(draft.context)
    draft.add(*offload(draft.context, recent, int(min(NEW_SHARE * context.budget, left * 0.7)), actor, reason))
    if numbers:
        bare = apply(draft.context, Fold(tuple(numbers), "", actor=actor, reason=reason))
        room = context.budget - _standing(draft.context)
        kept = sum(context.tokens(item) for item in bare.view if item.number in recent)
        wanted = room * move.notes + max(room * move.recent - kept, -room * move.notes * 0.25)
        tokens = int(min(wanted, context.budget * FULLEST - bare.size))
        block = fold(draft.context, numbers, tokens, actor=actor, reason=reason, digests=digests, strategy=strategy)
        draft.add(*_compressed(draft.context, numbers, tokens, digests, block), block)
    return draft.edits


def _compressed(context: Context, numbers: list[int], tokens: int, digests: Digests, block: Fold) -> list[Replace]:
    """An edit for each compressed text that enters a fold, so that the log names the compressor."""
    shown = {item.number for item in context.view}
    return [
        Replace(digest.numbers[0], quote(digest.text), "compressed", actor=digest.actor, reason=block.reason)
        for digest in usable(context, numbers, tokens, digests)
        if digest.change == "compressed" and digest.numbers[0] in shown and quote(digest.text) in block.text
    ]


def _standing(context: Context) -> int:
    """The size of what no fold can take."""
    whole = sum(context.tokens(item) for item in context.view if item.number in context.unfoldable)
    return whole + context.carried_tokens(context.pins)


def next_fold(context: Context, move: Move = DEFAULT.MOVE) -> list[int]:
    """The messages that a fold would take now, in order. With `move.rebuild`, those of earlier folds are among them."""
    steps = context.steps
    room = (context.budget - _standing(context)) * move.recent
    end = len(steps)
    newest = True
    while end and not steps[end - 1][0].covers:
        step = steps[end - 1]
        if step[0].number is not None and step[0].number not in context.unfoldable:
            size = sum(map(context.tokens, step))
            calls = call_tokens(context.transcript[step[0].number].calls, context.count) if size > room else 0
            held = any(item.number in context.held for item in step)
            if size > room and not held and not (newest and calls < NEW_SHARE * context.budget):
                break
            room -= size
            newest = newest and context.role(step[0]) != "assistant"
        end -= 1
    items = [item for step in steps[:end] for item in step if move.rebuild or not item.covers]
    return [number for item in items for number in item.numbers if number not in context.unfoldable]
