"""Work ahead of need: compression and summaries, made in the background for the next fold."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from weakref import WeakKeyDictionary

from pinfold.backends.llmlingua.compressor import Compressor
from pinfold.compiler.plan import next_fold
from pinfold.compiler.prepared_text import PreparedText, PreparedTexts
from pinfold.compiler.shrink import excerpt, is_prose
from pinfold.core.context import Context
from pinfold.core.errors import ApiError
from pinfold.core.message import Message
from pinfold.core.threads import compute
from pinfold.core.user_text import is_observation
from pinfold.policies.background.cache import PreparedTextCache
from pinfold.policies.background.summaries import BASE64, summarize
from pinfold.policies.context import PolicyContext, SideCalls

START_MARK = 0.55
"""The share of the budget from which a fold is near enough to prepare for."""
PROSE_SHARE = 0.1
"""Of the budget. Compressed prose takes its room in a fold from exact lines and names."""
MOST_JOBS = 8

_RATE = 0.5
_LEAST_PROSE = 120  # tokens
_LEAST_TYPED = 400  # anything shorter is the user's own wording rather than a pasted document
_MOST_PROSE = 3000  # several seconds of a CPU
_LOOK_BACK = 200  # messages
# A thread of its own, so that jobs waiting for the compressor never occupy those that requests use.
_COMPRESSING = ThreadPoolExecutor(1, "compressor")
_VERDICTS: WeakKeyDictionary[Message, bool] = WeakKeyDictionary()  # every turn looks at the same messages again


class BackgroundJobs:
    """At most one job for a conversation and `MOST_JOBS` in all. What finds no place is tried at a later turn."""

    def __init__(self, *, summarizes: bool) -> None:
        self._summarizes = summarizes
        self._jobs = 0

    def start(self, work: PolicyContext) -> None:
        context = work.context
        if not (work.side and (self._summarizes or work.compressor)) or context.size < START_MARK * context.budget:
            return
        shelf = work.prepared
        if not shelf.busy and self._jobs < MOST_JOBS:
            shelf.busy, self._jobs = True, self._jobs + 1
            work.side.spawn(self._prepare(work.side, work.compressor, shelf, context))

    async def _prepare(
        self, side: SideCalls, compressor: Compressor | None, shelf: PreparedTextCache, context: Context
    ) -> None:
        try:
            numbers = await compute(True, next_fold, context)
            if self._summarizes:
                with suppress(ApiError):  # the side model's window is unknown just now
                    await summarize(side, shelf, context, numbers, now=False)
            if compressor and compressor.available:
                for number, text in await compute(True, list, _prose(shelf, context, numbers)):
                    kept = await asyncio.wrap_future(_COMPRESSING.submit(compressor.compress, text, _RATE))
                    shelf.put(context, PreparedText((number,), kept or "", "compressed", "llmlingua"))
        finally:
            shelf.busy, self._jobs = False, self._jobs - 1


def _prose(shelf: PreparedTextCache, context: Context, numbers: Sequence[int]) -> Iterator[tuple[int, str]]:
    """The newest prose that a fold would have room for, less what has been tried."""
    tried = {digest.numbers[0] for digest in shelf.find(context, "compressed", numbers)}
    # The words that are always kept make a text longer than its rate alone would.
    room = int(min(1.2 * PROSE_SHARE * context.budget, _MOST_PROSE))
    for number in reversed(numbers[-_LOOK_BACK:]):
        if room < _LEAST_PROSE:
            return
        if _is_long_prose(context.transcript[number]):
            text = excerpt(context.text(number), number, room, context.count)
            room -= (size := context.count(text))
            if number not in tried and size >= _LEAST_PROSE // 2:
                yield number, text


def _is_long_prose(message: Message) -> bool:
    if message not in _VERDICTS:
        text = message.text
        least = _LEAST_TYPED if message.role == "user" and not is_observation(text) else _LEAST_PROSE
        long = min(message.tokens, len(text) // 4) >= least
        _VERDICTS[message] = long and is_prose(text) and not BASE64.search(text)
    return _VERDICTS[message]


def prepared(shelf: PreparedTextCache, context: Context) -> PreparedTexts:
    """What is ready now. Nothing waits for the rest."""
    numbers = {number for item in context.view for number in item.numbers}
    digests = [digest for digest in shelf.find(context, "summarized", numbers) if digest.text]
    numbers.difference_update(*(digest.numbers for digest in digests))
    room = PROSE_SHARE * context.budget
    for digest in sorted(shelf.find(context, "compressed", numbers), reverse=True):
        if 0 < (size := context.count(digest.text)) <= room:
            room -= size
            digests.append(digest)
    return {digest.numbers[0]: digest for digest in digests}
