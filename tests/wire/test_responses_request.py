import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.core.errors import ApiError
from pinfold.core.json import dump
from pinfold.wire.api import Target
from pinfold.wire.chat.message import parse_message
from pinfold.wire.chat.upstream import CHAT_API
from pinfold.wire.responses.request import Past, ResponsesRequest

SHELL = {"type": "function", "name": "shell", "parameters": {"type": "object"}}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}
CRM = {"type": "namespace", "name": "crm", "description": "", "tools": [{"type": "function", "name": "mail"}]}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "low"}


def chat(input="Hi", past=None, outputs=None, **body):
    return json.loads(ResponsesRequest({"model": "m", "input": input, **body}).to_chat(past, outputs).chat)


def refusal(*args, **body):
    with pytest.raises(ApiError) as caught:
        chat(*args, **body)
    return caught.value


def say(role, text):
    return {"role": role, "content": text}


def call(id):
    return {"type": "function_call", "call_id": id, "name": "shell", "arguments": '{ "a": 1}'}


def result(id, output="ok"):
    return {"type": "function_call_output", "call_id": id, "output": output}


def names(body):
    return [tool["function"]["name"] for tool in body.get("tools", [])]


def test_a_string_is_one_user_message():
    assert chat() == {"model": "m", "messages": [say("user", "Hi")]}


def test_instructions_and_leading_developer_messages_become_one_system_message():
    items = [say("developer", "B"), say("system", "C"), say("user", "Hi"), say("developer", "Later")]
    assert chat(items, instructions="A")["messages"] == [say("system", "A\n\nB\n\nC"), *items[2:]]


@pytest.mark.parametrize("old", [None, "Old", "Stay"])
@pytest.mark.parametrize("new", [None, "New"])
@pytest.mark.parametrize("lead", [[], [say("developer", "Stay")]])
def test_a_chained_request_inherits_messages_but_not_instructions(old, new, lead):
    first = [*lead, say("user", "Hi")]
    past = Past(chat(first, instructions=old)["messages"], old, [call("a")])
    assert chat([result("a")], past, instructions=new) == chat([*first, call("a"), result("a")], instructions=new)


def test_a_system_message_that_is_only_said_again_is_sent_once():
    lead, other = say("system", "Be brief."), say("system", "Be thorough.")
    past = Past(chat([lead, say("user", "Hi")], instructions="A")["messages"], "A", [])
    assert chat([lead, say("user", "More")], past)["messages"] == [lead, say("user", "Hi"), say("user", "More")]
    assert chat([other, lead], past)["messages"][-2:] == [other, lead]


def test_text_parts_become_a_string_and_images_stay_parts():
    text = {"type": "input_text", "text": "Look"}
    plain, pictured = chat([say("user", [text, text]), say("user", [text, IMAGE])])["messages"]
    assert plain["content"] == "Look\nLook"
    assert pictured["content"][1] == {"type": "image_url", "image_url": {"url": IMAGE["image_url"], "detail": "low"}}


def test_an_image_from_a_tool_stays_in_the_tool_role():
    message = chat([say("user", "Hi"), call("a"), result("a", [IMAGE])])["messages"][-1]
    assert message["role"] == "tool" and message["content"][0]["type"] == "image_url"


def test_reasoning_text_and_parallel_calls_become_one_assistant_message():
    thought = {"type": "reasoning", "id": "rs", "summary": [{"type": "summary_text", "text": "Hm"}]}
    items = [say("user", "Hi"), thought, say("assistant", "Two."), call("a"), call("b"), result("a"), result("b")]
    _, reply, *results = chat(items)["messages"]
    assert (reply["content"], reply["reasoning"], reply["reasoning_content"]) == ("Two.", "Hm", "Hm")
    assert [(c["id"], c["function"]["arguments"]) for c in reply["tool_calls"]] == [(i, '{ "a": 1}') for i in "ab"]
    assert [message["tool_call_id"] for message in results] == ["a", "b"]


def test_another_providers_encrypted_reasoning_adds_no_message():
    sealed = {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "gAAAAAB"}
    assert chat([say("user", "Hi"), sealed]) == chat()


