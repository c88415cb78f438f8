"""Tenants, roles, other web pages, and several backends."""

import logging
import re

import pytest

from pinfold.api.server import in_thread
from pinfold.gateway.telemetry.observer import JsonFormatter
from pinfold.lab.scripted import ScriptedBackend, calling
from pinfold.store import keys, tables
from tests.support.rig import ADMIN_KEY, user

SECRET = "otter-7741"
PIN = {"kind": "policy", "text": "Theirs now."}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def management_routes(rig):
    """Every documented route, as its method and its path."""
    paths = rig.http.get("/openapi.json").json()["paths"]
    return [(method.upper(), path) for path, methods in paths.items() for method in methods]


@pytest.fixture
def shared(serve, database):
    """A gateway where tenant `ours` has one of everything, and a request to each route that names it."""
    rig = serve(database)
    rig.http.headers.update(bearer(rig.key("ours")))
    agent = rig.agent(user="ada", profile="agentic", tools=None, run="nightly")
    pin = agent.pin(f"Pin {SECRET}")
    memorize = calling("memorize", key="k", summary=SECRET, content=SECRET)
    turn = agent.send(memorize, f"Reply {SECRET}").turn
    memory = rig.api("GET", "/memories", user="ada")["data"][0]["id"]
    names = {"pin": pin, "conversation": agent.id, "turn": turn, "ref": "m1", "user": "ada", "memory": memory}
    names |= {"event": agent.events()[-1]["id"], "run": "nightly"}
    mailer = rig.agent(user="ada")
    mailer.pin("Mail needs approval.", guard={"tool": "mail", "allow": False, "action": "approve"})
    names["hold"] = mailer.send(calling("mail", to=SECRET)).response.headers["x-pinfold-held"]
    bodies = {"/api/v1/compile": {"messages": agent.messages}, "/api/v1/check": {"command": "git push"}}

    def call(method, path, headers):
        body = bodies.get(path, PIN) if method in ("POST", "PUT") else None
        query = {"q": SECRET[:5], "user": "ada"} | ({"conversation": agent.id} if path.endswith("/pins") else {})
        return rig.http.request(
            method, path.format(**names), json=body, params=query, headers={**agent.headers, **headers}
        )

    return rig, agent, turn, call


def test_no_route_shows_or_changes_another_tenants_data(shared):
    rig, agent, turn, call = shared
    before, theirs = (
        (agent.events(), rig.api("GET", "/pins"), rig.api("GET", "/memories", user="ada")),
        bearer(rig.key("theirs")),
    )
    routes = management_routes(rig)
    assert len(routes) > 20
    assert sum(SECRET in call(method, path, {}).text for method, path in routes if method == "GET") > 5
    for method, path in routes:
        response = call(method, path, theirs)
        assert SECRET not in response.text
        assert response.status_code == 404 or not re.search(r"\{(?!user)", path), (method, path)
    assert rig.http.get(f"/v1/responses/resp_{turn}", headers=theirs).status_code == 404
    assert SECRET not in rig.chat(agent.messages, headers={**agent.headers, **theirs}).seen
    assert (agent.events(), rig.api("GET", "/pins"), rig.api("GET", "/memories", user="ada")) == before


def test_two_tenants_runs_of_one_name_are_counted_apart(shared):
    rig, agent, _, call = shared
    theirs = bearer(rig.key("theirs"))
    their_conversation = rig.chat([user("Hello")], headers={**theirs, "x-pinfold-run": "nightly"}).conversation
    for headers, conversation in [({}, agent.id), (theirs, their_conversation)]:
        run = call("GET", "/api/v1/runs/{run}", headers).json()
        assert (run["turns"], run["conversations"]) == (1, [conversation])


def test_a_client_key_can_only_generate_and_no_key_can_do_nothing(shared):
    rig, _, _, call = shared
    client = bearer(rig.key("ours", "client"))
    for method, path in management_routes(rig):
        assert call(method, path, client).status_code == 403, (method, path)
        assert call(method, path, bearer("pf-wrong")).status_code == 401, (method, path)
    assert rig.chat([user("Hello")], headers=client).message
    for method, path in [
        ("POST", "/v1/chat/completions"),
        ("POST", "/v1/responses"),
        ("GET", "/v1/models"),
        ("POST", "/tokenize"),
    ]:
        assert rig.http.request(method, path, headers={"authorization": ""}).status_code == 401


def test_a_gateway_key_is_not_stored_logged_or_sent_upstream(serve, caplog):
    caplog.set_level(logging.INFO, "pinfold")
    rig = serve(upstream_key="for-the-backend")
    key = rig.key()
    exchange = rig.chat([user(f"Say {SECRET}")], headers={**bearer(key), "x-pinfold-conversation": SECRET})
    assert exchange.calls[0].headers["authorization"] == "Bearer for-the-backend"
    assert "authorization" not in serve().chat([user("Hello")], headers=bearer(key)).calls[0].headers
    stored = rig.read(lambda c: [c.execute(t.select()).all() for t in tables.metadata.sorted_tables])
    logged = "\n".join(map(JsonFormatter().format, caplog.records))
    assert key not in repr(stored) + logged
    assert exchange.turn in logged
    assert SECRET not in logged


def test_without_keys_the_clients_key_is_the_backends(rig):
    assert rig.chat([user("Hello")], headers=bearer("sk-own")).calls[0].headers["authorization"] == "Bearer sk-own"


