"""Random conversations through each pair of a client's API and a backend's, on the official SDKs."""

import base64
import json
import random
from contextlib import ExitStack

import pytest

from pinfold.lab.scripted import ScriptedBackend, calling
from pinfold.protect.verify import read
from tests.support.rig import SYSTEM, running
from tests.support.sdk_agents import AGENTS, NAMES, text

PIN = "Refunds need a manager."
WORDS = [
    "build",
    "Grüße",
    "你好",
    "🙂",
    '"quoted"',
    "back\\slash",
    "a\nb",
    "\t",
    "data: x",
    "</s>",
    "{}",
    "\u2028",
    "0",
]


@pytest.fixture(scope="module")
def rigs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    with ExitStack() as stack:
        yield {
            api: stack.enter_context(running(f"sqlite:///{folder}/{api}.db", ScriptedBackend(2**16), upstream_api=api))
            for api in AGENTS
        }


def words(rng):
    return " ".join([f"w{rng.randrange(10**6)}", *rng.choices(WORDS, k=rng.randrange(8)), "end"])


def value(rng, depth=2):
    plain = [words(rng), rng.randrange(-(2**40), 2**40), rng.randrange(999) / 8, True, None]
    nested = [[value(rng, depth - 1)], {words(rng): value(rng, depth - 1)}] if depth else []
    return rng.choice(plain + nested)


def reply(rng):
    """Text, up to three calls or both, and perhaps thinking."""
    arguments = [{f"a{n}": value(rng) for n in range(rng.randrange(3))} for _ in range(rng.randrange(4))]
    calls = [calling(rng.choice(NAMES), **each)["tool_calls"][0] for each in arguments]
    message = {"role": "assistant", "content": words(rng) if not calls or rng.random() < 0.5 else None}
    message |= {"reasoning_content": words(rng)} if rng.random() < 0.6 else {}
    return message | ({"tool_calls": calls} if calls else {})


def with_image(client, said, data):
    url = f"data:image/png;base64,{data}"
    return {
        "chat": [text(said), {"type": "image_url", "image_url": {"url": url}}],
        "messages": [
            text(said),
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        ],
        "responses": [
            {"type": "input_text", "text": said},
            {"type": "input_image", "image_url": url, "detail": "auto"},
        ],
    }[client]


def as_values(calls):
    return [(name, json.loads(arguments) if isinstance(arguments, str) else arguments) for name, arguments in calls]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("api", AGENTS)
@pytest.mark.parametrize("client", AGENTS)
def test_what_is_said_arrives_in_its_role_and_order_in_both_directions(rigs, client, api, seed):
    rng = random.Random(f"{client} {api} {seed}")
    task, image = words(rng), base64.b64encode(rng.randbytes(30)).decode()
    agent = AGENTS[client](rigs[api], with_image(client, task, image))
    if seed % 2:  # without a pin, a request in the backend's own API passes as it came
        agent.pin(PIN)
    said, called, thoughts = [("user", task)], [], []
    for _ in range(6):
        answer, output = reply(rng), words(rng)
        outcome = agent.step(output, answer, stream=rng.random() < 0.5)

        raw = outcome.sent[-1].raw
        prompt = read(api, raw)
        (role, system), *rest = prompt.messages
        assert role == "system" and system.startswith(SYSTEM["content"]) and (PIN in system) == bool(seed % 2)
        assert [message for message in rest if message[1]] == said
        assert as_values(prompt.calls) == called and prompt.tool_names == set(NAMES) and image.encode() in raw
        assert [message.reasoning for message in outcome.sent[-1].messages if message.reasoning] == thoughts

        calls = as_values(
            (call["function"]["name"], call["function"]["arguments"]) for call in answer.get("tool_calls", [])
        )
        assert outcome.said == (answer["content"] or "") and [call[1:] for call in outcome.calls] == calls
        said += [("assistant", answer["content"])] if answer["content"] else []
        said += [("tool", output)] * len(calls) or [("user", output)]
        called += calls
        thoughts += [answer["reasoning_content"]] if "reasoning_content" in answer else []
    assert not agent.rig.backend.refused and not agent.events("request.trimmed")
