"""The default policy's plan: which edits a view needs now."""

from dataclasses import replace

from pinfold.compiler.edits import apply
from pinfold.compiler.fold.choice import fold
from pinfold.compiler.model_note import Note, earlier_notes, noted_fold, sections_in
from pinfold.compiler.offload import earlier_results, offload, tidy
from pinfold.compiler.prepared_text import NOTHING_PREPARED, PreparedTexts
from pinfold.compiler.ranking.strategy import DEFAULT, USUAL, FoldShape, Strategy, read_signals
from pinfold.compiler.ranking.weights import foresee
from pinfold.compiler.retrieval.evidence import UNSEEN_SHARE, is_unseen
from pinfold.compiler.retrieval.recall import recall, spent_blocks
from pinfold.core.context import Context
from pinfold.core.message import MESSAGE_TOKENS, quote
from pinfold.core.profile import Profile
from pinfold.core.user_text import is_nudge
from pinfold.core.view import Edit, Fold, Item, Replace, View, Withdraw
from pinfold.wire.chat.message import call_tokens

# Shares of the budget.
WATCH_MARK = 0.8
"""Below this, no strategy is asked whether to fold."""
LEAST_GAIN = 0.1
"""What a fold must free unless it is forced, or it would soon be needed again."""
NEW_SHARE = 0.35
"""What the newest step is shrunk to when it would not fit even after a fold."""
WHOLE_SHARE = 0.7
"""Of the room that a fold has. A new step up to this size is seen whole, and older text gives way to it."""
RECALL_ROOM = 0.1
"""A recall with this much room takes what fits, sooner than have a note paid for."""
TYPED_SHARE = 0.5
"""The task and the newest request stay whole up to this."""
ANSWERED_SHARE = 0.08
"""What a long opening message keeps once it is answered and the user has moved on. Beside a note, half will do."""
FULLEST = 0.88
"""No compaction leaves more than this of the room that it has."""
DEEP = FoldShape(recent=0.04, notes=0.15)
"""A fold with a model's note. Each costs a note, so it leaves little, and folds are few."""
_TYPED_TOKENS = 600  # people seldom type more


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
    context: Context,
    profile: Profile,
    prepared: PreparedTexts = NOTHING_PREPARED,
    strategy: Strategy = DEFAULT,
    note: Note | None = None,
    shape: FoldShape | None = None,
) -> list[Edit]:
    """Edits to apply in order. Called before every round, so it is quick when there is nothing to do.

    `shape` overrides the strategy's depth.
    """
    if context.budget <= 0 or not context.view:
        return []
    spent = _Draft(context, *spent_blocks(context, strategy.actor))
    context = _holding_open_reply(spent.context)
    draft = _Draft(context, *_arrivals(context, strategy.actor))

    def compacted(move: FoldShape, reason: str) -> _Draft:
        edits = compact(
            context,
            profile,
            prepared,
            actor=strategy.actor,
            reason=reason,
            strategy=strategy,
            move=shape or (DEEP if note else move),
            note=note,
        )
        trial = _Draft(context, *edits)
        gain = LEAST_GAIN * context.budget if draft.context.size <= context.budget else 1
        return trial if trial.context.size <= draft.context.size - gain else draft

    if draft.context.size > context.budget:
        draft = compacted(strategy.move(read_signals(draft.context)) or USUAL, "the prompt was over its budget")
        if draft.context.size > context.budget:  # too little could be folded for the new step
            draft.add(*_shrunk_arrivals(draft.context, strategy.actor))
    elif draft.context.size > WATCH_MARK * context.budget and (move := strategy.move(read_signals(draft.context))):
        draft = compacted(move, "the prompt was nearly full, at a good moment to fold")
    if profile.recall:
        blocks = recall(draft.context, context.budget, strategy.actor)
        if blocks and context.count(blocks[0].text) > draft.room:
            if not any(isinstance(edit, Fold) for edit in draft.edits):
                draft = compacted(USUAL, "a recall needed the room")
            blocks = recall(draft.context, draft.room, strategy.actor)
        draft.add(*blocks)
    draft.add(*earlier_results(draft.context, draft.room, strategy.actor))
    if profile.recall and strategy.foresight:
        draft.add(*foresee(draft.context, strategy.foresight, strategy.actor))
    return spent.edits + draft.edits


def plan_without_fold(context: Context, profile: Profile, strategy: Strategy = DEFAULT) -> list[Edit] | None:
    """The plan for as long as a fold can wait, since each costs a note. None once it cannot."""
    if context.budget <= 0 or not context.view:
        return []
    draft = _Draft(context, *spent_blocks(context, strategy.actor))
    draft.add(*_arrivals(_holding_open_reply(draft.context), strategy.actor))
    if draft.context.size > context.budget and _is_freshly_folded(draft.context):
        draft.add(*_shrunk_arrivals(draft.context, strategy.actor))
    if draft.context.size > context.budget:
        return None
    if profile.recall:
        blocks = recall(draft.context, context.budget, strategy.actor)
        if blocks and context.count(blocks[0].text) > draft.room:
            is_cramped = draft.room < RECALL_ROOM * context.budget and context.evidence.pointer == "request"
            if is_cramped and not _is_freshly_folded(draft.context):
                return None
            blocks = recall(draft.context, draft.room, strategy.actor)
        draft.add(*blocks)
    draft.add(*earlier_results(draft.context, draft.room, strategy.actor))
    if profile.recall and strategy.foresight:
        draft.add(*foresee(draft.context, strategy.foresight, strategy.actor))
    return draft.edits


def _is_freshly_folded(context: Context) -> bool:
    """Whether another fold could only gain room by giving up a model's notes."""
    foldable = set(next_fold(context, DEEP))
    gain = sum(context.tokens(item) for item in context.view if item.number in foldable)
    return gain < LEAST_GAIN * context.budget and bool(sections_in(context))


