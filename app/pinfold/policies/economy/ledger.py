"""Prices the prompts that a round might send, and keeps a branch's bill beside that of its unedited history.

It goes by our own token counts, since many backends do not report their cache. Only the ratios of its figures matter.
"""

import json
from itertools import takewhile

from pinfold.core.context import Context
from pinfold.core.json import dump
from pinfold.core.prices import USUAL_PRICE
from pinfold.policies.context import PolicyContext
from pinfold.policies.economy.repeats import is_repeat
from pinfold.policies.tools.retrieval import RETRIEVAL

RISK = 0.02
"""How far an edit may take a branch's bill above the unedited one. Any turn could be the last, with nothing repaid."""
_STATE = "economy"


def lacks_text(context: Context) -> bool:
    """Whether text has left the prompt. From then on the model needs the tools that fetch it."""
    return any(item.change != "kept" and not is_repeat(item) for item in context.view)


class Ledger:
    """Make it before the round's first edit, and `close` it after the last."""

    def __init__(self, work: PolicyContext) -> None:
        context, tariff = work.context, work.terms.tariff
        price = tariff.at(work.frame_tokens + context.size) if tariff else USUAL_PRICE
        self.hit, self.miss = price.hit, price.miss
        self._work, self._frame = work, work.frame_tokens
        definitions = dump([tool.definition for tool in RETRIEVAL]).decode()
        self._tool_tokens = context.count(definitions) if work.client_tools else 0
        self._had_tools = self._tools(context)
        self.is_warm = bool(work.round) or (context.arrived > 0 and not work.terms.cache_expired)
        self._last_view = tuple(takewhile(lambda item: (item.number or 0) < context.arrived, context.view))
        self._paid, self._unedited = json.loads(work.state.get(_STATE, "[0, 0]"))
        if not work.round:  # the unedited history has no hidden rounds
            self._unedited += self._unedited_bill(context)

    def bill(self, context: Context) -> float:
        """For this round's prompt, if it had this view."""
        tools, last = self._tools(context), self._last_view
        if not self.is_warm or tools != self._had_tools:
            cached = 0  # the tools come first in a prompt
        elif context.view[: len(last)] == last:
            cached = self._frame + tools + sum(map(context.tokens, last))
        else:
            cached = self._frame + tools  # a hosted cache may have no entry between that and the last prompt's end
        return self._charge(self._frame + tools + context.size, cached)

    def pays(self, before: Context, after: Context, turns: int) -> bool:
        """Whether an edit saves more over so many further turns than it costs now, and the branch can bear that."""
        extra = self.bill(after) - self.bill(before)
        freed = before.size + self._tools(before) - after.size - self._tools(after)
        return freed > 0 and extra < self.hit * freed * turns and (extra < 0 or self.bill(after) <= self._spare)

    def most_kept(self, context: Context, turns: int) -> int:
        """The largest view that a fold could leave and still pay. It solves `pays`, so that no fold is made in vain."""
        bare = self._frame + self._tool_tokens
        keeps_frame = self.is_warm and self._had_tools == self._tool_tokens
        least, now = self._charge(bare, bare if keeps_frame else 0), self.bill(context)
        if not self.miss:
            return 0
        bearable = (max(self._spare, now) - least) / self.miss
        repaid = (now - least + self.hit * turns * context.size) / (self.miss + self.hit * turns)
        return int(min(bearable, repaid))

    def close(self) -> None:
        totals = self._paid + self.bill(self._work.context), self._unedited
        self._work.state[_STATE] = json.dumps([round(total, 1) for total in totals])

    @property
    def _spare(self) -> float:
        """The most that this round may cost."""
        return float(self._unedited * (1 + RISK) - self._paid)

    def _tools(self, context: Context) -> int:
        return self._tool_tokens if lacks_text(context) else 0

    def _unedited_bill(self, context: Context) -> float:
        sizes = {number: context.transcript[number].tokens for number in context.order if number not in context.hidden}
        known = sum(size for number, size in sizes.items() if number < context.arrived)
        return self._charge(self._frame + sum(sizes.values()), self._frame + known if self.is_warm else 0)

    def _charge(self, tokens: int, cached: int) -> float:
        return self.hit * cached + self.miss * (tokens - cached)
