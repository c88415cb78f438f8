import json
import random
from itertools import pairwise
from pathlib import Path

import msgspec
import pytest

from pinfold.compiler.ranking.features import FEATURES
from pinfold.compiler.ranking.strategy import DEFAULT, LINE_WEIGHTS, NAME_WEIGHTS, FoldSignals
from pinfold.compiler.ranking.weights import CHOICES, SIGNS, Learned, Weights, load_weights
from pinfold.lab.offline.recordings import Recording
from pinfold.lab.train_policy.replay import EngineRun, replay
from tests.support.rig import user
from tests.support.runs import PROFILE, editing, parsed, parser

RULE = "Never delete anything under the exports folder."


def hostile(seed):
    """Extreme weights. The first few also always want one choice, such as never to fold."""
    rng = random.Random(seed)

    def table(keys):
        return {key: rng.choice([-1e6, 0, 1e6]) for key in keys}

    moves = {CHOICES[seed]: {"constant": 1e6}} if seed < len(CHOICES) else {name: table(SIGNS) for name in CHOICES}
    leaves = [1e6] * 16 if seed % 2 == 0 else list(table(range(16)).values())  # the even ones would recall everything
    foresight = {"trees": [[[[name, 0.5] for name in rng.sample(list(FEATURES), 4)], leaves]], "blind": [[1, 1e-6]]}
    return {"format": 1, "names": table(FEATURES), "lines": table(FEATURES), "moves": moves, "foresight": foresight}


@pytest.mark.parametrize("seed", range(8))
def test_hostile_weights_neither_hide_a_pin_nor_need_the_last_resort(seed):
    history = parsed(
        [*editing(seed, 3), user(f"<pin>{RULE}</pin>"), *editing(seed, 9)[1:], user("Go on."), *editing(9, 25)[1:]]
    )
    compiler, actors = EngineRun(parser, PROFILE, Learned(msgspec.convert(hostile(seed), Weights))), set()
    for end in range(8, len(history)):
        assert any(RULE in message.text for message in compiler(history[:end], 1500))
        assert compiler.context.size <= 1500
        actors |= {edit.actor for edit in compiler.edits}
    assert actors == {compiler.strategy.actor}


def test_a_gateway_with_hostile_weights_sends_every_pin_within_the_window_and_names_the_version(serve, tmp_path):
    path = tmp_path / "hostile.json"
    path.write_text(json.dumps(hostile(0)))
    rig = serve(profiles={"learned": {"weights": path}})
    agent = rig.agent(profile="learned")
    agent.pin("Deploy only to eu-west.")
    agent.tell(f"<pin>{RULE}</pin>")
    agent.step()
    agent.tell("Go on.")
    assert all(RULE in turn.seen and "Deploy only to eu-west." in turn.seen for turn in agent.work())
    assert not rig.backend.refused
    assert {event["actor"] for event in agent.events("edit.folded")} == {f"learned@{load_weights(path).version}"}


@pytest.mark.parametrize("recall", [True, False])
def test_what_foresight_recalls_is_logged_and_only_extends_the_prompt(serve, tmp_path, recall):
    path = tmp_path / "eager.json"
    when_filling = {"trees": [[[["full", 0.75]] * 4, [-99] * 15 + [0]]], "blind": [[1, 0.1]]}
    path.write_text(json.dumps({"format": 1, "names": NAME_WEIGHTS, "lines": LINE_WEIGHTS, "foresight": when_filling}))
    rig = serve(profiles={"learned": {"weights": path, "recall": recall}})
    agent = rig.agent(profile="learned")
    turns = agent.work()
    foreseen = {event["turn"] for event in agent.events("edit.recalled") if "likely to need" in event["reason"]}
    only_foreseen = foreseen - {event["turn"] for event in agent.events("edit.folded")}
    assert bool(only_foreseen) == recall
    for earlier, later in pairwise(turns):
        if later.turn in only_foreseen:
            assert "likely to be needed next" in later.seen.removeprefix(earlier.seen)
            assert later.seen.startswith(earlier.seen)
    audit = rig.api("GET", f"/conversations/{agent.id}/audit")
    assert audit["attribution"]["ok"]
    assert audit["replay"]["ok"]


def test_the_shipped_weights_load_and_carry_their_credit():
    assert "MIT" in load_weights().credit


@pytest.mark.parametrize(("release", "version"), [("0.1.0", "383bf5640e78"), ("0.2.0", "7779d87639c6")])
def test_weights_from_earlier_releases_load_under_their_version_and_fit_a_run(release, version):
    weights = load_weights(Path(__file__).with_name(f"weights-{release}.json"))
    compiler = EngineRun(parser, PROFILE, Learned(weights))
    tally = replay(Recording("", parsed(editing(0, 40))), compiler, 3000)
    assert weights.version == version
    assert tally.pressed > 10
    assert tally.unfit == 0


def test_untrained_weights_decide_as_the_default_does():
    learned = Learned(Weights(1, NAME_WEIGHTS, LINE_WEIGHTS))
    for size in (0.85, 0.98, 1.2):
        for boundary in (False, True):
            moment = FoldSignals(size, 0.3, 0.1, 0, boundary, False)
            assert learned.move(moment) == DEFAULT.move(moment)


def test_the_version_changes_with_any_number_but_not_with_the_credit():
    versions = [
        Weights(1, {"age": age}, {}, credit=credit).version for age, credit in ((1.0, ""), (1.0, "x"), (2.0, ""))
    ]
    assert versions[0] == versions[1] != versions[2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format": 2, "names": {}, "lines": {}}', "format"),
        ('{"format": 1, "names": {"age": 1e300}, "lines": {}}', "names"),
        ('{"format": 1, "names": {"age": NaN}, "lines": {}}', "malformed"),
        ('{"format": 1, "names": {"pins": 1}, "lines": {}}', "'pins' is not known"),
        (" " * 2**21, "over 1 MB"),
        (json.dumps(hostile(0)).replace('[[["', '[[["un'), "'un.*' is not known"),
        (json.dumps(hostile(0)).replace("1000000.0, 1000000.0", "1"), r"length >= 16.*trees"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "w.json").write_text(content)
    with pytest.raises(ValueError, match=cause):
        load_weights(tmp_path / "w.json")