def test_revoking_the_last_key_does_not_open_the_gateway(serve):
    rig = serve()
    identity, key = rig.write(lambda c: keys.create(c, "default", "admin"))
    assert rig.chat([user("Hello")], headers=bearer(key)).message
    rig.write(lambda c: keys.revoke(c, identity))
    assert [rig.chat([user("Hello")], headers=h).response.status_code for h in (bearer(key), {})] == [401, 401]


def test_each_tenant_has_its_own_cache_salt_which_a_client_cannot_borrow(serve):
    rig = serve()

    def salt(tenant, **fields):
        return (
            rig.chat([user("Hello")], headers=bearer(rig.key(tenant, "client")), **fields).calls[0].body["cache_salt"]
        )

    assert salt("one") == salt("one")
    assert salt("one") not in (salt("two"), salt("two", cache_salt=salt("one")))


def test_a_key_bound_to_a_user_overrides_the_request(serve):
    rig = serve()
    rig.http.headers.update(bearer(rig.key()))
    rig.api("POST", "/pins", {"kind": "state", "text": "Only for bo.", "user": "bo"})
    exchange = rig.chat([user("Hello")], headers={**bearer(rig.key(role="client", user="ada")), "x-pinfold-user": "bo"})
    assert "Only for bo." not in exchange.seen
    assert rig.api("GET", f"/conversations/{exchange.conversation}")["user"] == "ada"


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://elsewhere.example"},
        {"origin": "null"},
        {"host": "rebound.example", "origin": "http://rebound.example"},
    ],
)
def test_other_web_pages_reach_nothing_on_an_open_gateway(rig, headers):
    for method, path in [*management_routes(rig), ("POST", "/v1/chat/completions")]:
        response = rig.http.request(method, re.sub(r"\{\w+\}", "1", path), headers=headers, auth=None)
        assert response.status_code in (401, 403), path


def test_a_page_generates_only_under_a_host_name_that_is_loopback_or_allowed(serve):
    rig = serve(allowed_hosts=["gateway.internal"])
    statuses = [
        rig.http.get("/v1/models", headers={"host": host, "origin": f"http://{host}"}).status_code
        for host in ("gateway.internal:80", "[::1]:9", "other")
    ]
    assert statuses == [200, 200, 403]


def test_managing_needs_the_admin_key_and_generating_does_not(serve, database):
    rig = serve(database)
    rig.http.auth = None
    for method, path in management_routes(rig):
        for headers in ({}, bearer("sk-own"), bearer(ADMIN_KEY[:-1])):
            assert rig.http.request(method, re.sub(r"\{\w+\}", "1", path), headers=headers).status_code == 401, path
    assert rig.chat([user("Hello")]).message
    rig.key("other")
    assert len(rig.http.get("/api/v1/conversations", headers=bearer(ADMIN_KEY)).json()["data"]) == 1


@pytest.mark.parametrize("headers", [bearer(ADMIN_KEY), {"x-api-key": ADMIN_KEY}])
def test_the_admin_key_never_goes_upstream(rig, headers):
    assert ADMIN_KEY not in repr(rig.chat([user("Hello")], headers=headers).calls[0].headers)


def test_a_runs_key_only_generates_and_ends_with_the_key_that_made_it(serve, database):
    rig = serve(database)
    assert rig.api("POST", "/runs/key") == {"key": None}
    admin = rig.key("ours")
    key = rig.http.post("/api/v1/runs/key", headers=bearer(admin)).json()["key"]
    turn = rig.chat([user("Hello")], headers=bearer(key)).turn
    assert [rig.http.get(f"/api/v1/turns/{turn}", headers=bearer(k)).status_code for k in (admin, key)] == [200, 403]
    assert rig.http.get("/ui/", headers={"cookie": f"pinfold_session={key}"}).status_code == 401
    rig.write(lambda c: keys.revoke(c, admin))
    assert rig.chat([user("Hello")], headers=bearer(key)).response.status_code == 401


def test_each_model_goes_to_its_own_backend_with_its_own_window_and_key(serve):
    small, large = ScriptedBackend(2048), ScriptedBackend(50_000)
    with in_thread(small.app) as small_url, in_thread(large.app) as large_url:
        rig = serve(
            backends=[{"url": small_url, "key": "small-key", "models": ["tiny-*"]}, {"url": large_url, "window": 9000}]
        )
        turns = [rig.chat([user("Hello")], model=model).turn for model in ("tiny-1", "scripted", "unlisted")]
        assert [rig.api("GET", f"/turns/{turn}")["window"] for turn in turns] == [2048, 9000, 4096]
    assert [len(backend.received) for backend in (small, large, rig.backend)] == [1, 1, 1]
    assert small.received[0].headers["authorization"] == "Bearer small-key"
    assert "authorization" not in large.received[0].headers


def test_metrics_count_turns_tokens_and_events(serve):
    rig = serve()
    sent = sum(exchange.calls[-1].tokens for exchange in rig.agent().work(14))
    text = rig.http.get("/metrics").text
    assert 'pinfold_turns_total{profile="default",status="completed"} 14.0' in text
    assert f'pinfold_tokens_total{{kind="sent"}} {sent}.0' in text
    assert 'pinfold_events_total{type="edit.folded"}' in text
