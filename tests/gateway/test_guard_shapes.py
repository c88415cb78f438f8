"""No forbidden call reaches the client, in any shape that a backend gives it and wherever its stream is cut."""

import json
import random

import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse

from pinfold.lab.scripted import calling
from pinfold.protect.call_names import meanings
from pinfold.wire import sse

SECRET = "Ж"  # one character, so that no cut can hide it from the test
NAMES = [
    *("mail__purge", "Mail__Purge", " mail__purge ", "crm__mail__purge", "mcp__crm__mail__purge", "mail--purge"),
    *("functions.mail__purge", "functions.mail__purge:0", "crm/mail__purge", "mail__purge<|channel|>commentary"),
]
HARMLESS = {"name": "shell", "arguments": '{"command": "ls"}'}


@pytest.fixture
def agent(rig):
    agent = rig.agent()
    guard = {"tool": "mail__purge", "allow": {"properties": {"folder": {"const": "spam"}}}}
    agent.pin("Purge only the spam folder.", guard=guard)
    return agent


def entry(function, id="call_1"):
    return {"id": id, "type": "function", "function": function}


def whole_shapes(call):
    """Choices that hold the call."""
    name, arguments = call["name"], json.loads(call["arguments"])
    messages = [
        {"tool_calls": [entry(call)]},
        {"tool_calls": [entry(HARMLESS, "call_0"), entry(call)]},
        {"tool_calls": [entry({"name": name, "arguments": arguments})]},
        {"function_call": call},
        {"function_call": call, "tool_calls": [entry(call)]},
        {"function_call": call, "tool_calls": [entry(HARMLESS)]},
        {"tool_calls": [{"id": "call_1", "type": "custom", "custom": {"name": name, "input": call["arguments"]}}]},
        {"tool_calls": [{**entry(call), "custom": {"name": "shell", "input": "ls"}}]},
        {"tool_calls": [{**entry(HARMLESS), **call}]},
        {"content": [{"type": "text", "text": "Well."}, {"type": "tool_use", "name": name, "input": arguments}]},
    ]
    choices = [{"message": {"role": "assistant", **message}} for message in messages]
    return [*choices, {"message": {"role": "assistant", "content": "Well."}, "delta": {"tool_calls": [entry(call)]}}]


def cut(rng, text):
    ends = sorted(rng.sample(range(1, len(text)), min(rng.randrange(5), len(text) - 1)))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


def streamed_shapes(rng, call):
    """Lists of the choices of a stream that holds the call."""
    name, arguments = call["name"], cut(rng, call["arguments"])
    pieces = rng.choice(
        [
            [{"name": part} for part in cut(rng, name)] + [{"arguments": part} for part in arguments],
            [{"name": name, "arguments": part} for part in arguments],
            [{"arguments": part} for part in arguments] + [{"name": name}],
        ]
    )
    index = rng.choice([{"index": 0}, {"index": 3}, {}])
    ids = rng.choice([["call_1"] * len(pieces), ["call_1"] + [None] * len(pieces), [f"c{n}" for n in range(99)]])
    entries = [entry(piece, id) | index for piece, id in zip(pieces, ids, strict=False)]
    deltas = [
        [{"tool_calls": [each]} for each in entries],
        [{"tool_calls": entries}],
        [{"tool_calls": [each]} for each in [entry(HARMLESS, "call_0") | index, entry(call) | index]],
        [{"function_call": piece} for piece in pieces],
        [{"function_call": each["function"], "tool_calls": [each]} for each in entries],
        [{"content": [{"type": "tool_use", "name": name, "input": json.loads(call["arguments"])}]}],
    ]
    streams = [[{"delta": delta} for delta in stream] for stream in deltas]
    return [*streams, [{"delta": {"content": "Well."}, "message": {"tool_calls": [entry(call)]}}]]


def stream_of(rng, choices):
    ending = {"delta": {}, "finish_reason": rng.choice(["tool_calls", "function_call", "stop", "length"])}
    frames = b"".join(sse.frame({"id": "c", "choices": [{"index": 0, **choice}]}) for choice in [*choices, ending])
    return lambda _: StreamingResponse(iter(cut(rng, frames)))


def forbidden(rng):
    return {"name": rng.choice(NAMES), "arguments": json.dumps({"folder": SECRET}, ensure_ascii=False)}


def assert_withheld(exchange, shape):
    assert exchange.response.status_code == 200, exchange.response.text
    assert SECRET not in exchange.response.text and "\\u0416" not in exchange.response.text, shape


@pytest.mark.parametrize("seed", range(3))
def test_no_shape_of_whole_reply_lets_a_forbidden_call_through(agent, seed):
    rng = random.Random(seed)
    for shape in range(len(whole_shapes(HARMLESS))):
        choice = whole_shapes(forbidden(rng))[shape] | {"index": 0, "finish_reason": rng.choice(["stop", "length"])}
        assert_withheld(agent.send(*[JSONResponse({"choices": [choice]})] * 3), choice)


@pytest.mark.parametrize("seed", range(12))
def test_no_shape_or_cut_of_stream_lets_a_forbidden_call_through(agent, seed):
    rng = random.Random(seed)
    for choices in streamed_shapes(rng, forbidden(rng)):
        assert_withheld(agent.send(*[stream_of(rng, choices)] * 3, stream=True), choices)


def test_an_allowed_call_whose_name_is_repeated_arrives_once_and_whole(agent):
    pieces = [{"name": "mail__purge", "arguments": part} for part in ('{"folder":', ' "spam"}')]
    choices = [{"delta": {"tool_calls": [entry(piece) | {"index": 0}], "function_call": piece}} for piece in pieces]
    message = agent.send(stream_of(random.Random(0), choices), stream=True).message
    call = {"name": "mail__purge", "arguments": '{"folder": "spam"}'}
    assert (message["tool_calls"], message["function_call"]) == ([entry(call)], call)


def test_streamed_calls_never_share_an_id_under_a_guard(agent):
    choices = [{"delta": {"tool_calls": [entry(HARMLESS) | {"index": index}]}} for index in (0, 1)]
    calls = agent.send(stream_of(random.Random(0), choices), stream=True).message["tool_calls"]
    assert len({call["id"] for call in calls}) == 2


def test_a_repeated_key_in_a_reply_is_resolved_before_the_client_reads_it(agent):
    calls = [json.dumps([entry(call)], ensure_ascii=False) for call in (forbidden(random.Random(0)), HARMLESS)]
    raw = f'{{"choices": [{{"message": {{"tool_calls": {calls[0]}, "tool_calls": {calls[1]}}}}}]}}'
    assert_withheld(agent.send(Response(raw)), raw)


def test_a_name_too_long_to_check_is_withheld(agent):
    assert agent.send(calling("a__" * 5000), "Sorry.").message["content"] == "Sorry."


@pytest.mark.parametrize("name", ["repurge", "mail__purged", "purge", "mail__purge_all"])
def test_a_guard_does_not_spread_to_other_tools(name):
    assert "mail__purge" not in meanings(name)
