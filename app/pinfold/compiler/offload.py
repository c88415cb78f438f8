"""Edits to single messages that stay in the view."""

from collections.abc import Sequence

from pinfold.compiler.analysis.facts import facts
from pinfold.compiler.analysis.timeline import Timeline
from pinfold.compiler.shrink import shrink
from pinfold.core.context import Context
from pinfold.core.edit import Replace
from pinfold.core.markers import marker
from pinfold.core.message import IMAGE_TOKENS, MESSAGE_TOKENS
from pinfold.core.view import Item
from pinfold.wire.chat.message import call_tokens

_SMALL = 60  # tokens: an edit would save nothing
_WORTH_AN_EDIT = 0.9


def _editable(context: Context, numbers: Sequence[int]) -> list[tuple[int, Item]]:
    wanted = set(numbers) - context.fixed - context.held
    return [(item.number, item) for item in context.view if item.number is not None and item.number in wanted]


def offload(context: Context, numbers: Sequence[int], tokens: int, actor: str, reason: str) -> list[Replace]:
    """Shrinks the largest of these messages, all to one size, until together they are about `tokens` long."""
    items = _editable(context, numbers)
    if sum(context.tokens(item) for _, item in items) * _WORTH_AN_EDIT <= tokens:
        return []
    sizes = {number: context.tokens(item) - _frame(context, number, item) for number, item in items}
    room = max(tokens - sum(_frame(context, number, item) for number, item in items), tokens // 4)
    share = room
    for done, size in enumerate(sorted(sizes.values())):
        share = room // (len(sizes) - done)
        if size > share:
            break
        room -= size
    wanted = _in_use(context)
    edits = []
    for number, item in items:
        if sizes[number] > max(share, _SMALL):
            text = context.text(number)
            shrunk = shrink(text, number, share, context.count, readable=context.readable, wanted=wanted)
            if shrunk != text or (item.change == "kept" and context.transcript[number].reasoning):
                edits.append(
                    Replace(number, None if shrunk == text else shrunk, images=item.images, actor=actor, reason=reason)
                )
    return edits


def _frame(context: Context, number: int, item: Item) -> int:
    """The part of a message's size that is not text."""
    message = context.transcript[number]
    images = sum(message.shown_weights(item.images_left_out)) if item.images else 0
    return MESSAGE_TOKENS + call_tokens(message.calls, context.count) + IMAGE_TOKENS * images


def _in_use(context: Context) -> frozenset[str]:
    """The names in the request and in the agent's newest messages."""
    replies = [item.number for item in context.view[-24:] if context.role(item) == "assistant"]
    sources = [facts(context, number).names for number in [context.request, *replies[-6:]] if number is not None]
    return frozenset(name for names in sources if len(names) < 300 for name in names)


def tidy(context: Context, numbers: Sequence[int], actor: str) -> list[Replace]:
    """Drops output that a later call repeated or superseded, and reasoning from before the newest request."""
    items = [
        (number, context.transcript[number]) for number, item in _editable(context, numbers) if item.change == "kept"
    ]
    later, whole = Timeline(context, numbers).superseded, {number for number, _ in items}
    edits = []
    for number, message in items:
        if later.get(number) in whole and message.tokens > _SMALL and not message.images:
            note = marker(f"m{number} omitted; m{later[number]} repeats or supersedes it")
            edits.append(Replace(number, note, actor=actor, reason="a later result supersedes it"))
        elif message.reasoning and context.rank(number) < context.rank(context.request or 0):
            edits.append(Replace(number, None, actor=actor, reason="its reasoning was for an earlier request"))
    return edits
