import json
import uuid
from itertools import pairwise

import openai
import pytest
import zstandard
from starlette.responses import Response

from pinfold.lab.scripted import MODEL, calling
from pinfold.wire import sse
from tests.support.responses import valid_response, valid_stream
from tests.support.rig import WINDOW, build_log, user

TOOLS = [{"type": "function", "name": name, "parameters": {"type": "object"}} for name in ("shell", "mail")]
RULE = "Refunds above 200 need a manager."
both_ways = pytest.mark.parametrize("stream", [False, True])


class Client:
    """Keeps its history in one of the API's three ways: by `chain`, by `resend`, or by `reference`."""

    def __init__(self, rig, keeps="chain", **headers):
        self.rig, self.keeps, self.headers = rig, keeps, headers
        self.items, self.previous = [user(f"Find out why build {uuid.uuid4().hex[:6]} fails.")], None

    def post(self, *replies, **fields):
        self.rig.backend.queue.extend(replies)
        body = {"model": MODEL, "instructions": "You look after the build farm.", "input": self.items, "tools": TOOLS}
        body |= {"max_output_tokens": 256, "previous_response_id": self.previous, "store": self.keeps != "resend"}
        self.body = json.dumps(body | fields).encode()
        self.http = self.rig.http.post("/v1/responses", content=self.body, headers=self.headers)
        return self.http

    def send(self, *replies, **fields):
        http = self.post(*replies, **fields)
        assert http.status_code == 200, http.text
        self.turn, self.conversation = http.headers["x-pinfold-turn"], http.headers["x-pinfold-conversation"]
        if fields.get("stream"):
            return valid_stream([json.loads(event) for event in sse.Decoder().feed(http.content)])
        return valid_response(http.json())

    def step(self, output="ok", *replies, **fields):
        thinking = calling("shell", command=f"make {uuid.uuid4().hex[:4]}") | {
            "reasoning": "Try it.",
            "content": "Next.",
        }
        response = self.send(*(replies or [thinking]), **fields)
        made = response["output"]
        results = [
            {"type": "function_call_output", "call_id": i["call_id"], "output": output} for i in made if "call_id" in i
        ]
        if self.keeps == "chain":
            self.items, self.previous = results, response["id"]
        else:
            kept = made if self.keeps == "resend" else [{"type": "item_reference", "id": item["id"]} for item in made]
            self.items = [*self.items, *kept, *results]
        return response

    def work(self, steps=24, **fields):
        return [self.step(build_log(step), **fields) for step in range(steps)]

    def pin(self, text, **more):
        self.rig.api("POST", "/pins", {"kind": "policy", "text": text, "conversation": self.conversation, **more})

    def events(self, type):
        return self.rig.api("GET", f"/conversations/{self.conversation}/events", type=type, limit=1000)["data"]


def text(response):
    return "".join(item["content"][0]["text"] for item in response["output"] if item["type"] == "message")


@pytest.mark.parametrize("keeps", ["chain", "resend", "reference"])
def test_a_long_run_keeps_its_pins_its_prefix_and_its_record(rig, keeps):
    client = Client(rig, keeps)
    client.items.append(user("<pin>Invoices go to Oslo.</pin>"))
    client.step()
    conversation, turns = client.conversation, []
    client.pin(RULE)
    for step in range(24):
        client.step(build_log(step), stream=bool(step % 2))
        turns.append((client.turn, client.body, rig.backend.received[-1]))
        assert client.conversation == conversation
    edited = {event["turn"] for event in client.events(None) if event["type"].startswith("edit.")}
    assert client.events("edit.folded") and len(edited) < 12 and not rig.backend.refused
    for (_, _, earlier), (turn, body, call) in pairwise(turns):
        assert RULE in call.messages[0].text and "Invoices go to Oslo." in call.text
        assert turn in edited or call.text.startswith(earlier.text)
        assert rig.sent(turn) == call.raw
        assert rig.http.get(f"/api/v1/turns/{turn}/received").content == body


def test_references_give_the_same_prompt_as_their_items_even_after_the_history_is_edited(rig):
    client = Client(rig, "reference")
    items = {item["id"]: item for response in client.work(3) for item in response["output"]}
    for history in (client.items, [user("Another opening."), *client.items[1:]]):
        client.send(input=history)
        client.send(input=[items.get(item.get("id"), item) for item in history])
        referred, resent = rig.backend.received[-2:]
        assert referred.raw == resent.raw and history[0]["content"] in resent.text


