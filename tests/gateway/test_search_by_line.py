"""A model without tools gets at the originals by replying with a marked line."""

import random

import pytest

from pinfold.core.context import SEARCH_MARK
from pinfold.engine.tool_calls import NOT_FOUND
from pinfold.wire.chat.text_calls import SearchGate, search_line
from tests.support.rig import MODEL, say, user
from tests.support.runs import chat

FACT = "The lorry's gearbox was rebuilt under job JB-7741."
CHANGE = "JB-7741 was reopened, as the clutch still slips."
SEARCH = f"{SEARCH_MARK} gearbox; transmission"


def folded(rig):
    """A chat without tools, whose last request has none of the words of its answer."""
    agent = rig.agent(tools=None)
    talk = chat(120)
    talk[7]["content"] += f" {FACT}"
    talk[21]["content"] += f" Correction: {CHANGE}"
    for number in range(101, len(talk), 2):  # a fold keeps what is rare, so these crowd the two out
        talk[number]["content"] += f" The oven's fan was swapped under order KQ-{number * 53}."
    agent.messages += [say("Ready."), *talk]
    agent.tell("Thanks.")
    agent.messages.append(agent.send("Welcome.").message)
    agent.tell("Put the van's repair in the minutes.")
    return agent


@pytest.mark.parametrize("stream", [False, True])
def test_a_search_is_answered_in_a_round_that_the_client_never_sees(rig, stream):
    agent = folded(rig)
    exchange = agent.send(SEARCH, "It is JB-7741.", stream=stream)
    first, second = exchange.calls
    assert SEARCH_MARK in first.text and "recalled for your search" not in first.text
    block = second.text.partition("recalled for your search")[2]
    assert block.index(FACT) < block.index(CHANGE)
    assert "tools" not in second.body and second.text.endswith("in the minutes.")
    assert exchange.message["content"] == "It is JB-7741."
    assert b"PINFOLD" not in exchange.response.content
    agent.messages.append(exchange.message)
    agent.tell("Thanks again.")
    assert len(agent.send("Welcome.").calls) == 1
    events = agent.events()
    assert {"tool.called", "edit.recalled"} <= {event["type"] for event in events}


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_that_only_searches_is_stopped_and_the_client_is_told(rig, stream):
    exchange = folded(rig).send(*[f"`{SEARCH_MARK} walrus`"] * 5, stream=stream)
    assert len(exchange.calls) == 3
    assert "nothing matched" in exchange.seen and "You cannot search again" in exchange.seen
    assert exchange.message["content"] == NOT_FOUND


@pytest.mark.parametrize("stream", [False, True])
def test_a_mark_amid_an_answer_is_only_text(rig, stream):
    answer = f"The line reads:\n{SEARCH}\nand that is all.\nPIN"
    exchange = folded(rig).send(answer, stream=stream)
    assert (exchange.message["content"], len(exchange.calls)) == (answer, 1)


def test_a_structured_reply_is_never_a_search_and_its_fold_offers_none(rig):
    agent = rig.agent(tools=None)
    agent.messages += [say("Ready."), *chat(120)]
    agent.tell("Sum up.")
    exchange = agent.send(SEARCH, response_format={"type": "json_object"})
    assert (exchange.message["content"], len(exchange.calls)) == (SEARCH, 1)
    assert "[pinfold: " in exchange.seen and SEARCH_MARK not in exchange.seen


def test_a_conversation_that_fits_passes_the_mark_on(rig):
    assert rig.agent(tools=None).send(SEARCH).message["content"] == SEARCH


def test_a_stream_is_held_from_where_a_search_starts_however_it_is_cut():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["\n", "`", "```\n", " ", "**", "Look.", "PIN", SEARCH], k=6))
        cuts = sorted(rng.choices(range(len(text)), k=5))
        gate = SearchGate()
        passed = "".join(gate.feed(text[a:b]) for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True))
        assert passed == text[: gate.passed]
        if found := search_line(text):
            assert gate.passed == found.start()


@pytest.mark.parametrize(("path", "field"), [("/v1/messages", "messages"), ("/v1/responses", "input")])
def test_the_other_apis_stream_only_the_answer(rig, path, field):
    rig.backend.queue.extend([SEARCH, "Yes"])
    history = [user("Hello."), say(FACT), *chat(120), user("Put the van's repair in the minutes.")]
    limit = {"max_tokens" if field == "messages" else "max_output_tokens": 256}
    response = rig.http.post(path, json={"model": MODEL, field: history, "stream": True, **limit})
    assert "Yes" in response.text and "PINF" not in response.text
    assert "recalled for your search" in rig.backend.received[-1].text
