"""Applies an edit to a view, or refuses it. Every policy, tool and learned optimiser passes through here."""

from dataclasses import replace

from pinfold.core.context import Context
from pinfold.core.message import IMAGE_TOKENS, MESSAGE_TOKENS, to_runs
from pinfold.core.view import MODEL, Edit, Fold, Insert, Item, Rejected, Replace, Restore, View, Withdraw
from pinfold.wire.chat.message import call_tokens


def apply(context: Context, edit: Edit) -> Context:
    match edit:
        case Replace():
            view = _replace(context, edit)
        case Fold():
            view = _fold(context, edit)
        case Insert():
            view = _insert(context, edit)
        case Restore():
            view = _restore(context, edit)
        case Withdraw():
            view = _withdraw(context, edit)
    return replace(context, view=view)


def _position(context: Context, number: int) -> int:
    for position, item in enumerate(context.view):
        if item.number == number:
            return position
    raise Rejected(f"m{number} is not a message in the prompt; it may be folded already")


def _replace(context: Context, edit: Replace) -> View:
    position, number = _position(context, edit.number), edit.number
    holds_pin = any(pin.number == number for pin in context.pins)
    if number in context.fixed or (edit.actor == MODEL and holds_pin):
        raise Rejected(f"m{number} holds protected text, which cannot be edited", protected=True)
    if edit.actor == MODEL and number in (context.task, context.request):
        raise Rejected(f"m{number} is the task or the newest request, which always stays")
    message = context.transcript[number]
    tokens = MESSAGE_TOKENS + context.count(message.text if edit.text is None else edit.text)
    left_out = max(edit.images_left_out, context.view[position].images_left_out) if edit.images else 0
    shown_images = sum(message.shown_weights(left_out)) if edit.images else 0
    tokens += call_tokens(message.calls, context.count) + IMAGE_TOKENS * shown_images
    item = Item(number, edit.change, edit.text, tokens=tokens, images=edit.images, images_left_out=left_out)
    return (*context.view[:position], item, *context.view[position + 1 :])


def _fold(context: Context, edit: Fold) -> View:
    numbers = set(edit.numbers)
    if standing := numbers & context.unfoldable:
        cause = f"m{min(standing)} is protected, the task or the newest request, so it cannot be folded"
        raise Rejected(cause, protected=bool(standing & context.fixed))
    is_taken, found = [], 0
    for step in context.steps:
        own = {number for item in step for number in item.numbers}
        is_taken.append(not own.isdisjoint(numbers))
        if is_taken[-1]:
            if not own <= numbers:
                raise Rejected(f"m{min(own & numbers)} cannot be folded without m{min(own - numbers)}")
            found += len(own)
    if not numbers or found < len(numbers):
        raise Rejected("a fold must name messages of this conversation")
    first, last = is_taken.index(True), len(is_taken) - 1 - is_taken[::-1].index(True)
    tokens = MESSAGE_TOKENS + context.count(edit.text)
    block = Item(None, edit.change, edit.text, to_runs(numbers), tokens, quotes=to_runs(edit.quotes))
    view: list[Item] = []
    for index, step in enumerate(context.steps):
        added = step[0].number is None and not step[0].covers
        if index == first:
            view.append(block)
        elif not is_taken[index] and not (added and first - 1 <= index < last):
            view.extend(step)
    return tuple(view)


def _insert(context: Context, edit: Insert) -> View:
    if not edit.numbers:
        raise Rejected("an added block must name the messages that it comes from")
    view = context.view
    if edit.before is not None:
        position = _position(context, edit.before)
        while position and context.role(view[position]) == "tool":
            position -= 1
    else:
        # A closing user message stays last to be answered, and a closing assistant message to be continued.
        position = len(view) - (bool(view) and context.role(view[-1]) in ("user", "assistant"))
    block = Item(
        None, edit.change, edit.text, tokens=MESSAGE_TOKENS + context.count(edit.text), quotes=to_runs(edit.numbers)
    )
    return (*view[:position], block, *view[position:])


def _withdraw(context: Context, edit: Withdraw) -> View:
    if edit.block.numbers or edit.block not in context.view:
        raise Rejected("only an added block that is in the prompt can be withdrawn")
    position = context.view.index(edit.block)
    return (*context.view[:position], *context.view[position + 1 :])


def _restore(context: Context, edit: Restore) -> View:
    for position, item in enumerate(context.view):
        if edit.number in item.numbers:
            if item.change == "kept":
                raise Rejected(f"m{edit.number} is already whole")
            view = [*context.view[:position], *map(Item, item.numbers), *context.view[position + 1 :]]
            return tuple(view) if item.number is not None else _in_order(context, view)
    raise Rejected(f"m{edit.number} is not part of this prompt")


def _in_order(context: Context, view: list[Item]) -> View:
    """Puts messages that stood after a fold back among those that it covered. Added blocks keep their neighbour."""
    ranks: list[int] = []
    for item in view:
        first = item.covers[0][0] if item.covers else item.number
        ranks.append(context.rank(first) if first is not None else ranks[-1] if ranks else -1)
    return tuple(item for _, item in sorted(zip(ranks, view, strict=True), key=lambda pair: pair[0]))
