"""Prepares for the next fold: the facts of its messages and, where they are wanted, summaries and compressed prose."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

from pinfold.backends.llmlingua.compressor import Compressor, compress_off_loop
from pinfold.compiler.analysis.timeline import study_ahead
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
from pinfold.policies.context import SideCalls

START_MARK = 0.55
"""The share of the budget from which a fold is near enough to prepare for."""
PROSE_SHARE = 0.1
"""Of the budget. Compressed prose takes its room in a fold from exact lines and names."""

_RATE = 0.5  # the share of words that the compressor is asked to keep
_LEAST_PROSE = 120  # tokens
_LEAST_TYPED = 400  # anything shorter is the user's own wording rather than a pasted document
_MOST_PROSE = 3000  # several seconds of a CPU
_LOOK_BACK = 200  # messages
_VERDICTS: WeakKeyDictionary[Message, bool] = WeakKeyDictionary()  # every turn looks at the same messages again


def is_fold_near(context: Context) -> bool:
    return context.size >= START_MARK * context.budget


async def prepare_fold(
    side: SideCalls, cache: PreparedTextCache, context: Context, compressor: Compressor | None, summarizes: bool
) -> None:
    await compute(True, study_ahead, context)
    if not (summarizes or compressor):
        return
    numbers = await compute(True, next_fold, context)
    if summarizes:
        with suppress(ApiError):  # the side model's window is unknown just now
            await summarize(side, cache, context, numbers, now=False)
    if compressor and compressor.available:
        for number, text in await compute(True, list, _prose(cache, context, numbers)):
            kept = await compress_off_loop(compressor, text, _RATE)
            cache.put(context, PreparedText((number,), kept or "", "compressed", "llmlingua"))


def _prose(cache: PreparedTextCache, context: Context, numbers: Sequence[int]) -> Iterator[tuple[int, str]]:
    """The newest prose that a fold would have room for, less what has been tried."""
    tried = {prepared.numbers[0] for prepared in cache.find(context, "compressed", numbers)}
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


def ready_texts(cache: PreparedTextCache, context: Context) -> PreparedTexts:
    """The summaries and compressed prose that a fold could use now. Nothing waits for the rest."""
    numbers = {number for item in context.view for number in item.numbers}
    texts = [prepared for prepared in cache.find(context, "summarized", numbers) if prepared.text]
    numbers.difference_update(*(prepared.numbers for prepared in texts))
    room = PROSE_SHARE * context.budget
    for prepared in sorted(cache.find(context, "compressed", numbers), reverse=True):
        if 0 < (size := context.count(prepared.text)) <= room:
            room -= size
            texts.append(prepared)
    return {prepared.numbers[0]: prepared for prepared in texts}
