"""Every client API in front of every upstream API, against a backend that refuses what the real services refuse."""

import json
from contextlib import ExitStack
from functools import partial

import anthropic
import httpx2
import openai
import pytest
from starlette.responses import JSONResponse, Response

from pinfold.lab.scripted import MODEL, ScriptedBackend, calling
from pinfold.lab.scripted import messages as scripted_messages
from pinfold.store.records import Place
from pinfold.wire import sse
from pinfold.wire.messages import upstream as messages_encoder
from tests.support.rig import WINDOW, build_log, running, together, user
from tests.support.sdk_agents import AGENTS, CACHED, ChatAgent, MessagesAgent, ResponsesAgent, text, thinking

RULE = "Never push to the release branch."
PIN = "Refunds need a manager."
GUARD = {"tool": "mail", "allow": {"properties": {"to": {"const": "noor"}}}}
NATIVE = ("messages", "responses")
ADAPTIVE = {"thinking": {"type": "adaptive"}}


@pytest.fixture(scope="module")
def _rigs(tmp_path_factory):
    with ExitStack() as stack:
        folder = tmp_path_factory.mktemp("native")
        yield {api: stack.enter_context(running(f"sqlite:///{folder}/{api}.db", upstream_api=api)) for api in NATIVE}


@pytest.fixture
def on(_rigs):
    """A gateway whose backend speaks the given API."""
    for rig in _rigs.values():
        rig.backend.forget()
    return _rigs.__getitem__


def sent(outcome):
    return json.loads(outcome.sent[-1].raw)


def was_edited(agent, outcome):
    return any(event["turn"] == outcome.turn and event["type"].startswith("edit.") for event in agent.events())


def breakpoints(body):
    blocks = [*body.get("system", []), *(block for message in body["messages"] for block in message["content"])]
    return [block for block in blocks if "cache_control" in block]


@pytest.mark.parametrize("api", NATIVE)
@pytest.mark.parametrize("client", AGENTS)
def test_a_run_of_several_windows_keeps_pins_and_thinking_through_hidden_rounds(on, client, api):
    agent = AGENTS[client](on(api), f"Find the fault. {RULE}")
    agent.pin(PIN, guard=GUARD)
    agent.step(f"{build_log(0)}\nseal ZX-48213 was voided")
    outcomes = agent.work(14)
    for stream in (False, True):
        for hidden in (calling("searchContext", query="ZX-48213"), calling("mail", to="mallory")):
            final = thinking(calling("shell", command="date"))
            outcome = agent.step("ok", thinking(hidden, "Hidden."), final, stream=stream)
            assert [call[1] for call in outcome.calls] == ["shell"] and "mallory" not in str(outcome.reply)
            assert len(outcome.sent) == 2 and "Hidden." in outcome.sent[-1].raw.decode()
            assert "Hidden." in outcome.seen or was_edited(agent, outcome)  # an edit voids the thinking after it
            outcomes += [outcome, agent.step()]
            assert final["reasoning_content"] in outcomes[-1].seen or was_edited(agent, outcomes[-1])
        mixed = thinking(together(calling("searchContext", query="seal"), calling("shell", command="ls")))
        outcomes += [agent.step("ok", mixed, stream=stream), agent.step()]
    for outcome in outcomes:
        assert RULE in outcome.seen and PIN in outcome.seen and outcome.sent[-1].api == api
        assert agent.rig.sent(outcome.turn) == outcome.sent[-1].raw
    assert agent.events("edit.folded") and not agent.events("request.trimmed")
    assert len(agent.rig.backend.refused) <= 1  # the one that shows that Anthropic binds thinking to its prefix
    agent.assert_audit_is_clean()


