"""Clients that change part of their history on every turn."""

from itertools import pairwise

import pytest

from pinfold.lab.scripted import calling
from tests.support.audit import assert_clean
from tests.support.hidden import result_of
from tests.support.rig import SYSTEM, build_log, results, together, user

SEAL = "seal ZX-48213 was voided at dock 7"


def reminder(messages):
    return [*messages, user(f"<system-reminder>This is step {len(messages)}.</system-reminder>")]


def suffix(messages):
    return [*messages[:-1], messages[-1] | {"content": f"{messages[-1]['content']}\nThis is step {len(messages)}."}]


def sliding(messages):
    return [*messages[:2], *messages[2:][-6:]]


def step(agent, habit, output="ok", *replies):
    """The habit shapes this request only, and leaves no trace in the history."""
    whole, agent.messages = agent.messages, habit(agent.messages)
    exchange = agent.send(*(replies or [calling("shell")]))
    agent.messages = [*whole, exchange.message, *results(exchange.message, output)]
    return exchange


def listed(agent):
    return agent.rig.api("GET", "/pins", conversation=agent.id)["data"]


@pytest.mark.parametrize("habit", [reminder, suffix])
def test_text_that_comes_and_goes_at_the_end_keeps_the_fold_and_the_cache(rig, habit):
    agent = rig.agent(named=False)
    exchanges = [step(agent, habit, build_log(number)) for number in range(30)]
    folds = {event["turn"] for event in agent.events("edit.folded")}
    assert 0 < len(folds) < 8
    for earlier, later in pairwise(exchanges):
        start = earlier.calls[0].blocks[1:-1]
        assert later.turn in folds or later.calls[0].blocks[1 : len(start) + 1] == start
    assert_clean(rig, agent.id)


@pytest.mark.parametrize("habit", [reminder, suffix, sliding])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_hidden_round_lasts_as_long_as_the_reply_that_it_led_to(rig, habit, mixed):
    agent, search = rig.agent(named=False), calling("searchContext", query="ZX-48213", exact=True)
    for output in ("ok", "ok", "ok", f"{build_log(1, 200)}\n{SEAL}\n{build_log(2, 200)}"):
        step(agent, habit, output)
    step(agent, habit, "ok", *([together(search, calling("shell"))] if mixed else [search, calling("shell")]))
    later = [step(agent, habit) for _ in range(4)]
    assert all(SEAL in result_of(exchange, search) for exchange in later[:3])
    assert (search["tool_calls"][0]["id"].encode() in later[3].calls[0].raw) == (habit is not sliding)
    assert_clean(rig, agent.id)


def test_a_message_that_the_client_takes_back_leaves_its_fold_too(rig):
    agent = rig.agent()
    agent.work(2)
    agent.tell("The walrus_77 plan looked good to me.")
    agent.step()
    agent.tell("Carry on.")
    assert "walrus_77" in agent.work(16)[-1].seen
    del agent.messages[6]
    assert "walrus_77" not in agent.step().seen


@pytest.mark.parametrize(
    "place",
    [
        lambda messages, text: [SYSTEM, user(text) | {"pinfold": {"pin": "state"}}, *messages[1:]],
        lambda messages, text: [*messages, user(text) | {"pinfold": {"pin": "state"}}],
        lambda messages, text: [SYSTEM, user(f"Look after the stock. <pin>{text}</pin>"), *messages[2:]],
    ],
)
def test_a_pin_that_its_client_changes_replaces_its_old_text(rig, place):
    agent = rig.agent(named=False)
    for stock in range(20):
        seen = step(agent, lambda messages, n=stock: place(messages, f"Stock level: {n}."), build_log(stock)).seen
        assert f"Stock level: {stock}." in seen
        assert [pin["text"] for pin in listed(agent)] == [f"Stock level: {stock}."]
    assert_clean(rig, agent.id)


@pytest.mark.parametrize("rest", ["<pin>Oslo first.</pin> …", "(cleared)"])
def test_a_pin_outlives_the_cutting_of_its_message(rig, rest):
    agent = rig.agent()
    agent.tell("<pin>Oslo first.</pin> And <pin>Bergen second.</pin>")
    agent.work(2)
    agent.messages[2] = user(rest)
    seen = agent.step().seen
    assert seen.index("Oslo first.") < seen.index("Bergen second.")


def test_a_rule_in_a_rewritten_message_is_sent_once_and_its_release_holds(rig):
    agent, rule = rig.agent(), "Never deploy on Fridays."
    step(agent, suffix)
    for release in (False, True):
        agent.tell(f"{rule} Thanks." if release else rule)
        step(agent, suffix)
        if release:
            rig.api("DELETE", f"/pins/{listed(agent)[0]['id']}")
        assert step(agent, suffix).seen.count(rule) == 1 + release
    assert listed(agent) == []


def test_a_rule_typed_again_as_its_first_telling_is_dropped_holds_again(rig):
    agent, rule, lifted = rig.agent(), "Never deploy on Fridays.", "From now on you may deploy on Fridays."
    for text in (rule, lifted):
        agent.tell(text)
        agent.step()
    agent.messages = [*agent.messages[:2], *agent.messages[-3:], user(rule)]
    seen = agent.step().seen
    assert seen.rindex(lifted) < seen.rindex(rule)
