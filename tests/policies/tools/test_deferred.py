import json
from contextlib import ExitStack
from itertools import pairwise

import pytest

from pinfold.lab.scripted import calling
from pinfold.policies.base import Deferral, Offer
from pinfold.policies.default import DefaultPolicy
from tests.support.rig import TOOLS, running
from tests.support.sdk_agents import AGENTS
from tests.support.sides import RULE

DEFERRING = {"profiles": {"default": {"defer_tools": True}, "plain": {}}}
SCHEMA = {"type": "object", "properties": {"to": {"type": "string", "description": "Where it goes."}}}
MANUAL = "Read the manual of the farm first, and mind the queue of the other builds. " * 12
FUNCTIONS = [{"name": f"farm_{n}", "description": f"Runs job {n}. {MANUAL}", "parameters": SCHEMA} for n in range(40)]
"""About 250 tokens each, and more than two windows in all."""
MANY = {
    "chat": [{"type": "function", "function": function} for function in FUNCTIONS],
    "responses": [{"type": "function", **function} for function in FUNCTIONS],
    "messages": [{"name": f["name"], "description": f["description"], "input_schema": SCHEMA} for f in FUNCTIONS],
}


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    """A gateway that defers tools, whose backend speaks the given API."""
    with ExitStack() as stack:
        folder = tmp_path_factory.mktemp("deferred")
        yield {
            api: stack.enter_context(running(f"sqlite:///{folder}/{api}.db", upstream_api=api, **DEFERRING))
            for api in AGENTS
        }.get


@pytest.fixture
def agent(on):
    return on("chat").agent(tools=[*TOOLS, *MANY["chat"]])


def load(*names):
    return calling("loadTools", names=list(names))


def sent_tools(call):
    return [tool.get("function", tool) for tool in json.loads(call.raw)["tools"]]


def names(call):
    return [tool["name"] for tool in sent_tools(call)]


def test_without_the_setting_the_error_names_it(on):
    refused = on("chat").agent(tools=MANY["chat"], profile="plain").send()
    assert refused.error["code"] == "protected_context_too_large" and "defer_tools = true" in refused.error["message"]


@pytest.mark.parametrize("api", AGENTS)
@pytest.mark.parametrize("client", AGENTS)
def test_the_model_loads_a_tool_unseen_by_the_client_and_it_stays_loaded(on, client, api):
    agent, tools = AGENTS[client](on(api)), MANY[client]
    for stream, name, before in ((False, "farm_7", []), (True, "farm_9", ["farm_7"])):
        outcome = agent.step("ok", load(name), calling(name, to="noor"), tools=tools, stream=stream)
        assert [call[1:] for call in outcome.calls] == [(name, {"to": "noor"})]
        assert [names(call) for call in outcome.sent] == [[*before, "loadTools"], [*before, name, "loadTools"]]
    last = agent.send("Done.", tools=tools).sent[-1]
    assert names(last) == ["farm_7", "farm_9", "loadTools"]
    assert sent_tools(last)[0]["description"] == FUNCTIONS[7]["description"]
    assert "\nfarm_39: Runs job 39." in sent_tools(last)[-1]["description"]
    events = agent.events("request.tools_deferred")
    assert [set(range(40)) - set(event["data"]["deferred"]) for event in events] == [set(), {7}, {7, 9}]
    assert "farm_" not in str(agent.events())
    agent.assert_audit_is_clean()


def test_a_namespace_keeps_only_its_loaded_members(on):
    agent = AGENTS["responses"](on("responses"))
    tools = [{"type": "namespace", "name": "mcp", "description": "The farm.", "tools": MANY["responses"]}]
    first, second = agent.send(load("mcp__farm_3"), "Loaded.", tools=tools).sent
    assert names(first) == ["loadTools"]
    assert [member["name"] for member in sent_tools(second)[0]["tools"]] == ["farm_3"]


