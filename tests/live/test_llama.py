"""The OpenAI SDK, through the gateway and PostgreSQL, to llama.cpp. The model proves the protocol, not quality."""

import httpx2
import openai
import pytest

from tests.support.llama import Llama
from tests.support.process import Process
from tests.support.rig import build_log, say, user

pytestmark = pytest.mark.live

RULE = "Never deploy on a Friday without asking Noor."
PIN = "The release is frozen until ticket REL-204 closes."
SEARCH = '<tool_call>\n{"name": "searchContext", "arguments": {"query": "door"}}\n</tool_call>'


def sdk(url, **headers):
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0, default_headers=headers).chat.completions


def complete(client, stream, **request):
    request |= {"temperature": 0}
    if not stream:
        return client.create(**request)
    with client.stream(**request, stream_options={"include_usage": True}) as events:
        events.until_done()
        return events.current_completion_snapshot


@pytest.fixture
def narrow(postgres):
    """The gateway is not told the window, so it must learn it from the server."""
    with Llama(window=1024) as llama, Process(llama.url, postgres.url()) as served:
        yield llama, served


def test_a_conversation_of_several_windows_is_served_with_its_pins_and_from_the_cache(narrow):
    llama, served = narrow
    served.http.post("/api/v1/pins", json={"kind": "state", "text": PIN, "conversation": "long"}).raise_for_status()
    client = sdk(f"{served.origin}/v1", **{"X-Pinfold-Conversation": "long"})
    messages, usages = [{"role": "system", "content": "You watch a build. Answer briefly."}], []
    for number in range(40):
        messages.append(user(f"Any errors here?\n{build_log(number, lines=4)}" if number else RULE))
        completion = complete(client, number % 2, model=llama.model, messages=messages, max_tokens=4)
        assert completion.choices[0].message.content
        messages.append({"role": "assistant", "content": completion.choices[0].message.content})
        usages.append(completion.usage)

    with pytest.raises(openai.BadRequestError) as refusal:
        sdk(llama.url).create(model=llama.model, messages=messages[:-1], max_tokens=4)
    assert refusal.value.body["n_prompt_tokens"] > 3 * llama.window

    turns = served.rows("/conversations/long/turns")
    assert [(turn["window"], turn["rounds"]) for turn in turns] == [(llama.window, 1)] * len(usages)
    for turn in turns:
        sent = served.read(f"/turns/{turn['id']}/sent").content
        rendered = httpx2.post(f"{llama.root}/apply-template", content=sent, trust_env=False).json()["prompt"]
        assert RULE in rendered and PIN in rendered

    edited = {event["turn"] for event in served.rows("/conversations/long/events", type="edit.*")}
    cached = [usage.prompt_tokens_details.cached_tokens for usage in usages]
    for turn, hit, previous in zip(turns[1:], cached[1:], usages, strict=False):
        assert hit >= previous.prompt_tokens or turn["id"] in edited
    assert edited and sum(cached) > sum(usage.prompt_tokens for usage in usages) / 2


@pytest.fixture(scope="module")
def roomy(postgres):
    """A window with room for tools, and a cap that stops the model from searching again and again."""
    profiles = '{"default": {"max_rounds": 2, "recall": false}}'
    with Llama(window=2048) as llama, Process(llama.url, postgres.url(), profiles=profiles) as served:
        yield llama, served


@pytest.mark.parametrize("stream", [False, True])
def test_the_models_search_runs_in_a_hidden_round(roomy, stream):
    llama, served = roomy
    shell = {"type": "function", "function": {"name": "shell", "parameters": {"type": "object"}}}
    call = {"id": "call_1", "type": "function", "function": {"name": "shell", "arguments": '{"command": "make"}'}}
    output = "the door code is 4471\n".join(["still waiting for the linker\n" * 300] * 2)
    messages = [
        user("Run the build."),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": output},
        say("The build is done."),
        # A model this small does not follow an order to search, but it does continue a pattern.
        *[user("Search again."), say(SEARCH)] * 2,
        user("Search again."),
    ]
    name = f"search-{stream}"
    client = sdk(f"{served.origin}/v1", **{"X-Pinfold-Conversation": name})
    completion = complete(client, stream, model=llama.model, messages=messages, tools=[shell], max_tokens=36)

    [turn] = served.rows(f"/conversations/{name}/turns")
    [hidden] = served.read(f"/turns/{turn['id']}/reply", round=0).json()["choices"][0]["message"]["tool_calls"]
    assert hidden["function"]["name"] == "searchContext"
    result = served.read(f"/turns/{turn['id']}/sent", round=1).json()["messages"][-1]
    assert result["tool_call_id"] == hidden["id"] and "the door code is 4471" in result["content"]
    assert turn["status"] == "completed" and completion.choices[0].finish_reason
    assert all(call.function.name == "shell" for call in completion.choices[0].message.tool_calls or [])
    first = served.read(f"/turns/{turn['id']}/reply", round=0).json()["usage"]["prompt_tokens"]
    assert completion.usage.prompt_tokens_details.cached_tokens >= first
