"""Hosted chat services, imitated: each test gives the scripted backend one provider's habit."""

import base64
import codecs
import json
import zlib

import pytest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from pinfold.backends.catalogue import tabled_window
from pinfold.backends.dialects import by_address
from pinfold.lab.scripted import MODEL, ScriptedBackend, calling
from pinfold.wire import sse
from pinfold.wire.chat.message import weight_in_images
from tests.support.rig import SYSTEM, WINDOW, build_log, say, user
from tests.support.sdk_agents import AGENTS, CACHED, ChatAgent, ResponsesAgent, text

GUARD = {"tool": "mail", "allow": {"properties": {"to": {"const": "noor"}}}}


def error(message, status=400, **more):
    return JSONResponse({"error": {"message": message, **more}}, status)


def listing(*entries, window=WINDOW, **routes):
    """A backend with only its chat route, these listed models, and these other routes' handlers."""
    backend = ScriptedBackend(window)
    handlers = {"/v1/models": lambda _: JSONResponse({"data": list(entries)}), **routes}
    chat = [route for route in backend.app.router.routes if route.path == "/v1/chat/completions"]
    others = [Route(path, handler, methods=["GET", "POST"]) for path, handler in handlers.items()]
    backend.app.router.routes[:] = chat + others
    return backend


def window_of(rig, model=MODEL):
    exchange = rig.chat([user("Hello.")], model=model)
    assert exchange.message
    return rig.api("GET", f"/turns/{exchange.turn}")["window"]


def test_an_output_cap_lowers_the_limit_and_folds_nothing(serve):
    rig = serve()
    refusal = error("max_tokens is too large: 900. This model supports at most 512 completion tokens.")
    agent = rig.agent()
    agent.work(3)
    rig.backend.script = lambda body: refusal if body["max_tokens"] > 512 else "Done."
    assert [[call.body["max_tokens"] for call in agent.send(max_tokens=900).calls] for _ in "ab"] == [[900, 512], [512]]
    assert agent.events("request.output_capped") and not agent.events("edit.*")


def test_a_model_that_refuses_max_tokens_gets_the_other_name_unless_the_client_chose_it(serve):
    rig = serve()
    refusal = error(
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
    )
    rig.backend.script = lambda body: refusal if "max_tokens" in body else "Done."
    assert ResponsesAgent(rig).send().sent[-1].body["max_completion_tokens"] == 256
    assert rig.chat([user("Hello.")]).response.status_code == 400


def test_a_field_of_the_gateways_that_is_refused_is_left_out_from_then_on(serve):
    rig = serve()
    refusal = JSONResponse([{"error": {"message": 'Unknown name "cache_salt": Cannot find field.'}}], 400)
    rig.backend.script = lambda body: refusal if "cache_salt" in body else "Done."
    agent = ChatAgent(rig, key=rig.key())
    assert [len(agent.send().sent) for _ in "ab"] == [2, 1]


def test_a_known_service_needs_no_refusal_first():
    for url in ("https://api.openai.com/v1", "https://shop.openai.azure.com/openai/v1"):
        assert by_address(url).habits.output_field == "max_completion_tokens"
    assert "cache_salt" in by_address("https://generativelanguage.googleapis.com/v1beta/openai").habits.refused
    assert not by_address("https://api.openai.com.example/v1").hosts


def test_an_error_in_a_list_reaches_the_client_as_an_object(rig):
    exchange = rig.chat([user("Hello.")], JSONResponse([{"error": {"message": "API key not valid."}}], 400))
    assert exchange.error["message"] == "API key not valid."


def test_reasoning_content_stays_on_calls_whose_reasoning_is_left_out(rig):
    agent = ChatAgent(rig)
    thought = {"reasoning_content": "The log should show which part broke. " * 20}
    outcomes = [agent.step("ok", calling("shell", command=f"make {n}") | thought) for n in range(24)]
    calls = [m for outcome in outcomes for m in outcome.sent[-1].body["messages"] if m.get("tool_calls")]
    assert agent.events("edit.*") and all(message["reasoning_content"] for message in calls)


SIGN = {
    "gemini": lambda reply, mark: reply | {"tool_calls": [reply["tool_calls"][0] | {"extra_content": {"sig": mark}}]},
    "openrouter": lambda reply, mark: reply | {"reasoning_details": [{"type": "reasoning.encrypted", "data": mark}]},
}


