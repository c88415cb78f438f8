"""The lines and names that a fold could keep."""

from collections.abc import Set
from dataclasses import dataclass
from threading import Lock

import numpy as np
from cachetools import LRUCache, cached

from pinfold.compiler.analysis.facts import CHARACTERS, KEY, NAME, Ints, keys
from pinfold.compiler.analysis.timeline import Timeline
from pinfold.compiler.ranking.features import Features, Floats, Mentions
from pinfold.core.view import Item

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


def candidates(timeline: Timeline, features: Set[str]) -> Candidates:
    """The lines and names in the messages to choose from, less those that the view will show anyway."""
    table = Mentions(timeline)
    in_view = np.concatenate([np.zeros(0, np.int64), *(_shown(timeline, item) for item in timeline.staying)])
    shown = np.isin(table.keys, in_view)[table.group]
    stale = np.isin(table.numbers, list(timeline.superseded))[table.position] & ~table.is_name
    places = table.places(np.isin(table.numbers, timeline.numbers)[table.position] & ~shown & ~stale)
    numbers, rows = np.array(table.numbers)[table.position[places]], table.rows[places]
    density = np.array([known.density for known in table.facts])[table.position[places]]
    tokens = np.where(rows[:, NAME] >= 0, 1 + rows[:, CHARACTERS] / 4.2, _LINE_TOKENS + rows[:, CHARACTERS] * density)
    return Candidates(numbers, rows, tokens, table.features(places, shown, features))


def _shown(timeline: Timeline, item: Item) -> Ints:
    if item.text is None and item.number is not None:
        return timeline.facts[item.number].mentions[:, KEY]
    return _keys(item.text or "")


@cached(LRUCache(2**24, getsizeof=lambda found: found.nbytes + 200), key=hash, lock=Lock())
def _keys(text: str) -> Ints:
    """A block stands for many turns. The cache holds hashes only, so it has nothing to erase."""
    return np.array(keys(text), np.int64)
