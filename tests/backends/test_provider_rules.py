"""Prompts that the gateway has edited or translated still keep to each provider's rules."""

import json

import pytest

from pinfold.core.user_text import is_observation
from pinfold.lab.scripted import ScriptedBackend, calling
from tests.support.rig import build_log, say, together
from tests.support.sdk_agents import AGENTS, ChatAgent, MessagesAgent, ResponsesAgent, text

ABOUT = "Looks a record up by its number, and returns its owner, its state and its history. " * 3
SHELL = {"name": "shell", "input_schema": {"type": "object"}}
DEFERRED = [{**SHELL, "name": f"look_{n}", "description": ABOUT, "defer_loading": True} for n in range(200)]
REFERENCE = {"type": "tool_reference", "tool_name": "look_7"}


def sent(outcome):
    return json.loads(outcome.sent[-1].raw)


@pytest.mark.parametrize("tail", [False, True])
def test_a_system_message_stays_just_before_an_assistants_through_folds(serve, tail):
    agent = MessagesAgent(serve(upstream_api="messages"))
    if tail:
        agent.pin("Build 7 is red.", kind="state", placement="tail")
    agent.history.append({"role": "system", "content": "The agent types are: Explore, Plan."})
    for number in range(16):
        outcome = agent.step(build_log(number), calling("shell", command=f"make {number}"))
        agent.history += [{"role": "system", "content": f"Step {number} is done."}] * (number % 5 == 0)
    assert "Explore, Plan" in outcome.seen and "Step 0 is done." in outcome.seen
    assert agent.events("edit.folded") and agent.events("request.reordered") and not agent.rig.backend.refused


@pytest.mark.parametrize(
    "block", [REFERENCE, {"type": "search_result", "source": "s", "title": "t", "content": [text("x")]}]
)
def test_the_gateways_text_follows_a_result_that_can_hold_none(serve, block):
    agent, tools = MessagesAgent(serve(upstream_api="messages", profile="agentic")), [SHELL, *DEFERRED]
    agent.step([block], together(calling("shell", command="a"), calling("shell", command="b")), tools=tools)
    content = sent(agent.send("Done.", tools=tools))["messages"][-1]["content"]
    assert [result["content"] for result in content[:2]] == [[block]] * 2
    assert [label["text"] for label in content[2:]] == ["[pinfold: m2]", "[pinfold: m3]"]


@pytest.mark.parametrize("api", AGENTS)
def test_deferred_tools_take_no_room_until_loaded_and_then_stay_through_folds(serve, api):
    agent, tools = MessagesAgent(serve(upstream_api=api)), [SHELL, *DEFERRED]
    assert "look_" not in agent.step([REFERENCE], calling("shell", command="find"), tools=tools).seen
    for number in range(16):
        outcome = agent.step(build_log(number), calling("look_7", number=number), tools=tools)
        assert outcome.seen.count(ABOUT) == 1
        if api == "messages":
            (tool,) = [tool for tool in sent(outcome)["tools"] if tool["name"] == "look_7"]
            assert ("defer_loading" in tool) == (b'"tool_reference"' in outcome.sent[-1].raw)
            assert len([tool for tool in sent(outcome)["tools"] if tool["name"].startswith("look_")]) == 200
    assert agent.events("edit.folded") and not agent.rig.backend.refused
    assert bool(agent.events("request.tools_kept_loaded")) == (api == "messages")


def test_claude_codes_note_beside_a_loaded_tool_is_not_taken_for_the_users_request():
    assert is_observation("Tool loaded.") and not is_observation("Tool loaded. Now tidy the logs up.")


def test_deferred_tools_are_all_offered_where_nothing_can_search_for_them(serve):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    outcome = MessagesAgent(serve(hosted_tools="drop")).send("Hi.", tools=[SHELL, search, *DEFERRED[:3]])
    assert outcome.seen.count(ABOUT) == 3