def test_a_result_moves_up_past_a_message_that_parts_it_from_its_call():
    items = [say("user", "Hi"), call("a"), call("b"), result("a"), say("user", "Hurry"), result("b")]
    assert [message["role"] for message in chat(items)["messages"]] == ["user", "assistant", "tool", "tool", "user"]


def test_a_pin_field_reaches_the_chat_message():
    pinned = say("user", "Keep") | {"pinfold": {"pin": "policy"}}
    assert chat([pinned])["messages"] == [pinned]


def test_options_take_their_chat_names_and_unknown_fields_pass():
    schema = {"name": "n", "schema": {"type": "object"}, "strict": True}
    body = chat(
        max_output_tokens=9,
        reasoning={"effort": "low", "summary": "auto"},
        text={"format": {"type": "json_schema", **schema}},
        top_logprobs=2,
        top_k=7,
        store=False,
        metadata={"a": "b"},
        stream_options={"include_obfuscation": False},
    )
    assert body == chat() | {
        "max_tokens": 9,
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": schema},
        "logprobs": True,
        "top_logprobs": 2,
        "top_k": 7,
    }


def test_a_configuration_update_overrides_the_effort():
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    assert chat([update, say("user", "Hi")], reasoning={"effort": "low"}) == chat(reasoning={"effort": "high"})


def test_without_tools_no_tool_field_is_sent():
    assert chat(tools=[], tool_choice="auto", parallel_tool_calls=True) == chat()


def test_every_client_run_tool_is_offered_as_a_function():
    tools = [SHELL, PATCH, CRM, {"type": "apply_patch"}, {"type": "tool_search", "execution": "client"}]
    body = chat(tools=tools)
    assert names(body) == ["shell", "patch", "crm__mail", "apply_patch", "tool_search"]
    assert "start: X" in json.dumps(body["tools"][1])


def test_tools_that_arrive_as_items_are_offered():
    added = {"type": "additional_tools", "role": "developer", "tools": [CRM | {"name": "functions"}]}
    search = {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"query": "crm"}}
    found = {"type": "tool_search_output", "call_id": "s", "execution": "client", "tools": [CRM]}
    body = chat([added, say("developer", "Be brief"), say("user", "Hi"), search, found])
    assert names(body) == ["mail", "crm__mail"]
    assert body["messages"][0]["role"] == "system" and "crm__mail" in body["messages"][-1]["content"]


def test_deferred_tools_are_offered_at_once_in_place_of_hosted_search():
    assert names(chat(tools=[SHELL | {"defer_loading": True}, {"type": "tool_search"}])) == ["shell"]


def test_a_shell_result_keeps_its_lines():
    output = [{"stdout": "a\nb", "stderr": "", "outcome": {"type": "exit", "exit_code": 2}}]
    item = {"type": "shell_call_output", "call_id": "a", "output": output}
    assert chat([item])["messages"][0]["content"] == "a\nb\nexit code 2"


def test_tool_choice_names_a_tool_or_narrows_the_list():
    named = chat(tools=[SHELL, PATCH], tool_choice={"type": "custom", "name": "patch"})
    assert named["tool_choice"] == {"type": "function", "function": {"name": "patch"}}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "shell"}]}
    narrowed = chat(tools=[SHELL, PATCH], tool_choice=allowed)
    assert (names(narrowed), narrowed["tool_choice"]) == (["shell"], "required")


@pytest.mark.parametrize("tool", [{"type": "web_search"}, {"type": "shell", "environment": {"type": "container_auto"}}])
def test_a_hosted_tool_is_refused_or_left_out(tool):
    error = refusal(tools=[PATCH, tool])
    assert (error.status, error.param) == (400, "tools[1]")
    assert tool["type"] in error.message and "hosted_tools" in error.message
    items = [say("user", "Hi"), {"type": "web_search_call", "id": "ws"}]
    request = ResponsesRequest({"model": "m", "input": items, "tools": [PATCH, tool]})
    body, dropped, *_ = request.to_chat(target=Target(CHAT_API, drops_hosted_tools=True))
    assert json.loads(body.raw) == chat(tools=[PATCH]) and dropped == ["tools[1]", "input[1]"]


