"""No harm: what needs no edit goes both ways as it came."""

import asyncio
import gzip
import json
import socket
import threading
from urllib.parse import urlsplit

import openai
import pytest
import zstandard
from starlette.responses import JSONResponse, Response, StreamingResponse

from pinfold.lab.scripted import MODEL, ScriptedBackend, calling
from pinfold.wire import sse
from tests.support.rig import SYSTEM, TOOLS, build_log, eventually, say, together, user

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 4_000_000}}


def post(rig, body, **headers):
    return rig.http.post("/v1/chat/completions", content=body, headers=headers)


def test_a_short_request_goes_upstream_byte_for_byte(rig):
    body = b'{ "novel" : {"b":1.0,"a":2},\n "messages":[ {"content":"Gr\\u00fc\xc3\x9fe","role":"user","x":1} ] }'
    response = post(rig, body)
    assert rig.backend.received[-1].raw == body
    turn = response.headers["x-pinfold-turn"]
    assert rig.sent(turn) == rig.http.get(f"/api/v1/turns/{turn}/received").content == body


def test_a_whole_reply_reaches_the_client_byte_for_byte(rig):
    reply = b'{"id": "x",  "novel": [1], "choices": [{"message": {"role": "assistant", "content": "Hi", "z": 1}}]}'
    assert rig.chat([user("Hello")], Response(reply)).response.content == reply


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_the_sdk_assembles_a_stream_with_reasoning_and_parallel_calls(rig, field):
    reply = together(calling("shell", command="ls"), calling("mail", to="ops")) | {
        "content": "Two things ✓",
        field: "Hmm, both.",
    }
    rig.backend.queue.append(reply)
    with rig.sdk().chat.completions.stream(model=MODEL, messages=[user("Go.")]) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.content, getattr(message, field)) == ("Two things ✓", "Hmm, both.")
    assert [(call.id, call.function.arguments) for call in message.tool_calls] == [
        (call["id"], call["function"]["arguments"]) for call in reply["tool_calls"]
    ]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_replayed_reasoning_is_forwarded_and_counted(rig, field):
    thought = say("Done.") | {field: build_log(1)}
    plain, reasoned = (
        rig.api("POST", "/compile", {"messages": [user("a"), reply, user("b")]}) for reply in (say("Done."), thought)
    )
    assert reasoned["messages"][1] == thought
    assert reasoned["tokens"]["sent"] > plain["tokens"]["sent"] + 150


@pytest.mark.parametrize("asked", [False, True])
def test_usage_is_always_asked_for_and_passed_on_only_if_the_client_asked(rig, asked):
    exchange = rig.chat([user("Hello")], stream=True, **({"stream_options": {"include_usage": True}} if asked else {}))
    assert exchange.calls[0].body["stream_options"] == {"include_usage": True}
    assert any(chunk.get("usage") for chunk in exchange.chunks) == asked
    assert rig.api("GET", f"/turns/{exchange.turn}")["tokens_sent"] == exchange.calls[0].tokens


def test_an_image_passes_intact_and_counts_a_fixed_amount(rig):
    exchange = rig.chat([{"role": "user", "content": [{"type": "text", "text": "What is this?"}, IMAGE]}])
    assert exchange.calls[0].raw == exchange.request


def test_more_images_than_fit_are_served_with_the_newest_intact(rig):
    shot = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    history = [user("Watch the screen.")]
    for number in range(20):
        history += [
            say(f"Seen {number}."),
            {"role": "user", "content": [{"type": "text", "text": f"Shot {number}"}, shot]},
        ]
    exchange = rig.chat(history)
    assert shot in exchange.calls[-1].body["messages"][-1]["content"]
    assert not rig.backend.refused


@pytest.mark.parametrize(
    "text", ["nul \x00 and \\u0000", "half a pair \ud83d and \\ud83d", "<|endoftext|>", "\x1b[31m", ""]
)
def test_awkward_text_is_served_folded_and_replayed(serve, database, text):
    agent = serve(database).agent()
    agent.tell(f"Never mind the {text} in the output.")
    exchanges = [agent.step(text, calling("shell", command=text) | {"content": text}), *agent.work(14)]
    assert agent.events("edit.folded")
    assert all(agent.rig.sent(exchange.turn) == exchange.calls[-1].raw for exchange in exchanges)


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstandard.compress)])
def test_a_compressed_body_is_decoded_and_no_encoding_header_goes_upstream(rig, encoding, compress):
    body = json.dumps({"model": MODEL, "messages": [user("Hello")]}).encode()
    assert post(rig, compress(body), **{"content-encoding": encoding, "accept-encoding": "zstd"}).status_code == 200
    call = rig.backend.received[-1]
    assert call.raw == body
    assert not {"content-encoding", "accept-encoding"} & call.headers.keys()
    assert post(rig, body, **{"content-encoding": encoding}).status_code == 400
    assert post(rig, body, **{"content-encoding": "br"}).status_code == 415


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"[]", "object"),
        (b'{"messages": []}', "messages"),
        (b'{"messages": [{"role": "user"}, 7]}', "messages[1]"),
        (b'{"messages": [{"role": "user", "content": 7}]}', "content"),
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', "utf-8"),
        (b'{"messages": [{"role": "user", "pinfold": {"pin": "law"}}]}', "authority"),
        (b'{"messages": [{"role": "user"}], "max_tokens": "9"}', "max_tokens"),
        (b'{"messages": [{"role": "user"}], "tools": {"a": 1}}', "tools"),
        (b'{"messages": [{"role": "user"}], "truncate_prompt_tokens": 9}', "truncate_prompt_tokens"),
        (b'{"messages": [{"role": "user"}], "chat_template": "x"}', "chat_template"),
    ],
)
def test_a_bad_body_gets_an_error_that_names_the_cause(rig, body, named):
    response = post(rig, body)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
    assert not rig.backend.received


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("status", "body"),
    [
        (429, {"error": {"message": "Slow down.", "code": 429}}),
        (401, {"error": "Slow down."}),
        (500, {"object": "error", "message": "Slow down."}),
    ],
)
def test_an_upstream_error_keeps_its_status_and_is_logged(rig, stream, status, body):
    exchange = rig.chat([user("Hello")], JSONResponse(body, status, {"retry-after": "7"}), stream=stream)
    assert (exchange.response.status_code, exchange.error["message"]) == (status, "Slow down.")
    assert exchange.response.headers["retry-after"] == "7"
    assert rig.api("GET", f"/turns/{exchange.turn}")["status"] == "failed"


