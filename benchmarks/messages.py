"""The time that pinfold adds to a turn on the Messages route, over that on the chat route.

Usage: python benchmarks/messages.py

The backend does no work. The routes take their turns alternately, so that a busy machine slows all of them alike.
"""

import asyncio
import itertools
import shlex
import sys
import tempfile
from statistics import median

import httpx2
import msgspec
from harness import AS_ADMIN, SERVERS, Conversation, started

from pinfold.lab import demo

SIZES = {"1K": 4_000, "30K": 120_000, "100K": 400_000}  # tokens: bytes
CONVERSATIONS, TURNS = 10, 10
CACHED = {"cache_control": {"type": "ephemeral"}}
_seeds = itertools.count(10**6)


class MessagesConversation:
    """The same work as a `Conversation`. Its cache breakpoint moves to the newest result, as Claude Code's does."""

    def __init__(self, size):
        seed = next(_seeds)
        self._steps = demo.steps(seed)
        self._history = bytearray(msgspec.json.encode([{"role": "user", "content": f"{demo.TASK} ({seed})"}])[:-1])
        self._result = None
        while len(self._history) < size:
            call = {"type": "tool_use", "id": f"{seed}-{len(self._history)}", "name": "shell", "input": {}}
            self._add([{"type": "text", "text": "Next."}, call])

    def _add(self, content):
        if self._result:
            self._history += b"," + msgspec.json.encode({"role": "user", "content": [self._result]})
        self._history += b"," + msgspec.json.encode({"role": "assistant", "content": content})
        self._result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": next(self._steps)[1]}

    async def turn(self, server):
        """Its milliseconds."""
        functions = [tool["function"] for tool in demo.TOOLS]
        tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in functions]
        rest = msgspec.json.encode({"system": demo.SYSTEM, "tools": tools, "max_tokens": 1024})
        last = msgspec.json.encode({"role": "user", "content": [self._result | CACHED]})
        body = b"".join([b'{"model":"m","messages":', self._history, b",", last, b"],", rest[1:]])
        reply, _, elapsed = await server.post(body, "/v1/messages")
        self._add(msgspec.json.decode(reply)["content"])
        return elapsed


async def medians(routes, size):
    """The median milliseconds of a turn for each route, which is a kind of conversation and a server."""
    times = [[] for _ in routes]
    for _ in range(CONVERSATIONS):
        conversations = [kind(size) for kind, _ in routes]
        for turn in range(TURNS + 1):
            for own, conversation, (_, server) in zip(times, conversations, routes, strict=True):
                elapsed = await conversation.turn(server)
                own += [elapsed] if turn else []  # in the first, the whole history is new
    return map(median, times)


async def compare(name, backend, pinfold, size):
    routes = list(itertools.product((Conversation, MessagesConversation), (backend, pinfold)))
    direct_chat, chat, direct_messages, messages = await medians(routes, size)
    chat, messages = chat - direct_chat, messages - direct_messages
    print(f"added ms, {name:52} chat {chat:6.2f}   messages {messages:6.2f}   ratio {messages / chat:5.2f}", flush=True)


async def measure(backend, folder, api):
    serve = f"{shlex.quote(sys.executable)} -m pinfold serve --port {{port}} --upstream {backend.origin}"
    serve += f" --upstream-api {api} --database sqlite:///{folder}/{api}.db"
    with started(serve) as pinfold:
        for label, size in SIZES.items():
            await compare(f"upstream_api={api}, {label} tokens", backend, pinfold, size)
        pin = {"kind": "policy", "text": "Never push to main."}  # every prompt now has to be verified
        httpx2.post(f"{pinfold.origin}/api/v1/pins", json=pin, headers=AS_ADMIN, trust_env=False).raise_for_status()
        for label, size in SIZES.items():
            await compare(f"upstream_api={api}, {label} tokens, a pin", backend, pinfold, size)
    with started(f"{serve} --window 65536") as pinfold:
        await compare(f"upstream_api={api}, 100K tokens, a pin, folded", backend, pinfold, SIZES["100K"])


async def main():
    with tempfile.TemporaryDirectory() as folder, started(f"{SERVERS} backend {{port}} 262144") as backend:
        for api in ("chat", "client"):
            await measure(backend, folder, api)


if __name__ == "__main__":
    asyncio.run(main())
