"""Each call is priced, and beside the bill stands an estimate that a real unedited run bears out."""

import asyncio
import json
import re
from types import SimpleNamespace

import pytest
from pytest import approx
from starlette.responses import JSONResponse, StreamingResponse

from pinfold.backends.catalogue import find_tariff
from pinfold.backends.dialects import UNKNOWN, VLLM
from pinfold.core.prices import Price, Tokens
from pinfold.gateway.costs.prices import PriceList
from pinfold.gateway.settings import SettingsError, load_settings
from pinfold.lab.scripted import MODEL, Received, ScriptedBackend, calling
from pinfold.wire import sse
from tests.support.bills import PRICES, input_bill, input_cost, total
from tests.support.rig import build_log, eventually, say, user
from tests.support.sdk_agents import MessagesAgent, ResponsesAgent


def answering(**usage):
    choice = {"index": 0, "message": say("Done."), "finish_reason": "stop"}
    return JSONResponse({"choices": [choice], **({"usage": usage} if usage else {})})


def as_the_client_sent(exchanges):
    return [Received(exchange.request, json.loads(exchange.request), {}) for exchange in exchanges]


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 300}},
        {"cache_read_input_tokens": 600, "cache_creation_input_tokens": 300},
    ],
)
def test_each_kind_of_token_has_its_own_price(serve, usage):
    rig = serve(prices=PRICES)
    exchange = rig.chat([user("Hello.")], answering(prompt_tokens=1000, completion_tokens=50, **usage))
    bill = (100 * 3.0 + 600 * 0.3 + 300 * 3.75 + 50 * 15.0) / 10**6
    line = total(rig)
    assert [line[f"tokens_{kind}"] for kind in ("sent", "cached", "written", "output")] == [1000, 600, 300, 50]
    assert line["cost"] == line["cost_unedited"] == approx(bill)
    assert rig.api("GET", f"/turns/{exchange.turn}")["cost"] == approx(bill)
    metrics = dict(row.rsplit(" ", 1) for row in rig.http.get("/metrics").text.splitlines())
    assert float(metrics['pinfold_cost_total{profile="default"}']) == approx(bill)
    assert float(metrics['pinfold_billed_tokens_total{kind="cache_read"}']) == 600


@pytest.mark.parametrize("stream", [False, True])
def test_the_bill_has_every_round_and_the_estimate_has_the_historys_own_cache(serve, database, stream):
    rig = serve(database=database, prices=PRICES)
    agent = rig.agent()
    exchanges = agent.work(stream=stream)
    exchanges.append(agent.send(calling("readChunk", ref="m2"), say("Read."), stream=stream))
    assert len(exchanges[-1].calls) == 2
    line = total(rig)
    (note,) = rig.backend.note_requests
    cached = max(map(note.shared_tokens, rig.backend.received))
    for_note = (0.3 * cached + 3.0 * (note.tokens - cached)) / 10**6
    assert input_cost(line) == approx(input_bill(rig.backend.received) + for_note, rel=1e-4)
    assert input_cost(line, "cost_unedited") == approx(input_bill(as_the_client_sent(exchanges)), rel=0.1)
    too_long = sum(call.tokens > rig.backend.window for call in as_the_client_sent(exchanges))
    assert line["overflowed"] == approx(too_long, abs=1) and line["folds"] == len(agent.events("edit.folded")) > 0


def test_a_fold_that_saves_tokens_and_loses_money_shows_as_a_loss(serve):
    rig = serve(prices=PRICES, profiles={"default": {"note": False}})
    agent = rig.agent()
    while not total(rig)["folds"]:
        agent.work(1)
    line = total(rig)
    assert line["tokens_sent"] < line["tokens_received"] and line["cost"] > line["cost_unedited"]


def test_a_side_call_has_its_own_models_price(serve):
    profiles = {"default": {"extract_rules": True, "side_model": "small"}}
    rig = serve(prices={**PRICES, "sm*": {"input": 1, "output": 2}}, profiles=profiles)
    side, main = answering(prompt_tokens=200, completion_tokens=10), answering(prompt_tokens=20, completion_tokens=4)
    assert len(rig.chat([user("Keep it short.")], side, main).calls) == 2
    line, own = total(rig), 20 * 3.0 + 4 * 15.0
    assert (line["cost"], line["cost_unedited"]) == approx(((200 + 10 * 2 + own) / 10**6, own / 10**6))