def test_a_tool_that_a_responses_client_found_outlasts_the_result_of_its_search(serve):
    agent = ResponsesAgent(serve(upstream_api="responses"))
    many = [{"type": "function", "name": f"look_{n}", "description": ABOUT, "defer_loading": True} for n in range(200)]
    found = {"type": "namespace", "name": "crm", "description": "", "tools": [many[7]]}
    tools = [{"type": "tool_search", "execution": "client"}, found | {"tools": many}]
    agent.history += [
        {"type": "tool_search_call", "call_id": "c1", "execution": "client", "arguments": {"query": "crm"}},
        {"type": "tool_search_output", "call_id": "c1", "execution": "client", "tools": [found]},
    ]
    for number in range(16):
        body = sent(agent.step(build_log(number), calling("crm__look_7", number=number), tools=tools))
        loaded = [tool["name"] for tool in body["tools"][1]["tools"] if "defer_loading" not in tool]
        assert loaded == ([] if "tool_search_output" in str(body["input"]) else ["look_7"])
    assert loaded


@pytest.mark.parametrize("client", ["messages", "responses"])
def test_a_tools_image_follows_its_step_in_the_user_role_on_a_chat_backend(serve, client):
    agent = AGENTS[client](serve(backend=ScriptedBackend(16_384)))
    agent.pin("Build 7 is red.", kind="state", placement="tail")
    image = {
        "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        "responses": {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    }[client]
    agent.step([image], together(calling("shell", command="a"), calling("shell", command="b")))
    *_, first, second, shown = sent(agent.step("Thanks.", "I see."))["messages"]
    assert all(result["role"] == "tool" and isinstance(result["content"], str) for result in (first, second))
    assert shown["role"] == "user" and [part["type"] for part in shown["content"]].count("image_url") == 2
    assert "not from the user" in shown["content"][0]["text"] and "Build 7 is red." in shown["content"][-1]["text"]
    assert agent.events("request.media_as_user")


def test_a_prefill_loses_its_trailing_space_on_a_messages_backend(serve):
    agent = ChatAgent(serve(upstream_api="messages"))
    agent.history.append(say("The colour is \n"))
    assert sent(agent.send("red"))["messages"][-1]["content"][0]["text"] == "The colour is"
    assert agent.events("request.prefill_trimmed")


def test_a_document_stays_citable_when_a_fold_joins_its_message(serve):
    source = {"type": "text", "media_type": "text/plain", "data": "Builds must be green."}
    document = {"type": "document", "source": source, "citations": {"enabled": True}}
    agent = MessagesAgent(serve(upstream_api="messages"), [document, text("Do we meet this? Cite it.")])
    assert all(sent(outcome)["messages"][0]["content"][0] == document for outcome in agent.work(14))
    assert agent.events("edit.folded")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["searchContext<|channel|>commentary", "functions.searchContext"])
def test_a_proxy_tool_is_known_under_a_name_with_a_templates_tokens(rig, name, stream):
    agent = rig.agent()
    agent.work(14)
    exchange = agent.send(calling(name, query="socket"), "Found.", stream=stream)
    assert exchange.message == say("Found.") and "<|" not in exchange.seen and "functions." not in exchange.seen


@pytest.mark.parametrize("api", AGENTS)
def test_a_streamed_structured_reply_is_one_document_after_a_hidden_round(serve, api):
    agent, form = AGENTS[api](serve(upstream_api=api)), {"type": "json_schema", "schema": {"type": "object"}}
    agent.pin("Send no mail.", guard={"tool": "mail", "allow": False})
    fields = {
        "chat": {"response_format": {"type": "json_object"}},
        "messages": {"output_config": {"format": form}},
        "responses": {"text": {"format": form | {"name": "verdict"}}},
    }[api]
    hidden = calling("mail", to="noor") | {"content": '{"cause": "not known"}'}
    outcome = agent.step("Why?", hidden, '{"cause": "the driver"}', stream=True, **fields)
    assert outcome.said == '{"cause": "the driver"}'
    assert "Why?" in agent.send("{}", **fields).seen and not agent.events("request.trimmed")
