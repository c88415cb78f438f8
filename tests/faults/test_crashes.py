"""The gateway or its database goes away."""

import secrets
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx2
import psutil
import pytest
from sqlalchemy import event

from pinfold.store import database
from tests.faults.clients import CHAT, Chat, body, half_read, outcome
from tests.support.process import Process
from tests.support.rig import PATIENCE, eventually, result_of


def logged_prompts(served):
    turns = {event["turn"] for event in served.rows("/events", type="turn.sent")}
    calls = [(turn, {}) for turn in turns]
    calls += [(event["turn"], {"side": event["data"]["side"]}) for event in served.rows("/events", type="side.sent")]
    return {served.read(f"/turns/{turn}/sent", **which).content for turn, which in calls}


def assert_replays(served, chats):
    for chat in chats:
        for turn, text in chat.replies.items():
            assert served.read(f"/turns/{turn}/reply").json()["choices"][0]["message"]["content"] == text


def test_kill_9_under_load_loses_no_prompt_and_no_finished_reply(backend, each_database):
    chats = [Chat(f"client {number}", stream=number % 2 == 0) for number in range(6)]

    def talk(chat, http):
        with suppress(httpx2.TransportError):
            for _ in range(100):
                chat.say(http, words=800)

    def kill_on_arrival(exchange):
        # The moment at which a prompt that was sent ahead of its commit would be lost.
        if len(backend.prompts) >= 40:
            doomed.process.kill()
        exchange.answer()

    backend.respond = kill_on_arrival
    with Process(backend.url, each_database) as doomed, ThreadPoolExecutor(len(chats)) as pool:
        list(pool.map(talk, chats, [doomed.http] * len(chats)))
        assert doomed.process.wait(PATIENCE) == -9
    prompts = set(backend.prompts)
    backend.reset()

    with Process(backend.url, each_database) as served:
        assert prompts <= logged_prompts(served)
        turns = [prompt for prompt in prompts if b"[pinfold: note]" not in prompt]
        assert sum(len(chat.replies) for chat in chats) >= len(turns) - len(chats) > 20
        assert_replays(served, chats)
        assert served.rows("/events", type="edit.*")
        chat = max(chats, key=lambda chat: len(chat.replies))
        before = served.read(f"/turns/{list(chat.replies)[-1]}").json()["conversation"]
        assert chat.say(served.http, words=800).headers["x-pinfold-conversation"] == before


@pytest.fixture(scope="module")
def on_postgres(shared_backend, cluster):
    with Process(shared_backend.url, cluster.url()) as served:
        yield served


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_without_postgres_nothing_is_sent_and_the_gateway_recovers_with_it(on_postgres, backend, cluster, mode):
    http, chat = on_postgres.http, Chat(mode)
    first = chat.say(http)
    cluster.stop(mode)
    try:
        refusals = [http.post(CHAT, json=body(stream=stream)) for stream in (False, True)]
        refusals += [http.get("/readyz"), http.get("/api/v1/events")]
        assert http.get("/healthz").is_success
    finally:
        cluster.start()
    assert [refusal.status_code for refusal in refusals] == [503] * 4
    assert all(int(refusal.headers["retry-after"]) > 0 for refusal in refusals)
    assert len(backend.prompts) == 1
    assert chat.say(http).headers["x-pinfold-conversation"] == first.headers["x-pinfold-conversation"]


def test_a_reply_that_cannot_be_logged_ends_in_an_error_and_not_a_finish_reason(on_postgres, backend, cluster):
    gate = backend.hold_streams()
    with half_read(on_postgres.http) as (_, rest):
        cluster.stop()
        try:
            gate.set()
            ending = outcome(rest)
        finally:
            cluster.start()
    assert (ending.finish_reason, ending.error["code"]) == (None, "database_unavailable")


def test_a_stream_outlives_a_restart_of_postgres(on_postgres, backend, cluster):
    gate = backend.hold_streams()
    with half_read(on_postgres.http) as (turn, rest):
        cluster.stop()
        cluster.start()
        gate.set()
        assert outcome(rest).finish_reason == "stop"
    assert on_postgres.read(f"/turns/{turn}").json()["status"] == "completed"