def test_the_lowest_compact_threshold_is_the_budget():
    entries = [{"type": "compaction", "compact_threshold": limit} for limit in (9000, None, 4000)]
    assert ResponsesRequest({"context_management": entries}).budget == 4000
    assert ResponsesRequest({}).budget is None
    with pytest.raises(ApiError, match="above 0"):
        _ = ResponsesRequest({"context_management": [{"type": "compaction", "compact_threshold": 0}]}).budget


def test_a_reference_stands_for_its_item_once():
    stored = call("a") | {"id": "fc_t1_0"}
    items = [say("user", "Hi"), {"type": "item_reference", "id": "fc_t1_0"}, {"id": "fc_t1_0"}, result("a")]
    assert ResponsesRequest({"input": items}).referenced_turns() == ["t1"]
    assert chat(items, outputs={"t1": [stored]}) == chat([say("user", "Hi"), stored, result("a")])
    assert refusal(items).status == 404


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": []}, "input"),
        ({"input": 7}, "input"),
        ({"input": [7]}, "input[0]"),
        ({"input": [say("tool", "x")]}, "input[0].role"),
        ({"input": [say("user", None)]}, "input[0].content"),
        ({"input": [say("user", [{"type": "input_image", "file_id": "f"}])]}, "input[0].content[0]"),
        ({"input": [call("a") | {"arguments": {}}]}, "input[0].arguments"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0]"),
        ({"tools": [{"type": "function", "function": {"name": "chat_shaped"}}]}, "tools[0].name"),
        ({"tools": [SHELL, {"type": "shell"}]}, "tools[1]"),
        ({"tools": [SHELL], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [CRM | {"name": "n" * 2000}]}, "tools[0].tools[0].name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"max_output_tokens": "9"}, "max_output_tokens"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"messages": [say("user", "Hi")]}, "messages"),
    ],
)
def test_a_bad_request_names_the_field(body, param):
    error = refusal(**body)
    assert (error.status, error.param) == (400, param) and param in error.message


RICH = {
    "instructions": "A",
    "input": [
        say("developer", "B"),
        say("user", [{"type": "input_text", "text": "half \ud83d"}, IMAGE]),
        {"type": "reasoning", "summary": [], "encrypted_content": "pinfold:SG0="},
        say("assistant", [{"type": "output_text", "text": "So"}]),
        call("a"),
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "x"},
        {"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}},
        result("a"),
        {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "", "outcome": {"type": "timeout"}}]},
        {"type": "item_reference", "id": "msg_t_0"},
    ],
    "tools": [SHELL, PATCH, CRM, {"type": "local_shell"}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "shell"}]},
    "text": {"format": {"type": "json_schema", "name": "n", "schema": {}}},
    "context_management": [{"type": "compaction", "compact_threshold": 5}],
    "include": ["reasoning.encrypted_content"],
}


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("wrong", [None, 7, True, "", "x", [], [7], {}, {"type": []}])
def test_any_wrong_value_gives_valid_messages_or_an_api_error(wrong):
    body, served = copy.deepcopy(RICH), 0
    for holder, key in list(places(body)):
        right, holder[key] = holder[key], wrong
        try:
            request = ResponsesRequest(body)
            request.referenced_turns(), request.budget
            translated, *_ = request.to_chat(None, {"t": [say("assistant", "x") | {"id": "msg_t_0"}]})
            served += all(parse_message(dump(message), len) for message in json.loads(translated.raw)["messages"])
        except ApiError as error:
            assert error.status in (400, 404)
        holder[key] = right
    assert served


STEPS = st.lists(st.sampled_from(["user", "say", "call", "developer"]), max_size=8)


@settings(derandomize=True, deadline=None)
@given(STEPS, STEPS)
def test_a_longer_history_extends_the_shorter_ones_bytes(earlier, later):
    def items(steps):
        made = [say("user", "Start")]
        for n, step in enumerate(steps):
            made += [call(f"c{n}"), result(f"c{n}")] if step == "call" else []
            made += [say("assistant", f"a{n}"), say("user", f"u{n}")] if step == "say" else []
            made += [say(step, f"m{n}")] if step in ("user", "developer") else []
        return made

    short, long = (dump(chat(items(steps))["messages"]) for steps in (earlier, earlier + later))
    assert long.startswith(short[:-1])
