import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.core.errors import ApiError
from pinfold.core.json import dump
from pinfold.wire.chat.message import parse_message
from pinfold.wire.responses.reply import ResponseWriter
from pinfold.wire.responses.request import ResponsesRequest
from pinfold.wire.responses.stream import TranslatedStream
from tests.support.responses import valid_response, valid_stream

TOOLS = [
    {"type": "function", "name": "read", "parameters": {"type": "object"}},
    {"type": "custom", "name": "patch"},
    {"type": "namespace", "name": "crm", "description": "", "tools": [{"type": "function", "name": "mail"}]},
    *({"type": kind} for kind in ("shell", "local_shell", "apply_patch")),
    {"type": "tool_search", "execution": "client"},
]
USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11, "prompt_tokens_details": {"cached_tokens": 4}}
CALLS = [
    ("read", {"path": "é"}, "function_call"),
    ("crm__mail", {}, "function_call"),
    ("patch", {"input": '*** Begin\n+"x"'}, "custom_tool_call"),
    ("shell", {"commands": ["ls"]}, "shell_call"),
    ("local_shell", {"command": ["ls", "-l"]}, "local_shell_call"),
    ("apply_patch", {"type": "update_file", "path": "a", "diff": "@@\n-a\n+b"}, "apply_patch_call"),
    ("apply_patch", {"type": "delete_file", "path": "a"}, "apply_patch_call"),
    ("tool_search", {"query": "mail"}, "tool_search_call"),
    ("shell", {"commands": "not a list"}, "function_call"),
    ("invented", {}, "function_call"),
]


def reply(**body):
    return ResponseWriter(ResponsesRequest({"model": "m", "input": "Hi", "tools": TOOLS, **body}), "t1", 1700000000)


