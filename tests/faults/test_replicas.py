"""Several gateways on one database, with no stickiness."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle, pairwise

import psutil
import psycopg
import pytest

from tests.faults.clients import CHAT, Chat, body
from tests.support.process import Process
from tests.support.rig import eventually


def start_together(stack, count, *arguments):
    started = [stack.push(Process(*arguments)) for _ in range(count)]
    for served in started:
        eventually(served.ready)
    return started


@pytest.fixture(scope="module")
def database(cluster):
    return cluster.url()


@pytest.fixture(scope="module")
def replicas(shared_backend, database):
    with ExitStack() as stack:
        yield start_together(stack, 2, shared_backend.url, database)


def prompts(backend):
    return [json.loads(raw)["messages"] for raw in backend.prompts if b"[pinfold: note]" not in raw]


def assert_prefix_kept(served, backend, responses):
    """Each prompt extends the one before it, unless its turn has an edit."""
    [conversation] = {response.headers["x-pinfold-conversation"] for response in responses}
    edited = {event["turn"] for event in served.rows(f"/conversations/{conversation}/events", type="edit.*")}
    assert 0 < len(edited) < len(responses) / 2
    for (before, after), response in zip(pairwise(prompts(backend)), responses[1:], strict=True):
        assert after[: len(before)] == before or response.headers["x-pinfold-turn"] in edited


def test_simultaneous_starts_migrate_once(backend, cluster):
    url = cluster.url()
    with ExitStack() as stack, psycopg.connect(url) as blocker, psycopg.connect(url, autocommit=True) as watcher:
        # A table in the making stops each start at its migration, so that all of them are let go at one moment.
        blocker.execute("CREATE TABLE events (id int)")
        started = [stack.push(Process(backend.url, url)) for _ in range(3)]
        eventually(lambda: watcher.execute("SELECT count(*) = 3 FROM pg_locks WHERE NOT granted").fetchone()[0])
        blocker.rollback()
        chat = Chat("wanderer")
        responses = [chat.say(served.http) for served in started if eventually(served.ready)]
        assert len({response.headers["x-pinfold-conversation"] for response in responses}) == 1
        assert watcher.execute("SELECT count(*) FROM alembic_version").fetchone() == (1,)


def test_a_conversation_that_alternates_between_replicas_keeps_its_prefix(replicas, backend):
    chat, each = Chat("alternating", stream=True), cycle(replicas)
    responses = [chat.say(next(each).http, words=200) for _ in range(30)]
    assert_prefix_kept(replicas[0], backend, responses)


def test_a_pin_change_holds_on_the_very_next_request_to_another_replica(replicas, backend):
    writer, reader = replicas
    chat = Chat("pinned")
    conversation = chat.say(reader.http).headers["x-pinfold-conversation"]

    def regions():
        chat.say(reader.http)
        return [region for region in (b"eu-west", b"us-east") if region in backend.prompts[-1]]

    spec = {"kind": "policy", "text": "Deploy to eu-west.", "conversation": conversation}
    path = "/api/v1/pins/" + writer.http.post("/api/v1/pins", json=spec).json()["id"]
    assert regions() == [b"eu-west"]
    writer.http.put(path, json={"text": "Deploy to us-east."})
    assert regions() == [b"us-east"]
    writer.http.delete(path)
    assert regions() == []


def test_paging_through_events_under_concurrent_writes_misses_none(replicas, backend, database):
    reader, seen = replicas[0], []
    start = max([0, *(event["id"] for event in reader.rows("/events"))])

    def write(number):
        for turn in range(12):
            replicas[number % 2].http.post(CHAT, json=body(f"Writer {number}, turn {turn}.")).raise_for_status()

    def follow():
        page = reader.read("/events", after=seen[-1] if seen else start, limit=50).json()
        seen.extend(event["id"] for event in page["data"])
        return page["has_more"]

    with psycopg.connect(database, autocommit=True) as connection, ThreadPoolExecutor(6) as pool:
        # Some writers dawdle between taking an id and committing, so later ids become visible first.
        connection.execute(
            "CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS "
            "'BEGIN PERFORM pg_sleep(0.05); RETURN NULL; END';"
            "CREATE TRIGGER dawdle AFTER INSERT ON events FOR EACH ROW WHEN (NEW.id % 7 = 0) EXECUTE FUNCTION dawdle()"
        )
        writers = [pool.submit(write, number) for number in range(6)]
        while not all(writer.done() for writer in writers):
            follow()
        eventually(lambda: not follow())
        connection.execute("DROP FUNCTION dawdle CASCADE")
        stored = connection.execute("SELECT id FROM events WHERE id > %s ORDER BY id", [start]).fetchall()
    assert [writer.exception() for writer in writers] == [None] * 6
    assert len(stored) >= 2 * 6 * 12
    assert seen == [number for (number,) in stored]


def test_two_workers_serve_one_conversation(backend, each_database):
    with Process(backend.url, each_database, "--workers", "2") as served, ExitStack() as stack:
        clients = {}

        def reach_both():
            """A connection stays with the worker that accepted it."""
            http = stack.enter_context(served.client())
            port = http.get("/healthz").extensions["network_stream"].get_extra_info("client_addr")[1]
            for worker in psutil.Process(served.process.pid).children():
                if any(link.raddr and link.raddr.port == port for link in worker.net_connections()):
                    clients[worker.pid] = http
            return len(clients) == 2

        eventually(reach_both)
        chat, each = Chat("shared"), cycle(clients.values())
        assert_prefix_kept(served, backend, [chat.say(next(each), words=200) for _ in range(30)])
