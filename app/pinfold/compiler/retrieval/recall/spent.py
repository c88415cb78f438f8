"""Takes a recalled block out again once its request is over, so that it does not bring the next fold nearer."""

from pinfold.compiler.retrieval.query.query import Query
from pinfold.compiler.retrieval.recall.block import RECALL_HEADING
from pinfold.compiler.retrieval.recall.requests import new_request
from pinfold.core.context import Context
from pinfold.core.edit import Withdraw
from pinfold.core.view import Item

_FOLD_COST = 0.8
"""About what a token that stays in the prompt costs in cache misses, by bringing the next fold nearer."""
_LEAST_SAVING = 250
"""Tokens. For less, the prompt had better extend the one before it."""
_WANTED_AGAIN = 1 / 3
"""A block stays if the new request points at this share of it."""


def spent_blocks(context: Context, actor: str) -> list[Withdraw]:
    """At a new request, withdraws the last block if to keep it would cost more cache than to break the prefix there.

    So a large block leaves after one turn. A small one, or one with much work after it, waits for the fold.
    """
    if (request := new_request(context)) is None:
        return []
    cached_after = 0
    # The last reply has been in no prompt yet, so most providers have not cached it.
    for item in reversed(context.view[:-2]):
        if item.change == "recalled" and (item.text or "").startswith(RECALL_HEADING):
            if _FOLD_COST * item.tokens - cached_after < _LEAST_SAVING or _is_wanted(context, request, item):
                return []
            return [Withdraw(item, actor=actor, reason="the request that it was recalled for is over")]
        cached_after += context.tokens(item)
        if cached_after > context.budget / 2:
            break
    return []


def _is_wanted(context: Context, request: int, block: Item) -> bool:
    text = block.text or ""
    again = sum(len(passage.text) for passage in context.evidence.passages if passage.text in text)
    return again > _WANTED_AGAIN * len(text) or Query.of(context.transcript[request].text).follows_up