def call(name, arguments, id="c0"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


def whole(finish="stop", **message):
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
    return valid_response(reply().whole({"choices": [choice], "usage": USAGE}))


def chunk(delta, finish=None):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def piece(index, id=None, **function):
    return {"tool_calls": [{"index": index, "id": id, "function": function}]}


def events(deltas, finish="stop"):
    stream = TranslatedStream(reply())
    chunks = [*map(chunk, deltas), chunk({}, finish), {"choices": [], "usage": USAGE}]
    return [*stream.start(), *(event for one in chunks for event in stream.feed(one)), *stream.finish()]


def deltas(message, size):
    def cut(text):
        return [text[at : at + size] for at in range(0, len(text), size)]

    for name in ("reasoning", "content", "refusal"):
        yield from ({name: text} for text in cut(message.get(name) or ""))
    for index, made in enumerate(message.get("tool_calls", [])):
        yield piece(index, made["id"])
        yield from (piece(index, name=text) for text in cut(made["function"]["name"]))
        yield from (piece(index, arguments=text) for text in cut(made["function"]["arguments"]))


def resent(output):
    body, *_ = ResponsesRequest({"input": [{"role": "user", "content": "Hi"}, *output]}).to_chat()
    _, message = json.loads(body.raw)["messages"]
    return message


def key(message):
    return parse_message(dump({"role": "assistant", **message}), len).key


def test_text_streams_in_the_documented_order():
    made = events([{"role": "assistant", "content": ""}, {"content": "He"}, {"content": "llo"}])
    assert [event["type"].removeprefix("response.") for event in made] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    response = valid_stream(made)
    assert response["output"][0]["content"][0]["text"] == "Hello"
    assert response["usage"]["input_tokens_details"]["cached_tokens"] == 4


def test_text_and_arguments_go_out_as_they_arrive_but_a_call_is_done_only_with_the_reply():
    stream = TranslatedStream(reply())
    assert stream.feed(chunk({"content": "So"}))[-1]["delta"] == "So"
    assert stream.feed(chunk(piece(0, "a", name="read", arguments="{}")))[-1]["delta"] == "{}"
    assert stream.feed(chunk(piece(1, "b", name="read", arguments="{}"))) == []


@pytest.mark.parametrize(("name", "arguments", "kind"), CALLS)
def test_a_call_takes_its_tools_shape_and_comes_back_the_same(name, arguments, kind):
    message = {"tool_calls": [call(name, arguments)]}
    output = whole(**message)["output"]
    assert [(item["type"], item["call_id"]) for item in output] == [(kind, "c0")]
    assert key(resent(output)) == key(message)


def test_a_namespaced_call_names_its_namespace_and_a_custom_call_holds_plain_text():
    mail, patch = whole(tool_calls=[call("crm__mail", {}), call("patch", {"input": "a\nb"}, "c1")])["output"]
    assert (mail["namespace"], mail["name"], patch["input"]) == ("crm", "mail", "a\nb")


def test_missing_and_repeated_call_ids_are_replaced():
    output = whole(tool_calls=[call("read", {}, id) for id in ("", "a", "a")])["output"]
    assert len({item["call_id"] for item in output} - {""}) == 3 and output[1]["call_id"] == "a"


@pytest.mark.parametrize("kept", ["content", "encrypted_content"])
def test_reasoning_returns_through_whichever_field_a_stateless_client_keeps(kept):
    thought, said = reply(store=False).output({"message": {"reasoning_content": "Hm \ud83d", "content": "So"}})
    slim = {"type": "reasoning", "summary": [], kept: thought[kept]}
    assert resent([slim, said])["reasoning"] == "Hm \ud83d"


def test_a_reply_that_ran_out_of_tokens_is_incomplete():
    response = whole("length", content="Once upon")
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert events([{"content": "Once upon"}], "length")[-1]["type"] == "response.incomplete"


def test_half_of_a_custom_call_never_reaches_the_client():
    assert whole("length", tool_calls=[call("patch", '{"input": "rm -rf /tm')])["output"] == []


def test_missing_usage_is_unknown_rather_than_zero():
    assert reply().whole({"choices": [{"message": {"content": "Hi"}}]})["usage"] is None


@pytest.mark.parametrize("wrong", ["x", [7], {"content": [{}]}])
def test_misshapen_usage_and_logprobs_do_not_cost_the_reply(wrong):
    usage = {"prompt_tokens": 9, "completion_tokens": wrong, "prompt_tokens_details": wrong}
    response = reply().whole({"choices": [{"message": {"content": "Hi"}, "logprobs": wrong}], "usage": usage})
    assert valid_response(response)["output"][0]["content"][0]["text"] == "Hi"


def test_logprobs_come_with_their_text():
    logprobs = {"content": [{"token": "Hi", "logprob": -0.5, "bytes": None, "top_logprobs": []}]}
    stream = TranslatedStream(reply())
    made = stream.start() + stream.feed({"choices": [{"delta": {"content": "Hi"}, "logprobs": logprobs}]})
    assert made[-1]["logprobs"][0]["logprob"] == -0.5
    output = valid_stream(made + stream.finish())["output"]
    assert output == reply().output({"message": {"content": "Hi"}, "logprobs": logprobs})


@pytest.mark.parametrize(
    ("status", "code"), [(400, "invalid_prompt"), (429, "rate_limit_exceeded"), (502, "server_error")]
)
def test_a_failure_ends_the_stream_without_finishing_a_call(status, code):
    stream = TranslatedStream(reply())
    made = stream.start() + stream.feed(chunk(piece(0, "a", name="read", arguments="{}")))
    made += stream.fail(ApiError(status, "ours", "It broke."))
    response = valid_stream(made)
    assert (response["error"], response["output"]) == ({"code": code, "message": "It broke."}, [])
    assert made[-2]["error"]["code"] == "ours"


TEXT = st.text("ab é\n", max_size=6)
MESSAGES = st.fixed_dictionaries(
    {
        "reasoning": TEXT,
        "content": TEXT.filter(lambda text: text.strip() or not text),
        "tool_calls": st.lists(st.sampled_from(CALLS), max_size=3).map(
            lambda calls: [call(name, arguments, f"c{n}") for n, (name, arguments, _) in enumerate(calls)]
        ),
    }
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(MESSAGES, st.sampled_from(["", "No."]), st.integers(1, 9), st.sampled_from(["stop", "length"]))
def test_a_stream_ends_in_the_same_response_as_a_whole_reply(message, refusal, size, finish):
    message = message | {"refusal": "" if message["tool_calls"] else refusal}
    assert valid_stream(events(deltas(message, size), finish)) == whole(finish, **message)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(MESSAGES, st.randoms(use_true_random=False))
def test_deltas_in_any_order_give_a_valid_stream_that_resends_as_the_same_message(message, random):
    queues = {}
    for delta in deltas(message, 3):
        queues.setdefault(delta["tool_calls"][0]["index"] if "tool_calls" in delta else next(iter(delta)), []).append(
            delta
        )
    lanes = [lane for lane, queue in queues.items() for _ in queue]
    random.shuffle(lanes)
    order = list(dict.fromkeys(lane for lane in lanes if isinstance(lane, int)))
    calls = [message["tool_calls"][index] for index in order]
    again = resent(valid_stream(events([queues[lane].pop(0) for lane in lanes]))["output"])
    assert again.get("reasoning", "") == message["reasoning"]
    assert key(again) == key(message | {"tool_calls": calls})
