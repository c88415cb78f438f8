"""Makes the scripted model call proxy tools, and reads what it was told."""

import json
import random
import re

from pinfold.lab.scripted import calling

_LABEL = re.compile(r"\A\[pinfold: m\d+\]\n\n")


def result_of(exchange, call, index=0):
    """As the model first saw it, less the label of its ref."""
    wanted = call["tool_calls"][index]["id"]
    found = (m.text for sent in exchange.calls for m in sent.messages if m.call_id == wanted)
    return _LABEL.sub("", next(found))


def use(agent, tool, /, **arguments):
    """The result of one call, in a turn that leaves the history as it is."""
    call = calling(tool, **arguments)
    return result_of(agent.send(call, "Done."), call)


def turn(agent, *calls, **fields):
    """One call a round and then an answer, which joins the history with a new request. Gives the exchange."""
    exchange = agent.send(*calls, "Done.", **fields)
    agent.messages.append(exchange.message)
    agent.tell(f"Carry on with part {len(agent.messages)}.")
    return exchange


def error(result):
    return json.JSONDecoder().raw_decode(result)[0]["error"]


def offered(sent):
    return [tool["function"]["name"] for tool in sent.body.get("tools", [])]


def extends(earlier, later):
    return later.blocks[: len(earlier.blocks)] == earlier.blocks


def prose(seed, sentences=30, between=" "):
    rng = random.Random(seed)
    people, deeds = ["The harbour master", "A pilot", "The clerk", "A very old crane"], ["moved", "weighed", "counted"]
    things = ["the timber", "a crate of apples", "the empty barrels", "the mail of the morning"]
    return between.join(
        f"{rng.choice(people)} {rng.choice(deeds)} {rng.choice(things)} before the tide turned."
        for _ in range(sentences)
    )
