"""Starts the processes under measurement, and plays conversations against them."""

import asyncio
import itertools
import os
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import msgspec
import psutil

from pinfold.backends.server import Connections
from pinfold.lab import demo

SERVERS = f"{shlex.quote(sys.executable)} {shlex.quote(str(Path(__file__).with_name('servers.py')))}"
KEY = "sk-benchmark-0123456789abcdef01234567"  # clients always send one, and LiteLLM asks for it
HEADERS = {"content-type": "application/json", "authorization": f"Bearer {KEY}"}
ADMIN_KEY = "benchmark-admin-0123456789abcdef"
AS_ADMIN = {"authorization": f"Bearer {ADMIN_KEY}"}
_seeds = itertools.count()


class Server:
    def __init__(self, process, origin):
        self.process, self.origin = psutil.Process(process.pid), origin
        self.connections = Connections(origin, 600)

    def cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])

    def megabytes(self):
        return self.process.memory_info().rss / 2**20

    async def post(self, body, path="/v1/chat/completions"):
        """The reply, and the milliseconds to its first byte and to its last."""
        url = httpx2.URL(self.origin + path)
        began, first, pieces = time.perf_counter(), None, []
        async with self.connections.open("POST", url, body, HEADERS) as response:
            async for piece in response.aiter_bytes():
                first = first or time.perf_counter()
                pieces.append(piece)
        reply = b"".join(pieces)
        assert response.status_code == 200 and b'"error":{' not in reply, reply[-300:]
        return reply, (first - began) * 1000, (time.perf_counter() - began) * 1000


@contextmanager
def started(command):
    """Runs a command line with `{port}` in it until the block ends."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PINFOLD_")}
    variables["PINFOLD_ADMIN_KEY"] = ADMIN_KEY
    arguments = shlex.split(command.replace("{port}", str(port)))
    with subprocess.Popen(arguments, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            _wait_for(port, process)
            yield Server(process, f"http://127.0.0.1:{port}")
        finally:
            process.kill()


def _wait_for(port, process):
    while process.poll() is None:
        try:
            httpx2.get(f"http://127.0.0.1:{port}/v1/models", trust_env=False, timeout=60)
        except httpx2.TransportError:
            time.sleep(0.05)
        else:
            return
    raise SystemExit(f"{process.args} did not start")


class Conversation:
    """Grows by one tool step a turn. It keeps its history as bytes, so that the client stays cheap."""

    def __init__(self, size=0):
        seed = next(_seeds)
        self._steps = demo.steps(seed)
        opening = [{"role": "system", "content": demo.SYSTEM}, {"role": "user", "content": f"{demo.TASK} ({seed})"}]
        self.history = bytearray(msgspec.json.encode(opening)[:-1])
        while len(self.history) < size:
            function = {"name": "shell", "arguments": "{}"}
            call = {"id": f"{seed}:{len(self.history)}", "type": "function", "function": function}
            self._add({"role": "assistant", "content": "Next.", "tool_calls": [call]})

    @classmethod
    async def begun(cls, server, size):
        """A conversation whose history the server has seen."""
        conversation = cls(size)
        await conversation.turn(server)
        return conversation

    def _add(self, reply):
        result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": next(self._steps)[1]}
        self.history += b"," + msgspec.json.encode([reply, result])[1:-1]

    def body(self, **fields):
        rest = msgspec.json.encode({"tools": demo.TOOLS, "max_tokens": 1024, **fields})
        return b"".join([b'{"model":"m","messages":', self.history, b"],", rest[1:]])

    async def turn(self, server):
        """Its milliseconds."""
        reply, _, elapsed = await server.post(self.body())
        answer = msgspec.json.decode(reply)
        self.prompt_tokens = answer["usage"]["prompt_tokens"]
        self._add(answer["choices"][0]["message"])
        return elapsed

    async def turns(self, server, count):
        return [await self.turn(server) for _ in range(count)]


async def together(jobs):
    """The results, and the seconds that all took."""
    began = time.perf_counter()
    return await asyncio.gather(*jobs), time.perf_counter() - began
