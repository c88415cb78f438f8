"""Where a client and its backend speak one API, what the gateway does not know passes. Each `new_*` name is made up."""

import asyncio
import json
import re
from contextlib import ExitStack
from itertools import count

import httpx2
import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse

from pinfold.api.proxy import replying
from pinfold.api.proxy.responses import ResponsesFormat
from pinfold.lab.scripted import MODEL, calling
from pinfold.lab.scripted import messages as scripted_messages
from pinfold.lab.scripted import responses as scripted_responses
from pinfold.wire import sse
from tests.support.audit import assert_clean
from tests.support.rig import build_log, eventually, running, user
from tests.support.sdk_agents import AGENTS, text

PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
ASKS = {
    "chat": {"messages": [user("Hi.")]},
    "messages": {"messages": [user("Hi.")], "max_tokens": 99},
    "responses": {"input": [user("Hi.")], "store": False},
}
GUARD = {"tool": "mail", "allow": False}
_OPAQUE = ("input", "arguments", "input_schema", "parameters")  # the user's own objects, not the API's


@pytest.fixture(scope="module")
def rigs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unknown")
    with ExitStack() as stack:
        yield {api: stack.enter_context(running(f"sqlite:///{folder}/{api}.db", upstream_api=api)) for api in PATHS}


def sprinkled(value, numbers=None):
    """With a made-up field of its own in every object."""
    numbers = numbers or count()
    if isinstance(value, list):
        return [sprinkled(entry, numbers) for entry in value]
    if not isinstance(value, dict):
        return value
    inner = {k: v if k in _OPAQUE and isinstance(v, dict) else sprinkled(v, numbers) for k, v in value.items()}
    return inner | {f"new_{next(numbers)}": {"a": [1]}}


def places(value, path=()):
    """Each made-up name, with the names and types on the way to it."""
    if isinstance(value, list):
        return {place for entry in value for place in places(entry, path)}
    if not isinstance(value, dict):
        return set()
    path = (*path, value.get("type") if value.get("type") != "message" else None)
    found = {(*path, name) for name in value if name.startswith("new_")}
    return found.union(*(places(inner, (*path, name)) for name, inner in value.items()))


def ask(rig, api, *replies, headers=None, guarded=False, query="", **fields):
    agent = AGENTS[api](rig)
    if guarded:
        agent.pin("Send no mail.", guard=GUARD)
    rig.backend.queue.clear()
    rig.backend.queue.extend(replies)
    body = {"model": MODEL, **ASKS[api], **fields}
    return rig.http.post(PATHS[api] + query, json=body, headers=agent.headers | (headers or {}))


def streaming(events):
    return Response(b"".join(sse.frame(event, event.get("type")) for event in events), media_type="text/event-stream")


def events_of(response):
    return [json.loads(data) for data in sse.Decoder().feed(response.content) if data != sse.DONE]


def anthropics_reply(tool="shell"):
    content = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        text("Looking."),
        {"type": "made_up_block"},
        *({"type": "tool_use", "id": f"toolu_{n}", "name": tool, "input": {"n": n}} for n in range(2)),
        text("And then?"),
    ]
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": MODEL, "content": content}
    return message | {"stop_reason": "tool_use", "usage": {"input_tokens": 5, "output_tokens": 1}}


def anthropics_events(tool="shell"):
    events = []
    for event in scripted_messages._events(anthropics_reply(tool)):
        if event["type"] == "content_block_stop":
            events.append({"type": "content_block_delta", "index": event["index"], "delta": {"type": "made_up_delta"}})
        events += [event, {"type": "made_up_event"}] if event["type"] != "message_stop" else [event]
    return events


