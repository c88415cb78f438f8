"""Asks the side model for a summary or a note, and checks what it writes against its source."""

from typing import NamedTuple

from pinfold.compiler.analysis.summary_check import check_summary
from pinfold.core.errors import ApiError
from pinfold.core.message import Count, clean
from pinfold.core.threads import compute
from pinfold.policies.context import SideCalls
from pinfold.wire.chat.reply import Reply

_LEAST_TOKENS = 6
_REASONING_TOKENS = 2000
_MOST_WINDOW_SHARE = 0.25  # for the reply
_MOST_MARKED_SHARE = 0.5  # of the sentences: a model that invents more is not believed in its plain words either
_MOST_LISTED = 20  # sentences, in an event


class Order(NamedTuple):
    purpose: str
    """What the log calls the side call."""
    request: str
    source: str
    """What the answer is checked against."""
    most_tokens: int


class Written(NamedTuple):
    text: str
    """Empty if nothing can be used."""
    objection: str = ""
    """Why the text was refused or marked. It is logged, so it quotes nothing."""


def reply_limit(tokens: int, window: int) -> int:
    """The output limit for a text of this size, with room for a model that reasons first."""
    return min(tokens + _REASONING_TOKENS, int(_MOST_WINDOW_SHARE * window))


def answer_text(reply: Reply) -> str:
    """The reply's text, without the reasoning that a backend with no parser for it leaves there."""
    return clean(reply.text).rpartition("</think>")[2].partition("<think>")[0].strip()


async def write_checked(side: SideCalls, order: Order, max_tokens: int, count: Count, **fields: float) -> Written:
    messages = [{"role": "user", "content": order.request}]
    try:
        reply = await side.ask(order.purpose, messages, max_tokens=max_tokens, **fields)
    except ApiError:
        return Written("", "the call for a summary failed")
    return await compute(True, _checked, reply, order, count)


def _checked(reply: Reply, order: Order, count: Count) -> Written:
    text = answer_text(reply)
    tokens = count(text)
    if tokens < _LEAST_TOKENS:
        return Written("", "the summary says nothing")
    if tokens > order.most_tokens or reply.choices[0].get("finish_reason") == "length":
        return Written("", "the summary is too long")
    text, sentences, marked = check_summary(text, order.source)
    if not marked:
        return Written(text)
    finding = f"{len(marked)} of the summary's {sentences} sentences had a name, number or path that its source lacks"
    if len(marked) > _MOST_MARKED_SHARE * sentences:
        return Written("", f"{finding}, so none of it is used")
    places = ", ".join(map(str, marked[:_MOST_LISTED]))
    return Written(text, f"{finding}. It is used with those marked as unverified, in sentences {places}")