@pytest.mark.parametrize("client", AGENTS)
@pytest.mark.parametrize("provider", SIGN)
def test_a_signature_comes_back_in_its_place_after_a_blocked_call(rig, provider, client):
    agent = AGENTS[client](rig)
    agent.pin("Mail only Noor.", guard=GUARD)
    for stream in (False, True):
        hidden = SIGN[provider](calling("mail", to="mallory"), f"hidden-{stream}")
        shown = SIGN[provider](calling("shell", command="ls"), f"shown-{stream}")
        agent.step("ok", hidden, shown, stream=stream)
        steps = [m for m in agent.send("Done.").sent[-1].body["messages"] if m["role"] == "assistant"][-2:]
        for step, original in zip(steps, (hidden, shown), strict=True):
            (call,), (made,) = step["tool_calls"], original["tool_calls"]
            assert (call["id"], call.get("extra_content")) == (made["id"], made.get("extra_content"))
            assert step.get("reasoning_details") == original.get("reasoning_details")


@pytest.mark.parametrize(
    ("field", "listed"),
    [("context_length", MODEL), ("max_input_tokens", f"models/{MODEL}"), ("context_window", MODEL.upper())],
)
def test_the_window_is_read_from_the_listing_under_any_spelling_of_the_name(serve, field, listed):
    assert window_of(serve(backend=listing({"id": "small", field: 512}, {"id": listed, field: 3000}))) == 3000


def test_the_table_has_windows_for_hosted_services_only():
    for address in ("https://api.openai.com/v1", "https://llm.example.com/v1"):
        assert tabled_window(address, "gpt-4o") == 128_000
    own = ("http://llm.example.com", "https://localhost:8443", "https://10.0.0.7", "https://[::1]", "https://gpu.lan")
    assert not any(tabled_window(f"{origin}/v1", "gpt-4o") for origin in own)
    assert not tabled_window("https://llm.example.com/v1", "deepseek-chat")


@pytest.mark.parametrize("name", ["my-deployment", "gpt-4o"])
def test_a_local_model_with_no_listed_window_is_refused_and_the_setting_is_named(serve, name):
    rig = serve(backend=listing({"id": "one"}, {"id": "other"}))
    refusal = rig.chat([user("Hello.")], model=name).error
    assert refusal["code"] == "window_unknown" and "--window" in refusal["message"]


def test_behind_llama_cpps_router_the_window_is_asked_for_by_model(serve):
    def props(request):
        return JSONResponse({"default_generation_settings": {"n_ctx": 3000 if request.query_params else 0}})

    assert window_of(serve(backend=listing({"id": "small"}, {"id": MODEL}, **{"/props": props}))) == 3000


def test_lm_studios_window_is_the_one_that_the_model_was_loaded_with(serve):
    loaded = {"data": [{"id": MODEL, "max_context_length": 131_072, "loaded_context_length": 3000}]}
    assert (
        window_of(serve(backend=listing({"id": MODEL}, **{"/api/v0/models": lambda _: JSONResponse(loaded)}))) == 3000
    )


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_under_status_200_is_recovered_from(serve, stream):
    rig = serve()
    payload = {
        "error": "Trying to keep the first 9 tokens. The model is loaded with context length of only 2000 tokens."
    }
    refusal = Response(sse.frame(payload), media_type="text/event-stream") if stream else JSONResponse(payload)
    agent = rig.agent()
    agent.work(6)
    exchange = agent.send(refusal, "Done.", stream=stream)
    assert exchange.message["content"] == "Done." and exchange.calls[0].tokens > 2000 > exchange.calls[1].tokens


def test_openrouter_is_not_told_to_cut_the_prompt(rig):
    agent = rig.agent()
    body = (
        agent.send("Hi.", transforms=["middle-out"], plugins=[{"id": "context-compression"}, {"id": "web"}])
        .calls[0]
        .body
    )
    assert (body["transforms"], body["plugins"]) == ([], [{"id": "web"}])
    assert agent.events("request.compaction_off")[0]["data"] == {"fields": ["plugins", "transforms"]}


def test_breakpoints_stay_beside_pins_and_on_a_shrunk_result(rig):
    agent = rig.agent()
    agent.messages[0] = SYSTEM | {"content": [text(SYSTEM["content"], **CACHED)]}
    agent.pin("Refunds need a manager.")
    agent.pin("Build 7 is red.", kind="state", placement="tail")
    agent.step([text(build_log(0, lines=400), **CACHED)])
    system, *_, result = (message["content"] for message in agent.send("Done.").calls[0].body["messages"])
    assert system[0] == agent.messages[0]["content"][0] and "Refunds" in system[1]["text"]
    assert ["cache_control" in part for part in result] == [True, False] and "Build 7" in result[1]["text"]


