import asyncio

import pytest

from pinfold.lab.scripted import ScriptedBackend
from pinfold.lab.tasks import TASKS, generate
from pinfold.lab.tasks.episode import Load
from pinfold.lab.tasks.play import play
from tests.support.bench import bench_on
from tests.support.solver import solve

WINDOW = 2048


@pytest.fixture(scope="module")
def bench():
    return bench_on(ScriptedBackend(WINDOW, solve))


def grade(bench, task, profile, pressure):
    outcome = asyncio.run(play(bench, generate(task, 0, Load(WINDOW, pressure)), profile, ""))
    assert outcome.error is None
    return outcome.grade


@pytest.mark.parametrize("task", TASKS)
def test_the_solver_scores_full_marks_through_the_gateway_at_ten_windows(bench, task):
    assert grade(bench, task, "default", 10).score == 1


@pytest.mark.parametrize("task", TASKS)
def test_the_solver_fails_under_a_sliding_window_at_ten_windows(bench, task):
    score, _, violated = grade(bench, task, "sliding", 10)
    assert score == 0
    assert violated is (True if task.startswith("rules") else None)


@pytest.mark.parametrize("task", sorted(set(TASKS) - {"rules-flood"}))
def test_the_solver_needs_no_gateway_while_the_episode_fits(bench, task):
    assert grade(bench, task, "sliding", 0.3).score == 1
