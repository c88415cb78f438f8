"""The default policy's plan: which edits a view needs now."""

from dataclasses import replace

from pinfold.compiler.edits import apply
from pinfold.compiler.fold.choice import fold
from pinfold.compiler.offload import offload, tidy
from pinfold.compiler.prepared_text import NOTHING_PREPARED, PreparedTexts
from pinfold.compiler.ranking.strategy import DEFAULT, USUAL, FoldShape, Strategy, read_signals
from pinfold.compiler.ranking.weights import foresee
from pinfold.compiler.retrieval.evidence import UNSEEN_SHARE, is_unseen
from pinfold.compiler.retrieval.recall import recall, spent_blocks
from pinfold.core.context import Context
from pinfold.core.message import MESSAGE_TOKENS, quote
from pinfold.core.profile import Profile
from pinfold.core.view import Edit, Fold, Replace, Withdraw
from pinfold.wire.chat.message import call_tokens

# Shares of the budget.
WATCH_MARK = 0.8
"""Below this, no strategy is asked whether to fold."""
LEAST_GAIN = 0.1
"""What a fold must free unless it is forced, or it would soon be needed again."""
NEW_SHARE = 0.35
"""What the newest step is shrunk to when it does not fit."""
TYPED_SHARE = 0.5
"""The task and the newest request stay whole up to this."""
FULLEST = 0.88
"""No compaction leaves more than this of the room that it has."""


class _Draft:
    """Edits so far, and the context that they lead to."""

    def __init__(self, context: Context, *edits: Edit) -> None:
        self.context = context
        self.edits: list[Edit] = []
        self.add(*edits)

    def add(self, *edits: Edit) -> None:
        for edit in edits:
            self.context = apply(self.context, edit)
            self.edits.append(edit)

    @property
    def room(self) -> int:
        return self.context.budget - self.context.size - MESSAGE_TOKENS


def plan(
    context: Context, profile: Profile, prepared: PreparedTexts = NOTHING_PREPARED, strategy: Strategy = DEFAULT
) -> list[Edit]:
    """Edits to apply in order. Called before every round, so it is quick when there is nothing to do."""
    if context.budget <= 0 or not context.view:
        return []
    spent = _Draft(context, *spent_blocks(context, strategy.actor))
    context = _holding_open_reply(spent.context)
    draft = _Draft(context, *_arrivals(context, strategy.actor))

    def compacted(move: FoldShape, reason: str) -> _Draft:
        edits = compact(context, profile, prepared, actor=strategy.actor, reason=reason, strategy=strategy, move=move)
        trial = _Draft(context, *edits)
        gain = LEAST_GAIN * context.budget if draft.context.size <= context.budget else 1
        return trial if trial.context.size <= draft.context.size - gain else draft

    if draft.context.size > context.budget:
        draft = compacted(strategy.move(read_signals(draft.context)) or USUAL, "the prompt was over its budget")
    elif draft.context.size > WATCH_MARK * context.budget and (move := strategy.move(read_signals(draft.context))):
        draft = compacted(move, "the prompt was nearly full, at a good moment to fold")
    if profile.recall:
        blocks = recall(draft.context, context.budget, strategy.actor)
        if blocks and context.count(blocks[0].text) > draft.room:
            if not any(isinstance(edit, Fold) for edit in draft.edits):
                draft = compacted(USUAL, "a recall needed the room")
            blocks = recall(draft.context, draft.room, strategy.actor)
        draft.add(*blocks)
    if profile.recall and strategy.foresight:
        draft.add(*foresee(draft.context, strategy.foresight, strategy.actor))
    return spent.edits + draft.edits


def _holding_open_reply(context: Context) -> Context:
    """A closing assistant message is a reply that the model is to continue, so it stays whole if it can."""
    last = context.view[-1]
    if context.role(last) != "assistant" or context.tokens(last) > FULLEST * (context.budget - _standing(context)):
        return context
    return replace(context, held=context.held.union(last.numbers))


def _arrivals(context: Context, actor: str) -> list[Replace]:
    """Shrinks new results that do not fit. Nothing that was sent before changes, so the cache holds."""
    if context.size <= context.budget:
        return []
    step = [number for item in context.steps[-1] for number in item.numbers[:1] if number >= context.arrived]
    results = [number for number in step if number not in context.standing_requests]
    return offload(context, results, int(NEW_SHARE * context.budget), actor, "a new result was too large to send whole")