def test_postgres_restarted_under_load_leaves_nothing_unlogged(on_postgres, backend, cluster):
    chats, statuses, done = [Chat(f"client {number}") for number in range(6)], [], threading.Event()

    def talk(chat):
        for _ in range(PATIENCE * 20):
            try:
                statuses.append(chat.say(on_postgres.http).status_code)
            except httpx2.HTTPStatusError as error:
                statuses.append(error.response.status_code)
            if done.wait(0 if statuses[-1] == 200 else 0.05):
                return

    with ThreadPoolExecutor(len(chats)) as pool, ExitStack() as stack:
        stack.callback(done.set)
        talking = pool.map(talk, chats)
        eventually(lambda: len(statuses) > 20)
        cluster.stop("immediate")
        try:
            eventually(lambda: 503 in statuses)
        finally:
            cluster.start()
        marks = [len(chat.replies) for chat in chats]
        eventually(lambda: all(len(chat.replies) > mark + 1 for chat, mark in zip(chats, marks, strict=True)))
    list(talking)
    assert set(statuses) == {200, 503}
    assert set(backend.prompts) <= logged_prompts(on_postgres)
    assert_replays(on_postgres, chats)


@pytest.mark.parametrize("workers", ["1", "2"])
def test_sigterm_lets_open_streams_finish(backend, sqlite, workers):
    gate = backend.hold_streams()
    with Process(backend.url, sqlite, "--workers", workers) as served, ExitStack() as stack:
        streams = [stack.enter_context(half_read(served.http, f"Stream {number}.")) for number in range(4)]
        served.process.terminate()
        eventually(lambda: takes_no_more(served))
        assert served.process.poll() is None
        gate.set()
        assert [outcome(rest) for _, rest in streams] == [(" and the rest.", "stop", None)] * 4
        assert served.process.wait(PATIENCE) in (0, -15)


def test_workers_end_when_their_supervisor_is_killed(backend, sqlite):
    with Process(backend.url, sqlite, "--workers", "2") as served:
        workers = psutil.Process(served.process.pid).children()
        assert len(workers) >= 2
        served.process.kill()
        eventually(lambda: not any(map(is_alive, workers)))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_a_silent_postgres_gets_a_503_and_the_gateway_recovers_with_it(serve, cluster, monkeypatch):
    rig = serve(cluster.url())
    agent = rig.agent()
    agent.step()
    with monkeypatch.context() as patch, cluster.silent(), ThreadPoolExecutor() as pool:
        patch.setattr(database, "_SILENCE_SECONDS", 1)
        probes = [pool.submit(rig.http.get, path) for path in ("/readyz", "/api/v1/events")]
        assert [agent.send().response.status_code, *(probe.result().status_code for probe in probes)] == [503] * 3
    assert len(rig.backend.received) == 1
    agent.step()
    assert [turn["status"] for turn in agent.get("/turns")["data"]] == ["completed"] * 2


def test_a_log_that_can_be_read_but_not_written_is_not_ready(serve, cluster):
    rig = serve(cluster.url())
    store = rig.gateway.database
    assert rig.http.get("/readyz").status_code == 200
    result_of(
        store.read(
            lambda c: c.exec_driver_sql(f'ALTER DATABASE "{store.url.database}" SET default_transaction_read_only = on')
        )
    )
    store._cut_connections()
    eventually(lambda: rig.http.get("/api/v1/events").is_success)
    assert rig.http.get("/readyz").status_code == 503
    allow = f'BEGIN READ WRITE; ALTER DATABASE "{store.url.database}" RESET ALL; COMMIT'
    result_of(store.read(lambda c: c.exec_driver_sql(allow)))


def test_a_full_disk_is_named_and_fails_readiness_until_there_is_room(serve, sqlite):
    rig, pages = serve(sqlite), 2**30
    agent = rig.agent()
    agent.step()

    # SQLite gives the error of a full disk at this limit, which cannot be set below the file's size.
    @event.listens_for(rig.gateway.database.engine, "connect")
    def limit(connection, _):
        connection.execute(f"PRAGMA max_page_count = {pages}")

    def set_limit():
        for connection in list(rig.gateway.database._connections.values()):
            limit(connection.connection.driver_connection, None)

    pages = 1
    set_limit()
    agent.tell(secrets.token_hex(40_000))
    for response in (agent.send().response, rig.http.get("/readyz")):
        assert (response.status_code, response.json()["error"]["code"]) == (503, "disk_full")
    assert len(rig.backend.received) == 1
    pages = 2**30
    set_limit()
    agent.step()
    assert rig.http.get("/readyz").status_code == 200


def takes_no_more(served):
    """With workers, the parent keeps the port open, so a new request is ignored rather than refused."""
    try:
        with socket.create_connection(("127.0.0.1", served.port), timeout=1.5) as connection:
            connection.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
            return not connection.recv(1)
    except (ConnectionError, TimeoutError):
        return True
