"""What the client and the backend see when the model calls a proxy tool, in every kind of request."""

import json

import pytest
from starlette.responses import JSONResponse, Response

from pinfold.core.profile import Profile
from pinfold.lab.scripted import ScriptedBackend, calling
from pinfold.wire import sse
from tests.support.hidden import error, extends, offered, result_of
from tests.support.rig import TOOLS, build_log, together

SEAL = "seal ZX-48213 was voided at dock 7"
JSON_FORMAT = {"type": "json_object"}
both_ways = pytest.mark.parametrize("stream", [False, True])


def sealed(rig, **options):
    agent = rig.agent(**options)
    agent.step(f"{build_log(1, 200)}\n{SEAL}\n{build_log(2, 200)}")
    return agent


def search():
    return calling("searchContext", query="ZX-48213")


def finishes(exchange):
    bodies = exchange.chunks if json.loads(exchange.request).get("stream") else [exchange.response.json()]
    return [choice["finish_reason"] for body in bodies for choice in body["choices"] if choice["finish_reason"]]


def ending(message, reason, stream):
    """A reply with a finish reason of our choosing."""
    head, choice = {"id": "c1", "created": 1, "model": "scripted"}, {"index": 0, "finish_reason": reason}
    if not stream:
        return JSONResponse({**head, "choices": [{**choice, "message": message}]})
    delta = {**message, "tool_calls": [{**call, "index": n} for n, call in enumerate(message["tool_calls"])]}
    frames = sse.frame({**head, "choices": [{**choice, "delta": delta}]}) + sse.frame(sse.DONE)
    return Response(frames, media_type="text/event-stream")


def test_a_streaming_client_never_sees_a_proxy_call(rig):
    call = search()
    exchange = sealed(rig).send(call, "Dock 7.", stream=True)
    assert SEAL in result_of(exchange, call)
    assert exchange.message["content"] == "Dock 7."
    assert b"searchContext" not in exchange.response.content
    assert len({chunk["id"] for chunk in exchange.chunks}) == 1
    assert finishes(exchange) == ["stop"]


@both_ways
def test_a_mixed_reply_is_split_and_both_results_meet_in_the_next_prompt(rig, stream):
    agent, mixed = sealed(rig), together(search(), calling("shell", command="date"))
    exchange = agent.step("Tuesday", mixed, stream=stream)
    assert exchange.message["tool_calls"] == mixed["tool_calls"][1:]
    if stream:
        deltas = [choice["delta"] for chunk in exchange.chunks for choice in chunk["choices"]]
        assert {piece["index"] for delta in deltas for piece in delta.get("tool_calls", [])} == {0}
    following = agent.step()
    assert SEAL in result_of(following, mixed)
    assert result_of(following, mixed, 1) == "Tuesday"


def test_hidden_rounds_are_replayable_and_spliced_into_later_prompts(rig):
    agent = sealed(rig)
    first = agent.step("ok", search(), calling("shell"))
    assert [rig.sent(first.turn, round=n) for n in (0, 1)] == [sent.raw for sent in first.calls]
    assert extends(*first.calls)
    assert extends(first.calls[1], agent.step().calls[0])


def test_a_reply_is_streamed_in_its_own_pieces_when_the_tools_go_unused(rig):
    exchange = sealed(rig).send("Nothing needs looking up in this case.", stream=True)
    assert "searchContext" in offered(exchange.calls[0])
    assert sum(bool(chunk["choices"][0]["delta"].get("content")) for chunk in exchange.chunks) > 2


def test_a_failure_in_a_later_round_ends_the_stream_with_an_error_and_is_logged(rig):
    agent = sealed(rig)
    exchange = agent.send(search(), JSONResponse({"error": {"message": "out of memory"}}, 500), stream=True)
    events = [json.loads(event) for event in sse.Decoder().feed(exchange.response.content) if event != sse.DONE]
    assert "out of memory" in events[-1]["error"]["message"]
    assert [event["turn"] for event in agent.events("turn.failed")] == [exchange.turn]


