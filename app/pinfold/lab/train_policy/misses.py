"""Trains foresight on the default's misses: what a reply used that its prompt lacked."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pinfold.compiler.analysis.facts import KEY, content, line_key
from pinfold.compiler.ranking.candidates import Candidates
from pinfold.compiler.ranking.features import FEATURES, Floats
from pinfold.compiler.ranking.foresight import shortlist
from pinfold.compiler.ranking.weights import Outlook
from pinfold.core.profile import Profile
from pinfold.lab.offline.recordings import Recording
from pinfold.lab.train_policy.replay import Compiler, Replay
from pinfold.lab.train_policy.trees import boost
from pinfold.wire.chat.request import Parser

LEAST_BLIND = 20
"""With fewer blind turns to learn from, there is no foresight."""
_AHEAD = 8  # turns
_FADING = 0.7  # for each turn ahead, since there will be another chance
_TOGETHER = 1.1  # a turn that lacks many things is seldom saved by guessing at each
_UNNEEDED_KEPT = 0.015


class Misses(NamedTuple):
    """Of one conversation under one limit."""

    limit: int
    pressed: int
    blind: int
    features: NDArray[np.float32]
    """A column for each of a sample of the candidates at each turn."""
    saved: Floats
    """The blind turns that recalling it would have saved."""


def misses(recording: Recording, parser: Parser, limit: int, rng: np.random.Generator) -> Misses:
    compiler = Compiler(parser, Profile())
    playing = Replay(recording, compiler, limit)
    open_offers: deque[tuple[Candidates, Floats]] = deque()
    features, savings = [np.zeros((len(FEATURES), 0), np.float32)], [np.zeros(0)]

    def close(leaving: int) -> None:
        while len(open_offers) > leaving:
            offer, saved = open_offers.popleft()
            kept = (saved > 0) | (rng.random(len(offer)) < _UNNEEDED_KEPT)
            features.append(np.array([offer.features[name][kept] for name in FEATURES], np.float32))
            savings.append(saved[kept])

    while not playing.finished:
        playing.step()
        close(0 if compiler.folded else _AHEAD)  # a fold withdraws recalls
        if compiler.context and (offer := shortlist(compiler.context)):
            open_offers.append((offer, np.zeros(len(offer))))
        lost = [hash(each.text) if each.is_name else line_key(content(each.text)) for each in playing.lost]
        for ago, (offer, saved) in enumerate(reversed(open_offers) if lost else ()):
            np.maximum(saved, np.isin(offer.mentions[:, KEY], lost) * _FADING**ago / len(lost) ** _TOGETHER, out=saved)
    close(0)
    return Misses(limit, playing.tally.pressed, playing.tally.blind, np.hstack(features), np.concatenate(savings))


def fit_outlook(found: Sequence[Misses], rng: np.random.Generator) -> Outlook | None:
    saved = np.concatenate([each.saved for each in found])
    needed = saved > 0
    if sum(each.blind for each in found) < LEAST_BLIND or needed.all() or not needed.any():
        return None
    features = np.hstack([each.features for each in found])
    trees = boost(list(FEATURES), features, needed, np.where(needed, saved, 1 / _UNNEEDED_KEPT), rng)
    limits = sorted({each.limit for each in found})
    return Outlook(trees, [(limit, _blind_share([each for each in found if each.limit == limit])) for limit in limits])


def _blind_share(found: Sequence[Misses]) -> float:
    """Never zero, which would make any recall worth its price."""
    return round((sum(each.blind for each in found) + 1) / (sum(each.pressed for each in found) + 1), 6)
