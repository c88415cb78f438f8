"""The last resort. Whatever a policy did or left undone, these edits make the view fit if anything can.

It shares no code with the fold, the ranking or the shrinker, so that a fault in one of them cannot end a conversation.
"""

import math
from collections.abc import Callable, Iterator

from pinfold.compiler.edits import apply
from pinfold.compiler.offload import drop_media, media_weights, parts_within
from pinfold.core.context import Context
from pinfold.core.message import IMAGE_TOKENS, marker, name_runs, to_runs
from pinfold.core.view import Edit, Fold, Item, Replace, Withdraw

_ACTOR = "gateway"
_REASON = "the prompt did not fit after the policy's edits"
_STUB_TOKENS = 24


def force_fit(context: Context) -> list[Edit]:
    """Gives up the least valuable text first, and stops as soon as the view fits."""
    stages: list[Callable[[Context], Iterator[Edit]]] = [
        _withdraw_blocks,
        lambda context: _fold_oldest(context, spare_newest=True),
        lambda context: _clip_largest(context, spare={context.task, context.request}),
        lambda context: _fold_oldest(context, spare_newest=False),
        lambda context: _clip_largest(context, spare=set()),
        _drop_images,
    ]
    edits: list[Edit] = []
    for stage in stages:
        if context.size <= context.budget:
            break
        for edit in list(stage(context)):
            context = apply(context, edit)
            edits.append(edit)
    return edits


def _withdraw_blocks(context: Context) -> Iterator[Edit]:
    excess = context.size - context.budget
    for item in context.view:
        if excess > 0 and not item.numbers:
            excess -= item.tokens
            yield Withdraw(item, actor=_ACTOR, reason=_REASON)


def _fold_oldest(context: Context, *, spare_newest: bool) -> Iterator[Edit]:
    # Freeing a quarter more than is needed keeps this from recurring on every turn.
    excess = context.size - context.budget * 3 // 4 + context.carried_tokens(context.pins)
    numbers: list[int] = []
    freed = 0
    for step in context.steps[: -1 if spare_newest else None]:
        if freed < excess and step[0].number not in context.unfoldable:
            numbers += [number for item in step for number in item.numbers]
            freed += sum(map(context.tokens, step))
    if numbers and freed > 2 * _STUB_TOKENS:
        runs = to_runs(numbers)
        names = name_runs(runs if len(runs) < 5 else ((runs[0][0], runs[-1][1]),))
        yield Fold(tuple(numbers), marker(f"{names} did not fit and are stored"), actor=_ACTOR, reason=_REASON)


def _clip_largest(context: Context, spare: set[int | None]) -> Iterator[Edit]:
    """Finds the largest size that every message may keep, and clips those above it."""
    items = [item for item in context.view if item.number is not None and item.number not in context.fixed | spare]
    sizes = {item: context.count(_text(context, item)) for item in items}
    pinned = [pin for pin in context.pins if any(pin.number == item.number and item.text is None for item in items)]
    room = sum(sizes.values()) - (context.size - context.budget) - context.carried_tokens(pinned)
    share = 0
    for done, size in enumerate(sorted(sizes.values())):
        share = room // (len(sizes) - done)
        if size > share:
            break
        room -= size
    for item, size in sizes.items():
        number = item.numbers[0]
        if size > max(share, _STUB_TOKENS):
            yield Replace(number, _clip(context, number, share), images=item.images, actor=_ACTOR, reason=_REASON)
        elif item.change == "kept" and context.transcript[number].reasoning:
            yield Replace(number, None, actor=_ACTOR, reason=_REASON)


def _text(context: Context, item: Item) -> str:
    return context.transcript[item.numbers[0]].text if item.text is None else item.text


def _clip(context: Context, number: int, tokens: int) -> str:
    """The head and the end of a message, cut at line ends where it has any."""
    text = context.text(number)
    half = max(0, tokens) * len(text) // max(1, context.count(text)) // 2
    while half > 8:
        head, end = text[:half], text[-half:]
        head, end = head.rpartition("\n")[0] or head, end.partition("\n")[2] or end
        clipped = "\n".join([head, marker(f"the middle of m{number} is left out here, and is stored"), end])
        if context.count(clipped) <= tokens:
            return clipped
        half = half * 4 // 5
    return marker(f"m{number} did not fit and is stored")


def _drop_images(context: Context) -> Iterator[Edit]:
    excess = context.size - context.budget + _STUB_TOKENS
    most = parts_within(context, sum(media_weights(context)) - math.ceil(excess / IMAGE_TOKENS))
    yield from drop_media(context, max(most, 0), _ACTOR, _REASON)
