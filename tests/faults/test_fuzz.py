"""No input from a client or a backend gets a 500 out of a running gateway."""

import copy
import json

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.faults.backend import WINDOW
from tests.faults.clients import CHAT, Chat, body
from tests.faults.damage import CHUNKS, COMPLETION, MESSAGES_REQUEST, REQUEST, RESPONSES_REQUEST, damaged, reshaped
from tests.support.process import Process
from tests.support.rig import ADMIN_KEY

ROUTES = [CHAT, "/v1/responses", "/v1/messages"]
fuzz = settings(max_examples=100)
LONG_REQUEST = copy.deepcopy(REQUEST)
LONG_REQUEST["messages"][3]["content"] = "print(1)\n" * 3000  # over the window, so that it is edited
LONG_MESSAGES, LONG_RESPONSES = (
    json.loads(json.dumps(request).replace("print(1)", r"print(1)\n" * 3000))
    for request in (MESSAGES_REQUEST, RESPONSES_REQUEST)
)
OTHER_APIS = {
    "responses": ("/v1/responses", RESPONSES_REQUEST),
    "long responses": ("/v1/responses", LONG_RESPONSES),
    "messages": ("/v1/messages", MESSAGES_REQUEST),
    "long messages": ("/v1/messages", LONG_MESSAGES),
    "counting": ("/v1/messages/count_tokens", MESSAGES_REQUEST),
}


@pytest.fixture(scope="module")
def served(shared_backend, cluster):
    """On PostgreSQL, which refuses more than SQLite does: NULs, long keys, large numbers."""
    with Process(shared_backend.url, cluster.url()) as served:
        yield served


def assert_handled(response, statuses):
    assert response.status_code in statuses, response.text
    assert "internal_error" not in response.text and "failed unexpectedly" not in response.text


@pytest.mark.parametrize(
    ("path", "document"),
    [(CHAT, REQUEST), (CHAT, LONG_REQUEST), *OTHER_APIS.values()],
    ids=["chat", "long chat", *OTHER_APIS],
)
@fuzz
@given(data=st.data())
def test_a_damaged_request_is_served_or_refused(served, backend, path, document, data):
    assert_handled(served.http.post(path, content=data.draw(damaged(document))), (200, 400, 404))


@pytest.fixture(scope="module")
def native(shared_backend, cluster):
    """It speaks each client's own API upstream, where this backend answers 404."""
    with Process(shared_backend.url, cluster.url(), "--upstream-api", "client", window=WINDOW) as served:
        yield served


@pytest.mark.parametrize(("path", "document"), OTHER_APIS.values(), ids=OTHER_APIS)
@fuzz
@given(data=st.data())
def test_a_damaged_request_is_passed_on_in_its_own_api_or_refused(native, path, document, data):
    assert_handled(native.http.post(path, content=data.draw(damaged(document))), (200, 400, 404))


@pytest.mark.parametrize(("path", "document"), OTHER_APIS.values(), ids=OTHER_APIS)
def test_the_undamaged_requests_are_taken(served, native, backend, path, document):
    assert served.http.post(path, json=document).status_code == 200
    assert native.http.post(path, json=document).status_code == (200 if "count" in path else 404)


def ask(served, path, stream):
    request = {"model": "m", "input": "Hello."} if path == "/v1/responses" else body(max_tokens=50)
    request["stream"] = stream
    return served.http.post(path, json=request)


@fuzz
@given(damaged(COMPLETION), st.sampled_from(ROUTES))
def test_a_damaged_completion_is_passed_on_or_refused(served, backend, raw, path):
    backend.respond = lambda exchange: exchange.whole(raw)
    assert_handled(ask(served, path, stream=False), (200, 502))


@fuzz
@given(reshaped(CHUNKS), st.sampled_from(ROUTES))
def test_a_damaged_stream_comes_to_a_proper_end(served, backend, chunks, path):
    def respond(exchange):
        exchange.begin()
        for chunk in chunks:
            exchange.event(chunk)
        exchange.end()

    backend.respond = respond
    response = ask(served, path, stream=True)
    assert_handled(response, (200,))
    last = response.text.rstrip("\n").rpartition("\n\n")[2]
    endings = ("response.completed", "response.incomplete", "response.failed", "message_stop", "error")
    assert last.startswith(("data: [DONE]", *(f"event: {ending}" for ending in endings)))


def test_the_management_api_keeps_to_its_schema_and_never_fails(served, backend):
    chat = Chat("sample")
    headers = [chat.say(served.http, words=900).headers for _ in range(6)][-1]
    pin = served.http.post("/api/v1/pins", json={"kind": "state", "text": "Calm.", "user": "sample"}).json()["id"]
    # Random ids alone would all end at 404.
    known = {
        "conversation": headers["x-pinfold-conversation"],
        "turn": headers["x-pinfold-turn"],
        "pin": pin,
        "ref": "m1",
    }
    schema = schemathesis.openapi.from_dict(served.http.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]
    answered = set()

    for operation in sorted(operations, key=lambda operation: operation.method == "delete"):
        cases = st.one_of(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode)

        @settings(max_examples=20)
        @given(cases, st.booleans())
        def check(case, random_ids):
            if not random_ids:
                case.path_parameters = {name: known.get(name, value) for name, value in case.path_parameters.items()}
            response = case.call(base_url=served.origin, headers={"authorization": f"Bearer {ADMIN_KEY}"})
            case.validate_response(response, checks=[not_a_server_error, response_schema_conformance])
            if response.status_code < 300:
                answered.add(case.operation.label)

        check()
    assert len(answered) > 0.8 * len(operations) > 10
