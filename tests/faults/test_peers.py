"""A backend or a client misbehaves."""

import asyncio
import json
import socket
import time
from contextlib import contextmanager

import pytest

from pinfold.gateway.turn import setup
from tests.faults.backend import Backend, Exchange
from tests.faults.clients import CHAT, Chat, body, events, half_read, outcome
from tests.support.process import Process
from tests.support.rig import PATIENCE, eventually


def status(served, turn):
    return served.read(f"/turns/{turn}").json()["status"]


def stream(served):
    with served.http.stream("POST", CHAT, json=body(stream=True)) as response:
        return response.raise_for_status().headers["x-pinfold-turn"], outcome(events(response))


@contextmanager
def raw_request(served, request):
    """A connection that has sent its request, and reads nothing."""
    raw = json.dumps(request).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", served.port))
        connection.sendall(head(len(raw)) + raw)
        yield connection


def head(size):
    return f"POST {CHAT} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: {size}\r\n\r\n".encode()


def test_a_backend_that_is_down_gives_502_and_is_used_once_it_is_up(sqlite):
    with Backend() as gone:
        pass
    with Process(gone.url, sqlite) as served:
        for streamed in (False, True):
            response = served.http.post(CHAT, json=body(stream=streamed))
            assert response.status_code == 502
            assert str(gone.server_port) in response.json()["error"]["message"]
        with Backend(gone.server_port):
            assert served.http.post(CHAT, json=body()).status_code == 200


def test_a_silent_backend_times_out_and_is_hung_up_on(backend, sqlite):
    def fall_silent(exchange):
        exchange.begin()
        exchange.say("Half")
        exchange.hang()

    with Process(backend.url, sqlite, upstream_timeout=1.5) as served:
        backend.respond = Exchange.hang
        response = served.http.post(CHAT, json=body())
        assert response.status_code == 504
        assert backend.abandoned.wait(PATIENCE)
        backend.respond = fall_silent
        turn, ending = stream(served)
        assert (ending.text, ending.finish_reason, ending.error["code"]) == ("Half", None, "upstream_timeout")
        assert status(served, turn) == status(served, response.headers["x-pinfold-turn"]) == "failed"


def test_a_backend_that_dies_before_it_answers_gives_502(served, backend):
    backend.respond = Exchange.die
    response = served.http.post(CHAT, json=body())
    assert response.status_code == 502
    assert status(served, response.headers["x-pinfold-turn"]) == "failed"


ENDINGS = {
    "closes the socket": Exchange.die,
    "dies within an event": lambda exchange: (exchange.write(b'data: {"choices": [{"del'), exchange.die()),
    "ends with no finish reason": Exchange.end,
    "sends an error": lambda exchange: (exchange.event({"error": {"message": "Engine died."}}), exchange.end()),
    "sends garbage": lambda exchange: (exchange.write(b"data: \xff<html>\n\n"), exchange.end()),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_broken_stream_ends_in_an_error_event_and_its_start_is_logged(served, backend, ending):
    def respond(exchange):
        exchange.begin()
        exchange.say("Half")
        ENDINGS[ending](exchange)

    backend.respond = respond
    turn, seen = stream(served)
    assert (seen.text, seen.finish_reason) == ("Half", None)
    assert seen.error["message"] and seen.error.get("code") != "internal_error"
    assert status(served, turn) == "failed"
    assert served.read(f"/turns/{turn}/reply", round=0).json()["choices"][0]["message"]["content"] == "Half"
    backend.reset()
    assert stream(served)[1].finish_reason == "stop"


def test_held_streams_do_not_stall_other_requests(served, backend):
    gate = backend.hold_streams()
    with half_read(served.http) as (_, rest):
        backend.respond = Exchange.answer
        assert Chat("quick").say(served.http).status_code == 200
        gate.set()
        assert outcome(rest).finish_reason == "stop"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_leaves_before_the_first_token_closes_the_upstream_call(served, backend, streamed):
    backend.respond = Exchange.hang
    with raw_request(served, body(stream=streamed, user=f"impatient {streamed}")):
        eventually(lambda: backend.prompts)
    assert backend.abandoned.wait(PATIENCE)
    [conversation] = served.rows("/conversations", user=f"impatient {streamed}")
    eventually(lambda: served.rows(f"/conversations/{conversation['id']}/turns")[0]["status"] == "cancelled")


def test_a_client_that_stops_reading_slows_its_backend_and_nobody_else(served, backend):
    written, piece, most = [], "x" * 2**16, 4000  # 250 MB, far more than the sockets' buffers hold

    def flood(exchange):
        exchange.begin()
        try:
            for _ in range(most):
                written.append(exchange.say(piece))
        finally:
            backend.abandoned.set()

    def stalled():
        before = len(written)
        time.sleep(0.5)
        return 0 < before == len(written)

    backend.respond = flood
    with raw_request(served, body(stream=True)):
        eventually(stalled)
        assert len(written) < most / 4
        backend.respond = Exchange.answer
        assert Chat("other").say(served.http).status_code == 200
    assert backend.abandoned.wait(PATIENCE)
    assert len(written) < most


def test_a_client_that_never_reads_on_loses_its_upstream_call(backend, sqlite):
    def flood(exchange):
        exchange.begin()
        try:
            while True:
                exchange.say("x" * 2**16)
        finally:
            backend.abandoned.set()

    backend.respond = flood
    with Process(backend.url, sqlite, upstream_timeout=1) as served, raw_request(served, body(stream=True)):
        assert backend.abandoned.wait(PATIENCE)
        (failure,) = eventually(lambda: served.rows("/events", type="turn.failed"))
        assert status(served, failure["turn"]) == "cancelled"


def test_a_body_that_never_arrives_holds_up_nobody_and_sends_nothing(served, backend):
    connections = [socket.create_connection(("127.0.0.1", served.port)) for _ in range(50)]
    for connection in connections:
        connection.sendall(head(1000) + b'{"model": ')
    Chat("while they wait").say(served.http)
    for connection in connections:
        connection.close()
    Chat("after they left").say(served.http)
    assert len(backend.prompts) == 2
    assert "unexpected" not in served.log


def test_a_turn_that_races_an_erasure_is_told_so(rig, monkeypatch):
    agent, load_base = rig.agent(), setup._load_base
    agent.step()

    async def after_an_erasure(services, origin):
        await asyncio.to_thread(rig.api, "DELETE", f"/conversations/{agent.id}")
        return await load_base(services, origin)

    with monkeypatch.context() as patch:
        patch.setattr(setup, "_load_base", after_an_erasure)
        exchange = agent.send()
    assert (exchange.response.status_code, exchange.error["code"], exchange.calls) == (410, "conversation_erased", [])
    agent.step()
