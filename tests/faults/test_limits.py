"""Input past a limit is refused by a gateway that lacks the memory to take it in."""

import gzip
import json

import psutil
import pytest
import zstandard

from pinfold.core.pin import MAX_PIN_CHARACTERS
from pinfold.store.pins import MAX_PINS_PER_SCOPE
from tests.faults.clients import CHAT, Chat, body, user

MB = 2**20
HEADROOM = 768 * MB  # twelve times the default limit on a body
MESSAGES = ["/v1/messages", "/v1/messages/count_tokens"]
ROUTES = [CHAT, "/v1/responses", *MESSAGES, "/v1/embeddings", "/api/v1/compile", "/api/v1/pins"]
COMPRESS = {"gzip": gzip.compress, "zstd": zstandard.compress}

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="Only Linux can cap another process's memory.")


@pytest.fixture(scope="module")
def capped(served):
    Chat("warm-up").say(served.http)
    process = psutil.Process(served.process.pid)
    process.rlimit(psutil.RLIMIT_DATA, [process.memory_info().data + HEADROOM] * 2)
    return served


@pytest.fixture
def refusal(capped, backend):
    """Posts a body that must not reach the backend, and checks that the gateway still serves."""

    def post(path, content, headers=None):
        response = capped.http.post(
            path, content=content, headers={"content-type": "application/json", **(headers or {})}
        )
        assert response.status_code != 500, "it ran out of memory"
        assert backend.prompts == []
        Chat("afterwards").say(capped.http)
        assert (response.json().get("type") == "error") == (path in MESSAGES), "each API has its own shape of error"
        return response.status_code, response.json()["error"]["code"]

    return post


@pytest.mark.parametrize("path", ROUTES)
def test_a_body_over_the_limit_is_refused(refusal, path):
    assert refusal(path, b" " * (64 * MB + 1)) == (413, "body_too_large")


def test_a_body_of_unstated_length_is_refused_without_being_kept(refusal):
    assert refusal(CHAT, (b" " * MB for _ in range(HEADROOM // MB + 64))) == (413, "body_too_large")


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("encoding", COMPRESS)
def test_a_compressed_bomb_is_refused(refusal, path, encoding):
    # Both formats allow one stream after another, which makes 2 GB cheap to build.
    bomb = COMPRESS[encoding](b" " * 8 * MB) * 256
    assert refusal(path, bomb, {"content-encoding": encoding}) == (413, "body_too_large")


@pytest.mark.parametrize("encoding", COMPRESS)
def test_a_compressed_body_within_the_limit_is_served(capped, backend, encoding):
    raw = json.dumps(body()).encode()
    capped.http.post(CHAT, content=COMPRESS[encoding](raw), headers={"content-encoding": encoding}).raise_for_status()
    assert backend.prompts == [raw]


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", *MESSAGES, "/api/v1/compile", "/api/v1/pins"])
@pytest.mark.parametrize("depth", [150, 400_000])
def test_deep_nesting_is_refused(refusal, path, depth):
    request = {
        "/v1/responses": {"model": "m", "input": "Hello.", "extra": "NEST"},
        "/api/v1/pins": {"kind": "policy", "text": "No.", "guard": {"tool": "x", "allow": {"const": "NEST"}}},
    }.get(path, body(extra="NEST"))
    raw = json.dumps(request).replace('"NEST"', "[" * depth + "]" * depth)
    assert refusal(path, raw) in [(400, "invalid_json"), (400, "invalid_request")]


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", *MESSAGES])
def test_too_many_messages_are_refused(refusal, path):
    field = "input" if path == "/v1/responses" else "messages"
    assert refusal(path, json.dumps({"model": "m", field: [user("a")] * 100_001})) == (400, "too_many_messages")


@pytest.mark.parametrize(
    ("path", "opening", "closing"),
    [
        (CHAT, b'{"messages": [', b"]}"),
        (CHAT, b'{"messages": [{"role": "user", "content": [', b"]}]}"),
        (CHAT, b'{"messages": [{"role": "user", "content": "a"}], "tools": [', b"]}"),
        ("/v1/responses", b'{"input": [', b"]}"),
        ("/v1/messages", b'{"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": [', b"]}]}"),
    ],
    ids=["messages", "parts", "tools", "input", "blocks"],
)
def test_millions_of_tiny_values_within_the_size_limit_are_refused(refusal, path, opening, closing):
    status, _ = refusal(path, opening + b"{}," * (20 * MB) + b"{}" + closing)
    assert status in (400, 413)


@pytest.mark.parametrize("place", ["block", "input", "schema"])
def test_deep_nesting_is_refused_anywhere_in_a_messages_request(refusal, place):
    said = {"type": "text", "text": "Hi.", "extra": "block"}
    call = {"type": "tool_use", "id": "a", "name": "shell", "input": {"command": "input"}}
    messages = [user([said]), {"role": "assistant", "content": [call]}]
    tools = [{"name": "shell", "input_schema": {"const": "schema"}}]
    raw = json.dumps({"model": "m", "max_tokens": 9, "messages": messages, "tools": tools})
    nested = raw.replace(f': "{place}"', ": " + "[" * 150 + "]" * 150)
    assert refusal("/v1/messages", nested) == (400, "invalid_request")


def test_tool_results_count_towards_the_limit_on_messages(refusal):
    results = [{"type": "tool_result", "tool_use_id": "a"}] * 100_001
    request = {"model": "m", "max_tokens": 9, "messages": [user(results)]}
    assert refusal("/v1/messages", json.dumps(request)) == (400, "too_many_messages")


def test_an_overlong_pin_is_refused(refusal):
    spec = {"kind": "policy", "text": "x" * (MAX_PIN_CHARACTERS + 1)}
    assert refusal("/api/v1/pins", json.dumps(spec)) == (400, "invalid_request")


def test_too_many_pins_are_refused(capped, refusal):
    def spec(number):
        return {"kind": "policy", "text": f"Rule {number}.", "conversation": "crowded"}

    for number in range(MAX_PINS_PER_SCOPE):
        capped.http.post("/api/v1/pins", json=spec(number)).raise_for_status()
    assert refusal("/api/v1/pins", json.dumps(spec("one more"))) == (400, "too_many_pins")


def test_a_flood_of_pin_tags_is_served_within_the_window(capped, backend):
    tags = " ".join(f"<pin>Rule {number} holds.</pin>" for number in range(20_000))
    capped.http.post(CHAT, json=body(tags)).raise_for_status()
    assert b"Rule 0 holds." in backend.prompts[-1]
    assert len(backend.prompts[-1]) < len(tags) / 20
