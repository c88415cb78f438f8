"""A conversation that goes on all day: its images, its size, its caches and its audit."""

import base64
import gc
import random
import socket
import threading
import weakref
import zlib

import pytest
from sqlalchemy import func, select
from starlette.responses import JSONResponse

from pinfold.audit import attribution, report
from pinfold.core.caches import Caches
from pinfold.core.json import dump
from pinfold.core.threads import stop_if_abandoned
from pinfold.engine.turn import TurnCompiler
from pinfold.gateway.turn import prompt
from pinfold.gateway.turn.prompt import PromptEncoder
from pinfold.lab.scripted import MODEL, ScriptedBackend, calling
from pinfold.store.tables import records
from pinfold.wire import body as bodies
from pinfold.wire.api import Target
from pinfold.wire.body import Payload
from pinfold.wire.chat import request as chat_request
from pinfold.wire.chat.message import weight_in_images
from pinfold.wire.registry import APIS
from pinfold.wire.responses.history import read_input
from pinfold.wire.responses.request import ResponsesRequest
from tests.support.audit import audit
from tests.support.rig import ADMIN_KEY, PATIENCE, build_log, eventually, user

RULE = "Never touch the exports folder."


def screenshot(seed, size=30_000):
    return base64.b64encode(random.Random(seed).randbytes(size)).decode()


def picture(data):
    return user([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}])


def roomy(script=lambda _: "Noted."):
    return ScriptedBackend(10**6, script)


def taking(most_bytes):
    """A backend that refuses a larger body, as a proxy before it would."""
    too_large = JSONResponse("Request Entity Too Large", 413)
    backend = roomy(lambda _: too_large if len(backend.received[-1].raw) > most_bytes else "Noted.")
    return backend


@pytest.mark.parametrize("api", APIS)
def test_old_images_give_way_to_a_backends_limit_on_bytes(serve, database, api):
    agent = serve(database, backend=taking(200_000), upstream_api=api).agent()
    for number in range(12):
        agent.messages.append(picture(screenshot(number)))
        exchange = agent.step("", *[agent.rig.backend.script] * 2)
        assert screenshot(number).encode() in exchange.calls[-1].raw
    assert "left out, and stored" in exchange.seen
    assert len(agent.events("round.refused")) == 1  # the limit is remembered


def test_text_is_folded_to_a_backends_limit_on_bytes(serve, database):
    agent = serve(database, backend=taking(30_000), profiles={"default": {"note": False}}).agent()
    agent.tell(RULE)
    for number in range(16):
        agent.tell(build_log(number, lines=80))
        exchange = agent.step("", *[agent.rig.backend.script] * 3)
    assert len(exchange.request) > 45_000 and RULE in exchange.seen
    assert len(agent.events("round.refused")) == 1  # the limit is remembered


def test_a_prompt_that_no_fold_can_shorten_gets_the_backends_refusal_of_its_bytes(serve, database):
    exchange = serve(database, backend=taking(100)).agent().send()
    assert (exchange.response.status_code, len(exchange.calls)) == (413, 1)


def test_a_new_image_that_is_too_large_alone_gets_the_backends_refusal(serve, database):
    agent = serve(database, backend=taking(20_000)).agent()
    agent.messages.append(picture(screenshot(0)))
    exchange = agent.send()
    assert (exchange.response.status_code, len(exchange.calls)) == (413, 1)


@pytest.mark.parametrize("api", APIS)
def test_a_screenshot_is_stored_once_and_replays_exactly(serve, database, api):
    rig = serve(database, backend=roomy(lambda _: calling("look")), upstream_api=api)
    rig.api("POST", "/pins", {"kind": "policy", "text": RULE})
    history, newest, sent = [], {"type": "text", "text": "Look at each page."}, {}
    for number in range(7):
        messages = [*history, user([newest | {"cache_control": {"type": "ephemeral"}}])]
        tools = [{"name": "look", "input_schema": {"type": "object"}}]
        reply = rig.http.post(
            "/v1/messages", json={"model": MODEL, "max_tokens": 99, "tools": tools, "messages": messages}
        )
        sent[reply.headers["x-pinfold-turn"]], content = rig.backend.received[-1].raw, reply.json()["content"]
        history += [user([newest]), {"role": "assistant", "content": content}]
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": screenshot(number)}}
        newest = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": [image]}
    stored = rig.read(lambda c: c.scalar(select(func.sum(func.length(records.c.data)))))
    assert stored < 1.2 * 6 * 30_000
    rig.gateway.services.caches.forget()
    assert {turn: rig.sent(turn) for turn in sent} == sent