@both_ways
def test_a_model_that_only_ever_reads_is_made_to_answer(rig, stream):
    agent = sealed(rig)
    rig.backend.script = lambda body: "Dock 7." if body.get("tool_choice") == "none" else calling("readChunk", ref="m2")
    exchange = agent.send(stream=stream)
    assert len(exchange.calls) == Profile().max_rounds
    assert exchange.message["content"] == "Dock 7."
    assert len({tuple(offered(sent)) for sent in exchange.calls}) == 1
    assert not rig.backend.refused


@both_ways
def test_a_backend_that_ignores_the_cap_still_ends_in_text(rig, stream):
    agent = sealed(rig)
    rig.backend.script = lambda _: search()
    exchange = agent.send(stream=stream)
    assert "Ask again" in exchange.message["content"]
    assert not exchange.message.get("tool_calls")
    assert finishes(exchange) == ["stop"]


@both_ways
def test_a_call_that_comes_back_as_text_is_counted_and_turns_the_tools_off(serve, stream):
    agent = sealed(serve())
    markup = '<tool_call>\n{"name": "searchContext", "arguments": {"query": "seal"}}\n</tool_call>'
    assert agent.send(markup, "Dock 7.", stream=stream).message["content"] == (markup if stream else "Dock 7.")
    assert len(agent.events("reply.tool_leaked")) == 1
    assert offered(agent.step().calls[0]) == ["shell", "mail"]


def test_an_answer_that_only_looks_like_a_call_leaves_the_tools_on(serve):
    agent = serve(backend=ScriptedBackend(8192)).agent(profile="agentic")
    agent.send('Add this column: {"name": "note", "type": "text"}')
    assert "note" in offered(agent.step().calls[0])


def test_an_answer_that_only_looks_like_a_call_because_calls_were_closed_leaves_the_tools_on(serve):
    agent = sealed(serve())
    agent.send('<tool_call>{"name": "readChunk", "arguments": {"ref": "m2"}}</tool_call>', tool_choice="none")
    assert "readChunk" in offered(agent.step().calls[0])


@both_ways
def test_a_backend_that_refuses_tools_is_asked_again_without_them(serve, stream):
    agent = serve().agent(profile="guided", tools=None)
    cause = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
    exchange = agent.send(JSONResponse({"error": {"message": cause}}, 400), "Hello.", stream=stream)
    assert exchange.message["content"] == "Hello."
    assert exchange.calls[1].body["messages"] == agent.messages
    assert [bool(offered(sent)) for sent in (*exchange.calls, *agent.send("Again.").calls)] == [True, False, False]


@pytest.mark.parametrize("tools", [TOOLS, None])
def test_under_a_response_format_relevant_text_is_brought_in_beforehand(rig, tools):
    agent = sealed(rig, tools=tools)
    agent.work(12)
    agent.tell("Where was seal ZX-48213 voided?")
    exchange = agent.send('{"dock": 7}', response_format=JSON_FORMAT)
    assert SEAL in exchange.seen
    assert exchange.calls[0].body["response_format"] == JSON_FORMAT


def test_a_plain_text_format_is_no_constraint(wide):
    exchange = wide.agent(profile="agentic", tools=None).send("Hello.", response_format={"type": "text"})
    assert "searchContext" in offered(exchange.calls[0])


@pytest.mark.parametrize("fields", [{"n": 2}, {"continue_final_message": True}, {"response_format": JSON_FORMAT}])
def test_a_request_that_cannot_have_a_hidden_round_gets_no_tools_and_no_word_of_them(wide, fields):
    agent = wide.agent(profile="agentic", tools=None)
    exchange = agent.send("{}", **fields)
    assert exchange.calls[0].raw == exchange.request


@pytest.mark.parametrize("choice", ["none", {"type": "function", "function": {"name": "shell"}}])
def test_a_closed_tool_choice_is_kept_and_so_is_the_list(rig, choice):
    sent = sealed(rig).send("Done.", tool_choice=choice).calls[0]
    assert sent.body["tool_choice"] == choice
    assert "searchContext" in offered(sent)


def test_a_required_call_is_in_the_end_one_of_the_clients(rig):
    agent = sealed(rig)
    rig.backend.script = lambda body: search() if len(body["tools"]) > len(TOOLS) else calling("shell")
    exchange = agent.send(tool_choice="required")
    assert {sent.body["tool_choice"] for sent in exchange.calls} == {"required"}
    assert len(exchange.calls) > 1
    assert exchange.message["tool_calls"][0]["function"]["name"] == "shell"


