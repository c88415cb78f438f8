"""A backend whose `url` lists several servers."""

import json
from collections import Counter
from contextlib import ExitStack

import openai
import pytest
from starlette.responses import JSONResponse, Response

from pinfold.api.server import in_thread
from pinfold.backends.server import CONVERSATION, Backend
from pinfold.gateway import services
from pinfold.gateway.settings import SettingsError, load_settings
from pinfold.lab.scripted import MODEL, ScriptedBackend
from tests.faults.backend import Backend as FaultyServer
from tests.faults.backend import Exchange
from tests.support.command import pinfold
from tests.support.rig import WINDOW, eventually


@pytest.fixture
def servers():
    with FaultyServer() as first, FaultyServer() as second:
        yield first, second


def serve_replicas(serve, servers, database=None):
    return serve(database, backends=[{"url": [server.url for server in servers], "models": ["*"]}])


def newest(agent, type="turn.completed"):
    return agent.events(type)[-1]["data"]


def home_and_other(agent, servers):
    """Sends a first turn, to learn where the conversation lives."""
    agent.step()
    return sorted(servers, key=lambda server: not server.prompts)


def test_a_replica_that_comes_or_goes_moves_only_its_own_share():
    def homes(urls):
        backend = Backend(urls)
        return [backend.failover({CONVERSATION: f"conversation {number}"}).replica.url for number in range(2000)]

    urls = [f"http://gpu-{number}.test/v1" for number in range(5)]
    before, after = homes(urls[:4]), homes(urls[::-1])
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {urls[4]}
    assert all(330 < share < 470 for share in Counter(after).values())


def test_a_conversation_keeps_to_its_replica_whichever_gateway_serves_it(serve, database, servers):
    gateways = serve_replicas(serve, servers, database), serve_replicas(serve, servers[::-1], database)
    for number in range(6):
        agent = gateways[0].agent(named=bool(number % 2))
        for turn in range(3):
            agent.rig = gateways[turn % 2]
            agent.step()
            agent.tell("Go on.")
        (home,) = [server for server in servers if server.prompts]
        assert [event["data"]["replica"] for event in agent.events("turn.completed")] == [home.url] * 3
        home.reset()


def dying_after(*steps):
    def respond(exchange):
        for step in steps:
            step(exchange)
        exchange.die()

    return respond


