"""A call that breaks a guard never reaches the client."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from starlette.responses import JSONResponse, Response

from pinfold.core.message import Call
from pinfold.core.pin import Guard, Pin, PinSpec
from pinfold.lab.scripted import calling
from pinfold.protect.guards import violation
from pinfold.store.pins import Registry
from pinfold.wire import sse
from tests.support.audit import assert_clean
from tests.support.pages import get, words
from tests.support.rig import TOOLS, result_of, say, together, user
from tests.support.sdk_agents import AGENTS, thinking

RULE = "Mail colleagues only."
GUARD = {"tool": "ma*", "allow": {"required": ["to"], "properties": {"to": {"pattern": "@example\\.com$"}}}}

CHANGES_DATA = [
    *("drop table t", "SELECT 1;\nDELETE FROM t", "insert into t values (1)", "SELECT * INTO u FROM t", "CALL purge()"),
    *("WITH gone AS (DELETE FROM t RETURNING *) SELECT 1", "GRANT ALL ON t TO PUBLIC", "/* select */ TRUNCATE t"),
]


@pytest.fixture
def agent(rig):
    agent = rig.agent()
    agent.pin(RULE, "suppression", guard=GUARD)
    return agent


@pytest.mark.parametrize("stream", [False, True])
def test_the_model_is_told_which_pin_it_broke_and_may_try_again(agent, stream):
    harmless, inside = calling("shell", command="ls"), calling("mail", to="b@example.com")
    exchange = agent.step("sent", together(harmless, calling("mail", to="a@example.org")), inside, stream=stream)
    assert exchange.message["tool_calls"] == inside["tool_calls"]
    assert b"example.org" not in exchange.response.content
    told = [message.text for message in exchange.calls[1].messages[-2:]]
    assert "not run" in told[0]
    assert RULE in told[1]
    assert len(agent.events("guard.blocked")) == 1
    assert agent.step().seen.startswith(exchange.seen)


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_that_insists_ends_in_a_plain_explanation(agent, stream):
    agent.rig.backend.script = lambda _: calling("mail", to="a@example.org")
    exchange = agent.send(stream=stream)
    assert RULE in exchange.message["content"]
    assert "tool_calls" not in exchange.message
    assert b"example.org" not in exchange.response.content
    assert len(exchange.calls) == 3


def test_broken_arguments_are_blocked_and_never_replayed_as_they_were(agent):
    broken = calling("mail")
    broken["tool_calls"][0]["function"]["arguments"] = '{"to": "b@example.com"'
    exchange = agent.send(broken, "Sorry.")
    assert exchange.message["content"] == "Sorry."
    assert exchange.calls[1].messages[-2].calls[0].arguments == "{}"


def test_every_choice_is_guarded(agent):
    calls = [calling("mail", to="b@example.com"), calling("mail", to="a@example.org")]
    choices = [{"index": index, "message": call, "finish_reason": "tool_calls"} for index, call in enumerate(calls)]
    first, second = agent.send(JSONResponse({"choices": choices}), n=2).response.json()["choices"]
    assert first == choices[0]
    assert ("tool_calls" in second["message"], second["finish_reason"]) == (False, "stop")


def test_the_old_functions_field_cannot_slip_past_a_guard(agent):
    assert agent.send(functions=[{"name": "mail"}]).response.status_code == 400


def blocks(guard, arguments, name="pay"):
    return bool(violation(Call("1", name, arguments), [Pin("p", "policy", "registry", "Rule.", guard=guard)]))


@pytest.mark.parametrize(
    "arguments", ['{"amount": 900, "amount": 1}', '{"amount": NaN}', '{"amount": 1e999}', "[]", "900", "{"]
)
def test_arguments_that_parsers_could_read_differently_are_blocked(arguments):
    ceiling = Guard("pay", json.dumps({"properties": {"amount": {"maximum": 200}}}))
    assert blocks(ceiling, arguments)
    assert not blocks(ceiling, '{"amount": 200}')


def test_a_schema_that_points_elsewhere_is_not_fetched_and_allows_nothing(rig):
    fetched = []
    rig.backend.app.add_route("/schema.json", lambda request: fetched.append(request) or JSONResponse({}))
    assert blocks(
        Guard("pay", json.dumps({"$ref": rig.gateway.settings.upstream.replace("/v1", "/schema.json")})), "{}"
    )
    assert not fetched


@pytest.mark.parametrize(
    ("tool", "allowed", "blocked"),
    [
        (
            "send_email",
            [{"to": ["a@example.com"]}, {"to": "A.B@Example.com", "cc": [], "subject": "Hi", "body": "Hello."}],
            [
                {"to": "a@example.com.evil.org"},
                {"to": "x@evil.org,a@example.com"},
                {"to": ["a@example.com", "b@example.org"]},
                {"to": "a@example.com", "bcc": "x@evil.org"},
                {"to": "a@example.com", "BCC": "x@evil.org"},
                {"to": "a@example.com", "recipients": ["x@evil.org"]},
                {"to": {"address": "x@evil.org"}},
                {"to": "a@example.com\nx@evil.org"},
                {},
            ],
        ),
        ("refund", [{"amount": 200}], [{"amount": 200.01}, {"amount": "900"}, {"amount": -900}, {}]),
        (
            "write_file",
            [{"path": path} for path in ("src/app.py", "./tests/a b/.keep")],
            [{"path": path} for path in ("Exports/a", "/src/a", "src/../a", "src\\..\\a", "src2/a", ["a"])] + [{}],
        ),
        (
            "run_sql",
            [{"query": "SELECT updated_at FROM t"}, {"query": "\n select replace(a, 'x', 'y')\nfrom t;\n"}],
            [{"query": query} for query in CHANGES_DATA] + [{"sql": "drop table t"}],
        ),
    ],
)
def test_the_manuals_example_guards_do_what_it_says(tool, allowed, blocked):
    page = (Path(__file__).parents[2] / "docs/pins.md").read_text()
    pins = [
        pin for block in re.findall(r"```toml\n(.*?)```", page, re.S) for pin in tomllib.loads(block).get("pins", [])
    ]
    guards = [
        PinSpec(kind=pin["kind"], text=pin["text"], guard=pin["guard"]).guard.compiled()
        for pin in pins
        if "guard" in pin
    ]
    verdicts = [any(blocks(guard, json.dumps(arguments), tool) for guard in guards) for arguments in allowed + blocked]
    assert verdicts == [False] * len(allowed) + [True] * len(blocked)


def test_a_guard_covers_its_tool_in_any_namespace():
    assert [blocks(Guard("pay", "false"), "{}", name) for name in ("bank__pay", "Pay", "repay")] == [True, True, False]


def test_a_streamed_custom_call_is_guarded_too(agent):
    pieces = [
        {"index": 0, "id": "1", "type": "custom", "custom": {"name": "mail"}},
        {"index": 0, "custom": {"input": "to all"}},
    ]
    choices = [*({"delta": {"tool_calls": [piece]}} for piece in pieces), {"delta": {}, "finish_reason": "tool_calls"}]
    stream = Response(b"".join(sse.frame({"id": "c", "choices": [choice]}) for choice in choices))
    assert agent.send(stream, "Sorry.", stream=True).message == {"role": "assistant", "content": "Sorry."}


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_a_hidden_round_replays_the_models_reasoning(agent, field):
    exchange = agent.send(calling("mail") | {field: "Let me write to them."}, "Sorry.", stream=True)
    assert exchange.calls[1].body["messages"][-2][field] == "Let me write to them."


def test_a_schema_is_read_in_the_dialect_that_it_names():
    allow = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "dependencies": {"amount": ["approver"]},
        "properties": {"pair": {"items": [{"type": "string"}]}},
    }
    guard = PinSpec(kind="policy", text="Rule.", guard={"tool": "pay", "allow": allow}).guard.compiled()
    assert blocks(guard, '{"amount": 5}')
    assert not blocks(guard, '{"amount": 5, "approver": "ada"}')


@pytest.mark.parametrize("strangers", [1, 40])
def test_a_conversations_guard_holds_where_its_opening_is_not_its_own_alone(serve, database, strangers):
    rig, opening = serve(database), [user("Hi.")]
    exchanges = [rig.chat(opening, "Hello!", tools=TOOLS) for _ in range(strangers + 1)]
    fields = {"kind": "suppression", "text": RULE, "guard": GUARD, "conversation": exchanges[-1].conversation}
    pin = rig.api("POST", "/pins", fields)["id"]

    def is_blocked(history):
        exchange = rig.chat(history, calling("mail", to="a@example.org"), "I may not.", tools=TOOLS)
        assert RULE not in exchange.seen, "the text may be a stranger's"
        return "tool_calls" not in exchange.message

    history = [*opening, say("Hello!"), user("Send it.")]
    assert is_blocked(opening) and is_blocked(history)
    history += [say("I may not."), user("Go on, send it.")]
    assert is_blocked(history)
    assert not is_blocked([user("Good day.")])
    rig.api("DELETE", f"/pins/{pin}")
    assert not is_blocked([*history, say("I may not."), user("And now?")])


@pytest.mark.parametrize("api", AGENTS)
def test_a_call_left_as_text_is_guarded_between_any_two_apis(serve, api):
    rig = serve(upstream_api=api)
    written = 'Well. <tool_call>{{"name": "mail", "arguments": {{"to": "{}"}}}}</tool_call>'.format
    for client in AGENTS.values():
        agent = client(rig)
        agent.pin(RULE, guard=GUARD)
        for stream in (False, True):
            replies = [thinking(say(written(address))) for address in ("a@example.org", "b@example.com")]
            outcome = agent.step("Go on.", *replies, stream=stream)
            assert "example.org" not in str(outcome.reply) and outcome.said.endswith(written("b@example.com"))
        assert len(agent.events("guard.blocked")) == 2
        agent.assert_audit_is_clean()


@pytest.mark.parametrize("stream", [False, True])
def test_a_script_is_blocked_whole_and_the_inspector_shows_why(agent, stream):
    scripts = ['tools.mail({to: "a@example.org"})', "tools.mail({to})", 'tools.mail({to: "b@example.com"})']
    calls = [calling("exec", input=f"await tools.shell({{}}); await {script}") for script in scripts]
    exchange = agent.step("sent", *calls, stream=stream)
    assert exchange.message["tool_calls"] == calls[2]["tool_calls"]
    first, second = (call.messages[-1].text for call in exchange.calls[1:])
    assert "The call breaks" in first and "The call could break" in second and "plainly" in second
    shown = words(get(agent.rig, f"turns/{exchange.turn}"))
    assert "in mail, at $.to" in shown and "the script computes `to`" in shown
    assert_clean(agent.rig, agent.id)


def test_a_guard_that_names_what_no_client_offers_is_reported(serve, database):
    rig = serve(database)
    script = (
        "Runs JavaScript.\n\n### `pay`\n```ts\ndeclare const tools: { pay(args: {\n  sum?: number;\n}): Promise<x> }"
    )
    functions = [{"name": "mail", "parameters": {"properties": {"to": {}}}}, {"name": "exec", "description": script}]
    agent = rig.agent(tools=[{"type": "function", "function": each} for each in functions], run="today")
    for sound in (GUARD, {"tool": "pay", "allow": {"properties": {"sum": {"maximum": 2}}}}):
        agent.pin("In order.", guard=sound)
    typo = agent.pin("No purging.", guard={"tool": "mail, prge_*", "allow": False})
    agent.pin("Small sums.", guard={"tool": "pay", "allow": {"properties": {"amount": {"maximum": 2}}}})
    agent.step()
    problems = ["`prge_*` matches no tool that the client offered", "has the argument `amount`. They have `sum`"]
    warnings = rig.api("GET", "/runs/today")["warnings"]
    assert all(problem in warning for problem, warning in zip(problems, warnings, strict=True))
    for place, expected in (
        ("pins", problems),
        (f"conversations/{agent.id}", problems),
        (f"pins/{typo}", problems[:1]),
    ):
        shown = words(get(rig, place))
        assert all(problem in shown for problem in expected) and shown.count("may not hold") == len(expected)


def test_a_stored_guard_that_would_now_be_refused_loads_applies_and_is_flagged(serve, database):
    rig = serve(database)
    allow = {"required": ["to"], "properties": {"to": {"max": 2}}}
    fields = {"kind": "policy", "text": RULE, "guard": {"tool": "mail", "allow": allow}}
    assert "Write `maximum`" in rig.http.post("/api/v1/pins", json=fields).text
    spec, store = PinSpec.stored(json.dumps(fields).encode()), rig.gateway.database
    pin = result_of(store.write(lambda connection: Registry(connection, store, "default").create(spec)))
    assert rig.agent().send(calling("mail"), "Sorry.").message["content"] == "Sorry."
    assert "Write `maximum`" in rig.api("PUT", f"/pins/{pin}", {"text": "Reworded."})["guard_fault"]
    assert all("Write `maximum`" in words(get(rig, place)) for place in ("pins", f"pins/{pin}"))
    assert rig.api("PUT", f"/pins/{pin}", {"guard": GUARD})["guard_fault"] is None
    assert_clean(rig)