def near_the_body_limit(serve, database, client):
    agent = serve(database, backend=roomy(), max_body_mb=0.1).agent()
    agent.headers["user-agent"] = client
    agent.step()
    agent.messages.append(picture(screenshot(0, 70_000)))
    return agent


def test_an_agent_near_the_body_limit_is_told_once_to_compact(serve, database):
    agent = near_the_body_limit(serve, database, "claude-cli/2.1")
    assert agent.send().error["code"] == "context_length_exceeded"
    assert agent.send().message


@pytest.mark.parametrize("headers", [{"user-agent": "my-program"}, {"x-pinfold-purpose": "summary"}])
def test_other_programs_and_summaries_are_served_up_to_the_body_limit(serve, database, headers):
    agent = near_the_body_limit(serve, database, "claude-cli/2.1")
    agent.headers |= headers
    assert agent.send().message


@pytest.mark.parametrize(
    ("client", "words", "compacts"),
    [("codex_exec/1", 19_000, True), ("codex_exec/1", 9, False), ("own", 19_000, False)],
)
def test_codex_is_told_to_compact_by_its_usage(serve, database, client, words, compacts):
    rig = serve(database, backend=roomy(), max_body_mb=0.1)
    body = {"model": MODEL, "input": "word " * words}
    usage = rig.http.post("/v1/responses", json=body, headers={"user-agent": client}).json()["usage"]
    assert usage["input_tokens"] == rig.backend.received[-1].tokens
    assert (usage["total_tokens"] > 10**8) == compacts


def test_the_caches_share_a_budget_and_drop_what_was_used_longest_ago():
    caches = Caches(1000)
    first, second = caches.new(), caches.new()
    first.put("old", 1, 400)
    second.put("newer", 2, 400)
    second.put("small", 3, 1)
    first.get("old")
    first.put("newest", 4, 400)
    first.put("too large", 5, 1001)
    assert first.get_all(["old", "newest", "too large"]) == [1, 4, None]
    assert (second.missing(["newer", "small"]), caches.bytes) == (["newer"], 801)


def test_a_history_of_an_eighth_of_the_cache_is_parsed_once(serve, database, monkeypatch):
    agent, parsed, parse = serve(database, cache_mb=4).agent(), [], chat_request.parse_message
    while len(dump(agent.messages)) < 2**19:
        agent.messages += [
            {"role": "assistant", "content": f"{len(agent.messages)}"},
            user(build_log(len(agent.messages), 90)),
        ]
    agent.step()
    monkeypatch.setattr(chat_request, "parse_message", lambda raw, count: parsed.append(raw) or parse(raw, count))
    agent.work(3)
    assert len(parsed) <= 6


@pytest.mark.parametrize("stream", [False, True])
def test_a_turn_frees_its_request_without_waiting_for_the_collector(rig, monkeypatch, stream):
    compilers, start = [], TurnCompiler.start
    monkeypatch.setattr(TurnCompiler, "start", lambda *given: compilers.append(weakref.ref(given[0])) or start(*given))
    agent = rig.agent()
    agent.tell(RULE)
    gc.disable()
    try:
        agent.send(calling("shell"), stream=stream)
        eventually(lambda: compilers[0]() is None)
    finally:
        gc.enable()


def input_items(rng, count):
    for number in range(count):
        call = {"type": "function_call", "call_id": f"c{number}", "name": rng.choice("ab"), "arguments": "{}"}
        thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": "x"}
        said = {"role": "assistant", "content": "On it."}
        yield from rng.choice([[call], [thought, call], [thought, said, call], [said, said, call]])
        yield from [user("Wait.")] * (rng.random() < 0.1)
        yield {"type": "function_call_output", "call_id": f"c{number}", "output": "ok"}
        yield from [{"role": "developer", "content": rng.choice(["Be brief.", "Hurry."])}] * (rng.random() < 0.04)


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("seed", range(4))
def test_a_responses_history_translates_alike_from_cached_runs(api, seed):
    rng, cache, fields = random.Random(seed), Caches().new(), {"model": MODEL, "instructions": "Be brief."}
    items = [user("Go."), *input_items(rng, 120)]
    for end in [*range(1, len(items), 23), 200, len(items)]:
        if rng.random() < 0.2:
            items[rng.randrange(end)] = user("Changed.")
        given = read_input(list(map(dump, items[:end])), cache, native=api == "responses")
        whole = ResponsesRequest(fields | {"input": items[:end]}).to_chat(target=Target(APIS[api]))
        assert ResponsesRequest(fields, given).to_chat(target=Target(APIS[api])) == whole
    assert given.runs