def openais_reply(tool="shell"):
    output = [
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": "Look."}]},
        {"type": "made_up_item", "id": "mu_1", "content": [{"type": "made_up_part"}]},
        {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": tool, "arguments": '{"n": 1}'},
        {"type": "custom_tool_call", "id": "ctc_1", "call_id": "c2", "name": tool, "input": "two"},
    ]
    usage = {"input_tokens": 5, "output_tokens": 1, "input_tokens_details": {"cached_tokens": 0}}
    return {"id": "resp_1", "model": MODEL, "status": "completed", "output": output, "usage": usage, "end_turn": False}


def openais_events(tool="shell"):
    events = []
    for event in scripted_responses._events(openais_reply(tool)):
        if event["type"] == "response.output_item.done":
            place = {"output_index": event["output_index"], "item_id": event["item"]["id"]}
            events.append({"type": "response.made_up.delta", **place})
        events += [event, {"type": "made_up_event"}] if event["type"] != "response.completed" else [event]
    return events


REPLIES = {"messages": (anthropics_reply, anthropics_events), "responses": (openais_reply, openais_events)}


@pytest.mark.parametrize("api", REPLIES)
def test_a_whole_reply_keeps_every_field_in_its_place(rigs, api):
    reply = sprinkled(REPLIES[api][0]())
    assert places(ask(rigs[api], api, JSONResponse(reply)).json()) == places(reply)


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("api", REPLIES)
def test_a_stream_keeps_every_field_and_event_in_its_place(rigs, api, guarded):
    events = REPLIES[api][1]()
    if api == "responses":  # the last event repeats the items, as they were when they were done
        events[-1] = {"type": "response.completed", "response": events[-1]["response"] | {"output": []}}
    events = sprinkled(events)
    got = events_of(ask(rigs[api], api, streaming(events), stream=True, guarded=guarded))
    assert places(events) - places(got) == set()
    if api == "responses":
        assert got[-1]["response"]["end_turn"] is False
        assert [event["sequence_number"] for event in got] == list(range(len(got)))
    index = "index" if api == "messages" else "output_index"
    indexes = [event[index] for event in got if index in event]
    assert indexes == sorted(indexes)


@pytest.mark.parametrize("api", REPLIES)
def test_nothing_of_a_blocked_call_passes_with_the_unknown_events(rigs, api):
    events = REPLIES[api][1]("mail")
    for event in events:
        if event.get("index", event.get("output_index")) in (3, 4):
            event["new_secret"] = "mallory"
    response = ask(rigs[api], api, streaming(events), "I may not.", stream=True, guarded=True)
    assert "made_up_event" in response.text and "mallory" not in response.text and '"mail"' not in response.text


def test_a_chat_stream_keeps_chunks_without_choices_and_a_translated_one_gains_none(rigs):
    ending = {"index": 0, "delta": {}, "finish_reason": "stop"}
    chunks = sprinkled(
        [{"choices": []}, {"choices": [{"index": 0, "delta": {"content": "Hi."}}]}, {"choices": [ending]}]
    )
    expected = set(re.findall(r"new_\d+", str(chunks)))
    assert set(re.findall(r"new_\d+", ask(rigs["chat"], "chat", streaming(chunks), stream=True).text)) == expected
    translated = ask(rigs["messages"], "chat", streaming(anthropics_events()), stream=True)
    assert "made_up_event" not in translated.text and "Looking." in "".join(
        choice["delta"].get("content", "") for chunk in events_of(translated) for choice in chunk["choices"]
    )


@pytest.mark.parametrize("api", REPLIES)
def test_a_request_keeps_every_field_of_what_a_fold_leaves(rigs, api, monkeypatch):
    names = {f"new_{n}" for n in range(99)}
    for module, known in (
        (scripted_messages, "_FIELDS"),
        (scripted_messages, "_MESSAGE_FIELDS"),
        (scripted_responses, "_FIELDS"),
    ):
        monkeypatch.setattr(module, known, getattr(module, known) | names)
    if api == "messages":
        task, tool = user([text("Mend it.")]), {"name": "shell", "input_schema": {"type": "object"}}
        step = [
            {
                "role": "assistant",
                "content": [text("So."), {"type": "tool_use", "id": "c", "name": "shell", "input": {}}],
            },
            user([{"type": "tool_result", "tool_use_id": "c", "content": [text("ok")]}, text("Go on.")]),
            {"role": "system", "content": [text("Be brief.")]},
        ]
    else:
        task, tool = user([{"type": "input_text", "text": "Mend it."}]), {"type": "function", "name": "shell"}
        step = [
            {"role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
            {"type": "function_call", "call_id": "c", "name": "shell", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "ok"}]},
            user([{"type": "input_text", "text": "Go on."}]),
        ]
    history = "messages" if api == "messages" else "input"
    body = sprinkled({history: [task, *step], "tools": [tool]})
    expected = set(re.findall(r"new_\d+", str(body)))
    body[history][1:1] = [{"role": role, "content": build_log(n)} for n in range(12) for role in ("assistant", "user")]
    assert ask(rigs[api], api, "Done.", **body).is_success
    sent = rigs[api].backend.received[-1].raw.decode()
    assert "[pinfold: " in sent and "native_" not in sent and set(re.findall(r"new_\d+", sent)) == expected


