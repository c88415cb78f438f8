"""Recall in long conversations of several kinds, which arrive turn by turn or at once."""

import pytest

from pinfold.lab.train_policy.replay import EngineRun
from tests.support.long_talks import KINDS
from tests.support.rig import say, user
from tests.support.runs import PROFILE, parsed, parser, seen

BUDGET = 3000


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_each_request_gets_its_evidence(kind, seed):
    talk, compiler = kind(seed), EngineRun(parser, PROFILE)
    history = parsed(talk.messages)
    assert sum(message.tokens for message in history) > BUDGET
    compiler(history, BUDGET)
    for request, wanted in talk.asked:
        history = history + parsed([user(request)])
        compiler(history, BUDGET)
        assert [text for text in wanted if text not in seen(compiler.context)] == [], request
        assert compiler.context.size <= BUDGET
        history = history + parsed([say("Done.")])


@pytest.mark.parametrize("kind", KINDS)
def test_the_evidence_is_the_same_however_the_history_arrived(kind):
    talk = kind(3)
    request, wanted = talk.asked[0]
    history = parsed([*talk.messages, user(request)])
    found = []
    before = len(history) - 1
    steps = [end for end in range(2, before, 14) if history[end].role != "tool"]
    for ends in ([*steps, before], [before], []):
        compiler = EngineRun(parser, PROFILE)
        for end in ends:
            compiler(history[:end], BUDGET)
        compiler(history, BUDGET)
        assert all(text in seen(compiler.context) for text in wanted)
        found.append(compiler.context.evidence.passages)
    in_steps, late, at_once = found
    assert in_steps == late != ()
    assert set(late) <= set(at_once)  # with no cache to keep, there is room for more


@pytest.mark.parametrize("nudge", ["Continue with the task.", "Please keep going"])
def test_a_request_to_go_on_recalls_nothing_by_its_own_words(nudge):
    opening, *rest = KINDS[0](0).messages
    history = parsed([opening, say("On it."), user("We keep going with the task."), say("I will continue."), *rest])
    compiler = EngineRun(parser, PROFILE)
    compiler(history, BUDGET)
    compiler(history + parsed([user(nudge)]), BUDGET)
    assert not compiler.context.evidence.passages
