"""The lines and names that a fold could keep."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from threading import Lock

import numpy as np
from cachetools import LRUCache, cached

from pinfold.compiler.analysis.facts import CHARACTERS, KEY, NAME, Ints, facts, keys, superseded
from pinfold.compiler.ranking.features import Features, Floats, Mentions
from pinfold.core.context import Context
from pinfold.core.view import Item

# Older messages are reached by recall alone, so a fold's work does not grow with the conversation.
_MOST_MESSAGES = 1200
_MOST_TOKENS = 250_000
_MOST_PER_MESSAGE = 30_000
_LINE_TOKENS = 5  # its indentation, its end and its share of the marks around it


@dataclass(frozen=True)
class Candidates:
    """Arrays with a row for each distinct line and name. A line is placed where it last stood, a name where first."""

    numbers: Ints
    mentions: Ints
    """Rows of `Facts.mentions`."""
    tokens: Floats
    features: Features

    def __len__(self) -> int:
        return len(self.numbers)

    def only(self, rows: Ints) -> "Candidates":
        features = {name: values[rows] for name, values in self.features.items()}
        return Candidates(self.numbers[rows], self.mentions[rows], self.tokens[rows], features)


def horizon(context: Context, numbers: Sequence[int]) -> Sequence[int]:
    """The newest of these messages, as many as a fold looks at."""
    start, tokens = len(numbers), 0
    while start and len(numbers) - start < _MOST_MESSAGES and tokens < max(_MOST_TOKENS, 2 * context.budget):
        start -= 1
        tokens += min(context.transcript[numbers[start]].tokens, _MOST_PER_MESSAGE)
    return numbers[start:]


def candidates(context: Context, numbers: Sequence[int], taken: frozenset[int], features: Set[str]) -> Candidates:
    """What these messages hold that the view will not show once all those `taken` are folded."""
    rest = [item for item in context.view if taken.isdisjoint(item.numbers)]
    standing = [item.number for item in rest if item.number is not None]
    table = Mentions(context, sorted({*numbers, *standing}, key=context.rank))
    in_view = np.concatenate([np.zeros(0, np.int64), *(_shown(context, item) for item in rest)])
    shown = np.isin(table.rows[:, KEY], in_view)
    of_mention = np.array(table.numbers)[table.position]
    stale = np.isin(of_mention, list(superseded(context, table.numbers))) & ~table.is_name
    places = table.places(np.isin(of_mention, numbers) & ~shown & ~stale)
    rows = table.rows[places]
    density = np.array([known.density for known in table.facts])[table.position[places]]
    tokens = np.where(rows[:, NAME] >= 0, 1 + rows[:, CHARACTERS] / 4.2, _LINE_TOKENS + rows[:, CHARACTERS] * density)
    return Candidates(of_mention[places], rows, tokens, table.features(places, shown, features))


def _shown(context: Context, item: Item) -> Ints:
    if item.text is None and item.number is not None:
        return facts(context, item.number).mentions[:, KEY]
    return _keys(item.text or "")


@cached(LRUCache(2**24, getsizeof=lambda found: found.nbytes + 200), key=hash, lock=Lock())
def _keys(text: str) -> Ints:
    """A block stands for many turns. The cache holds hashes only, so it has nothing to erase."""
    return np.array(keys(text), np.int64)