def long_history():
    steps = ({"role": role, "content": build_log(n)} for n in range(12) for role in ("assistant", "user"))
    return [user("Mend it."), *steps]


@pytest.mark.parametrize("instructions", [None, "Be kind."])
@pytest.mark.parametrize("ending", [[], [{"role": "developer", "content": "Use tabs."}]])
def test_leading_developer_messages_keep_the_fields_of_their_parts_after_an_edit(rigs, ending, instructions):
    rig, parts = rigs["responses"], [{"type": "input_text", "text": rule} for rule in ("Be brief.", "Ask first.")]
    opening = sprinkled([{"role": "developer", "content": parts}, {"role": "system", "content": parts[:1]}]) + ending
    response = ask(rig, "responses", "Done.", guarded=True, input=opening + long_history(), instructions=instructions)
    sent = json.loads(rig.backend.received[-1].raw)
    *kept, last = sent["input"][: len(opening)]
    *own, added = last["content"]
    assert kept == opening[:-1] and sent.get("instructions") == instructions
    assert own == ([{"type": "input_text", "text": "Use tabs."}] if ending else opening[-1]["content"])
    assert "Send no mail." in added["text"] and "Be brief." not in added["text"]
    assert sent["input"][len(opening)]["role"] == "user" and len(sent["input"]) < len(long_history())
    assert_clean(rig, response.headers["x-pinfold-conversation"])


@pytest.mark.parametrize("edit", ["none", "pin", "fold"])
def test_a_lite_request_keeps_its_tools_in_its_first_item(rigs, edit):
    rig, tools = (
        rigs["responses"],
        [{"type": "namespace", "name": "functions", "tools": [{"type": "custom", "name": "exec"}]}],
    )
    listing = sprinkled({"type": "additional_tools", "role": "developer", "tools": tools})
    history = [{"role": "developer", "content": "Be brief."}, *long_history()[: None if edit == "fold" else 1]]
    response = ask(rig, "responses", "Done.", guarded=edit == "pin", input=[listing, *history])
    sent = json.loads(rig.backend.received[-1].raw)
    first, *rest = sent["input"]
    assert not {"tools", "instructions"} & sent.keys() and (rest == history) == (edit == "none")
    assert first | {"tools": first["tools"][:1]} == listing and "additional_tools" not in str(rest)
    assert ("searchContext" in str(first)) == (edit == "fold")
    assert_clean(rig, response.headers["x-pinfold-conversation"])


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize("client", PATHS)
def test_unknown_headers_go_to_a_backend_of_the_same_api_but_not_those_meant_for_the_gateway(rigs, client, api):
    private = {
        "cookie": "a=b",
        "x-forwarded-email": "a@b.example",
        "x-openwebui-user-name": "A",
        "idempotency-key": "k",
    }
    assert ask(rigs[api], client, "Hi.", headers={"new-header": "1", **private}).is_success
    arrived = rigs[api].backend.received[-1].headers
    assert ("new-header" in arrived) == (client == api) and not {*private, "x-pinfold-conversation"} & arrived.keys()