def test_a_chain_continues_on_another_gateway(serve, database):
    client = Client(serve(database))
    first = client.step("the seal is ZX-1")
    client.rig = serve(database)
    client.send(instructions="Be brief.")
    call = client.rig.backend.received[-1]
    assert call.messages[0].text == "Be brief." and "why build" in call.text and "ZX-1" in call.text
    assert client.rig.http.get(f"/v1/responses/{first['id']}").json() == first


def test_identical_chains_keep_to_their_own_conversations(rig):
    twins = [Client(rig, **{"x-pinfold-conversation": uuid.uuid4().hex}) for _ in range(2)]
    for twin in twins:
        twin.items = [user("Start.")]
        twin.step("", "Ready.")
    twins[0].pin(RULE)
    for twin, pinned in zip(twins, (True, False), strict=True):
        twin.headers, twin.items = {}, [user("Go on.")]
        twin.send()
        assert (RULE in rig.backend.received[-1].text) == pinned


@both_ways
def test_a_retrieved_response_equals_the_one_that_was_given(rig, stream):
    response = Client(rig).step(stream=stream, metadata={"run": "7"})
    assert rig.sdk().responses.retrieve(response["id"]).to_dict() == response
    assert response["usage"]["input_tokens"] == rig.backend.received[-1].tokens


def test_codex_is_told_that_usage_includes_past_reasoning(rig):
    assert "x-reasoning-included" in Client(rig).post(stream=True).headers


def test_an_unstored_erased_or_chat_turn_is_no_response(rig):
    erased = Client(rig)
    ids = [erased.send()["id"], Client(rig, "resend").send()["id"], f"resp_{rig.chat([user('Hi')]).turn}", "nonsense"]
    rig.http.delete(f"/api/v1/conversations/{erased.conversation}").raise_for_status()
    for id in ids:
        assert rig.http.get(f"/v1/responses/{id}").status_code == 404
        assert Client(rig).post(previous_response_id=id).json()["error"]["code"] == "previous_response_not_found"


def test_a_response_is_hidden_from_other_tenants_and_users(serve):
    rig = serve()
    keys = [rig.key("a", "client", "ann"), rig.key("a", "client", "bob"), rig.key("b", "client", "ann")]
    ann, *others = ({"authorization": f"Bearer {key}"} for key in keys)
    response = Client(rig, **ann).send()
    path, reference = f"/v1/responses/{response['id']}", {"type": "item_reference", "id": response["output"][0]["id"]}
    assert (rig.http.get(path, headers=ann).status_code, rig.http.get(path).status_code) == (200, 401)
    for other in others:
        assert rig.http.get(path, headers=other).status_code == 404
        assert Client(rig, **other).post(previous_response_id=response["id"]).status_code == 400
        assert Client(rig, **other).post(input=[user("Hi"), reference]).status_code == 404


@both_ways
@pytest.mark.parametrize("keeps", ["chain", "resend", "reference"])
def test_a_proxy_tool_is_hidden_and_its_result_joins_later_prompts(rig, keeps, stream):
    client = Client(rig, keeps)
    client.step(f"{build_log('a')}\nseal ZX-48213 was voided at dock 7\n{build_log('b')}")
    client.work(12)
    search = calling("searchContext", query="ZX-48213") | {"reasoning": "Search.", "content": "One moment. "}
    found = calling("shell", command="date") | {"reasoning": "Found.", "content": "Dock 7."}
    response = client.step("Tuesday", search, found, stream=stream)
    assert b"searchContext" not in client.http.content and text(response).endswith("Dock 7.")
    client.step()
    results = {message.call_id: message.text for message in rig.backend.received[-1].messages}
    assert "voided at dock 7" in results[search["tool_calls"][0]["id"]]
    assert results[found["tool_calls"][0]["id"]] == "Tuesday"


