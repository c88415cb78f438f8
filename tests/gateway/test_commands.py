"""In a run, the gateway itself answers `pinfold rules`, `pinfold drop N` and `pinfold keep N`."""

import pytest

from pinfold.lab.scripted import calling
from tests.support.rig import user

RULES = "Never push to main. Always write in British English."


@pytest.fixture
def own(serve):
    rig = serve()
    rig.gateway.services.settings = rig.gateway.settings.for_a_run()
    return rig


def typed(agent, text, **fields):
    agent.tell(text)
    return agent.step("ok", "Very well.", **fields)


def may_push(agent):
    push = calling("shell", command="git push origin main")
    agent.tell("Mend the build.")
    return "tool_calls" in agent.step("ok", push, push).message


@pytest.mark.parametrize("stream", [False, True])
def test_rules_are_listed_with_their_readings_and_keep_their_numbers(own, stream):
    agent = own.agent(project="shop")
    agent.pin("Sign every commit.")
    typed(agent, RULES)
    listed = typed(agent, "pinfold rules", stream=stream)
    assert not listed.calls
    assert "[1] Never push to main. (stops pushes to main)" in listed.message["content"]
    assert "[2] Always write in British English. (only shown to the model)" in listed.message["content"]
    assert "Sign every" not in listed.message["content"]
    assert not may_push(agent)

    assert "[2] Always" in typed(agent, "Pinfold drop 1").message["content"]
    assert may_push(agent)
    assert "There is no rule 3." in typed(agent, "pinfold drop 1, 3").message["content"]
    assert len(own.api("GET", "/pins", conversation=agent.id)["data"]) == 2


def test_a_kept_rule_binds_in_the_projects_next_session_until_it_is_dropped(own):
    first = own.agent(project="shop")
    typed(first, RULES)
    for _ in range(2):
        assert "stops pushes to main; kept" in typed(first, "pinfold keep 1").message["content"]
    assert len([pin for pin in own.api("GET", "/pins")["data"] if pin["source"] == "registry"]) == 1

    assert may_push(own.agent(project="blog"))
    later = own.agent(project="shop")
    assert not may_push(later)
    assert typed(later, "yes").message["tool_calls"]
    shown = [message.role for message in later.step().calls[0].messages if "Never push to main." in message.text]
    assert "user" in shown
    assert "system" not in shown
    typed(later, "pinfold drop 1")
    assert may_push(own.agent(project="shop"))


def test_a_run_counts_a_kept_rule_once(own):
    agent = own.agent(project="shop", run="codex-1")
    typed(agent, RULES)
    typed(agent, "pinfold keep 1")
    typed(agent, "Mend the build.")
    run = own.api("GET", "/runs/codex-1")
    assert (run["rules"], len(run["typed"])) == (2, 2)


def test_only_the_users_whole_message_is_a_command(own):
    agent = own.agent(project="shop")
    typed(agent, RULES)
    assert typed(agent, "What does pinfold drop 1 do?").calls
    agent.step("pinfold drop 1")
    assert agent.step("ok", "Done.").calls
    brief = agent.headers | {"x-pinfold-purpose": "subagent"}
    assert own.chat([user("pinfold drop 1")], headers=brief).calls
    assert not may_push(agent)


def test_a_server_takes_no_command(rig):
    agent = rig.agent(project="shop", run="claude-code-1")
    typed(agent, RULES)
    assert typed(agent, "pinfold drop 1").calls
    assert not may_push(agent)
