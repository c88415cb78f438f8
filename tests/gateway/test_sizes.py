"""What the gateway learns about sizes keeps a prompt safe, and can recover."""

import random

import pytest
from starlette.responses import JSONResponse

from pinfold.backends import models
from pinfold.lab.scripted import Received, ScriptedBackend, calling
from tests.support.backends import answering, without
from tests.support.rig import SYSTEM, WINDOW, build_log, say, user

WORDS = "red car big dog "


def image(number):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,AAAA{number:04}"}}


def images_in(call):
    contents = [message["content"] for message in call.body["messages"] if isinstance(message["content"], list)]
    return [part for content in contents for part in content if part["type"] == "image_url"]


def reporting(tokens):
    return JSONResponse({"choices": [{"message": say("Fine.")}], "usage": {"prompt_tokens": tokens}})


def uncounting(window=WINDOW):
    return without(ScriptedBackend(window), "/tokenize")


def ollama(window):
    """It accepts a prompt of any size, as Ollama does."""
    answers = {
        "/v1/models": {"data": [{"id": "scripted"}]},
        "/api/ps": {"models": [{"name": "scripted", "context_length": window}]},
    }
    return answering(ScriptedBackend(10**6), answers)


@pytest.mark.parametrize("settings", [{}, {"window": 6000}, {"window": 100_000}])
@pytest.mark.parametrize("rows", [150, 200, 300])
def test_digits_never_overfill_a_backend_that_cuts_silently(serve, settings, rows):
    agent, rng = serve(backend=ollama(6000), **settings).agent(), random.Random(rows)
    agent.step(WORDS * 200)
    for _ in range(4):
        agent.step("\n".join(f"{rng.randrange(10**17)},{rng.randrange(10**9)}" for _ in range(rows)))
    assert max(call.tokens for call in agent.rig.backend.received) <= 6000 - 256


def test_digits_that_fill_half_of_such_a_window_go_whole(serve):
    rng = random.Random(1)
    table = "\n".join(f"{rng.randrange(10**17)},{rng.randrange(10**9)}" for _ in range(110))
    exchange = serve(backend=ollama(6000)).chat([user(table)])
    assert table in exchange.seen
    assert exchange.calls[-1].tokens > 3000


def test_after_a_suspected_cut_the_next_prompt_is_smaller(serve):
    agent = serve(backend=ollama(WINDOW)).agent()
    output = (WORDS + "it is on a box ") * 230  # just within the limit, whether tokens are counted or estimated
    agent.step(output)
    agent.tell("Well?")
    cut = agent.step("", reporting(300))
    assert output in cut.seen
    agent.tell("And now?")
    assert agent.events("reply.undercounted")
    assert agent.step().calls[-1].tokens < cut.calls[-1].tokens


@pytest.mark.parametrize("status", [400, 403, 429, 500])
def test_a_counter_that_fails_leaves_the_margin_of_a_missing_one(serve, status):
    def first_size_folded(backend):
        rig = serve(backend=backend)
        for words in range(500, 1000, 20):
            history = [SYSTEM, user("Read."), say(WORDS * words), user("And?")]
            if rig.api("POST", "/compile", {"model": "scripted", "messages": history, "max_tokens": 256})["edits"]:
                return words
        return None

    failing = uncounting()
    failing.app.add_route("/tokenize", lambda _: JSONResponse({"error": "No."}, status), ["POST"])
    assert first_size_folded(failing) == first_size_folded(uncounting()) < first_size_folded(ScriptedBackend(WINDOW))


@pytest.mark.parametrize("times", [0.1, 1.4, 2.4, 10, 1000])
@pytest.mark.parametrize("turn", [0, 1])
def test_one_odd_usage_figure_does_not_end_a_conversation(serve, times, turn):
    agent = serve(backend=uncounting()).agent(tools=None)
    agent.messages = [{"role": "system", "content": WORDS * 450}]
    for number in range(4):
        agent.tell(f"Question {number}?")
        exchange = agent.step("", reporting(int(1800 * times)) if number == turn else "Fine.")
        assert exchange.calls[-1].body["messages"] == agent.messages[:-1]


def test_a_costly_image_does_not_make_text_look_costly(serve):
    agent = serve(backend=uncounting(16_000)).agent(tools=None)
    agent.messages.append(user([{"type": "text", "text": "What is this?"}, image(1)]))
    agent.step("", reporting(9000))
    agent.tell(WORDS * 500)
    exchange = agent.send()
    assert WORDS * 500 in exchange.seen
    assert images_in(exchange.calls[-1]) == [image(1)]


def test_a_few_images_too_many_cost_only_the_first_few(rig):
    request = user([{"type": "text", "text": "Compare these."}, *map(image, range(6))])
    call = rig.chat([SYSTEM, request]).calls[-1]
    assert images_in(call) == [image(3), image(4), image(5)]
    assert "Compare these." in call.text and "the first 3 of 6 images" in call.text


def test_old_images_give_way_at_the_backends_limit(serve):
    def limited(body):
        too_many = len(images_in(Received(b"", body, {}))) > 4
        refusal = JSONResponse({"error": {"message": "At most 4 image(s) may be provided in one prompt."}}, 400)
        return refusal if too_many else "Clicked."

    agent = serve(backend=ScriptedBackend(50_000, limited)).agent(tools=None)
    for number in range(10):
        agent.tell([image(number)])
        assert images_in(agent.step("", limited).calls[-1])[-1] == image(number)
    assert len(agent.events("round.refused")) == 1
    assert len({event["turn"] for event in agent.events("edit.*")}) == 2


def test_a_window_that_shrank_is_used_again_once_it_grows(serve, monkeypatch):
    monkeypatch.setattr(models, "FRESH_SECONDS", 0)
    rig = serve(backend=ScriptedBackend(16_000), window=16_000)
    agent = rig.agent()
    agent.work(14)
    rig.backend.window = WINDOW
    assert rig.api("GET", f"/turns/{agent.step().turn}")["window"] == WINDOW
    rig.backend.window = 16_000
    assert rig.api("GET", f"/turns/{agent.step().turn}")["window"] == 16_000


def test_a_switch_to_a_larger_model_brings_the_history_back(serve):
    listing = [{"id": "scripted", "max_model_len": WINDOW}, {"id": "large", "max_model_len": 50_000}]
    agent = serve(backend=answering(ScriptedBackend(50_000), {"/v1/models": {"data": listing}})).agent()
    agent.work(16)
    assert agent.events("edit.folded")
    assert agent.send(model="large").calls[-1].body["messages"] == agent.messages


def test_a_refused_prompt_logs_no_edit(rig):
    agent = rig.agent()
    agent.work(5)
    agent.messages[0] = {"role": "system", "content": build_log(0, 330)}
    assert agent.send(calling("shell")).error["code"] == "protected_context_too_large"
    assert not agent.events("edit.*")


def test_a_system_note_that_the_client_repeats_does_not_fill_the_window(rig):
    agent, note = rig.agent(tools=None), {"role": "system", "content": f"Context for this turn. {WORDS * 40}"}
    for number in range(40):
        agent.messages += [user(f"Question {number}?"), note]
        assert agent.step("", "Fine.").calls[-1].body["messages"][-1] == note
