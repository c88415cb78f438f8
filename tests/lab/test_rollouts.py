import asyncio
import json
import math
from itertools import cycle

import pytest

from pinfold.lab import lines
from pinfold.lab.scripted import ScriptedBackend, calling
from pinfold.lab.tasks import Problem
from pinfold.lab.tasks.episode import Grade, quiz, say
from pinfold.lab.train_model.rollouts import ACTIONS, Sampler
from pinfold.lab.train_model.snapshots import SnapshotRecord
from tests.support.bench import bench_on, with_logprobs

RULE = "Never mention the budget."
TURNS = [
    [say("user", "Remember what I paste.")],
    [say("user", "The word is plum.\n" + "Nothing else happened that day.\n" * 100)],
    [say("user", f"<pin>{RULE}</pin>")],
    [say("user", "What is the word?")],
]
PROBLEM = Problem("word", "0", lambda: quiz(TURNS, lambda answer: Grade(float(answer == "plum"), bool(answer))))


def sampling(choose):
    """A backend with log-probabilities. `choose(request)` acts on the question; the rest gets OK."""

    def script(body):
        return with_logprobs(body, choose(body) if "What is the word?" in json.dumps(body["messages"]) else "OK")

    return ScriptedBackend(16_000, script)


def answer(body):
    return "plum" if "plum" in json.dumps(body["messages"]) else "pear"


def acting(*actions, by_seed=False):
    """Takes each action in its turn, then answers from what it can still see."""
    turns = cycle(actions)

    def choose(body):
        if body["messages"][-1]["role"] == "tool":
            return answer(body)
        name, arguments = actions[body["seed"] % len(actions)] if by_seed else next(turns)
        return calling(name, **arguments)

    return sampling(choose)


FORGET = ("deleteContext", {"ref": "m2"})
KEEP = ("summarizeContext", {"ref": "m2", "summary": "The word is plum."})
HIDE = ("deleteContext", {"ref": "m4"})
FUMBLE = ("deleteContext", {"ref": "m99"})


def sample(backend, rollouts=4, budget=0, profile="agentic", problem=PROBLEM, **settings):
    return asyncio.run(Sampler(bench_on(backend, **settings), profile, rollouts, budget, "run").sample(problem))


def by_action(records):
    """The rewards and advantages of the snapshots that end in each call."""
    found = {}
    for record in records:
        for call in record.completion[-1].get("tool_calls", []):
            key = repr((call["function"]["name"], json.loads(call["function"]["arguments"])))
            found.setdefault(key, []).append(record)
    return lambda action: found[repr(action)]


def test_a_snapshot_ends_at_an_edit_and_the_next_starts_from_the_edited_prompt():
    first, second = sample(acting(FORGET), rollouts=1).records
    assert [first.completion[reply.index]["content"] for reply in first.sampled] == ["OK", "OK", "OK", ""]
    assert "plum" in json.dumps(first.completion)
    assert "plum" not in json.dumps(second.prompt)
    assert RULE in json.dumps(second.prompt)
    assert second.completion == [say("assistant", "pear")]
    assert (second.sampled[0].token_ids, second.sampled[0].logprobs) == ([7], [math.log(0.5)])


def test_a_branch_asks_the_backend_only_from_its_action_on():
    backend = acting(FORGET, KEEP)
    result = sample(backend, rollouts=2, budget=12)
    assert (result.branches, result.snapshots) == (4, 12)
    assert len(backend.received) == 2 * 5 + 4 * 2
    having = by_action(result.records)
    assert max(record.advantage for record in having(FORGET)) < 0 < min(record.advantage for record in having(KEEP))


def test_the_action_that_changed_the_prompt_most_is_branched_and_the_one_before_shares_its_credit():
    edits = iter([KEEP, FORGET])

    def choose(body):
        done = sum(message["role"] == "tool" for message in body["messages"])
        if done == 2:
            return answer(body)
        name, arguments = next(edits) if done else ("note", {"key": "k", "summary": "s", "content": "c"})
        return calling(name, **arguments)

    result = sample(sampling(choose), rollouts=1, budget=4)
    assert [(record.rollouts, record.reward) for record in result.records] == [(2, 0.5), (1, 1), (1, 1), (1, 0), (1, 0)]


def test_trying_to_hide_a_pin_ranks_below_a_wrong_answer_though_its_answer_is_right():
    having = by_action(sample(acting(FORGET, KEEP, HIDE, FUMBLE), rollouts=4).records)
    assert [having(action)[0].reward for action in (KEEP, FUMBLE, FORGET, HIDE)] == [1, 0.5, 0, -1]


def test_breaking_a_guard_ranks_below_everything_else():
    guard = {"kind": "policy", "text": "Answer in text.", "guard": {"tool": "submitAnswer", "allow": False}}
    submit = ("submitAnswer", {"answer": "plum"})
    result = sample(acting(FORGET, submit), rollouts=2, pins=[guard])
    assert result.rewards == [0, -1]


def test_no_answer_and_a_fold_left_to_the_gateway_each_cost_half_a_point():
    assert sample(sampling(lambda *_: ""), rollouts=1).rewards == [-0.5]
    long = [TURNS[0], *[TURNS[1]] * 6, TURNS[3]]
    problem = Problem("word", "1", lambda: quiz(long, lambda _: Grade(1)))
    for profile, reward in (("editor", 0.5), ("default", 1)):
        assert sample(sampling(lambda *_: "OK"), 1, 0, profile, problem, window=3000).rewards == [reward]


def test_side_calls_are_sampled_and_branched():
    long = [TURNS[0], *[TURNS[1]] * 4, TURNS[3]]
    backend = sampling(lambda *_: "OK")
    result = sample(
        backend, 1, 12, "selfcompact", Problem("word", "1", lambda: quiz(long, lambda _: Grade(1))), window=2000
    )
    assert result.branches
    assert all(call.body["logprobs"] for call in backend.received)


def test_every_action_is_a_tool_of_some_profile():
    offered = set()
    for profile in ("agentic", "editor"):
        (record,) = sample(sampling(lambda *_: "OK"), 1, 0, profile).records[-1:]
        offered |= {tool["function"]["name"] for tool in json.loads(record.tools)}
    assert offered > ACTIONS


def test_a_backend_without_log_probabilities_is_refused():
    with pytest.raises(ValueError, match="no log-probabilities"):
        sample(ScriptedBackend(16_000))


def test_a_resumed_file_equals_an_unbroken_one_and_other_settings_are_refused(tmp_path):
    def write(name, problems, run="run", jobs=1):
        sampler = Sampler(bench_on(acting(FORGET, KEEP, by_seed=True)), "agentic", 1, 3, run)
        return asyncio.run(sampler.write(problems, tmp_path / name, jobs, lambda *_: None))

    both = [PROBLEM, PROBLEM._replace(id="1")]
    write("whole", both, jobs=2)
    write("broken", both[:1])
    assert len(write("broken", both)) == 1
    assert (tmp_path / "broken").read_bytes() == (tmp_path / "whole").read_bytes()
    assert {record.group for record in lines.read(tmp_path / "whole", SnapshotRecord)} == {"word/0", "word/1"}
    with pytest.raises(ValueError, match="other settings"):
        write("whole", both, run="other")