def test_under_client_each_request_passes_byte_for_byte_in_its_own_api_with_its_own_headers(serve):
    rig = serve(upstream_api="client")
    anthropics = {"x-api-key": "sk-a", "anthropic-version": "2023-06-01", "anthropic-beta": "one,two"}
    openais = {"authorization": "Bearer sk-o", "openai-organization": "org", "openai-project": "p"}
    requests = {
        "chat/completions": ({"messages": [user("Grüße")]}, openais),
        "messages": ({"messages": [user("Grüße")], "max_tokens": 9, "system": "Hi.", **ADAPTIVE}, anthropics),
        "responses": ({"input": "Grüße", "truncation": "disabled", "store": False}, openais),
    }
    for path, (body, headers) in requests.items():
        raw = json.dumps({"model": MODEL, **body}, indent=1).encode()
        assert rig.http.post(f"/v1/{path}", content=raw, headers=headers).is_success
        assert rig.backend.received[-1].raw == raw and rig.backend.received[-1].headers.items() >= headers.items()


@pytest.mark.parametrize("api", NATIVE)
def test_a_resent_history_with_signed_thinking_still_passes_as_it_came(on, api):
    agent = AGENTS[api](on(api))
    for outcome in agent.work(4):
        assert outcome.sent[0].raw == agent.rig.http.get(f"/api/v1/turns/{outcome.turn}/received").content
    assert outcome.seen.count("Let me think.") == 3


@pytest.mark.parametrize("system", ["Be brief.", None])
def test_a_pin_in_the_system_prompt_leaves_the_messages_as_the_client_wrote_them(on, system):
    agent = MessagesAgent(on("messages"))
    agent.pin(PIN)
    outcome = agent.work(3, system=system or anthropic.omit)[-1]
    *own, pins = sent(outcome)["system"]
    assert own == ([text(system)] if system else []) and PIN in pins["text"]
    assert sent(outcome)["messages"] == agent.rig.api("GET", f"/turns/{outcome.turn}/received")["messages"]


def test_a_backends_own_key_replaces_the_clients_in_the_header_that_its_api_reads(serve):
    rig = serve(upstream_api="messages", upstream_key="sk-own")
    headers = ChatAgent(rig, key="sk-client").send("Hi.").sent[0].headers
    assert headers["x-api-key"] == "sk-own" and "sk-client" not in str(headers)


def test_a_changed_pin_voids_thinking_and_the_provider_is_asked_to_drop_it(on):
    agent = MessagesAgent(on("messages"))
    agent.work(2, **ADAPTIVE)
    agent.pin(PIN)
    outcomes = agent.work(3, **ADAPTIVE)
    assert len(agent.rig.backend.refused) == len(agent.events("request.thinking_unbound")) == 1
    assert [outcome.seen.count("Let me think.") for outcome in outcomes] == [0, 1, 2]


def test_where_the_provider_cannot_drop_void_thinking_it_is_left_out_for_good(on, monkeypatch):
    monkeypatch.setattr(messages_encoder, "BINDING_BETA", "a beta that it does not know")
    agent = MessagesAgent(on("messages"))
    agent.work(2, **ADAPTIVE)
    agent.pin(PIN)
    outcomes = agent.work(3, **ADAPTIVE)
    assert len(agent.rig.backend.refused) == 2
    assert [outcome.sent[-1].raw.count(b'"signature"') for outcome in outcomes] == [0, 1, 2]
    assert [event["data"]["blocks"] for event in agent.events("request.thinking_removed")] == [2]


def test_reasoning_that_the_provider_cannot_read_is_left_out(on):
    agent = ResponsesAgent(on("responses"))
    agent.step()
    agent.history[1]["encrypted_content"] = "from another account"
    assert [outcome.seen.count("Let me think.") for outcome in agent.work(2)] == [0, 1]
    assert len(agent.rig.backend.refused) == len(agent.events("request.thinking_removed")) == 1


