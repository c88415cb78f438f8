"""The log: append-only, chained, linear in new bytes, and erasable."""

import asyncio
import gc
import json
import sqlite3
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import create_engine, func, select
from sqlalchemy.exc import IntegrityError

from pinfold.core.errors import Unavailable
from pinfold.core.snapshot import Snapshot
from pinfold.core.view import Item
from pinfold.lab.scripted import calling
from pinfold.store import erasure, events, ids, records, tables
from pinfold.store.database import Database, parse_url
from tests.support.rig import eventually, result_of, user

SECRET = "otter-7741"


def rows(rig, table):
    return rig.read(lambda connection: connection.execute(select(table)).all())


def test_the_migrations_lead_to_the_schema_that_the_code_uses(serve, database):
    def look(connection):
        context = MigrationContext.configure(connection)
        return context.get_current_revision(), compare_metadata(context, tables.metadata)

    assert serve(database).read(look) == (tables.REVISION, [])


@pytest.mark.spoils_log
def test_a_database_from_a_newer_release_is_refused(serve, database):
    serve(database).write(lambda c: c.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(Unavailable, match="newer pinfold"):
        Database(database)


@pytest.mark.parametrize(
    "statement", ["CREATE TABLE alembic_version AS SELECT '0001' AS version_num", "CREATE TABLE events (id INTEGER)"]
)
def test_another_programs_database_is_refused_as_such(database, statement):
    engine = create_engine(parse_url(database))
    with engine.begin() as connection:
        connection.exec_driver_sql(statement)
    engine.dispose()
    with pytest.raises(Unavailable, match="another program's"):
        Database(database)


def test_a_password_in_a_urls_query_is_never_shown(postgres):
    store = Database(f"{postgres.url()}?password={SECRET}&sslmode=disable")
    store.close()
    assert SECRET not in str(store.url)
    assert store.engine.url.query["password"] == SECRET


def test_the_database_refuses_to_change_or_delete_events(serve, database):
    rig = serve(database)
    rig.agent().step()
    before = rows(rig, tables.events)
    wholesale = "REPLACE INTO events SELECT * FROM events" if database.startswith("sqlite") else "TRUNCATE events"
    for statement in ("UPDATE events SET reason = 'x'", "DELETE FROM events", wholesale):
        with pytest.raises(Exception, match="append-only"):
            rig.write(lambda connection, sql=statement: connection.exec_driver_sql(sql))
    assert rows(rig, tables.events) == before != []


def test_digests_chain_along_a_turns_ancestry(serve, database):
    rig = serve(database, profiles={"default": {"note": False}})  # a side call's events branch off the chain
    rig.agent().work(14)
    chain = sorted(rows(rig, tables.events), key=lambda row: row.id)
    assert [row.previous for row in chain] == [b"", *(row.digest for row in chain[:-1])]
    assert all(events.seal(row._mapping) == row.digest for row in chain)
    assert events.seal({**chain[3]._mapping, "reason": "other"}) != chain[3].digest


def test_storage_grows_with_new_bytes_only(serve):
    rig = serve()
    agent = rig.agent()

    def grow():
        agent.work(60)
        return rig.read(lambda c: c.scalar(select(func.sum(func.length(tables.records.c.data)))))

    first, second, third = grow(), grow(), grow()
    assert third - second < (second - first) * 1.3
    assert third < len(json.dumps(agent.messages)) * 1.5


FRAGMENTS = st.lists(st.sampled_from([b",", b"", b"a", b"b", b"long" * 9, b"\xff\x00"]), max_size=30).map(tuple)
NUMBERS = st.lists(st.integers(0, 6), max_size=12).map(tuple)
SNAPSHOTS = st.builds(
    lambda request, sent, transcript, order: Snapshot(
        request, request, sent, transcript=transcript, order=order, view=tuple(map(Item, order))
    ),
    *(FRAGMENTS, FRAGMENTS, FRAGMENTS, NUMBERS),
)


@given(st.lists(SNAPSHOTS, max_size=5))
def test_any_chain_of_snapshots_is_read_back_exactly(snapshots):
    base, dictionary = Snapshot(), b""
    for snapshot in snapshots:
        data, following = records.encode(snapshot, base, dictionary)
        assert records.decode(data, base, dictionary) == (snapshot, following)
        base, dictionary = snapshot, following


def test_lists_page_without_gaps_or_repeats(serve, database):
    rig = serve(database)
    agents = [rig.agent() for _ in range(5)]
    for agent in agents:
        agent.pin("A rule.")
        agent.work(5)
    own = f"/conversations/{agents[0].id}"
    for path, query in [
        *((p, {}) for p in ("/conversations", "/pins", "/events", f"{own}/turns", f"{own}/events")),
        (f"{own}/search", {"q": "unit"}),
    ]:
        whole, paged, page = rig.api("GET", path, limit=1000, **query)["data"], [], {"has_more": True}
        while page["has_more"]:
            page = rig.api("GET", path, limit=2, **query, **({"after": paged[-1]["id"]} if paged else {}))
            paged += page["data"]
        assert paged == whole
        assert len(whole) > 2


def test_a_ref_from_a_search_opens_the_same_message_on_any_branch(rig):
    agent = rig.agent()
    agent.step()
    fork = list(agent.messages)
    for word in ("walrus", "heron"):
        agent.messages = [*fork, user(f"First line.\nTry the {word} plan.")]
        agent.step()
    for word in ("walrus", "heron"):
        hit = agent.get("/search", q=word)["data"][0]
        assert hit["lines"] == [{"number": 2, "text": f"Try the {word} plan."}]
        assert word in agent.get(f"/messages/{hit['ref']}")["text"]
    assert agent.get("/messages/m3:2")["text"] == "Try the heron plan."


def test_a_dry_run_shows_the_prompt_and_stores_nothing(serve):
    rig = serve()
    agent = rig.agent()
    agent.tell("Never push to main.")
    agent.work(3)
    agent.messages[-1]["content"] *= 30
    before = [rows(rig, table) for table in tables.metadata.sorted_tables]
    body = {"model": "scripted", "messages": agent.messages, "tools": agent.tools, "max_tokens": 256}
    compiled = rig.http.post("/api/v1/compile", json=body, headers=agent.headers).json()
    assert [rows(rig, table) for table in tables.metadata.sorted_tables] == before
    assert compiled["edits"][0]["refs"]
    assert [(pin["source"], pin["text"]) for pin in compiled["pins"]] == [("detected", "Never push to main.")]
    assert compiled["tokens"]["received"] > compiled["tokens"]["window"] > compiled["tokens"]["sent"]
    assert compiled["messages"] == agent.step().calls[-1].body["messages"]


def with_secrets(rig):
    agent = rig.agent(user=f"user-{SECRET}")
    agent.id = agent.headers["x-pinfold-conversation"] = f"id-{SECRET}"
    agent.pin(f"Registry {SECRET}")
    agent.tell(f"Never mention {SECRET} to anyone.")
    agent.step(f"Output {SECRET}", model=f"model-{SECRET}")
    return agent, agent.work(14)[-1]


def assert_no_secret(rig):
    stored = repr([rows(rig, table) for table in tables.metadata.sorted_tables])
    assert SECRET not in stored
    if rig.gateway.database.is_sqlite:
        path = Path(rig.gateway.database.url.database)
        assert not any(SECRET.encode() in file.read_bytes() for file in path.parent.glob(f"{path.name}*"))


def test_erasure_removes_the_text_from_every_table_and_keeps_the_events(serve, database):
    rig = serve(database)
    agent, last = with_secrets(rig)
    assert SECRET not in repr(rows(rig, tables.events))
    assert SECRET.encode() in zlib.decompress(min(rows(rig, tables.records)).data[1:])
    logged = len(agent.events())
    rig.api("DELETE", f"/conversations/{agent.id}")
    assert_no_secret(rig)
    assert rows(rig, tables.records) == []
    assert [event["type"] for event in agent.events()[logged:]] == ["conversation.erased"]
    for path in (f"/turns/{last.turn}/sent", f"/turns/{last.turn}/received", f"/conversations/{agent.id}/search?q=a"):
        assert rig.http.get(f"/api/v1{path}").status_code == 410
    assert agent.step().message, "the id can be used again"


def holders(text):
    """The starts of the strings and bytes in memory that hold this text."""
    gc.collect()
    needles = {str: text, bytes: text.encode()}
    held = ((owner, value) for owner in gc.get_objects() for value in _plain_values(owner))
    return [
        value[:80]
        for owner, value in held
        if value is not text and type(value) in needles and needles[type(value)] in value and len(value) > len(text)
    ]


def _plain_values(owner):
    """Looks inside the tuples and dicts of plain values too, which the collector does not track."""
    for value in gc.get_referents(owner):
        yield from _plain_values(value) if type(value) in (tuple, dict) and not gc.is_tracked(value) else [value]


def test_erasure_empties_the_caches_of_every_replica(serve):
    first, second, secret = serve(), serve(), uuid.uuid4().hex
    agent = first.agent()
    agent.pin(f"Registry {secret}", guard={"tool": "shell", "allow": {"title": secret, "required": ["command"]}})
    agent.tell(f"Never mention {secret} to anyone.")
    agent.step(f"Output {secret}")
    agent.work(14)
    agent.tell(f"What was the output with {secret}?")
    agent.send(calling("searchContext", query=secret))
    agent.messages.clear()
    first.backend.forget()
    assert holders(secret)
    second.api("DELETE", f"/conversations/{agent.id}")
    first.http.get("/healthz")  # a server keeps the last request on a connection until the next
    assert eventually(lambda: not holders(secret))


def test_a_turn_in_flight_cannot_put_erased_text_back(serve, database):
    rig = serve(database)
    agent, _ = with_secrets(rig)
    exchange = agent.send(lambda _: rig.api("DELETE", f"/conversations/{agent.id}") and f"Reply {SECRET}")
    assert exchange.response.status_code == 410
    assert rows(rig, tables.records) == []
    assert_no_secret(rig)


def test_erasing_a_user_takes_their_conversations_pins_and_keys_and_no_one_elses(serve, database):
    rig = serve(database)
    with_secrets(rig)
    other = rig.agent(user="other").step()
    rig.api("POST", "/pins", {"kind": "state", "text": SECRET, "user": f"user-{SECRET}"})
    bound = rig.key(role="client", user=f"user-{SECRET}")
    rig.http.headers["authorization"] = f"Bearer {rig.key()}"
    assert rig.api("DELETE", f"/users/user-{SECRET}") == {"conversations": 1}
    assert_no_secret(rig)
    assert rig.sent(other.turn) == other.request
    assert rig.chat([user("Hello")], headers={"authorization": f"Bearer {bound}"}).response.status_code == 401


def test_retention_erases_idle_conversations_only(serve, database):
    rig = serve(database)
    old, fresh = rig.agent(), rig.agent()
    earlier = [old.step().turn, fresh.step().turn]
    fresh.step()

    def age(connection):
        for table, chosen in ((tables.conversations, True), (tables.turns, tables.turns.c.id.in_(earlier))):
            connection.execute(table.update().where(chosen).values(created_at=table.c.created_at - 3 * 86_400 * 10**6))

    rig.write(age)
    serve(database, retention_days=2)
    assert eventually(lambda: old.get()["erased"])
    assert not fresh.get()["erased"]


def test_conversations_fall_due_together_on_the_hour(serve):
    rig, minute = serve(), 60 * 10**6
    rig.agent().step()
    hour = (ids.now() // (60 * minute) - 72) * 60 * minute
    database = rig.gateway.database
    for table in (tables.conversations, tables.turns):
        result_of(database.write(lambda c, table=table: c.execute(table.update().values(created_at=hour + minute))))

    def due(minutes):
        return len(result_of(database.read(lambda c: erasure.idle_since(c, hour + minutes * minute, 10))))

    assert [due(2), due(59), due(60)] == [0, 0, 1]


@pytest.mark.parametrize("is_quick", [False, True])
def test_one_bad_row_does_not_fail_the_commits_that_share_its_transaction(database, is_quick):
    store = Database(database)

    def adding(name):
        row = {"key": name, "tenant": "default", "created_at": 0}
        return lambda connection: connection.execute(tables.conversations.insert(), row) and name

    async def append_together(names):
        writes = [store.append(adding(name), is_quick=is_quick) for name in names]
        return await asyncio.gather(*writes, return_exceptions=True)

    first, second, repeated, last = asyncio.run(append_together("abac"))
    assert (first, second, type(repeated), last) == ("a", "b", IntegrityError, "c")
    assert len(result_of(store.read(lambda connection: connection.execute(select(tables.conversations)).all()))) == 3
    assert asyncio.run(append_together("de")) == ["d", "e"]
    assert sorted(result_of(store.read(lambda c: c.scalars(select(tables.conversations.c.key)).all()))) == list("abcde")
    store.close()


def test_a_turn_waits_for_another_writer_of_sqlite_without_holding_up_the_gateway(serve, tmp_path):
    rig = serve()
    agent = rig.agent()
    agent.step()
    with closing(sqlite3.connect(tmp_path / "pinfold.db")) as other, ThreadPoolExecutor(1) as client:
        other.execute("BEGIN IMMEDIATE")
        waiting = client.submit(agent.step)
        eventually(lambda: rig.gateway.services.running_turns)
        assert len(agent.events("turn.completed")) == 1  # the gateway still answers
        assert len(rig.backend.received) == 1  # and nothing goes upstream unlogged
        other.rollback()
        assert waiting.result().response.is_success
    assert len(agent.events("turn.completed")) == 2
