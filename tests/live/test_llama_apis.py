"""Anthropic's SDK and OpenAI's, through the gateway, to llama.cpp's own `/v1/messages` and `/v1/responses`."""

import json

import anthropic
import pytest

from tests.live.test_llama import PIN, RULE, SEARCH
from tests.support.llama import Llama
from tests.support.rig import build_log, running, say, user

pytestmark = pytest.mark.live

SYSTEM = "You watch a build. Answer briefly."


@pytest.fixture(scope="module")
def llama():
    with Llama(window=2048) as llama:
        yield llama


@pytest.fixture(scope="module")
def rig(llama, tmp_path_factory):
    """The gateway is not told the window. A cap on rounds stops the model from searching again and again."""
    settings = {
        "upstream": llama.url,
        "upstream_api": "client",
        "profiles": {"default": {"max_rounds": 2, "recall": False}},
    }
    with running(f"sqlite:///{tmp_path_factory.mktemp('llama')}/log.db", **settings) as rig:
        yield rig


def ask_messages(rig, headers, stream, **request):
    client = anthropic.Anthropic(base_url=rig.origin, api_key="none", max_retries=0, default_headers=headers).messages
    request = {"system": SYSTEM, "max_tokens": 4, "extra_body": {"temperature": 0}, **request}
    if not stream:
        return client.create(**request)
    with client.stream(**request) as events:
        return events.get_final_message()


def ask_responses(rig, headers, stream, model, messages):
    request = {"model": model, "instructions": SYSTEM, "input": messages, "max_output_tokens": 4, "temperature": 0}
    reply = rig.sdk(default_headers=headers).responses.create(**request, store=False, stream=stream)
    return list(reply)[-1].response if stream else reply


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_a_conversation_is_folded_and_sent_in_the_clients_own_api(llama, rig, api):
    rig.api("POST", "/pins", {"kind": "state", "text": PIN, "conversation": api})
    headers, messages = {"X-Pinfold-Conversation": api, "X-Pinfold-Budget": "500"}, []
    for number in range(14):
        messages.append(user(f"Any errors here?\n{build_log(number, lines=4)}" if number else RULE))
        if api == "messages":
            said = ask_messages(rig, headers, number % 2, model=llama.model, messages=messages).content[0].text
        else:
            said = ask_responses(rig, headers, bool(number % 2), llama.model, messages).output_text
        assert said
        messages.append(say(said))

    turns = rig.api("GET", f"/conversations/{api}/turns")["data"]
    assert {(turn["window"], turn["rounds"]) for turn in turns} == {(llama.window, 1)}
    assert max(turn["tokens_sent"] for turn in turns) <= 500 < turns[-1]["tokens_received"] / 2
    assert sum(turn["tokens_cached"] for turn in turns) > sum(turn["tokens_sent"] for turn in turns) / 2
    for body in (json.loads(rig.sent(turn["id"])) for turn in turns):
        system, history = (body["system"], body["messages"]) if api == "messages" else (body["input"][0], body["input"])
        assert PIN in str(system) and RULE in str(history)


def test_the_count_is_the_servers_own(llama, rig):
    request = {"model": llama.model, "system": SYSTEM, "messages": [user("Is the build green?")]}
    usage = ask_messages(rig, {}, False, **request).usage
    counted = anthropic.Anthropic(base_url=rig.origin, api_key="none").messages.count_tokens(**request)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_the_models_search_runs_in_a_hidden_round(llama, rig, stream):
    call = {"type": "tool_use", "id": "toolu_1", "name": "shell", "input": {"command": "make"}}
    output = "the door code is 4471\n".join(["still waiting for the linker\n" * 300] * 2)
    messages = [
        user("Run the build."),
        {"role": "assistant", "content": [call]},
        user([{"type": "tool_result", "tool_use_id": "toolu_1", "content": output}]),
        say("The build is done."),
        # A model this small does not follow an order to search, but it does continue a pattern.
        *[user("Search again."), say(SEARCH)] * 2,
        user("Search again."),
    ]
    name, tools = f"search-{stream}", [{"name": "shell", "input_schema": {"type": "object"}}]
    request = {"model": llama.model, "messages": messages, "tools": tools, "max_tokens": 36, "system": anthropic.omit}
    reply = ask_messages(rig, {"X-Pinfold-Conversation": name}, stream, **request)

    [turn] = rig.api("GET", f"/conversations/{name}/turns")["data"]
    *_, asked, answered = json.loads(rig.sent(turn["id"], round=1))["messages"]
    (hidden,), (result,) = asked["content"], answered["content"]
    assert hidden["name"] == "searchContext" and result["tool_use_id"] == hidden["id"]
    assert "the door code is 4471" in result["content"]
    assert all(block.name == "shell" for block in reply.content if block.type == "tool_use")