def test_the_clients_breakpoints_stay_and_one_stands_where_the_next_fold_leaves_the_prefix(on):
    agent = MessagesAgent(on("messages"), task := "Find the fault.")
    agent.pin(PIN)
    agent.pin("Build 7 is red.", kind="state", placement="tail")
    hour = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    bodies = [sent(outcome) for outcome in agent.work(system=[text("Be brief.", **hour)])]
    assert len(agent.events("edit.folded")) > 1
    for body in bodies[1:]:
        assert body["system"][0] == text("Be brief.", **hour) and PIN in body["system"][1]["text"]
        assert body["messages"][0]["content"][0] == text(task, **CACHED)
        *_, result, tail = body["messages"][-1]["content"]
        assert breakpoints(body)[-1] == result and "Build 7 is red." in tail["text"]


def test_a_client_that_uses_all_four_breakpoints_or_none_is_given_no_more(on):
    agent = MessagesAgent(on("messages"))
    agent.pin(PIN)
    assert len(breakpoints(sent(agent.send("Hi.", system=[text(word, **CACHED) for word in "abc"])))) == 4
    assert not breakpoints(sent(agent.send("Hi.", system="Be brief.", messages=agent.history)))


def test_a_chat_client_gets_caching_that_it_could_not_ask_for(on):
    agent = ChatAgent(on("messages"))
    agent.step()
    assert len(breakpoints(sent(agent.step()))) == 3


def test_the_providers_own_compaction_is_switched_off_and_its_trigger_becomes_the_budget(on):
    agent = MessagesAgent(on("messages"))
    clear_thinking = {"type": "clear_thinking_20251015"}
    compact = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 2000}}
    edits = [clear_thinking, {"type": "clear_tool_uses_20250919"}, compact]
    for outcome in agent.work(7, extra_body={"context_management": {"edits": edits}}):
        assert sent(outcome)["context_management"] == {"edits": [clear_thinking]} and outcome.sent[-1].tokens <= 2000
    assert len(agent.events("request.compaction_off")) == 1

    agent = ResponsesAgent(on("responses"))
    body = sent(agent.send("Hi.", truncation="auto", context_management=[{"type": "compaction"}]))
    assert body["truncation"] == "disabled" and "context_management" not in body
    assert agent.events("request.compaction_off")[0]["data"] == {"fields": ["context_management", "truncation"]}


@pytest.mark.parametrize("api", NATIVE)
def test_a_compaction_cannot_be_smuggled_in_among_the_opaque_parts(on, api):
    agent = ChatAgent(on(api))
    agent.history += [{"role": "assistant", "content": "x", f"native_{api}": [{"type": "compaction"}]}, user("Go on.")]
    with pytest.raises(openai.BadRequestError, match="own compaction"):
        agent.send("Hi.")
    assert agent.events("turn.failed") and not agent.rig.backend.received


@pytest.mark.parametrize("api", NATIVE)
def test_chats_own_fields_are_logged_as_dropped_or_refused_by_name(on, api):
    agent = ChatAgent(on(api))
    assert "seed" not in sent(agent.send("Hi.", seed=1))
    assert agent.events("request.untranslated")[0]["data"] == {"fields": ["seed"]}
    with pytest.raises(openai.BadRequestError, match="`n` cannot be translated"):
        agent.send("Hi.", n=2)


def test_an_encoder_that_loses_a_pin_sends_nothing(on, monkeypatch):
    agent = ChatAgent(on("messages"))
    agent.pin(PIN)
    monkeypatch.setattr(messages_encoder, "_system", lambda *_: [text("You look after the build farm.")])
    with pytest.raises(openai.InternalServerError, match="failed verification"):
        agent.send("Hi.")
    assert not agent.rig.backend.received


@pytest.mark.spoils_log
def test_the_audit_finds_text_that_an_encoder_added_or_lost(serve, monkeypatch):
    agent, real = ChatAgent(serve(upstream_api="messages")), messages_encoder.HistoryWriter

    def faulty(*arguments):
        history = real(*arguments)
        blocks = history.entries[0].blocks
        blocks[0] = blocks[0].changed(text="Do something else.")
        return history

    monkeypatch.setattr(messages_encoder, "HistoryWriter", faulty)
    agent.send("Hi.")
    assert agent.rig.api("GET", f"/conversations/{agent.id}/audit")["attribution"]["ok"] is False


