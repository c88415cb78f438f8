import asyncio

import pytest

from pinfold.gateway.settings import Settings
from pinfold.lab.offline.recordings import Recording, Reference, recording
from pinfold.lab.offline.replay import BASELINES, Replayer
from pinfold.lab.train_policy.replay import EngineRun, Replay, replay
from tests.support.rig import build_log, say, user
from tests.support.runs import PROFILE, TASK, editing, parsed, parser, step, work

LINE = "    total = sum(row.amount for row in rows)"
SHORT = Recording(
    "short", parsed([user(f"See acct_991:\n{LINE}"), say("Ok."), user("Go."), say(f"acct_991 new_1\n{LINE}")])
)


def test_references_are_the_earlier_names_and_lines_that_a_reply_uses():
    assert SHORT.references == {1: [], 3: [Reference("acct_991", True), Reference(LINE.strip(), False)]}


def test_a_line_that_a_viewer_showed_with_its_number_is_a_reference():
    viewed = Recording("viewed", parsed([user(f"  12\t{LINE}"), say(LINE)]))
    assert Reference(LINE.strip(), False) in viewed.references[1]


def test_a_history_that_is_never_edited_has_a_prefill_of_one_and_loses_nothing():
    figures = replay(SHORT, lambda history, _: history, limit=1).figures()
    assert (figures["prefill"], figures["sent"], figures["blind_turns"], figures["unfit_turns"]) == (1, 100, 0, 2)


def test_dropping_the_opening_costs_its_references_and_the_cache():
    tally = replay(SHORT, lambda history, _: history[-1:], limit=1)
    assert (tally.pressed, tally.blind, tally.lost_names, tally.lost_lines) == (2, 1, 1, 1)
    assert tally.prefill == SHORT.messages[0].tokens + SHORT.messages[2].tokens


@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_always_fits_and_keeps_calls_with_their_results(name):
    recording = Recording("long", parsed([TASK, *work(20), *step(build_log(1, 900), command="x"), *work(20)]))
    playing = Replay(recording, BASELINES[name](parser), 2000)
    while not playing.finished:
        playing.step()
        roles = [message.role for message in playing.prompt]
        assert roles == ["user", *["assistant", "tool"] * (len(roles) // 2)]
    assert playing.tally.pressed > 30
    assert not playing.tally.unfit


def test_the_default_loses_fewer_names_than_masking_at_a_fraction_of_its_prefill():
    recording = Recording("editing", parsed(editing(1, 120)))
    ours, masking = (scored(recording, name, 8000) for name in ("default", "masking"))
    assert ours.lost_names < masking.lost_names
    assert ours.prefill < masking.prefill / 3


def test_a_fork_goes_on_as_its_origin_does_and_leaves_it_alone():
    playing = Replay(Recording("long", parsed([TASK, *work(20)])), EngineRun(parser, PROFILE), 2000)
    for _ in range(9):
        playing.step()
    fork = playing.fork()
    for each in (fork, playing):
        while not each.finished:
            each.step()
    assert fork.tally == playing.tally


def scored(recording, name, window, **profiles):
    return asyncio.run(Replayer(Settings(profiles=profiles), parser, window).score(recording, name))


def test_a_profiles_budget_is_a_ceiling():
    tally = scored(Recording("long", parsed([TASK, *work(20)])), "small", 30_000, small={"budget": 1000})
    assert tally.sent <= 1000 * tally.turns < tally.received


def test_a_replay_counts_the_tools_that_the_gateway_adds_to_a_prompt():
    tools = [{"type": "function", "function": {"name": "shell"}}]
    long = recording("long", {"messages": [TASK, *work(40)], "tools": tools}, parser)
    added, plain = (scored(long, "mine", 8000, mine={"proxy_tools": on}) for on in (True, False))
    assert added.pressed
    assert added.unfit == plain.unfit == 0
    assert added.sent != plain.sent


def test_a_turn_that_the_gateway_refuses_counts_as_unfit():
    messages = [{"role": "system", "content": build_log(1, 300)}, TASK, *work(2)]
    tally = scored(recording("crowded", {"messages": messages}, parser), "default", 1000)
    assert tally.unfit == tally.turns == 2


def test_a_replay_under_defer_tools_pays_for_the_round_that_loads_a_tool():
    functions = [{"name": name, "description": "Runs it. " * 80, "parameters": {}} for name in ("shell", *"abcdefgh")]
    chat = {"messages": [TASK, *work(6)], "tools": [{"type": "function", "function": each} for each in functions]}
    runs = [recording("whole", chat, parser), recording("first", chat | {"messages": chat["messages"][:2]}, parser)]
    (lean, first), (plain, _) = (
        [scored(run, "mine", 30_000, mine={"defer_tools": on}) for run in runs] for on in (True, False)
    )
    assert lean.turns == plain.turns and lean.sent < plain.sent
    assert first.turns == 1 and first.sent > parser.count(functions[0]["description"])
