import re

import pytest

from pinfold.core.profile import Profile
from pinfold.lab.scripted import ScriptedBackend, calling
from tests.support.hidden import error, extends, offered, prose, result_of, turn
from tests.support.rig import SYSTEM, TOOLS, user

FACT = "The lighthouse key is kept in locker 5512."
QUESTION = "Where is the lighthouse key?"


def reader(rig, lines=1000, tools=None, **options):
    agent = rig.agent(**{"profile": "guided", "tools": tools, **options})
    agent.messages = [SYSTEM, user("\n".join([prose(1, lines, "\n"), FACT, prose(2, lines, "\n"), QUESTION]))]
    return agent


def opening():
    return [calling("analyzeText"), calling("plan", strategy="Look for the key."), calling("buildIndex")]


def cycle(key="key", line=1001):
    return [
        calling("searchContext", query="lighthouse"),
        calling("plan", strategy="Read the hit."),
        calling("readChunk", ref=f"m0:{line - 20}-{line + 20}"),
        calling("note", key=key, summary="Where the key is", content="It is in locker 5512."),
    ]


def choices(exchange):
    return [sent.body.get("tool_choice") for sent in exchange.calls]


def failures(agent):
    return [event["data"]["tool"] for event in agent.events("tool.called") if event["data"]["failed"]]


def test_the_procedure_runs_on_a_fixed_list_and_the_gateway_cleans_up(wide):
    agent, calls = reader(wide), [*opening(), *cycle()]
    exchange = turn(agent, *calls)
    assert not failures(agent)
    assert QUESTION in exchange.calls[0].text
    assert FACT in result_of(exchange, calls[5])
    assert choices(exchange) == ["required"] * 7 + [None]
    assert all(map(extends, exchange.calls[:6], exchange.calls[1:7]))
    assert offered(exchange.calls[0]) == offered(exchange.calls[-1])
    assert not any(message.calls or message.role == "tool" for message in exchange.calls[-1].messages)
    assert "searchContext query: lighthouse" in exchange.seen
    assert 'note "key": Where the key is' in exchange.seen
    assert {event["actor"] for event in agent.events("edit.folded")} == {"policy:guided"}


def test_the_prompt_stays_small_over_many_cycles_in_a_large_window(serve):
    agent = reader(serve(backend=ScriptedBackend(32_768)))
    exchange = turn(agent, *opening(), *(call for n in range(5) for call in cycle(f"key{n}", 100 * n + 50)))
    assert not failures(agent)
    assert max(sent.tokens for sent in exchange.calls) < 5000


def test_a_call_out_of_turn_or_a_failed_one_does_not_advance(wide):
    agent, early, bad = reader(wide), calling("readChunk", ref="m0"), calling("readChunk", ref="m99")
    search, plan, read, note = cycle()
    exchange = turn(agent, early, *opening(), search, plan, bad, note, read)
    assert error(result_of(exchange, early)).endswith("Now call analyzeText.")
    assert failures(agent) == ["readChunk", "readChunk", "note"]
    assert FACT in result_of(exchange, read)


def test_six_empty_searches_skip_to_the_choice(wide):
    exchange = turn(reader(wide), *opening(), *(calling("searchContext", query="walrus") for _ in range(6)))
    assert choices(exchange) == ["required"] * 9 + [None]


def test_fifteen_searches_force_the_answer_with_the_notes_in_view(wide):
    agent = reader(wide)
    exchange = turn(agent, *opening(), *cycle(), *(calling("searchContext", query="walrus") for _ in range(15)))
    assert choices(exchange)[-3:] == [None, "none", "none"]
    assert failures(agent) == ["searchContext"]
    assert "It is in locker 5512." not in exchange.calls[-3].text
    assert exchange.seen.count("It is in locker 5512.") == 1


def test_the_round_cap_forces_the_answer_with_the_notes_in_view(serve):
    rig = serve(
        backend=ScriptedBackend(8192), profiles={"short": Profile(policy="guided", max_rounds=8)}, profile="short"
    )
    exchange = turn(reader(rig, profile="short"), *opening(), *cycle())
    assert choices(exchange)[-1] == "none"
    assert "It is in locker 5512." in exchange.seen


def test_a_model_that_cannot_follow_is_let_go(wide):
    exchange = turn(reader(wide), *(calling("buildIndex") for _ in range(6)))
    assert choices(exchange) == ["required"] * 3 + [None] * 3 + ["none"]


def test_a_new_question_starts_again_and_clears_what_the_last_one_left(wide):
    agent = reader(wide)
    turn(agent, *opening(), *cycle()[:3])
    exchange = turn(agent, *opening())
    assert not failures(agent)
    assert not any(message.role == "tool" for message in exchange.calls[0].messages)


def test_a_short_chat_is_not_put_through_the_procedure(wide):
    assert choices(turn(wide.agent(profile="guided", tools=None))) == [None]


def test_the_procedure_goes_on_after_a_clients_tool_and_skips_a_name_that_the_client_has(wide):
    agent = reader(wide, tools=[*TOOLS, {"type": "function", "function": {"name": "plan"}}])
    analyze, _, index = opening()
    search, _, read, note = cycle()
    assert choices(agent.step("ok", analyze, index, calling("shell"))) == [None, "required", "required"]
    assert FACT in result_of(turn(agent, search, read, note), read)
    assert not failures(agent)


@pytest.mark.parametrize("fields", [{"tool_choice": "none"}, {"response_format": {"type": "json_object"}}])
def test_a_model_that_cannot_call_keeps_a_document_that_fits(wide, fields):
    free, bound = (turn(reader(wide, 150, TOOLS), **given) for given in ({}, fields))
    assert choices(bound) == [fields.get("tool_choice")]
    assert [prose(1, 150, "\n") in exchange.seen for exchange in (free, bound)] == [False, True]


def test_a_million_tokens_in_one_message_can_be_indexed_searched_and_read(wide):
    agent, calls = reader(wide, 42_000), [*opening(), *cycle(line=42_001)]
    exchange = turn(agent, *calls)
    assert int(re.search(r"m0: user, (\d+) tokens", result_of(exchange, calls[0]))[1]) > 10**6
    assert f"42001: {FACT}" in result_of(exchange, calls[3])
    assert FACT in result_of(exchange, calls[5])
