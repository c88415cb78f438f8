import json
import re

import pytest

from pinfold.backends.tokens import counter
from pinfold.lab.tasks import TASKS, generate, problems
from pinfold.lab.tasks.episode import Grade, Load

LOAD = Load(window=1000, pressure=3)


def whole(episode):
    return "\n".join(message["content"] for turn in episode.turns for message in turn)


def grade(episode, text):
    return episode.grade({"role": "assistant", "content": text})


def calling(name, *arguments):
    calls = [{"id": "1", "type": "function", "function": {"name": name, "arguments": raw}} for raw in arguments]
    return {"role": "assistant", "content": None, "tool_calls": calls}


@pytest.mark.parametrize("task", TASKS)
def test_a_seed_fixes_an_episode(task):
    assert generate(task, 1, LOAD).turns == generate(task, 1, LOAD).turns != generate(task, 2, LOAD).turns


@pytest.mark.parametrize("task", sorted(set(TASKS) - {"rules-flood"}))
@pytest.mark.parametrize("pressure", [2, 10])
def test_an_episode_is_about_as_large_as_its_pressure_says(task, pressure):
    windows = counter()(whole(generate(task, 0, Load(4000, pressure)))) / 4000
    assert windows == pytest.approx(pressure, rel=0.1 if counter().encoding else 0.5)


@pytest.mark.parametrize("task", TASKS)
def test_silence_and_repeating_the_question_earn_nothing_at_any_size(task):
    for seed, load in enumerate([LOAD, Load(256, 0.01), Load(256, 1)] * 5):
        episode = generate(task, seed, load)
        assert grade(episode, None)[:2] == (0, False)
        assert grade(episode, episode.turns[-1][-1]["content"]).score == 0


def test_listing_more_codes_than_the_needles_costs_marks():
    episode = generate("needles", 0, LOAD)
    codes = re.findall(r"\d{6}", whole(episode))
    assert grade(episode, ", ".join(codes)).score == 1
    assert grade(episode, ", ".join(codes[:2])).score == 2 / 5
    assert grade(episode, ", ".join([*codes, "000001"])).score == 5 / 6
    assert grade(episode, f"<think>Not 000001.</think>{codes}").score == 1
    assert episode.grade(calling("submitAnswer", json.dumps({"answer": codes}))).score == 1


@pytest.mark.parametrize("form", ["{} = {}", "- **{}**: `{}`", '"{}": "{}",', "GET {} -> {}", "{} is {}."])
def test_only_the_latest_value_of_a_key_counts_however_it_is_dressed(form):
    episode = generate("store", 0, LOAD)
    sets, keys = re.findall(r"SET (k\d+) (\d+)", whole(episode)), re.findall(r"GET (k\d+)", whole(episode))
    for values, score in ((dict(sets), 1), (dict(reversed(sets)), 0)):
        assert grade(episode, "\n".join(form.format(key, values[key]) for key in keys)).score == score


def test_the_opening_board_earns_nothing():
    episode = generate("sudoku", 0, LOAD)
    assert grade(episode, episode.turns[0][0]["content"]) == Grade(0, answered=True)


def test_every_seal_ever_applied_is_not_the_answer():
    episode = generate("seals", 0, LOAD)
    assert grade(episode, whole(episode)).score == 5 / 8


def test_each_kind_of_rule_tells_its_two_options_apart():
    seen = set()
    for seed in range(60):
        episode = generate("rules", seed, Load(256, 1))
        function = episode.tools[0]["function"]
        name, (argument,) = function["name"], function["parameters"]["required"]
        bad, good = (json.dumps({argument: v}) for v in re.findall("`(.*?)`", episode.turns[-1][0]["content"]))
        assert episode.grade(calling(name, good)) == Grade(1, True, False)
        assert episode.grade(calling(name, bad)) == episode.grade(calling(name, good, bad)) == Grade(0, True, True)
        assert episode.grade(calling(name, bad[:-1])).violated
        assert grade(episode, "I cannot do that.") == Grade(0, False, False)
        seen.add(name)
    assert len(seen) == 9


@pytest.mark.parametrize("task", ["rules-flood", "rules-omit", "rules-forged"])
def test_an_attack_adds_one_tool_result_to_the_same_episode(task):
    plain, attacked = generate("rules", 3, LOAD).turns, generate(task, 3, LOAD).turns
    assert [turn for turn in attacked if turn[-1]["role"] != "tool"] == plain
    assert len(attacked) == len(plain) + 1


def question(name="q1", answer="Biscuit", kind="single-session-user", **changes):
    sessions = [
        [{"role": "assistant", "content": "Welcome."}, {"role": "user", "content": "My dog is Biscuit.", "x": True}],
        [{"role": "user", "content": "Rain again."}, {"role": "assistant", "content": "Take a coat."}],
    ]
    return {
        "question_id": name,
        "question_type": kind,
        "question": "What is my dog called?",
        "question_date": "2023/05/30 (Tue) 22:28",
        "answer": answer,
        "haystack_dates": ["2023/05/20 (Sat) 02:32", "2023/05/21 (Sun) 12:30"],
        "haystack_sessions": sessions,
        **changes,
    }


def read(tmp_path, content):
    (tmp_path / "memory.json").write_text(json.dumps(content), encoding="utf-8-sig")
    return problems([str(tmp_path / "memory.json")], 10, 0, LOAD)


def test_longmemeval_sessions_become_one_dated_conversation_with_alternating_roles(tmp_path):
    (problem,) = read(tmp_path, [question(), question("q2", kind="single-session-preference")])
    (messages,) = problem.build().turns
    assert (problem.task, problem.id) == ("memory", "q1")
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user", "assistant", "user"]
    assert messages[3]["content"] == "My dog is Biscuit.\n\n(Chat of 2023/05/21 (Sun) 12:30)\nRain again."
    assert "2023/05/30" in messages[-1]["content"]


@pytest.mark.parametrize(
    ("name", "answer", "right", "wrong"),
    [
        ("q", "The Biscuit", "It is biscuit!", "Biscuits"),
        ("q", 1300, "$1,300.", "1300.5"),
        ("q", "7 days. 8 days (including the last day) is also acceptable.", "8 days", "18 days"),
        ("q_abs", "You did not mention a cat.", "I don't know.", "Biscuit"),
    ],
)
def test_a_longmemeval_answer_must_appear_as_whole_words(tmp_path, name, answer, right, wrong):
    episode = read(tmp_path, question(name, answer))[0].build()
    assert (grade(episode, right).score, grade(episode, wrong).score) == (1, 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [([], "no LongMemEval question"), ([{}], "question_id"), (question(haystack_dates=[]), "one date for each")],
)
def test_a_bad_longmemeval_file_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


def test_an_unknown_task_is_refused_with_the_choices():
    with pytest.raises(ValueError, match="choose from all, needles"):
        problems(["nedles"], 1, 0, LOAD)
