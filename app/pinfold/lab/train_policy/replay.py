"""A quick replay that can be forked at any turn, for training. It runs the planner without a gateway around it."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace

from pinfold.compiler.edits import apply
from pinfold.compiler.last_resort import force_fit
from pinfold.compiler.plan import plan
from pinfold.compiler.ranking.strategy import DEFAULT, Strategy
from pinfold.compiler.render import render
from pinfold.compiler.retrieval.evidence import gather, may_need_recall
from pinfold.compiler.retrieval.search import Retriever
from pinfold.core.context import NO_EVIDENCE, Context
from pinfold.core.message import Message
from pinfold.core.profile import Profile
from pinfold.core.view import Edit, Fold, Item
from pinfold.lab.offline.recordings import Recording, Reference
from pinfold.lab.offline.replay import Method, Tally, score_turn
from pinfold.protect.find_pins import add_pins, find_pins, over_cap
from pinfold.wire.chat.request import Parser


@dataclass
class Compiler:
    """The gateway's own steps between parsing and sending. A shallow copy forks it."""

    parser: Parser
    profile: Profile
    strategy: Strategy = DEFAULT
    context: Context | None = None
    edits: Sequence[Edit] = ()
    """The newest turn's edits."""
    retriever: Retriever = field(default_factory=Retriever)

    @property
    def folded(self) -> bool:
        return any(isinstance(edit, Fold) for edit in self.edits)

    def __call__(self, history: Sequence[Message], budget: int) -> Sequence[Message]:
        context = self._extended(history, budget)
        recalls = self.profile.recall and may_need_recall(context)
        context = replace(context, evidence=gather(self.retriever, context) if recalls else NO_EVIDENCE)
        self.edits = []
        for propose in (lambda view: plan(view, self.profile, strategy=self.strategy), force_fit):
            for edit in propose(context):
                context = apply(context, edit)
                self.edits.append(edit)
        self.context = context
        return [self.parser.message(raw) for raw in render([], context)]

    def _extended(self, history: Sequence[Message], budget: int) -> Context:
        before = self.context or Context((), (), budget, self.parser.count)
        new = range(len(before.transcript), len(history))
        pins = before.pins
        for number in new:
            pins = add_pins(pins, find_pins(number, history[number], pins, self.profile, str))
        demoted = over_cap(pins, self.profile, budget, before.count) if pins != before.pins else []
        pins = tuple(pin for pin in pins if pin not in demoted)
        view = (*before.view, *map(Item, new))
        return replace(before, transcript=history, view=view, budget=budget, pins=pins, arrived=new.start)


@dataclass
class Replay:
    """A conversation part of the way through. `limit` is the window, less the room for a reply."""

    recording: Recording
    method: Method
    limit: int
    done: int = 0
    """How many turns."""
    prompt: Sequence[Message] = ()
    lost: Sequence[Reference] = ()
    """What the newest reply used, and its prompt lacked."""
    tally: Tally = field(default_factory=Tally)

    @property
    def finished(self) -> bool:
        return self.done == len(self.recording.turns)

    def fork(self) -> "Replay":
        return replace(self, method=copy(self.method))

    def step(self) -> None:
        recording, turn = self.recording, self.recording.turns[self.done]
        prompt = self.method(recording.messages[:turn], self.limit - recording.frame_tokens)
        previous = recording.prompt(self.prompt) if self.done else None
        tally, self.lost = score_turn(recording, self.done, previous, recording.prompt(prompt), self.limit)
        self.tally += tally
        self.prompt, self.done = prompt, self.done + 1


def replay(recording: Recording, method: Method, limit: int) -> Tally:
    playing = Replay(recording, method, limit)
    while not playing.finished:
        playing.step()
    return playing.tally