def test_without_a_price_there_are_tokens_and_no_money_until_one_is_given(serve):
    rig = serve()
    rig.chat([user("Hello.")], answering(prompt_tokens=1000, completion_tokens=50))
    line = total(rig)
    assert (line["tokens_sent"], line["cost"], line["cost_unedited"], line["unpriced"]) == (1000, None, None, 1)
    assert "pinfold_cost_total{" not in rig.http.get("/metrics").text
    assert total(serve(prices=PRICES))["cost"] == approx((1000 * 3.0 + 50 * 15.0) / 10**6)


def test_a_call_without_usage_is_estimated_and_flagged(serve):
    rig = serve(prices=PRICES)
    exchange = rig.chat([user(build_log(1))], answering())
    line = total(rig)
    assert line["estimated"] == 1 and line["tokens_sent"] == approx(exchange.calls[0].tokens, rel=0.4)


def test_a_broken_stream_is_charged_and_a_refusal_is_not(serve):
    rig = serve(prices=PRICES)
    rig.chat([user(build_log(1))], JSONResponse({"error": {"message": "Slow down."}}, 429))
    assert (total(rig)["failed"], total(rig)["cost"]) == (1, None)
    chunk = sse.frame({"choices": [{"index": 0, "delta": {"content": "It began to answer, and"}}]})
    rig.chat([user(build_log(2))], StreamingResponse([chunk], media_type="text/event-stream"), stream=True)
    line = eventually(lambda: (line := total(rig))["failed"] == 2 and line)
    assert line["cost"] > 0 and line["tokens_output"] > 0 and line["estimated"] == 1


def test_a_local_model_named_like_a_hosted_one_has_only_the_price_that_the_settings_give(serve):
    def cost(**settings):
        rig = serve(backend=ScriptedBackend(8192), **settings)
        exchange = rig.chat([user("Hi.")], answering(prompt_tokens=1000, completion_tokens=0), model="gpt-4o-mini")
        return rig.api("GET", f"/turns/{exchange.turn}")["cost"]

    assert cost() is None
    assert cost(prices={"gpt-*": {"input": 7, "output": 7}}) == approx(7 / 1000)


def test_behind_a_public_address_a_model_has_its_makers_price_unless_the_server_is_the_users_own():
    def price(dialect, **configured):
        backend = SimpleNamespace(url="https://llm.example.com/v1")  # never called
        model = SimpleNamespace(name="gpt-4o-mini", backend=backend, dialect=dialect)
        tariff = asyncio.run(PriceList(configured).of(model))
        return tariff and tariff.base.input

    assert price(UNKNOWN) == approx(0.15)
    assert price(UNKNOWN, **{"gpt-*": Price(input=7, output=7)}) == 7
    assert price(VLLM) is None


def test_the_table_has_tiers_and_long_caches_and_no_price_for_an_open_model_at_home():
    address = "https://api.anthropic.com/v1"
    tariff = find_tariff(address, "claude-sonnet-4-5")
    assert tariff.charge(Tokens(300_000)) / 3 == approx(2 * tariff.charge(Tokens(100_000)))
    assert find_tariff(address, "claude-sonnet-4-5", long_cache=True).base.miss == 2 * tariff.base.input
    assert not any(find_tariff("http://127.0.0.1:8000/v1", name) for name in ("gpt-oss-20b", "Qwen/Qwen3-8B", MODEL))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("[prices.gpt-4.1]\ninput = 2\noutput = 8", '[prices."gpt-4.1"]'),
        ("[prices.small]\ninput = -2\noutput = 8", "prices.small.input"),
        ("[prices.small]\ninput = 2\noutput = nan", "finite"),
        ("[prices.small]\ninput = 2\noutput = 8\ncache_read = 1", "cache_read"),
    ],
)
def test_a_bad_price_is_refused_with_its_cause(tmp_path, table, cause):
    (tmp_path / "pinfold.toml").write_text(table)
    with pytest.raises(SettingsError, match=re.escape(cause)):
        load_settings(tmp_path / "pinfold.toml")


@pytest.mark.parametrize("agent_class", [MessagesAgent, ResponsesAgent])
def test_a_native_backend_is_priced_from_its_own_usage(serve, agent_class):
    rig = serve(prices=PRICES, upstream_api="client")
    caching = {"extra_body": {"cache_control": {"type": "ephemeral"}}} if agent_class is MessagesAgent else {}
    agent_class(rig).work(4, **caching)
    line = total(rig)
    assert line["tokens_cached"] and input_cost(line) == approx(input_bill(rig.backend.received), rel=1e-4)