def test_headers_pass_in_both_directions(rig):
    up = {"api-key": "k", "openai-organization": "o", "openai-project": "p", "anthropic-beta": "b"}
    down = {"retry-after-ms": "650", "x-should-retry": "true", "x-ratelimit-reset-tokens": "6s", "x-request-id": "r"}
    completion = {"choices": [{"index": 0, "message": say("Hi."), "finish_reason": "stop"}]}
    for status, payload in ((200, completion), (429, {"error": {"message": "Slow down."}})):
        exchange = rig.chat([user("Hello.")], JSONResponse(payload, status, down | {"set-cookie": "a=b"}), headers=up)
        assert exchange.response.status_code == status and exchange.calls[0].headers.items() >= up.items()
        assert dict(exchange.response.headers).items() >= down.items() and "set-cookie" not in exchange.response.headers


def test_the_list_of_models_keeps_its_paging(serve):
    backend = listing(**{"/v1/models": lambda request: JSONResponse({"data": [], "asked": request.url.query})})
    assert serve(backend=backend).http.get("/v1/models?limit=5&after_id=a").json()["asked"] == "limit=5&after_id=a"


def test_a_responses_clients_hints_reach_a_chat_backend(rig):
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "original"}
    body = ResponsesAgent(rig, [image]).send("Hi.", prompt_cache_key="k", service_tier="flex").sent[0].body
    assert (body["prompt_cache_key"], body["service_tier"]) == ("k", "flex")
    assert body["messages"][1]["content"][0]["image_url"]["detail"] == "original"


def pdf(pages, packed=False):
    objects = b"<< /Type /Pages >>" + b"<< /Type /Page /Parent 1 0 R >>\n" * pages
    if packed:
        objects = b"<< /Type /ObjStm /Filter /FlateDecode >>\nstream\n" + zlib.compress(objects) + b"\nendstream"
    data = base64.b64encode(b"%PDF-1.7\n" + objects + b" " * 1000).decode()
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{data}"}}


def test_a_pdf_counts_by_its_pages(rig):
    assert weight_in_images(pdf(30)) == weight_in_images(pdf(30, packed=True)) == 30 * weight_in_images(pdf(1))
    assert weight_in_images({"type": "file", "file": {"file_data": "JVBERi=broken"}}) >= 1
    tokens = [
        rig.api("POST", "/compile", {"model": MODEL, "messages": [user([text("Read it."), pdf(pages)])]})["tokens"]
        for pages in (1, 30)
    ]
    assert tokens[1]["received"] > 20 * tokens[0]["received"]


def test_an_old_pdf_leaves_a_prompt_that_it_would_overfill(serve):
    rig = serve(backend=listing({"id": MODEL, "context_length": 40_000}, window=40_000))
    history = [user("Compare these."), say("Send them."), user([pdf(14)]), say("Next."), user([pdf(13)])]
    body = json.dumps(rig.chat(history).calls[0].body)
    assert pdf(13)["file"]["file_data"] in body and pdf(14)["file"]["file_data"] not in body


@pytest.mark.parametrize("api", AGENTS)
def test_a_stream_may_start_with_a_byte_order_mark(serve, api):
    backend = ScriptedBackend()
    plain_app = backend.app

    async def marked(scope, receive, send):
        mark = [codecs.BOM_UTF8] if scope.get("method") == "POST" else []

        async def send_marked(message):
            if mark and message["type"] == "http.response.body":
                # Without the first event's name, the mark stands right before a line that matters.
                body = message["body"]
                message = message | {"body": mark.pop() + body[body.index(b"data:") :]}
            await send(message)

        await plain_app(scope, receive, send_marked)

    backend.app = marked
    chunks = serve(backend=backend, upstream_api=api).chat([user("Hello.")], "Grüße.", stream=True).chunks
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas[0]["role"] == "assistant" and "".join(delta.get("content", "") for delta in deltas) == "Grüße."


def test_the_mark_may_be_split_between_reads():
    decoder = sse.Decoder()
    events = [event for byte in codecs.BOM_UTF8 + b"data: 1\r\n\r\n" for event in decoder.feed(bytes([byte]))]
    assert events == [b"1"]