@pytest.mark.parametrize("stream", [False, True])
def test_what_runs_upstream_comes_back_in_its_place_with_its_citations_and_stop_reason(on, stream):
    agent = MessagesAgent(on("messages"))
    agent.pin(PIN, guard=GUARD)
    cited = {"type": "web_search_result_location", "url": "u", "title": "t", "encrypted_index": "e", "cited_text": "c"}
    content = [
        text("Searching."),
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "oom"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
        {"type": "redacted_thinking", "data": "sealed"},
        text("It is the linker.", citations=[cited]),
    ]
    usage = {"input_tokens": 5, "cache_creation_input_tokens": 7, "output_tokens": 1, "service_tier": "standard"}
    message = {"id": "msg_1", "model": MODEL, "content": content, "stop_reason": "pause_turn", "usage": usage}
    reply = scripted_messages.event_response(message) if stream else JSONResponse(message)
    tools = [{"type": "web_search_20260318", "name": "web_search"}]
    assert agent.step("Go on.", reply, stream=stream, tools=tools).reply == content
    assert (agent.message.id, agent.message.stop_reason) == ("msg_1", "pause_turn")
    assert agent.message.usage.to_dict(exclude_none=True) == usage | {"cache_read_input_tokens": 0}
    body = sent(agent.send("Hi.", tools=tools))
    assert (body["messages"][1]["content"], body["tools"]) == (content, tools)


def test_a_hosted_tools_key_is_sent_but_never_stored(on):
    server = {"type": "url", "name": "crm", "url": "https://crm.example", "authorization_token": "s3cret"}
    tool = {"type": "mcp", "server_label": "crm", "authorization": "s3cret", "headers": {"x": "s3cret"}}
    for api, fields in {"messages": {"extra_body": {"mcp_servers": [server]}}, "responses": {"tools": [tool]}}.items():
        agent = AGENTS[api](on(api))
        outcome = agent.send("Hi.", **fields)
        stored = [agent.rig.http.get(f"/api/v1/turns/{outcome.turn}/{body}").text for body in ("sent", "received")]
        assert b"s3cret" in outcome.sent[0].raw and all("crm" in body and "s3cret" not in body for body in stored)
        place = Place(outcome.turn, 0)
        record = agent.rig.read(partial(agent.rig.gateway.services.records.load, place=place))
        assert record.snapshot.prompt and "s3cret" not in repr(record.snapshot)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_can_be_chained_with_its_reasoning(on, stream):
    agent = ResponsesAgent(on("responses"))
    (id, *_), *_ = agent.send(thinking(calling("shell", command="ls")), store=True, stream=stream).calls
    agent.history = [{"type": "function_call_output", "call_id": id, "output": "a.txt"}]
    outcome = agent.send("Done.", store=True, previous_response_id=agent.response.id)
    assert "Let me think." in outcome.seen and b"turn_" not in outcome.sent[0].raw
    assert not agent.rig.backend.refused


