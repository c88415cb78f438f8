"""`selfcompact`, `budgeted` and `routed`."""

import re

import pytest

from pinfold.lab.scripted import calling
from tests.support.rig import build_log
from tests.support.sides import BUSY, Session, last_text

QUESTIONS = {"selfcompact": "rubric", "budgeted": "merge", "routed": "choice"}


def rubric(closed="yes", stuck="no", evidence="Find out why build"):
    lines = {"CLOSED": closed, "FACTS": "yes", "PROGRESS": "yes", "STUCK": stuck}
    return "\n".join(f'{n}. **{name}**: {says} - "{evidence}"' for n, (name, says) in enumerate(lines.items(), 1))


def test_a_rubric_with_real_quotations_folds_early_and_leaves_no_trace_in_the_prompt(rig):
    session = Session(rig, "selfcompact", rubric=rubric())
    prompt = session.until("edit.summarized")
    (probe,) = session.calls("rubric")
    assert "rubric" in session.reasons("edit.summarized")[0]
    assert "In short" in prompt.text and "CLOSED" not in prompt.text and prompt.tokens < probe.tokens
    before = session.calls("round")[-2]
    assert probe.text.startswith(before.text)


@pytest.mark.parametrize("answer", [rubric(closed="no"), rubric(stuck="yes")])
def test_a_model_that_wants_to_wait_is_asked_every_second_reply_until_the_backstop(rig, answer):
    session = Session(rig, "selfcompact", rubric=answer)
    session.until("edit.summarized", lambda index: build_log(index, 7))
    assert session.reasons("edit.summarized") == ["the prompt reached the backstop"]
    turns = [turn["id"] for turn in session.agent.get("/turns")["data"]]
    asked = [turns.index(event["turn"]) for event in session.agent.events("side.sent") if event["reason"] == "rubric"]
    assert len(asked) > 1 and asked == list(range(asked[0], asked[-1] + 1, 2))
    assert not session.agent.events("policy.failed")


@pytest.mark.parametrize("evidence", ["all the tests have passed", "", "is your last step finished?"])
def test_a_rubric_whose_quotation_is_not_from_the_conversation_folds_nothing(rig, evidence):
    session = Session(rig, "selfcompact", rubric=rubric(evidence=evidence))
    session.until("policy.failed")
    assert "no quotation" in session.reasons("policy.failed")[0]
    assert not session.agent.events("edit.*")


def test_a_result_is_held_back_while_the_model_chooses_and_only_its_choice_is_merged(rig):
    session = Session(rig, "budgeted", merge="I no longer need those.\nMERGE: 1, 2")
    prompt = session.until("edit.summarized")
    (question,) = session.calls("merge")
    result = session.agent.messages[-3]["content"]
    assert result in prompt.text and result not in question.text
    size, budget, held, left = map(int, re.findall(r"\d+", re.search("Your context has.*", question.text)[0]))
    assert size + held + left == budget and held > 150
    blocks = re.findall(r"^\d\. \d+ tokens, from: shell command: (.*)", question.text, re.M)
    calls = [call.arguments for message in prompt.messages for call in message.calls]
    assert [any(f'{block}"' in call for call in calls) for block in blocks] == [False, False] + [True] * (
        len(blocks) - 2
    )
    assert len(blocks) > 2 and "In short" in prompt.text


def test_merging_all_leaves_the_task_a_summary_and_the_new_result(rig):
    prompt = Session(rig, "budgeted", merge="merge: ALL").until("edit.summarized")
    assert [message.role for message in prompt.messages] == ["system", "user", "assistant", "tool"]


def test_merging_none_is_heeded_until_the_prompt_does_not_fit(rig):
    session = Session(rig, "budgeted", merge="MERGE: none")
    session.until("side.completed")
    assert not session.agent.events("edit.*") and not session.agent.events("policy.failed")
    session.until("edit.folded")
    assert not session.calls("summary")


@pytest.mark.parametrize("letter", "ABC")
def test_each_view_is_continued_and_the_one_that_the_model_picks_is_sent(rig, letter):
    def continuation(body):
        return calling("shell", command=f"idea-{'C' if 'In short' in str(body) else 'AB'[len(body['messages']) > 2]}")

    session = Session(rig, "routed", continuation=continuation, choice=f"That one.\nCHOICE: {letter}")
    while not session.calls("choice"):
        assert len(session.agent.messages) < 60
        prompt = session.step()
    views = {
        continuation(call.body)["tool_calls"][0]["function"]["arguments"][-3]: call
        for call in session.calls("continuation")
    }
    assert sorted(views) == ["A", "B", "C"]
    assert [m.body for m in prompt.messages] == [m.body for m in views[letter].messages]
    assert re.findall(r"idea-(.)", last_text(session.calls("choice")[0].body)) == ["A", "B", "C"]
    assert "idea-" not in session.last.response.text


@pytest.mark.parametrize("profile", QUESTIONS)
def test_side_calls_can_be_replayed_and_count_in_the_turns_cost(rig, profile):
    session = Session(rig, profile, rubric=rubric(), merge="MERGE: all", choice="C")
    session.until("edit.summarized")
    turn, calls = rig.api("GET", f"/turns/{session.last.turn}"), session.last.calls
    assert turn["side_calls"] == len(calls) - 1 >= 2
    assert {rig.sent(turn["id"], side=n) for n in range(turn["side_calls"])} == {call.raw for call in calls[:-1]}
    assert turn["cost_prompt"] == sum(call.tokens for call in calls)


@pytest.mark.parametrize("answer", [BUSY, "Noted.\nMERGE: 99\nCHOICE: D", calling("shell")])
@pytest.mark.parametrize("profile", QUESTIONS)
def test_after_a_failure_or_nonsense_the_default_plan_takes_over(rig, profile, answer):
    session = Session(rig, profile, **{QUESTIONS[profile]: answer})
    session.until("policy.failed")
    session.step(build_log(0, 60))
    session.step()
    assert session.agent.events("policy.failed")[0]["actor"] == f"policy:{profile}"
    assert "default" in {event["actor"] for event in session.agent.events("edit.*")}
    assert not rig.backend.refused


@pytest.mark.parametrize("profile", QUESTIONS)
def test_a_model_that_never_cooperates_is_asked_less_and_less(rig, profile):
    session = Session(rig, profile, **dict.fromkeys(("rubric", "merge", "choice", "summary"), "Noted."))
    session.work(30)
    assert 2 <= len({event["turn"] for event in session.agent.events("side.sent")}) <= 4
