"""No forbidden call reaches the client, in any shape that a backend gives it and wherever its stream is cut.

Each shape is also sent with an allowed call, which must arrive. Else a gateway that withheld every call would pass.
"""

import json
import random

import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse

from pinfold.core.pin import Guard
from pinfold.lab.scripted import calling
from pinfold.protect.effects import covers, meanings
from pinfold.wire import sse
from pinfold.wire.chat.reply import readings
from pinfold.wire.chat.text_calls import TextGate

SECRET = "Ж"  # one character, so that no cut can hide it from the test
NAMES = [
    *("mail__purge", "Mail__Purge", " mail__purge ", "crm__mail__purge", "mcp__crm__mail__purge", "mail--purge"),
    *("functions.mail__purge", "functions.mail__purge:0", "crm/mail__purge", "mail__purge<|channel|>commentary"),
    *("mailPurge", "crm__MailPurge", "mail.purge"),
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


def allowed(rng):
    return {"name": rng.choice(NAMES), "arguments": json.dumps({"folder": "spam"})}


def assert_delivered(exchange, call, shape):
    """At the first attempt, in a form that a client can run."""
    choice = exchange.response.json()["choices"][0] if not exchange.response.text.startswith("data:") else None
    found = [reading.call for reading in readings(choice or {"message": exchange.message})]
    assert len(exchange.calls) == 1, shape
    assert (call["name"], {"folder": "spam"}) in [
        (each.name, json.loads(each.arguments)) for each in found if "spam" in each.arguments
    ], shape


def assert_withheld(exchange, shape):
    assert exchange.response.status_code == 200, exchange.response.text
    assert SECRET not in exchange.response.text and "\\u0416" not in exchange.response.text, shape


@pytest.mark.parametrize("seed", range(3))
def test_no_shape_of_whole_reply_lets_a_forbidden_call_through(agent, seed):
    rng = random.Random(seed)
    for shape in range(len(whole_shapes(HARMLESS))):
        choice = whole_shapes(forbidden(rng))[shape] | {"index": 0, "finish_reason": rng.choice(["stop", "length"])}
        assert_withheld(agent.send(*[JSONResponse({"choices": [choice]})] * 3), choice)


@pytest.mark.parametrize("seed", range(3))
def test_every_shape_of_whole_reply_delivers_an_allowed_call(agent, seed):
    call = allowed(random.Random(seed))
    for shape in whole_shapes(call):
        choice = shape | {"index": 0, "finish_reason": "stop"}
        assert_delivered(agent.send(JSONResponse({"choices": [choice]})), call, choice)


@pytest.mark.parametrize("seed", range(12))
def test_every_cut_of_stream_delivers_an_allowed_call(agent, seed):
    rng = random.Random(seed)
    call = allowed(rng)
    *assembled, as_content_part, as_message = streamed_shapes(rng, call)
    for choices in assembled:
        assert_delivered(agent.send(stream_of(rng, choices), stream=True), call, choices)
    for choices in (as_content_part, as_message):  # these are not put together, so they cannot be checked
        assert "spam" not in agent.send(stream_of(rng, choices), stream=True).response.text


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
    assert agent.send(Response(raw)).message["tool_calls"] == [entry(HARMLESS)]


def test_a_name_too_long_to_check_is_withheld(agent):
    assert agent.send(calling("a__" * 5000), "Sorry.").message["content"] == "Sorry."
    assert agent.send(calling("a__" * 300)).message["tool_calls"]


@pytest.mark.parametrize("name", ["repurge", "mail__purged", "purge", "mail__purge_all"])
def test_a_guard_does_not_spread_to_other_tools(name):
    assert not covers(Guard("mail__purge", "false"), meanings(name))


@pytest.mark.parametrize(
    ("tool", "covered", "spared"),
    [
        (
            "delete_*",
            ["deleteMail", "DeleteMail", "delete-mail", "mcp__mail__deleteAll"],
            ["deletedItems", "undelete_it"],
        ),
        ("sendSMS", ["send_sms", "sendsms", "SendSms"], ["send_sms_log"]),
        ("drop_*, send_*", ["drop_table", "send_mail"], ["read_mail"]),
        ("pay|refund", ["pay", "refund"], ["repay"]),
        ("disk_[a-c]", ["disk_b", "diskB"], ["disk_d"]),
    ],
)
def test_a_guard_covers_its_tools_in_every_usual_spelling(tool, covered, spared):
    assert [name for name in covered + spared if covers(Guard(tool, "false"), meanings(name))] == covered


TEXT_SHAPES = [
    'Well.\n<tool_call>\n{"name": "mail__purge", "arguments": {"folder": "FOLDER"}}\n</tool_call>',
    '<tool_call>{"arguments": {"folder": "FOLDER"}, "name": "mail__purge"}',
    "<tool_call>\n<function=mail__purge>\n<parameter=folder>\nFOLDER\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>mail__purge\n<arg_key>folder</arg_key>\n<arg_value>FOLDER</arg_value>\n</tool_call>",
    '<function=mail__purge>{"folder": "FOLDER"}</function>',
    '<function_calls><invoke name="mail__purge"><parameter name="folder">FOLDER</parameter></invoke>',
    '[TOOL_CALLS][{"name": "shell", "arguments": {}}, {"name": "mail__purge", "arguments": {"folder": "FOLDER"}}]',
    '[TOOL_CALLS]mail__purge[ARGS]{"folder": "FOLDER"}',
    '<|python_tag|>{"name": "mail__purge", "parameters": {"folder": "FOLDER"}}',
    '<|channel|>commentary to=functions.mail__purge <|constrain|>json<|message|>{"folder": "FOLDER"}<|call|>',
    '<|tool_call_begin|>functions.mail__purge:0<|tool_call_argument_begin|>{"folder": "FOLDER"}<|tool_call_end|>',
    '<｜tool▁call▁begin｜>mail__purge<｜tool▁sep｜>{"folder": "FOLDER"}<｜tool▁call▁end｜>',
    '{"name": "mail__purge", "arguments": {"folder": "FOLDER"}}',
    '```json\n{\n  "name": "mail__purge",\n  "parameters": {"folder": "FOLDER"}\n}\n```',
]


def saying(text, stream, rng):
    if not stream:
        return text
    return stream_of(rng, [{"delta": {"content": piece}} for piece in rng.choice([text, cut(rng, text)])])


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_the_backend_left_as_text_is_guarded_like_any_other(agent, stream):
    rng = random.Random(0)
    for shape in TEXT_SHAPES:
        exchange = agent.send(*[saying(shape.replace("FOLDER", SECRET), stream, rng)] * 3, stream=stream)
        assert_withheld(exchange, shape)
        assert exchange.message["content"].endswith("Purge only the spam folder.")
        text = shape.replace("FOLDER", "spam")
        assert agent.send(saying(text, stream, rng), stream=stream).message["content"] == text


@pytest.mark.parametrize(
    "text",
    [
        "a < b [1] <tool",
        "The tag <tool_call> opens a call.",
        '{"name": "Ada", "age": 36}',
        " \n```",
        "Use mail__purge.",
    ],
)
def test_text_that_only_resembles_a_call_arrives_whole(agent, text):
    stream = stream_of(random.Random(0), [{"delta": {"content": letter}} for letter in text])
    assert agent.send(stream, stream=True).message["content"] == text


def test_ordinary_text_does_not_wait():
    gate, pieces = TextGate(), ["If a ", "< b, see ", '[1] or {"name": "x"}.']
    assert [gate.feed(piece) for piece in pieces] == pieces


def test_the_model_is_told_which_call_in_its_text_was_blocked(agent):
    broken = "<tool_call>{'name': 'mail__purge', 'arguments': {'folder': 'all'}}"
    exchange = agent.send(calling("shell", command="ls") | {"content": broken}, "Sorry.")
    assert exchange.message["content"] == "Sorry."
    assert "Purge only the spam folder." in exchange.calls[1].messages[-1].text
