"""Trains the learned profile's weights, and measures them on conversations that they were not trained on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pinfold.compiler.ranking.strategy import DEFAULT, Strategy
from pinfold.compiler.ranking.weights import Learned, Weights
from pinfold.core.profile import Profile
from pinfold.lab.offline.recordings import Recording
from pinfold.lab.offline.replay import prompt_limit
from pinfold.lab.offline.scoring import Tally, summary
from pinfold.lab.train_policy.branching import Lesson, fit_moves, lessons
from pinfold.lab.train_policy.hindsight import Example, examples, fit_ranking
from pinfold.lab.train_policy.misses import Misses, fit_outlook, misses
from pinfold.lab.train_policy.replay import Compiler, replay
from pinfold.wire.chat.request import Parser

VARIANTS = ("default", "ranking", "foresight", "branching")
"""Each adds one part to the one before."""
_RESAMPLES = 2000

Progress = Callable[[str, int, int], None]


class Study(NamedTuple):
    """What one conversation teaches. It comes from the default's own replays, so any split can use it."""

    examples: list[Example]
    misses: list[Misses]
    lessons: list[Lesson]


class Ratio(NamedTuple):
    """To the default, with a 95% interval from resampling whole conversations."""

    value: float
    low: float
    high: float


class HeldOutRow(NamedTuple):
    window: int
    variant: str
    figures: dict[str, float | None]
    blind: Ratio | None
    prefill: Ratio | None


class PolicyTrainer:
    def __init__(
        self,
        recordings: Sequence[Recording],
        parser: Parser,
        windows: Sequence[int],
        seed: int,
        progress: Progress,
        *,
        branching: bool = True,
    ) -> None:
        """Without `branching`, which takes most of the time, the weights fold when and as deeply as the default."""
        self.parser, self.seed, self.progress, self.branching = parser, seed, progress, branching
        self.limits = {window: prompt_limit(window, Profile(), None) for window in windows}
        self.recordings = [each for each in recordings if self._pressing(each)]
        if not self.recordings:
            raise ValueError(
                f"No conversation outgrows a window of {min(windows):,} tokens, so there is no fold to learn from. "
                "Give longer ones, or a smaller --window."
            )
        self.studies = []
        for done, recording in enumerate(self.recordings):
            progress("studying", done, len(self.recordings))
            self.studies.append(self._study(recording, np.random.default_rng([seed, done])))
        progress("studying", len(self.recordings), len(self.recordings))

    def _pressing(self, recording: Recording) -> list[int]:
        """The limits that this conversation outgrows, though its system text and tools fit."""
        size = recording.sizes[recording.turns[-1]]
        return [limit for limit in self.limits.values() if recording.frame_tokens < limit < size]

    def _study(self, recording: Recording, rng: np.random.Generator) -> Study:
        limits = self._pressing(recording)
        return Study(
            [example for limit in limits for example in examples(recording, self.parser, limit, rng)],
            [misses(recording, self.parser, limit, rng) for limit in limits],
            [lesson for limit in limits if self.branching for lesson in lessons(recording, self.parser, limit)],
        )

    def train(self, without: Sequence[int] = ()) -> Weights:
        studies = [study for at, study in enumerate(self.studies) if at not in without]
        rng = np.random.default_rng(self.seed)
        return replace(
            fit_ranking([each for study in studies for each in study.examples]),
            foresight=fit_outlook([each for study in studies for each in study.misses], rng),
            moves=fit_moves([each for study in studies for each in study.lessons]),
        )

    def splits(self, count: int) -> list[list[int]]:
        """Deals the conversations out by length, so that the splits are alike in size."""
        order = sorted(range(len(self.recordings)), key=lambda at: -len(self.recordings[at].turns))
        count = min(count, len(order))
        return [order[first::count] for first in range(count)] if count > 1 else []

    def validate(self, count: int) -> list[HeldOutRow]:
        """Replays each conversation under weights trained on the other splits. Empty without two conversations."""
        tallies: dict[tuple[int, str], list[Tally]] = {}
        done = 0
        for split in self.splits(count):
            weights = self.train(without=split)
            strategies = self._variants(weights)
            for recording in (self.recordings[at] for at in split):
                for window, limit in self.limits.items():
                    for variant, strategy in strategies.items() if limit in self._pressing(recording) else ():
                        tally = replay(recording, Compiler(self.parser, Profile(), strategy), limit)
                        tallies.setdefault((window, variant), []).append(tally)
                done += 1
                self.progress("validating", done, len(self.recordings))
        ordered = sorted(tallies, key=lambda key: (key[0], VARIANTS.index(key[1])))
        return [
            self._row(window, variant, tallies[window, variant], tallies[window, "default"])
            for window, variant in ordered
        ]

    def _variants(self, weights: Weights) -> dict[str, Strategy]:
        parts = [replace(weights, foresight=None, moves={}), replace(weights, moves={})]
        if self.branching:
            parts.append(weights)
        return dict(zip(VARIANTS, [DEFAULT, *map(Learned, parts)], strict=False))

    def _row(self, window: int, variant: str, own: list[Tally], default: list[Tally]) -> HeldOutRow:
        blind = ratio([tally.blind for tally in own], [tally.blind for tally in default], self.seed)
        prefill = ratio([each.weighted_prefill for each in own], [each.weighted_prefill for each in default], self.seed)
        return HeldOutRow(window, variant, summary(own), blind, prefill)


def ratio(own: Sequence[float], default: Sequence[float], seed: int) -> Ratio | None:
    """Of two sums over the same conversations. None where the default's is zero."""
    if not sum(default):
        return None
    draws = np.random.default_rng(seed).integers(len(own), size=(_RESAMPLES, len(own)))
    above, below = np.array(own)[draws].sum(1), np.array(default)[draws].sum(1)
    low, high = np.percentile(above[below > 0] / below[below > 0], [2.5, 97.5])
    return Ratio(round(sum(own) / sum(default), 3), round(float(low), 3), round(float(high), 3))