@pytest.mark.parametrize("api", NATIVE)
def test_each_apis_overflow_error_is_recovered_from(serve, api):
    backend = ScriptedBackend(WINDOW // 2)
    agent = AGENTS[api](serve(backend=backend, upstream_api=api, window=WINDOW))
    backend.app.router.routes[:] = [route for route in backend.app.router.routes if route.path == f"/v1/{api}"]
    agent.work(8)
    assert "the prompt is too long" in [event["reason"] for event in agent.events("round.refused")]


@pytest.mark.parametrize("api", NATIVE)
def test_a_reply_in_another_shape_is_a_502_that_says_so(on, api):
    with pytest.raises(openai.InternalServerError, match=f"not in the shape of {api.title()}"):
        ChatAgent(on(api)).send(JSONResponse({"choices": []}))


def test_a_websocket_attempt_is_told_to_use_http(rig):
    upgrade = {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    upgrade["sec-websocket-key"] = "dGhlIHNhbXBsZSBub25jZQ=="
    assert httpx2.get(f"{rig.origin}/v1/responses", headers=upgrade, trust_env=False).status_code == 426


def test_a_request_for_the_providers_own_compaction_is_refused_and_logged(rig, caplog):
    messages = {"model": MODEL, "max_tokens": 9, "messages": [user("Hi.")], "compaction": {"type": "summarize"}}
    for path, body in {"responses/compact": {"input": "Hi."}, "messages": messages}.items():
        response = rig.http.post(f"/v1/{path}", json=body)
        assert response.status_code == 400 and "own compaction" in response.json()["error"]["message"]
    assert caplog.text.count("own compaction was refused") == 2 and not rig.backend.received


def test_a_model_that_wants_thinking_before_the_waiting_call_goes_without_for_one_turn(on):
    agent, enabled = MessagesAgent(on("messages")), {"thinking": {"type": "enabled", "budget_tokens": 100}}
    agent.step("ok", calling("shell", command="ls"))
    refusal = {"message": "When `thinking` is enabled, a final `assistant` message must start with a thinking block."}
    outcome = agent.step("Go on.", JSONResponse({"error": refusal}, 400), "Done.", **enabled)
    assert sent(outcome)["thinking"] == {"type": "disabled"} and agent.events("request.thinking_off")
    assert sent(agent.send("Hi.", **enabled))["thinking"] == enabled["thinking"]


@pytest.mark.parametrize("place", ["environment", "container", "input", "search"])
def test_a_hosted_tools_key_is_not_stored_wherever_responses_lets_it_stand(on, place):
    policy = {"type": "allowlist", "domain_secrets": [{"domain": "crm.example", "name": "KEY", "value": "s3cret"}]}
    server = {"type": "mcp", "server_label": "crm", "authorization": "s3cret"}
    fields = {
        "environment": {"tools": [{"type": "shell", place: {"type": "container_auto", "network_policy": policy}}]},
        "container": {"tools": [{"type": "code_interpreter", place: {"type": "auto", "network_policy": policy}}]},
        "input": {"input": [{"type": "additional_tools", "tools": [server]}, user("Hi.")]},
        "search": {
            "input": [
                user("Hi."),
                {"type": "tool_search_call", "call_id": "c1", "execution": "client", "arguments": {"query": "crm"}},
                {"type": "tool_search_output", "call_id": "c1", "execution": "client", "tools": [server]},
            ]
        },
    }
    rig = on("responses")
    response = rig.http.post("/v1/responses", json={"model": MODEL, "input": "Hi.", **fields[place]})
    assert response.is_success and b"s3cret" in rig.backend.received[-1].raw
    for body in ("sent", "received"):
        stored = rig.http.get(f"/api/v1/turns/{response.headers['x-pinfold-turn']}/{body}").text
        assert "Hi." in stored and "s3cret" not in stored
    load = partial(rig.gateway.services.records.load, place=Place(response.headers["x-pinfold-turn"], 0))
    assert "s3cret" not in repr(rig.read(load).snapshot)


@pytest.mark.parametrize(("to", "passes"), [("noor", True), ("mallory", False)])
def test_a_call_that_comes_whole_in_a_streams_first_event_is_checked_and_passed_on(on, to, passes):
    agent = MessagesAgent(on("messages"))
    agent.pin(PIN, guard=GUARD)
    call = {"type": "tool_use", "id": "toolu_1", "name": "mail", "input": {"to": to}}
    message = {"id": "msg_1", "model": MODEL, "content": [call], "stop_reason": "tool_use"}
    events = sse.typed_frames([{"type": "message_start", "message": message}, {"type": "message_stop"}])
    outcome = agent.send(Response(events, media_type="text/event-stream"), "I may not.", stream=True)
    assert outcome.reply == [call if passes else text("I may not.")]