def _holding_open_reply(context: Context) -> Context:
    """A closing assistant message is a reply that the model is to continue, so it stays whole if it can."""
    last = context.view[-1]
    if context.role(last) != "assistant" or context.tokens(last) > FULLEST * (context.budget - _standing(context)):
        return context
    return replace(context, held=context.held.union(last.numbers))


def _arrivals(context: Context, actor: str) -> list[Replace]:
    """Shrinks new results that no fold could make room for."""
    return [] if context.size <= context.budget or _whole_arrivals(context) else _shrunk_arrivals(context, actor)


def _shrunk_arrivals(context: Context, actor: str) -> list[Replace]:
    """Nothing that was sent before changes, so the cache holds."""
    results = [item.numbers[0] for item in _new_in(context, context.steps[-1])]
    return offload(context, results, int(NEW_SHARE * context.budget), actor, "a new result was too large to send whole")


def _whole_arrivals(context: Context) -> list[Item]:
    """The last reply and what followed it, if the model has yet to see them and they would fit after a fold."""
    replies = (at for at in reversed(range(len(context.view))) if context.role(context.view[at]) == "assistant")
    new = _new_in(context, context.view[next(replies, 0) :])
    return new if sum(map(context.tokens, new)) <= WHOLE_SHARE * (context.budget - _standing(context)) else []


def _new_in(context: Context, items: View) -> list[Item]:
    arrived = (item for item in items if item.number is not None and item.number >= context.arrived)
    return [item for item in arrived if item.number not in context.standing_requests]


def compact(
    context: Context,
    profile: Profile,
    prepared: PreparedTexts = NOTHING_PREPARED,
    *,
    actor: str = DEFAULT.actor,
    reason: str = "compaction was asked for",
    strategy: Strategy = DEFAULT,
    move: FoldShape = USUAL,
    note: Note | None = None,
) -> list[Edit]:
    """Folds the older steps and shrinks what is too large among the rest, however full the view is.

    With a note, only what its writer saw is folded, and later steps stand after it. So it is never stale.
    """
    if profile.recall and is_unseen(context):
        move = move._replace(notes=FULLEST - UNSEEN_SHARE - move.recent / 2)
    numbers = next_fold(context, move)
    if note and (seen := [number for number in numbers if number in note.seen]):
        draft = _beside_fold(context, seen, ANSWERED_SHARE / 2, actor, reason)
        draft.add(noted_fold(draft.context, seen, note, actor=actor, reason=reason))
        if draft.context.size > context.budget:  # a result can be read again, but a lost note cannot
            draft.add(*_shrunk_arrivals(draft.context, actor))
        if draft.context.size <= context.budget:
            return draft.edits
    draft = _beside_fold(context, numbers, ANSWERED_SHARE, actor, reason)
    if not numbers:
        return draft.edits
    tokens = _notes_tokens(draft.context, numbers, context.budget - _standing(draft.context), move)
    earlier = earlier_notes(context, numbers, note, tokens / 2)
    fresh = _loggable(draft.context, prepared)
    tokens -= context.count(earlier)
    block = fold(draft.context, numbers, tokens, actor=actor, reason=reason, prepared=fresh, strategy=strategy)
    if earlier:
        block = replace(block, text=f"{earlier}\n{block.text}", change="summarized")
    return [*draft.edits, *_compressions(draft.context, fresh, block), block]


def _beside_fold(context: Context, numbers: list[int], answered: float, actor: str, reason: str) -> _Draft:
    """The edits to the messages that stay when these are folded. `answered` is the share for an answered task."""
    draft = _Draft(context, *(_answered_task(context, int(answered * context.budget), actor) if numbers else ()))
    draft.add(*_pasted(draft.context, actor))
    room = context.budget - _standing(draft.context)
    shown = (item.number for item in context.outside(numbers) if item.number is not None)
    recent = [number for number in shown if number not in context.unfoldable]
    if numbers:
        recalled = [item for item in context.view if item.change == "recalled" and not item.covers]
        draft.add(*(Withdraw(block, actor=actor, reason=reason) for block in recalled))
        draft.add(*tidy(draft.context, recent, actor))
    whole = {item.number: context.tokens(item) for item in _whole_arrivals(draft.context) if item.number in recent}
    older, left = [number for number in recent if number not in whole], WHOLE_SHARE * room - sum(whole.values())
    draft.add(*offload(draft.context, older, int(min(NEW_SHARE * context.budget, 0.6 * room, left)), actor, reason))
    return draft


def _answered_task(context: Context, tokens: int, actor: str) -> list[Replace]:
    """Shrinks what was pasted into the opening, which no fold takes. The words typed around it are at its ends."""
    transcript, tokens = context.transcript, max(tokens, _TYPED_TOKENS // 2)
    asked = [n for n in sorted(context.standing_requests, key=context.rank) if not is_nudge(transcript[n].text)]
    whole = {item.number for item in context.view if item.text is None}
    edits: list[Replace] = []
    for number in asked[:-1]:
        since = (transcript[each] for each in context.order[context.rank(number) : context.rank(asked[-1])])
        is_answered = any(message.role == "assistant" and not message.calls for message in since)
        if is_answered and number in whole and context.count(context.text(number)) > 2 * tokens:
            edits += offload(context, [number], tokens, actor, "the opening message was long, and has been answered")
    return edits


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
    staying = [item for item in context.view if item.number in context.unfoldable]
    whole = {item.number for item in staying if item.text is None}  # their pins are counted with them
    carried = [pin for pin in context.pins if pin.number not in whole]
    return sum(map(context.tokens, staying)) + context.carried_tokens(carried)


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