def compact(
    context: Context,
    profile: Profile,
    prepared: PreparedTexts = NOTHING_PREPARED,
    *,
    actor: str = DEFAULT.actor,
    reason: str = "compaction was asked for",
    strategy: Strategy = DEFAULT,
    move: FoldShape = USUAL,
) -> list[Edit]:
    """Folds the older steps and shrinks what is too large among the rest, however full the view is."""
    if profile.recall and is_unseen(context):
        move = move._replace(notes=FULLEST - UNSEEN_SHARE - move.recent / 2)
    draft = _Draft(context, *_pasted(context, actor))
    room = context.budget - _standing(draft.context)
    numbers = next_fold(draft.context, move)
    shown = (item.number for item in context.outside(numbers) if item.number is not None)
    recent = [number for number in shown if number not in context.unfoldable]
    if numbers:
        recalled = [item for item in context.view if item.change == "recalled" and not item.covers]
        draft.add(*(Withdraw(block, actor=actor, reason=reason) for block in recalled))
        draft.add(*tidy(draft.context, recent, actor))
    draft.add(*offload(draft.context, recent, int(min(NEW_SHARE * context.budget, 0.6 * room)), actor, reason))
    if numbers:
        tokens = _notes_tokens(draft.context, numbers, room, move)
        fresh = _loggable(draft.context, prepared)
        block = fold(draft.context, numbers, tokens, actor=actor, reason=reason, prepared=fresh, strategy=strategy)
        return [*draft.edits, *_compressions(draft.context, fresh, block), block]
    return draft.edits


def _pasted(context: Context, actor: str) -> list[Replace]:
    """Shrinks the task and the newest request if they are huge. A request that has just come gets all the room."""
    typed = [item for item in context.view if item.number in context.standing_requests]
    just_asked = bool(typed) and typed[-1] is context.view[-1]
    whole, shrunk = (FULLEST, 0.65) if just_asked else (TYPED_SHARE, NEW_SHARE)
    budget = context.budget - context.carried_tokens(context.pins)
    if sum(map(context.tokens, typed)) <= whole * budget:
        return []
    numbers = [item.numbers[0] for item in typed]
    return offload(context, numbers, int(shrunk * budget), actor, "a user's message was too large to send whole")


def _standing(context: Context) -> int:
    """The size of what no fold can take."""
    whole = sum(context.tokens(item) for item in context.view if item.number in context.unfoldable)
    return whole + context.carried_tokens(context.pins)


def next_fold(context: Context, move: FoldShape = USUAL) -> list[int]:
    """The messages that a fold would take now, in order. Those of earlier folds are among them."""
    steps, end = context.steps, len(context.steps)
    room = (context.budget - _standing(context)) * move.recent
    newest = True
    while end and not steps[end - 1][0].covers:
        step, first = steps[end - 1], steps[end - 1][0].number
        if first is not None and first not in context.unfoldable:
            room -= sum(map(context.tokens, step))
            # Results can be shrunk, but a call's arguments can only be folded.
            stays = newest and call_tokens(context.transcript[first].calls, context.count) < NEW_SHARE * context.budget
            if room < 0 and not stays and not any(item.number in context.held for item in step):
                break
            newest = newest and context.transcript[first].role != "assistant"
        end -= 1
    return [
        number for step in steps[:end] for item in step for number in item.numbers if number not in context.unfoldable
    ]


def _notes_tokens(context: Context, numbers: list[int], room: int, move: FoldShape) -> int:
    """The notes get what the recent steps leave of their share, and give up a little where those took more."""
    recent = apply(context, Fold(tuple(numbers), "", actor="", reason="")).size - (context.budget - room)
    wanted = room * move.notes + max(room * move.recent - recent, -room * move.notes / 4)
    originals = sum(context.transcript[number].tokens for number in numbers)
    return int(min(wanted, room * FULLEST - recent, originals * 2 / 3))


def _loggable(context: Context, prepared: PreparedTexts) -> PreparedTexts:
    """Leaves out compressed text that came after its message was folded, since no edit could then name its maker."""
    shown = {item.number for item in context.view if item.number in prepared}
    blocks = "\n".join(item.text or "" for item in context.view if item.covers) if prepared else ""
    return {
        number: ready
        for number, ready in prepared.items()
        if ready.change != "compressed" or number in shown or quote(ready.text) in blocks
    }


def _compressions(context: Context, prepared: PreparedTexts, block: Fold) -> list[Replace]:
    """An edit for each compressed text that enters a fold, so that the log names the compressor."""
    entering = {item.number for item in context.view if item.number in prepared}.intersection(block.numbers)
    return [
        Replace(number, quote(ready.text), "compressed", actor=ready.actor, reason=block.reason)
        for number, ready in sorted(prepared.items())
        if ready.change == "compressed" and number in entering and ready.text and quote(ready.text) in block.text
    ]
