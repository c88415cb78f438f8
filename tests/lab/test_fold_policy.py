import random

import numpy as np
import pytest

from pinfold.compiler.ranking.strategy import DEFAULT, LINE_WEIGHTS, NAME_WEIGHTS, FoldSignals
from pinfold.compiler.ranking.weights import CHOICES, Forest, Learned, Tree, Weights, to_move
from pinfold.lab.offline.recordings import Recording
from pinfold.lab.train_policy.fold_policy import Lesson, PolicyTrainer, fit_moves, lessons, ratio
from pinfold.lab.train_policy.hindsight import boost, examples, fit_outlook, fit_ranking, misses
from pinfold.lab.train_policy.replay import EngineRun, replay
from tests.support.runs import PROFILE, TASK, editing, parsed, parser, step, work


def commenting(seed):
    """An agent with a habit that the default does not expect: it only ever uses names from comments."""
    messages = [TASK]
    for n in range(40):
        code = [f"total = total + the weight of thing_{seed}x{n}x{k} by {k}" for k in range(12)]
        code.insert(6, f"# the reason for this is in memo_{seed}x{n}x0 on the shelf")
        quoted = f"See memo_{seed}x{n - 9}x0." if n >= 9 else None
        messages += step("\n".join(code), text=quoted, command=f"show {n}")
    return Recording(str(seed), parsed(messages))


def test_hindsight_learns_a_habit_and_loses_less_on_a_conversation_it_has_not_seen():
    rng = np.random.default_rng(0)
    folds = [fold for seed in range(4) for fold in examples(commenting(seed), parser, 2000, rng)]
    learned = Learned(fit_ranking(folds))
    before, after = (replay(commenting(9), EngineRun(parser, PROFILE, *strategy), 2000) for strategy in ([], [learned]))
    assert before.blind >= 10
    assert after.blind < before.blind / 2


def test_hindsight_keeps_the_default_ranking_where_what_it_learns_does_not_carry_over():
    rng = np.random.default_rng(0)
    one, other = (examples(run, parser, 1500, rng)[:8] for run in (commenting(0), Recording("", parsed(editing(0)))))
    assert len(one) == len(other) == 8
    assert fit_ranking(one + other) == Weights(1, NAME_WEIGHTS, LINE_WEIGHTS) != fit_ranking(one + one)


def revisiting(seed):
    """An agent that goes back to old files at random, and says which one a step before it edits it."""
    rng, messages = random.Random(seed), [TASK]
    parts = ["bar", "cor", "del", "fen", "gal", "ton", "vik", "lum"]
    topics = rng.sample([first + second for first in parts for second in parts], 60)
    lines = {topic: [f"keep the {topic} total of row {k} above its floor" for k in range(5)] for topic in topics}
    for topic in topics:
        messages += step("\n".join(lines[topic]), "read", path=f"src/{topic}.txt")
    for n, topic in enumerate(rng.choices(topics, k=30)):
        messages += [*step("word " * 400, command=f"run {n}"), *step("word " * 400, command=f"test {n}")]
        messages += step("ok", text=f"Next is the {topic} part.", command=f"wait {n}")
        messages += step("done", "edit", path=f"src/{topic}.txt", old="\n" + rng.choice(lines[topic]), new="x")
    return Recording(str(seed), parsed(messages))


def test_foresight_learns_a_cue_that_no_fold_could_use_and_loses_less_on_a_conversation_it_has_not_seen():
    rng = np.random.default_rng(0)
    outlook = fit_outlook([misses(revisiting(seed), parser, 5000, rng) for seed in range(3)], rng)
    learned = Learned(Weights(1, NAME_WEIGHTS, LINE_WEIGHTS, foresight=outlook))
    before, after = (replay(revisiting(9), EngineRun(parser, PROFILE, *strategy), 5000) for strategy in ([], [learned]))
    assert before.blind >= 10
    assert after.blind < before.blind / 2


def test_too_few_misses_teach_no_foresight():
    rng = np.random.default_rng(0)
    assert fit_outlook([misses(Recording("", parsed([TASK, *work(30)])), parser, 3000, rng)], rng) is None


def test_a_boosted_forest_gives_the_odds_of_a_rule_that_takes_two_features():
    rng = np.random.default_rng(0)
    names, columns = [f"f{n}" for n in range(20)], rng.random((20, 4000), np.float32)
    corner = (columns[0] > 0.5) & (columns[1] < 0.5)
    labels = rng.random(4000) < np.where(corner, 0.6, 0.05)
    forest = Forest(boost(names, columns[:, :3000], labels[:3000], np.ones(3000), rng))
    chance = 1 / (1 + np.exp(-forest(dict(zip(names, columns[:, 3000:], strict=True)))))
    assert chance[corner[3000:]].mean() == pytest.approx(0.6, abs=0.08)
    assert chance[~corner[3000:]].mean() == pytest.approx(0.05, abs=0.03)


def test_a_tree_with_one_split_for_each_level_reads_the_answers_as_the_bits_of_its_leaf():
    forest = Forest([Tree([(name, 0.5) for name in "abcd"], list(range(16)))])
    bits = {name: np.arange(16) >> (3 - level) & 1 for level, name in enumerate("abcd")}
    assert forest(bits).tolist() == list(range(16))


def test_where_nothing_is_needed_again_branching_credits_the_fold_that_saves_prefill():
    taught = lessons(Recording("", parsed([TASK, *work(100)])), parser, 3000)

    def mean(name):
        return np.mean([each.gain for each in taught if CHOICES[each.choice] == name])

    assert mean("deeper") > 0 > mean("lighter")


def test_moves_follow_the_gains_in_each_kind_of_moment_once_there_are_enough_lessons():
    calm, busy = (FoldSignals(1.1, 0.2, 0.2, 0, False, flag) for flag in (False, True))
    best = {calm: CHOICES.index("deeper"), busy: CHOICES.index("lighter")}
    taught = [Lesson(moment, choice, 1 if choice == best[moment] else -1) for moment in best for choice in (2, 3, 4)]
    few, many = (Learned(Weights(1, {}, {}, fit_moves(taught * times))) for times in (1, 200))
    assert all(many.move(moment) == to_move(choice, moment) for moment, choice in best.items())
    assert few.move(calm) == few.move(busy) == DEFAULT.move(calm)


def test_held_out_weights_do_not_depend_on_the_held_out_conversation():
    def trained(other):
        runs = [Recording("", parsed(editing(seed, 25))) for seed in (1, other)]
        return PolicyTrainer(runs, parser, [2000], 0, lambda *_: None)

    first, second = trained(2), trained(3)
    assert first.splits(4) == [[0], [1]]
    assert first.train(without=[1]) == second.train(without=[1])
    assert first.train() != second.train()


def test_an_interval_is_a_point_where_all_conversations_agree_and_wide_where_they_do_not():
    assert ratio([4, 8, 2], [8, 16, 4], 0) == (0.5, 0.5, 0.5)
    assert ratio([0, 8], [4, 4], 0) == (1, 0, 2)
    assert ratio([1], [0], 0) is None