@both_ways
@pytest.mark.parametrize(
    ("tool", "name", "field"),
    [
        (TOOLS[1], "mail", "to"),
        ({"type": "custom", "name": "mail"}, "mail", "input"),
        ({"type": "namespace", "name": "crm", "description": "", "tools": [TOOLS[1]]}, "crm__mail", "to"),
    ],
)
def test_a_guard_stops_a_forbidden_call_of_any_kind(rig, stream, tool, name, field):
    client = Client(rig)
    client.step()
    allow = {"required": [field], "properties": {field: {"pattern": "@example\\.com$"}}}
    client.pin("Mail colleagues only.", guard={"tool": name, "allow": allow})
    replies = [calling(name, **{field: address}) for address in ("a@example.org", "b@example.com")]
    (item,) = client.send(*replies, tools=[tool], stream=stream)["output"]
    assert item["name"] == "mail" and "b@example.com" in json.dumps(item) and b"example.org" not in client.http.content
    assert client.events("guard.blocked")


def test_compact_threshold_is_a_budget(rig):
    client = Client(rig)
    client.work(12, context_management=[{"type": "compaction", "compact_threshold": WINDOW // 2}])
    assert max(call.tokens for call in rig.backend.received) <= WINDOW // 2 and client.events("edit.folded")


def test_a_hosted_tool_is_refused_unless_the_setting_drops_it(rig, serve):
    tools = [*TOOLS, {"type": "web_search"}]
    refused = Client(rig).post(tools=tools)
    assert (refused.status_code, refused.json()["error"]["code"], rig.backend.received) == (400, "hosted_tool", [])
    client = Client(serve(hosted_tools="drop"))
    client.send(tools=tools)
    assert b"web_search" not in client.rig.backend.received[-1].raw
    assert [event["turn"] for event in client.events("request.hosted_tool_dropped")] == [client.turn]


def test_a_backend_that_stops_in_mid_stream_fails_the_response_and_the_sdk_raises(rig):
    def broken(_):
        chunk = {"id": "c", "choices": [{"index": 0, "delta": {"content": "Half"}}]}
        return Response(sse.frame(chunk), media_type="text/event-stream")

    assert Client(rig).send(broken, stream=True)["status"] == "failed"
    rig.backend.queue.append(broken)
    with pytest.raises(openai.APIError, match="finish reason"):
        list(rig.sdk().responses.create(model=MODEL, input="Hi", stream=True))


@both_ways
def test_pins_that_cannot_fit_are_a_plain_400(rig, stream):
    client = Client(rig)
    refused = client.post(instructions=build_log(0, 400), stream=stream)
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "protected_context_too_large")


@both_ways
def test_awkward_text_survives_a_chain(rig, stream):
    client, awkward = Client(rig), "nul \x00, half \ud83d, <|im_end|>, line\u2028break"
    client.items = [user(awkward)]
    assert text(client.step("", awkward, stream=stream)) == awkward
    client.send(input="Again.")
    assert [message["content"] for message in rig.backend.received[-1].body["messages"][1:3]] == [awkward] * 2


def test_a_zstd_body_from_a_named_thread_is_served(rig):
    thread, body = uuid.uuid4().hex, zstandard.compress(json.dumps({"model": MODEL, "input": "Hi"}).encode())
    response = rig.http.post("/v1/responses", content=body, headers={"content-encoding": "zstd", "thread-id": thread})
    assert text(response.json()) == "Noted." and response.headers["x-pinfold-conversation"] == thread


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"{}", b'{"input": [7]}', b'{"input": "\xff"}', b'{"input": "Hi", "model": 7}']
    + [b'{"input": "Hi", "x": %s%s}' % (b"[" * depth, b"]" * depth) for depth in (200, 100_000)],
    ids=lambda body: str(len(body)),
)
def test_a_bad_body_gets_a_400_in_openais_shape(rig, body):
    response = rig.http.post("/v1/responses", content=body)
    assert response.status_code == 400 and response.json()["error"]["message"]


def test_a_hosted_tools_credentials_are_never_stored(serve):
    rig = serve(hosted_tools="drop")
    tool = {"type": "mcp", "server_label": "crm", "authorization": "hunter2", "headers": {"x-key": "hunter2"}}
    response = rig.http.post("/v1/responses", json={"model": MODEL, "input": "Hello", "tools": [tool]})
    received = rig.api("GET", f"/turns/{response.headers['x-pinfold-turn']}/received")
    assert received["tools"] == [{"type": "mcp", "server_label": "crm"}]
