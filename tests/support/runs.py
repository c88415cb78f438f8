"""Made-up conversations, and the compiler's view of them, for tests that need no server."""

import json
import random
from dataclasses import replace

from pinfold.backends.tokens import counter
from pinfold.compiler.edits import apply
from pinfold.compiler.render import render
from pinfold.compiler.retrieval.evidence import gather
from pinfold.compiler.retrieval.search import Retriever
from pinfold.core.context import Context
from pinfold.core.json import dump
from pinfold.core.profile import Profile
from pinfold.core.view import Item
from pinfold.lab.train_policy.replay import EngineRun
from pinfold.protect.find_pins import find_pins
from pinfold.wire.chat.request import Parser
from tests.support.rig import build_log, say, user

count = counter()
parser = Parser(count)
PROFILE = Profile()
TASK = user("Find out why the build fails.")


def step(output, tool="shell", text=None, **arguments):
    """A call and its result."""
    call = {"id": "c1", "type": "function", "function": {"name": tool, "arguments": json.dumps(arguments)}}
    return [
        {"role": "assistant", "content": text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": output},
    ]


def work(steps, first=0):
    """Steps of about 270 tokens each."""
    return [message for n in range(first, first + steps) for message in step(build_log(n), command=f"make part-{n}")]


def chat(turns, seed=0):
    rng = random.Random(seed)
    topics = ["tomatoes", "bicycles", "sonnets", "glaciers", "pottery", "chess", "owls", "bridges", "violins"]
    messages = []
    for n in range(turns):
        topic = rng.choice(topics)
        answer = " ".join(f"People who study {topic} note point {rng.randrange(99)} quite often." for _ in range(8))
        messages += [user(f"Tell me fact {n} about {topic}."), say(answer)]
    return messages


def source(name, functions=30):
    return "\n".join(
        f"def {name}_{n}(row):\n    return row.total_{name}_{n} * RATE_{n}  + offset\n" for n in range(functions)
    )


def editing(seed, steps=60):
    """An agent that reads files and later edits lines that it read."""
    rng = random.Random(seed)
    messages, read = [TASK], []
    for n in range(steps):
        if read and rng.random() < 0.5:
            name = rng.choice(read[-6:])
            old = rng.choice(source(name, 12).split("\n\n")[:4]).rstrip("\n")
            messages += step("done", "edit", path=f"src/{name}.py", old=old, new=f"{old}  # checked {n}")
        else:
            read.append(f"part{seed}x{n}")
            messages += step(source(read[-1], 12), "read", path=f"src/{read[-1]}.py")
    return messages


def parsed(messages):
    return [parser.message(dump(message)) for message in messages]


def context_of(messages, budget, **fields):
    """As the gateway would first see this history."""
    transcript = parsed(messages)
    pins = tuple(pin for n, message in enumerate(transcript) for pin in find_pins(n, message, (), PROFILE, str))
    return Context(transcript, tuple(map(Item, range(len(transcript)))), budget, count, pins, **fields)


def with_evidence(context):
    return replace(context, evidence=gather(Retriever(), context))


def applied(context, edits):
    for edit in edits:
        context = apply(context, edit)
    return context


def seen(context):
    return "\n".join(parser.message(raw).body for raw in render([], context))


def prompts(messages, budget, since=0, ends=None):
    """What the default shows the model before each reply from message `since` on, or with these numbers of messages."""
    transcript, compiler = parsed(messages), EngineRun(parser, Profile(recall=False))
    replies = [n for n, message in enumerate(transcript) if message.role == "assistant"]
    shown = {end: compiler(transcript[:end], budget) for end in ends or replies}
    return ["\n".join(message.body for message in prompt) for end, prompt in shown.items() if end >= since]