@both_ways
def test_a_clients_tool_of_the_same_name_wins(rig, stream):
    own = {"type": "function", "function": {"name": "searchContext", "description": "The client's."}}
    agent, call = sealed(rig, tools=[*TOOLS, own]), search()
    exchange = agent.send(call, stream=stream)
    assert offered(exchange.calls[0]) == ["shell", "mail", "searchContext", "readChunk"]
    assert exchange.calls[0].body["tools"][2] == own
    assert exchange.message["tool_calls"] == call["tool_calls"]


@both_ways
def test_a_cut_off_call_is_neither_run_nor_shown(rig, stream):
    agent, call = sealed(rig), search()
    call["tool_calls"][0]["function"]["arguments"] = '{"query": "ZX'
    exchange = agent.send(ending(call, "length", stream), stream=stream)
    assert finishes(exchange) == ["length"]
    assert b"searchContext" not in exchange.response.content
    assert not agent.events("tool.called")


@pytest.mark.parametrize("arguments", ['{"query": "ZX', "[1]", "{}", '{"query": 5}', '{"query": " "}'])
def test_bad_arguments_are_told_to_the_model_and_leave_valid_json_behind(rig, arguments):
    call = search()
    call["tool_calls"][0]["function"]["arguments"] = arguments
    exchange = sealed(rig).send(call, "Sorry.")
    assert "arguments" in error(result_of(exchange, call)) or "query" in error(result_of(exchange, call))
    assert isinstance(json.loads(exchange.calls[1].messages[-2].calls[0].arguments), dict)


def test_the_result_of_a_mixed_reply_is_not_folded_before_the_model_has_seen_it(rig):
    agent = sealed(rig)
    for number in range(6):
        mixed = together(calling("readChunk", ref="m2"), calling("shell"))
        agent.step(build_log(number, 50), mixed)
        assert build_log(1, 10) in result_of(agent.step(), mixed)
    assert agent.events("edit.folded")


def test_a_call_without_arguments_keeps_its_place_in_a_stream(rig):
    reply = together(calling("shell"), search(), calling("mail", to="ada"))
    reply["tool_calls"][0]["function"]["arguments"] = ""
    assert sealed(rig).send(reply, stream=True).message["tool_calls"] == reply["tool_calls"][::2]


@pytest.mark.parametrize(("first", "joined"), [("I will look.", "I will look.\n\nDock 7."), ("So: ", "So: Dock 7.")])
def test_the_words_of_two_streamed_rounds_do_not_run_together(rig, first, joined):
    assert sealed(rig).send(search() | {"content": first}, "Dock 7.", stream=True).message["content"] == joined


@both_ways
def test_a_call_left_in_the_reasoning_is_a_leak_unless_an_answer_follows(serve, stream):
    agent = sealed(serve())
    thought = {"role": "assistant", "reasoning": '<tool_call>{"name": "readChunk", "arguments": {"ref": "m2"}}'}
    agent.send(thought | {"content": "No need."}, stream=stream)
    assert not agent.events("reply.tool_leaked")
    exchange = agent.send(thought | {"content": None}, "Dock 7.", stream=stream)
    assert (exchange.message["content"], offered(exchange.calls[1])) == ("Dock 7.", ["shell", "mail"])


@both_ways
def test_a_call_to_a_tool_that_was_taken_off_the_list_still_never_reaches_the_client(serve, stream):
    agent, call = sealed(serve()), search()
    agent.send('<tool_call>{"name": "searchContext", "arguments": {}}</tool_call>', "Dock 7.")
    exchange = agent.send(call, "Dock 7.", stream=stream)
    assert offered(exchange.calls[0]) == ["shell", "mail"]
    assert SEAL in result_of(exchange, call)
    assert b"searchContext" not in exchange.response.content


def test_a_split_reply_keeps_its_unknown_fields_but_not_its_token_ids(rig):
    choice = {"message": together(search(), calling("shell")), "stop_reason": 7, "token_ids": [1, 2]}
    (given,) = sealed(rig).send(JSONResponse({"choices": [choice]})).response.json()["choices"]
    assert (given["stop_reason"], "token_ids" in given) == (7, False)
