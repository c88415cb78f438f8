"""Labels what each fold could have kept with what the agent went on to use."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from pinfold.compiler.candidates import Candidates, Features, Floats
from pinfold.compiler.facts import AGENT, KEY, TRAITS, facts
from pinfold.compiler.strategy import Strategy
from pinfold.core.context import Context
from pinfold.core.profile import Profile
from pinfold.lab.replay import Compiler, Recording
from pinfold.wire.chat import Parser

HORIZON = 0.5
"""In budgets. A use this far ahead counts for 1/e: by then another fold has had its say."""


@dataclass(frozen=True)
class Examples:
    """One fold's candidates."""

    features: Features
    need: Floats
    """0 if a candidate was not needed, and 1 if it was all that the very next reply needed."""


@dataclass
class _Watcher(Strategy):
    offers: list[Candidates] = field(default_factory=list)

    def odds(self, offer: Candidates) -> Floats:
        self.offers.append(offer)
        return super().odds(offer)


def examples(recording: Recording, parser: Parser, budget: int) -> list[Examples]:
    watcher = _Watcher()
    compiler = Compiler(parser, Profile(recall=False), watcher)
    whole = Context(recording.messages, (), budget, parser.count)
    found = []
    for turn in recording.turns:
        compiler(recording.messages[:turn], budget)
        found += [Examples(offer.features, _needs(whole, turn, offer)) for offer in watcher.offers[-1:] if len(offer)]
        watcher.offers.clear()
    return found


def _needs(whole: Context, turn: int, offer: Candidates) -> Floats:
    """A candidate is needed if the agent uses it before a tool shows it again. Needs of one reply share their weight."""
    waiting = {key: at for at, key in enumerate(offer.mentions[:, KEY].tolist())}
    need, elapsed = np.zeros(len(offer)), 0.0
    for number in range(turn, len(whole.transcript)):
        mentions = facts(whole, number).mentions
        used = set(mentions[mentions[:, TRAITS] & AGENT.value != 0, KEY].tolist())
        met = {key: waiting.pop(key) for key in mentions[:, KEY].tolist() if key in waiting}
        needed = [at for key, at in met.items() if key in used]
        kinds = Counter(offer.features["name"][needed].tolist())
        for at in needed:
            need[at] = np.exp(-elapsed / HORIZON) / kinds[offer.features["name"][at]] ** POWER
        elapsed += min(whole.transcript[number].tokens / whole.budget, 0.3)
        if elapsed > 4 * HORIZON:
            break
    return need


POWER = 1.25