@pytest.fixture
def targets(monkeypatch):
    """The path and query of each request that a gateway posts to its backend."""
    seen, handle = [], httpx2.AsyncHTTPTransport.handle_async_request

    async def noting(self, request):
        seen.extend([request.url.raw_path.decode()] if request.method == "POST" else [])
        return await handle(self, request)

    monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", noting)
    return seen


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize("client", PATHS)
def test_the_query_goes_as_it_came_to_a_backend_of_the_same_api(rigs, targets, client, api):
    query = "?beta=true&new=a%20b%2F+c&new&api-key=own"
    assert ask(rigs[api], client, "Hi.", query=query).is_success
    assert targets[-1] == PATHS[api] + (query if client == api else "")


def test_the_query_goes_to_the_backends_counter(rigs, targets):
    route = "/v1/messages/count_tokens?beta=true"
    assert rigs["messages"].http.post(route, json={"model": MODEL, **ASKS["messages"]}).is_success
    assert targets == [route]


def test_a_tenants_query_carries_no_key(serve, targets):
    rig = serve(upstream_api="messages", upstream_key="sk-own")
    key = rig.key(role="client")
    query = f"?copy={key}&spelt=%{ord(key[0]):x}{key[1:]}&Api-%4Bey=other&beta=token"
    assert ask(rig, "messages", "Hi.", headers={"x-api-key": key}, query=query).is_success
    assert targets[-1] == "/v1/messages?beta=token"


def test_a_tenant_can_neither_choose_the_operators_account_nor_leak_its_own_key(serve):
    rig = serve(upstream_api="messages", upstream_key="sk-own")
    key = rig.key(role="client")
    headers = {"x-api-key": key, "new-copy": f"Key {key}", "anthropic-workspace-id": "w", "new-header": "1"}
    headers["new-token"] = "for-another-provider"
    assert ask(rig, "messages", "Hi.", headers=headers).is_success
    arrived = rig.backend.received[-1].headers
    assert (
        key not in str(arrived)
        and not {"anthropic-workspace-id", "new-token"} & arrived.keys()
        and "new-header" in arrived
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", PATHS)
def test_a_refusal_keeps_its_fields_and_headers(rigs, api, stream):
    body = sprinkled({"type": "error", "error": {"type": "made_up_error", "message": "No."}, "request_id": "r"})
    refusal = JSONResponse(body, 402, {"new-header": "1", "set-cookie": "a=b", "x-pinfold-turn": "other"})
    response = ask(rigs[api], api, refusal, stream=stream)
    assert (response.status_code, response.json(), response.headers["new-header"]) == (402, body, "1")
    assert "set-cookie" not in response.headers and "other" not in response.headers["x-pinfold-turn"]


def test_a_failed_response_keeps_the_providers_code_and_fields(rigs):
    error = {"code": "usage_limit_reached", "message": "Used up.", "resets_at": 7}
    failed = {"type": "response.failed", "response": {"status": "failed", "error": error, "new_0": 1}}
    last = events_of(ask(rigs["responses"], "responses", streaming([openais_events()[0], failed]), stream=True))[-1]
    assert (last["type"], last["response"]["error"], last["response"]["new_0"]) == ("response.failed", error, 1)


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_quiet_responses_stream_is_kept_alive_with_numbered_events(rigs, api, monkeypatch):
    monkeypatch.setattr(replying, "_QUIET_SECONDS", 0.02)
    ending = {"choices": [{"index": 0, "delta": calling("shell"), "finish_reason": "tool_calls"}]}
    sent, keep_alive = [], ResponsesFormat.keep_alive
    monkeypatch.setattr(ResponsesFormat, "keep_alive", lambda self: sent.append(keep_alive(self)) or sent[-1])

    async def late():
        yield b": thinking\n\n"
        await asyncio.to_thread(eventually, lambda: len(sent) > 2)
        yield streaming([ending] if api == "chat" else openais_events()).body

    got = events_of(ask(rigs[api], "responses", StreamingResponse(late()), stream=True))
    kinds = [event["type"] for event in got]
    assert kinds[:3] == ["response.created", *["response.in_progress"] * 2] and kinds.count("response.created") == 1
    assert kinds[-1] == "response.completed" and [event["sequence_number"] for event in got] == list(range(len(got)))
