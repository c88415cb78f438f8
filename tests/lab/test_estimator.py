import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.lab.estimator import BranchPoint, Decision, Group, advantages, cut, entropy, sensitivity


def path(**sensitivities):
    return [Decision(name, value) for name, value in sensitivities.items()]


def worked_tree():
    """
    a - b - c   1        a: (1 + 0 + 1) / 3    b: (1 + 0) / 2
    |   '-- e   0
    '-- f - g   1
    d           0
    """
    group = Group()
    trunk = group.add(path(a=0.1, b=0.5, c=0.9), 1)
    group.add(path(d=None), 0)
    group.add(path(e=5), 0, at=BranchPoint(trunk, 2))
    group.add(path(f=5, g=None), 1, at=BranchPoint(trunk, 1))
    return group


def test_a_snapshot_earns_the_mean_of_the_rollouts_through_it():
    earned = {credit.data: (credit.reward, credit.rollouts) for credit in worked_tree().credits()}
    assert earned == {"a": (2 / 3, 3), "b": (0.5, 2), "c": (1, 1), "d": (0, 1), "e": (0, 1), "f": (1, 1), "g": (1, 1)}


def test_advantages_are_standardised_over_snapshots_not_rollouts():
    # In 42nds the rewards are 28, 21, 42, 0, 0, 42, 42: mean 25, variance (9 + 16 + 3 * 289 + 2 * 625) / 7 = 306.
    expected = [deviation / math.sqrt(306) for deviation in (3, -4, 17, -25, -25, 17, 17)]
    assert [credit.advantage for credit in worked_tree().credits()] == pytest.approx(expected, abs=1e-5)


def test_equal_rewards_teach_nothing():
    assert advantages([0.1 + 0.2, 0.3, 0.3]) == [0, 0, 0]
    assert Group().credits() == []


def test_branches_start_at_the_most_sensitive_actions_and_never_branch_again():
    group, chosen = worked_tree(), []
    for point in group.branch_points(budget=11):
        chosen.append(point.snapshot.data)
        group.add(path(new=99), 0, at=point)
    assert chosen == ["c", "b", "a", "c"]


def test_long_branches_use_up_the_budget_sooner():
    group, chosen = worked_tree(), []
    for point in group.branch_points(budget=11):
        chosen.append(point.snapshot.data)
        group.add(path(x=1, y=None), 0, at=point)
    assert chosen == ["c", "b"]


def test_branching_ends_without_budget_or_actions_or_results():
    assert list(worked_tree().branch_points(budget=7)) == []
    assert len(list(worked_tree().branch_points(budget=9))) == 2
    group = Group()
    group.add(path(answer=None), 1)
    assert list(group.branch_points(budget=128)) == []


def test_a_right_answer_with_a_violation_ranks_below_a_wrong_one():
    group = Group()
    trunk = group.add(path(a=1, b=1), 1)
    group.add(path(c=None), -1)
    group.add(path(d=None), 1, violated=True, at=BranchPoint(trunk, 1))
    assert {credit.data: credit.reward for credit in group.credits()} == {"a": -1, "b": 1, "c": -1, "d": -3}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(-(10**6), 10**6).map(lambda n: n / 100), st.booleans()), min_size=1, max_size=9))
def test_no_violator_is_reinforced_or_outranks_a_clean_rollout(outcomes):
    group = Group()
    for reward, violated in outcomes:
        group.add([Decision(violated)], reward, violated)
    bad = [credit.advantage for credit in group.credits() if credit.data]
    good = [credit.advantage for credit in group.credits() if not credit.data]
    assert all(advantage <= 0 for advantage in bad)
    assert all(b < g for b in bad for g in good)


def test_a_reward_that_is_not_a_number_is_refused():
    with pytest.raises(ValueError, match="finite"):
        Group().add(path(a=1), math.nan)


def test_a_rollout_is_cut_after_each_closing_action():
    assert cut("abXcXXd", str.isupper) == [list("abX"), list("cX"), ["X"], ["d"]]
    assert cut("aX", str.isupper) == [list("aX")]


def test_entropy_reads_the_top_ten_of_the_first_twenty_tokens():
    coin, sure = [math.log(0.5)] * 2, [0.0, -math.inf]
    assert entropy([coin, sure]) == pytest.approx(math.log(2) / 2)
    assert entropy([sure] * 20 + [coin] * 5) == 0
    assert entropy([[math.log(0.05)] * 20]) == pytest.approx(math.log(20) / 2)
    assert entropy([]) == 0


def test_sensitivity_adds_the_change_in_length_to_the_rise_in_entropy():
    assert sensitivity(1000, 250, 0.9, 0.4) == pytest.approx(1.25)
    assert sensitivity(1000, 1100, 0.2, 0.4) == pytest.approx(-0.1)
