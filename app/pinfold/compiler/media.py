"""Leaves the oldest images, sounds and files out of a prompt that has too many, or too many bytes of them."""

import re
from itertools import accumulate, takewhile

from pinfold.core.context import Context
from pinfold.core.edit import Replace
from pinfold.core.markers import marker

_EARLIER_NOTE = re.compile(r"\n\[pinfold: left out, and stored: [^\]]*\]\Z")


def shown_media(context: Context) -> dict[int, int]:
    """How many media parts each message still shows, in the prompt's order."""
    transcript = context.transcript
    return {
        item.number: transcript[item.number].images - item.images_left_out
        for item in context.view
        if item.number is not None and transcript[item.number].images and item.images
    }


def media_weights(context: Context) -> list[int]:
    """How many images each media part in the prompt is worth, in order."""
    transcript = context.transcript
    return [
        weight
        for item in context.view
        if item.number is not None and transcript[item.number].images and item.images
        for weight in transcript[item.number].shown_weights(item.images_left_out)
    ]


def parts_within(context: Context, images: int) -> int:
    """How many of the newest media parts are worth no more than this many images together."""
    return sum(total <= images for total in accumulate(reversed(media_weights(context))))


def media_bytes(context: Context) -> list[int]:
    """About how many bytes each media part in the prompt has, in order. Those of one message count alike."""
    messages = ((context.transcript[number], shown) for number, shown in shown_media(context).items())
    return [len(message.raw) // message.images for message, shown in messages for _ in range(shown)]


def parts_within_bytes(context: Context, most: int) -> int:
    """How many of the newest media parts fit in `most` bytes. One stays in any case, if the model has yet to see it."""
    fitting = sum(total <= most for total in accumulate(reversed(media_bytes(context))))
    unanswered = takewhile(lambda item: context.role(item) != "assistant", reversed(context.view))
    return max(fitting, not shown_media(context).keys().isdisjoint(item.number for item in unanswered))


def drop_media(context: Context, most: int, actor: str, reason: str) -> list[Replace]:
    """Edits that leave at most `most` parts. Those of the task, the request and the newest message go last."""
    shown = shown_media(context)
    total = sum(shown.values())
    if total <= most:
        return []
    wanted = [number for number in dict.fromkeys([context.task, context.request]) if number in shown]
    newest = next(reversed(shown))
    old = [number for number in shown if number not in wanted and number != newest]
    edits = []
    for number in dict.fromkeys([*old, *(number for number in wanted if number != newest), newest]):
        # Each edit costs a cache miss, so old parts make room for several turns at once.
        excess = total - (most // 2 if number in old else most)
        if number is not None and excess > 0 and number not in context.fixed:
            dropped = min(excess, shown[number])
            edits.append(_without(context, number, shown[number] - dropped, actor, reason))
            total -= dropped
    return edits


def _without(context: Context, number: int, kept: int, actor: str, reason: str) -> Replace:
    """Keeps a message's last `kept` media parts, and says in its text that there were more."""
    item = next(item for item in context.view if item.number == number)
    text = context.text(number) if item.text is None else _EARLIER_NOTE.sub("", item.text)
    parts = context.transcript[number].images
    which = f"the first {parts - kept} of {parts}" if kept else str(parts)
    note = marker(f"left out, and stored: {which} images or attachments of m{number}")
    left_out = parts - kept if kept else 0
    return Replace(number, f"{text}\n{note}", images=kept > 0, images_left_out=left_out, actor=actor, reason=reason)