def role_only(exchange):
    exchange.event({"id": "c", "choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})


@pytest.mark.parametrize(
    ("respond", "stream"),
    [
        (Exchange.die, False),
        (dying_after(Exchange.begin), False),
        (dying_after(Exchange.begin), True),
        (dying_after(Exchange.begin, role_only), True),
        (lambda exchange: exchange.whole({"error": {"message": "Loading model"}}, 503), True),
        (lambda exchange: exchange.whole({"error": {"message": "The engine is dead."}}, 500), False),
    ],
)
def test_a_call_moves_while_the_client_has_been_shown_nothing(serve, servers, respond, stream):
    agent = serve_replicas(serve, servers).agent()
    home, other = home_and_other(agent, servers)
    home.respond = respond
    agent.tell("Go on.")
    exchange = agent.send(stream=stream)
    assert exchange.message["content"].startswith("Answer") and exchange.message["role"] == "assistant"
    assert other.prompts == home.prompts[1:] == [agent.rig.sent(exchange.turn)]
    assert (newest(agent)["replica"], newest(agent)["failed_replicas"]) == (other.url, [home.url])


@pytest.mark.parametrize(
    "respond",
    [
        dying_after(Exchange.begin, lambda exchange: exchange.say("Half")),
        lambda exchange: exchange.whole({"error": {"message": "No such field."}}, 400),
    ],
)
def test_a_begun_reply_and_a_refused_request_stay_where_they_are(serve, servers, respond):
    agent = serve_replicas(serve, servers).agent()
    home, other = home_and_other(agent, servers)
    home.respond = respond
    assert '"error"' in agent.send(stream=True).response.text
    assert not other.prompts and newest(agent, "turn.failed")["replica"] == home.url


SEARCH = {"id": "ws_1", "type": "web_search_call", "status": "in_progress"}
THOUGHT = {"id": "rs_1", "type": "reasoning", "summary": []}


def begun(item, kind):
    return [
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        {"type": kind, "output_index": 0, "item_id": item["id"]},
    ]


@pytest.mark.parametrize(
    "events",
    [[], begun(SEARCH, "response.web_search_call.searching"), begun(THOUGHT, "response.reasoning_summary_part.added")],
)
def test_a_response_never_holds_an_item_that_a_dead_replica_began(serve, events):
    backend, created = ScriptedBackend(WINDOW), {"type": "response.created", "response": {"id": "resp_1", "output": []}}
    cut_short = ["".join(f"data: {json.dumps(event)}\n\n" for event in [created, *events])]

    async def dying_once(scope, receive, send):
        dies = scope.get("path") == "/v1/responses" and cut_short
        await (Response(cut_short.pop(), media_type="text/event-stream") if dies else backend.app)(scope, receive, send)

    with in_thread(dying_once) as first, in_thread(dying_once) as second:
        replicas = {"url": [f"{first}/v1", f"{second}/v1"], "models": ["*"], "api": "responses", "window": WINDOW}
        client = serve(backend=backend, backends=[replicas]).sdk()
        stream = client.responses.create(model=MODEL, input="Look it up.", stream=True)
        if events:
            with pytest.raises(openai.APIError, match="ended without a finish reason"):
                list(stream)
            assert not backend.received
        else:
            assert [item.type for item in list(stream)[-1].response.output] == ["message"]


def test_a_live_replicas_refusal_is_reported_rather_than_a_dead_ones_silence(serve, servers):
    agent = serve_replicas(serve, servers).agent()
    home, other = home_and_other(agent, servers)
    home.respond = lambda exchange: exchange.whole({"error": {"message": "The template failed."}}, 500)
    other.respond = Exchange.die
    assert agent.send().error["message"] == "The template failed."


def test_the_metrics_follow_a_replicas_health_and_its_conversations_come_back(serve, servers, monkeypatch):
    monkeypatch.setattr(services, "HEALTH_SECONDS", 0.05)
    agent = serve_replicas(serve, servers).agent()
    home, other = home_and_other(agent, servers)

    def shows(server, value):
        return f'pinfold_replica_up{{replica="{server.url}"}} {value}' in agent.rig.http.get("/metrics").text

    with monkeypatch.context() as patch:
        healthy = Exchange.do_GET
        patch.setattr(Exchange, "do_GET", lambda call: call.whole({}, 503) if call.server is home else healthy(call))
        eventually(lambda: shows(home, 0) and shows(other, 1))
        agent.send()
        assert newest(agent)["replica"] == other.url and "failed_replicas" not in newest(agent)
    eventually(lambda: shows(home, 1))
    agent.send()
    assert newest(agent)["replica"] == home.url


def test_a_side_call_moves_too_and_is_logged(serve):
    backend = ScriptedBackend(WINDOW)

    async def failing(scope, receive, send):
        app = JSONResponse({}, 500) if scope["type"] == "http" and scope["method"] == "POST" else backend.app
        await app(scope, receive, send)

    with in_thread(backend.app) as well, in_thread(failing) as ill:
        agent = serve(backend=backend, backends=[{"url": [f"{ill}/v1", f"{well}/v1"], "models": ["*"]}]).agent()
        agent.work(14)
        assert newest(agent, "side.completed")["replica"] == f"{well}/v1"


def test_a_router_is_sent_one_key_for_each_conversation_unless_the_client_has_its_own(serve):
    rig = serve()

    def keys(agent):
        return {agent.step().calls[0].headers["x-session-id"] for _ in range(2)}

    first, second, own = rig.agent(), rig.agent(named=False), rig.agent()
    own.headers["x-session-id"] = "mine"
    (one,), (other,) = keys(first), keys(second)
    assert one != other and first.id not in one and keys(own) == {"mine"}
    assert "replica" not in newest(first)


def test_doctor_shows_each_replica(tmp_path):
    with FaultyServer() as gone:
        pass
    with ExitStack() as stack:
        urls = [gone.url, *(f"{stack.enter_context(in_thread(ScriptedBackend(size).app))}/v1" for size in (4096, 8192))]
        (tmp_path / "pinfold.toml").write_text(f"[[backends]]\nurl = {json.dumps(urls)}")
        flags = ["--config", str(tmp_path / "pinfold.toml"), "--database", f"sqlite:///{tmp_path}/log.db"]
        report = json.loads(pinfold("doctor", "--json", *flags, home=tmp_path).stdout)
    down, small, large, unlike = (check for check in report["checks"] if check["check"] == "replica")
    assert report["ok"] and [check["status"] for check in (down, small, large)] == ["warning", "ok", "ok"]
    assert gone.url in down["detail"] and "8192" in large["detail"] and "differ" in unlike["detail"]


@pytest.mark.parametrize(("url", "cause"), [([], "at least one"), (["http://a.test", "b.test"], "must be a URL")])
def test_a_bad_list_is_refused_with_the_cause(tmp_path, url, cause):
    (tmp_path / "pinfold.toml").write_text(f"[[backends]]\nurl = {json.dumps(url)}")
    with pytest.raises(SettingsError, match=f"backends.0.url: .*{cause}"):
        load_settings(tmp_path / "pinfold.toml")