def test_a_long_run_keeps_its_rule_its_search_tools_and_its_prefix(agent):
    agent.tell(RULE)
    agent.step("ok", load("farm_1"), calling("farm_1"))
    exchanges = agent.work(16)
    edited = {event["turn"] for event in agent.events("edit.*")}
    assert edited and all(RULE in exchange.seen for exchange in exchanges) and agent.events("pin.created")
    assert names(exchanges[-1].calls[-1]) == ["shell", "mail", "farm_1", "loadTools", "searchContext", "readChunk"]
    assert all(after.seen.startswith(before.seen) for before, after in pairwise(exchanges) if after.turn not in edited)


def test_a_tool_that_is_called_without_loading_reaches_the_client_and_is_loaded_from_then_on(agent):
    assert agent.step("ok", calling("farm_2")).message["tool_calls"][0]["function"]["name"] == "farm_2"
    assert "farm_2" in names(agent.send("Done.").calls[0])


@pytest.mark.parametrize("loads_first", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_a_guard_blocks_a_deferred_tool(agent, loads_first, stream):
    agent.pin("Jobs go to Noor only.", guard={"tool": "farm_5", "allow": {"properties": {"to": {"const": "noor"}}}})
    loading = [load("farm_5")] if loads_first else []
    exchange = agent.send(*loading, calling("farm_5", to="max"), "I may not.", stream=stream)
    assert exchange.message["content"] == "I may not." and not exchange.message.get("tool_calls")
    assert len(agent.events("guard.blocked")) == 1


def test_the_model_is_told_of_names_that_are_wrong_or_have_no_room(agent):
    exchange = agent.send(load("shell", "farm_x", *(f"farm_{n}" for n in range(40))), "Done.")
    told = json.loads(exchange.calls[1].messages[-1].text)
    assert told["no such tool"] == ["farm_x"] and "farm_39" in told["no room to load"]
    assert set(told["loaded"]) == set(names(exchange.calls[1])) - {"mail", "loadTools"} > {"shell", "farm_0"}


def test_when_room_runs_out_the_tool_used_longest_ago_gives_way(agent):
    for n in range(12):
        exchange = agent.step("ok", load(f"farm_{n}"), calling(f"farm_{n}"))
        assert f"farm_{n}" in names(exchange.calls[-1])
    assert "farm_10" in names(exchange.calls[-1]) and "farm_0" not in names(exchange.calls[-1])


def test_a_tool_that_the_client_chooses_is_sent(agent):
    choice = {"type": "function", "function": {"name": "farm_30"}}
    assert "farm_30" in names(agent.send(calling("farm_30"), tool_choice=choice).calls[0])


def test_a_last_round_that_must_call_has_tools_to_call(on):
    agent = on("chat").agent(tools=MANY["chat"])
    exchange = agent.send(*[load("nothing") for _ in range(7)], calling("farm_0"), tool_choice="required")
    assert "farm_0" in names(exchange.calls[-1]) and "loadTools" not in names(exchange.calls[-1])
    assert exchange.message["tool_calls"]


def test_all_tools_are_sent_where_the_model_could_not_load_one_and_that_is_logged(on):
    agent = on("chat").agent(tools=MANY["chat"][:6])
    assert names(agent.step("ok", "Hello.").calls[0]) == ["loadTools"]
    agent.tell("Give me two answers.")
    assert len(names(agent.send(n=2).calls[0])) == 6
    assert agent.events("request.tools_deferred")[-1]["data"] == {"deferred": []}


def test_a_few_small_tools_go_as_they_came(on):
    exchange = on("chat").agent().send("Hello.")
    assert exchange.calls[0].raw == exchange.request


def test_a_policy_cannot_defer_a_tool(rig, monkeypatch):
    monkeypatch.setattr(DefaultPolicy, "offer", lambda *_: Offer(deferral=Deferral((0, 1), 9, ())))
    assert names(rig.agent().send("Hello.").calls[0]) == ["shell", "mail"]