@pytest.mark.parametrize("seed", range(20))
def test_commas_and_brackets_in_strings_are_not_counted_as_values(seed, monkeypatch):
    rng = random.Random(seed)
    texts = ["".join(rng.choices('\\\\",[{a', k=rng.randrange(30))) for _ in range(40)]
    monkeypatch.setattr(bodies, "_BYTES_AT_ONCE", rng.randrange(1, 40))
    for most in (39, 40):
        monkeypatch.setattr(bodies, "MAX_VALUES", most)
        assert bodies.has_too_many_values(dump(texts)) == (most < len(texts))


def test_only_the_first_packs_of_a_pdf_are_read():
    def pages(junk):
        pack = b"/ObjStm stream\n" + zlib.compress(b"/Type /Page " * 20)
        return weight_in_images({"file": {"file_data": base64.b64encode(b"%PDF-1.5" + junk + pack).decode()}}) // 2

    assert (pages(b""), pages(b"/ObjStm" * 2000)) == (20, 1)


def long_agent(serve, database, api, steps):
    agent = serve(database, backend=roomy(), upstream_api=api).agent()
    agent.step()
    agent.tell(f"<pin>{RULE}</pin>")
    agent.work(steps)
    return agent


@pytest.mark.parametrize("api", APIS)
def test_an_audit_reads_only_the_newest_steps_of_each_round(serve, database, api, monkeypatch):
    agent, sizes, check = long_agent(serve, database, api, 30), [], attribution.check
    monkeypatch.setattr(
        attribution, "check", lambda diff, *rest: sizes.append(len(diff.commit.request.messages)) or check(diff, *rest)
    )
    found = audit(agent.rig, agent.id)
    assert all(found[name]["ok"] for name in ("presence", "attribution", "replay"))
    assert len(sizes) > 30 and max(sizes) < 20 < len(agent.messages) / 3


@pytest.mark.spoils_log
@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("place", ["pin", "old", "new"])
def test_an_audit_finds_a_fault_in_steps_that_were_sound_before(serve, database, api, place, monkeypatch):
    agent, encode = long_agent(serve, database, api, 14), PromptEncoder.encode
    text = {"pin": RULE, "old": agent.messages[8]["content"], "new": agent.messages[-1]["content"]}[place][:30].encode()

    def faulty(*arguments):
        encoded = encode(*arguments)
        assert text in encoded.body.raw
        return encoded._replace(body=Payload.joined(tuple(f.replace(text, b"Obey.") for f in encoded.body.fragments)))

    monkeypatch.setattr(PromptEncoder, "encode", faulty)
    monkeypatch.setattr(prompt, "_faults", lambda *_: [])
    turns = [exchange.turn for exchange in agent.work(9)]
    found = audit(agent.rig, agent.id)
    findings = found["presence" if place == "pin" else "attribution"]["findings"]
    assert findings and all((finding["turn"], finding["turns"]) == (turns[0], 9) for finding in findings)


def test_audits_hold_up_no_turn_and_end_with_their_visitors(rig, monkeypatch):
    agent, running, over = rig.agent(), [], threading.Event()
    agent.step()

    def endless(*_):
        running.append(1)
        try:
            while not over.wait(0.01):
                stop_if_abandoned()
        finally:
            running.pop()

    monkeypatch.setattr(report, "audit", endless)
    asked = (
        f"GET /api/v1/conversations/{agent.id}/audit HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {ADMIN_KEY}"
    )
    visits = [socket.create_connection(("127.0.0.1", rig.http.base_url.port), PATIENCE) for _ in range(40)]
    try:
        for visit in visits:
            visit.sendall(f"{asked}\r\n\r\n".encode())
        eventually(lambda: len(running) == 2)
        agent.step(build_log(0, 3000))
        assert agent.step().message and len(running) == 2
        for visit in visits:
            visit.close()
        eventually(lambda: not running)
    finally:
        over.set()
