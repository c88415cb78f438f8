"""The `economy` profile, judged by what the backend received."""

import json
import re
import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.core.context import Context
from pinfold.core.json import dump
from pinfold.core.message import parse_ref
from pinfold.core.view import Item
from pinfold.gateway.costs import prices
from pinfold.lab.scripted import MODEL, Received, ScriptedBackend, calling, count
from pinfold.policies.economy import cut_repeats
from pinfold.wire.chat.message import parse_message
from tests.support.rig import build_log, say

RULE = "Never push to the release branch."


@pytest.fixture
def economy(serve):
    """An agent with a window that it never fills. Keywords are the profile's settings."""

    def start(prices=None, **profile):
        profiles = {"economy": {"keep_tokens": 2500, **profile}}
        rig = serve(backend=ScriptedBackend(200_000), profiles=profiles, prices={MODEL: prices} if prices else {})
        return rig.agent(profile="economy")

    return start


def running_bills(calls):
    """After each call, with a miss at 1.25 and a hit at 0.1."""
    total = 0
    for before, call in zip([None, *calls], calls, strict=False):
        cached = call.shared_tokens(before) if before else 0
        yield (total := total + 0.1 * cached + 1.25 * (call.tokens - cached))


def is_unedited(exchange):
    return exchange.calls[0].raw == exchange.request


def test_a_long_run_costs_far_less_and_would_have_cost_little_more_had_it_ended_at_any_turn(economy):
    agent = economy()
    agent.tell(RULE)
    exchanges = agent.work(90)
    paid = running_bills([exchange.calls[0] for exchange in exchanges])
    unedited = running_bills([Received(each.request, json.loads(each.request), {}) for each in exchanges])
    ratios = [ours / theirs for ours, theirs in zip(paid, unedited, strict=True)]
    assert ratios[-1] < 0.7 and max(ratios) < 1.03
    assert all(map(is_unedited, exchanges[:10])) and RULE in exchanges[-1].seen
    assert {event["actor"] for event in agent.events("edit.folded")} == {"policy:economy"}


def test_a_fold_is_free_where_a_cache_saves_nothing(economy):
    cached, uncached = economy(), economy(prices={"input": 1, "output": 1})
    assert all(map(is_unedited, cached.work(26)))
    uncached.work(26)
    assert uncached.events("edit.folded")


def test_a_fold_waits_while_the_agent_is_changing_files_until_the_user_asks_for_more(economy):
    agent = economy(prices={"input": 1, "output": 1})
    for number in range(30):
        agent.step(build_log(number, 12), calling("write_file", path=f"src/unit_{number}.c", content="int x;\n"))
    assert not agent.events("edit.folded")
    agent.tell("Now tidy the manual.")
    agent.step()
    assert agent.events("edit.folded")


def test_a_fold_is_free_once_the_cache_has_expired_unless_the_client_asked_for_longer(economy, monkeypatch):
    brief, lasting = economy(), economy()
    assert all(map(is_unedited, [*brief.work(24), *lasting.work(24)]))
    monkeypatch.setattr(prices, "time", SimpleNamespace(time=lambda: time.time() + 600))
    assert is_unedited(lasting.send(prompt_cache_options={"ttl": "30m"}))
    assert not is_unedited(brief.send()) and brief.events("edit.folded")


def test_a_large_result_is_shrunk_as_it_arrives_and_can_be_read_or_fetched_whole(economy):
    agent, log = economy(), build_log(1, 400)
    agent.step(log)
    line = next(line for line in log.split("\n")[200:] if line not in agent.send().seen)
    assert line in agent.send(calling("readChunk", ref=f"m2:{log.split(chr(10)).index(line) + 1}"), say("Read.")).seen
    agent.step(log)
    assert log in agent.send().seen


def test_a_result_stays_whole_where_the_model_could_not_read_the_rest(economy):
    agent = economy()
    agent.step(build_log(1, 400))
    assert is_unedited(agent.send(tool_choice="none"))


def test_repeated_lines_are_cut_without_a_miss_and_come_back_when_their_source_is_folded(economy):
    agent, listing = economy(), build_log(0, 24)
    agent.step(listing)
    agent.work(4)
    before = agent.step(f"{listing}\nOne new line.")
    after = agent.step()
    assert after.seen.startswith(before.seen) and after.seen.count(listing) == 1 and "One new line." in after.seen
    for _ in range(80):
        agent.step(f"{listing}\n{build_log(len(agent.messages))}")
        if agent.events("edit.folded"):
            break
    assert agent.events("edit.folded") and listing in agent.rig.backend.received[-1].text


LINES = [f"{number} " + "x" * 150 for number in range(8)] + ["", "}"]
PASSAGES = st.builds(lambda start, length: LINES[start : start + length], st.integers(0, 9), st.integers(1, 10))


@settings(max_examples=150)
@given(st.lists(st.lists(PASSAGES, min_size=1, max_size=4), min_size=2, max_size=4))
def test_following_the_refs_of_a_cut_result_gives_back_its_exact_text(results):
    texts = ["\n".join(line for passage in passages for line in passage) for passages in results]
    messages = [parse_message(dump({"role": "tool", "tool_call_id": "a", "content": text}), count) for text in texts]
    last = len(texts) - 1
    context = Context(messages, tuple(map(Item, range(last + 1))), 10**6, count, arrived=last)

    def expand(match):
        own, source = parse_ref(match[1]), parse_ref(match[2])
        assert own.cut(texts[last]) == source.cut(texts[source.number])
        return source.cut(texts[source.number])

    for edit in cut_repeats(context, [last], "test"):
        shown = edit.text.split("\n", 1)[1]
        assert re.sub(r"\[pinfold: (\S+) omitted: the same as (\S+)\]", expand, shown) == texts[last]