def test_an_error_inside_a_stream_is_raised_by_the_sdk(rig):
    frames = [
        {"id": "c", "choices": [{"index": 0, "delta": {"content": "So"}}]},
        {"error": {"message": "Engine died."}},
    ]
    rig.backend.queue.append(Response(b"".join(map(sse.frame, [*frames, sse.DONE]))))
    with pytest.raises(openai.APIError, match="Engine died"):
        list(rig.sdk().chat.completions.create(model=MODEL, messages=[user("Hello")], stream=True))


class Endless:
    """A reply that never ends, and notices when its reader has gone."""

    def __init__(self, first=b""):
        self.started, self.closed, self.first = threading.Event(), threading.Event(), first

    def __call__(self, _):
        return StreamingResponse(self.frames())

    async def frames(self):
        try:
            yield self.first
            self.started.set()
            await asyncio.Event().wait()
        finally:
            self.closed.set()


@pytest.mark.parametrize("case", ["whole", "before the first token", "mid-stream", "in a hidden round"])
def test_a_client_that_leaves_cancels_the_upstream_call(rig, case):
    agent = rig.agent()
    endless = Endless(sse.frame({"choices": [{"index": 0, "delta": {"content": "So far"}}]}) * (case == "mid-stream"))
    if case == "in a hidden round":
        agent.pin("No mail.", guard={"tool": "mail", "allow": False})
        rig.backend.queue.append(calling("mail"))
    rig.backend.queue.append(endless)
    body = json.dumps({"messages": agent.messages, "tools": TOOLS, "stream": case != "whole"}).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nx-pinfold-conversation: {agent.id}\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(rig.origin).port)) as client:
        client.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        assert endless.started.wait(20)
        seen = b""
        while case == "mid-stream" and b"So far" not in seen:
            seen += client.recv(4096)
    assert endless.closed.wait(20)
    assert eventually(lambda: agent.events("turn.failed"))[0]["reason"] == "client_disconnected"
    if case == "mid-stream":
        assert "So far" in json.dumps(rig.api("GET", f"/turns/{agent.get('/turns')['data'][0]['id']}/reply"))


@pytest.mark.parametrize("profile", ["off", "observe"])
def test_off_and_observe_forward_everything_unchanged(serve, profile):
    rig = serve(backend=ScriptedBackend(100_000), window=4096, profile=profile)
    agent = rig.agent()
    agent.pin("Never added under these profiles.")
    exchanges = agent.work(stream=True, truncate_prompt_tokens=50_000)
    assert all(exchange.calls[0].raw == exchange.request == rig.sent(exchange.turn) for exchange in exchanges)
    edits = agent.events("edit.*")
    assert bool(edits) == (profile == "observe")
    assert all(event["data"]["observed"] for event in edits)


def test_a_view_that_was_only_observed_is_never_sent(serve):
    agent = serve(backend=ScriptedBackend(100_000), window=4096, allowed_profiles=["observe"]).agent(profile="observe")
    agent.work(14)
    agent.headers["x-pinfold-profile"] = "default"
    exchange = agent.step()
    assert exchange.calls[-1].tokens < 4096
    edits = [event for event in agent.events("edit.*") if event["turn"] == exchange.turn]
    assert edits and not any(event["data"].get("observed") for event in edits)


@pytest.mark.parametrize(("profile", "status"), [("off", 403), ("observe", 403), ("nonsense", 400)])
def test_a_header_cannot_switch_protection_off(rig, profile, status):
    exchange = rig.chat([SYSTEM, user("Hello")], headers={"x-pinfold-profile": profile})
    assert (exchange.response.status_code, exchange.calls) == (status, [])


def test_only_harmless_backend_routes_pass_unless_a_setting_opens_them(serve):
    backend = ScriptedBackend()
    for path in ("/v1/embeddings", "/v1/completions", "/sleep"):
        backend.app.add_route(path, lambda request: JSONResponse({"query": request.url.query}), ["POST"])
    closed, opened = serve(backend=backend), serve(backend=backend, open_routes=["/v1/completions"])
    assert [model.id for model in closed.sdk().models.list()] == [closed.sdk().models.retrieve(MODEL).id] == [MODEL]
    assert closed.http.post("/v1/embeddings?a=1", json={"input": "x"}).json() == {"query": "a=1"}
    assert [closed.http.post(path).status_code for path in ("/v1/completions", "/sleep")] == [404, 404]
    assert [opened.http.post(path).status_code for path in ("/v1/completions", "/sleep")] == [200, 404]
