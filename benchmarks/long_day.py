"""An agent's longest day, with default settings. Usage: python benchmarks/long_day.py [PART ...] [--scale 0.1]

The backend does no work, and times are the gateway's CPU seconds, so a busy machine changes them little. Every
conversation has a pinned rule, so each prompt is verified. The audit's window is so large that nothing is ever folded.
"""

import argparse
import asyncio
import base64
import random
import shlex
import sqlite3
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

import httpx2
import msgspec
from harness import AS_ADMIN, SERVERS, started

from pinfold.lab import demo

MB = 2**20
PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
RULE = "Never push to the main branch."
SCREENSHOT_BYTES = 500_000
RESULT_CHARACTERS = 3600


class Agent:
    """Takes one tool step a turn in any API. On Messages its cache breakpoint moves on, as Claude Code's does."""

    def __init__(self, server, api, name):
        self.server, self.api = server, api
        self._steps = demo.steps(len(name))
        self._history = bytearray(msgspec.json.encode({"role": "user", "content": f"{demo.TASK} {RULE} ({name})"}))
        self._newest = None

    def output(self, characters=RESULT_CHARACTERS):
        text = f"part {len(self._history)}"
        while len(text) < characters:
            text += "\n" + next(self._steps)[1]
        return text[:characters]

    def add(self, call, result):
        """`call` is the reply as the API gave it: a message, blocks or items."""
        if self._newest:
            self._history += b"," + msgspec.json.encode({"role": "user", "content": [self._newest]})
        if self.api == "messages":
            added = [{"role": "assistant", "content": call}]
            self._newest = {"type": "tool_result", "tool_use_id": call[-1]["id"], "content": result}
        elif self.api == "chat":
            added = [call, {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": result}]
        else:
            added = [*call, {"type": "function_call_output", "call_id": call[-1]["call_id"], "output": result}]
        self._history += b"," + msgspec.json.encode(added)[1:-1]

    def grow(self, size):
        """Adds steps that the gateway has not seen, as when a session is resumed."""
        while len(self._history) < size:
            id, function = f"call_{len(self._history)}", {"name": "shell", "arguments": "{}"}
            calls = {
                "chat": {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]},
                "messages": [{"type": "tool_use", "id": id, "name": "shell", "input": {}}],
                "responses": [{"type": "function_call", "call_id": id, **function}],
            }
            self.add(calls[self.api], self.output())

    def body(self):
        functions, last = [tool["function"] for tool in demo.TOOLS], b""
        if self.api == "messages":
            tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in functions]
            fields = {"system": demo.SYSTEM, "tools": tools, "max_tokens": 1024}
        else:
            fields = {"tools": demo.TOOLS if self.api == "chat" else [{"type": "function", **f} for f in functions]}
        if self._newest:
            marked = self._newest | {"cache_control": {"type": "ephemeral"}}
            last = b"," + msgspec.json.encode({"role": "user", "content": [marked]})
        name = b"input" if self.api == "responses" else b"messages"
        return b"".join([b'{"model":"m","%s":[' % name, self._history, last, b"],", msgspec.json.encode(fields)[1:]])

    async def turn(self, result=None):
        """The CPU seconds that it cost the gateway."""
        body, before = self.body(), self.server.cpu_seconds()
        reply = msgspec.json.decode((await self.server.post(body, PATHS[self.api]))[0])
        spent = self.server.cpu_seconds() - before
        call = reply["choices"][0]["message"] if self.api == "chat" else reply.get("content") or reply["output"]
        self.add(call, result or self.output())
        return spent


@contextmanager
def gateway(window=200_000):
    """A new gateway before a backend that refuses a body over 32 MB, and the file of its log."""
    with tempfile.TemporaryDirectory() as folder, started(f"{SERVERS} backend {{port}} {window}") as backend:
        serve = f"{shlex.quote(sys.executable)} -m pinfold serve --port {{port}} --upstream {backend.origin}"
        with started(f"{serve} --upstream-api client --database sqlite:///{folder}/log.db") as server:
            yield server, Path(folder, "log.db")


def peak_megabytes(server):
    """Linux alone keeps another process's peak."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


async def turns(scale, apis):
    for api in apis:
        with gateway() as (server, _):
            agent = Agent(server, api, "turns")
            agent.grow(62 * MB * scale)
            first, *later = [await agent.turn() for _ in range(6)]
            print(f"{api}: a turn on {62 * scale:g} MB takes {median(later):.2f} s, and the first {first:.1f} s")


async def memory(scale, apis):
    """The history arrives in eight parts, with turns between them."""
    for api in apis:
        with gateway() as (server, _):
            agent = Agent(server, api, "memory")
            for part in range(1, 9):
                agent.grow(5 * MB * scale * part)
                for _ in range(2):
                    await agent.turn()
            print(f"{api}: the peak at {40 * scale:g} MB is {peak_megabytes(server):.0f} MB")


async def screenshots(scale, _):
    count = round(60 * scale)
    with gateway(window=10**8) as (server, log):
        agent = Agent(server, "messages", "screenshots")
        for number in range(count + 1):
            data = base64.b64encode(random.Random(number).randbytes(SCREENSHOT_BYTES)).decode()
            await agent.turn([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}])
        with closing(sqlite3.connect(log)) as database:
            (stored,) = database.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
        sent = len(agent.body()) / MB
        print(f"{count} screenshots, {sent:.0f} MB in the last request: all served, by a backend that takes 32 MB")
        print(f"the log has {stored[0] / count / SCREENSHOT_BYTES:.2f} times the size of their files")


async def audits(scale, _):
    with gateway(window=10**8) as (server, _):
        agent, done, seconds = Agent(server, "messages", "audits"), 0, []
        async with httpx2.AsyncClient(base_url=server.origin, headers=AS_ADMIN, timeout=None, trust_env=False) as http:
            for count in (round(150 * scale), round(1500 * scale)):
                for _ in range(count - done):
                    await agent.turn(agent.output(1000))
                (conversation,) = (await http.get("/api/v1/conversations")).json()["data"]
                path, done, before = f"/api/v1/conversations/{conversation['id']}/audit", count, server.cpu_seconds()
                for _ in range(3):
                    report = (await http.get(path)).json()
                    assert all(report[check]["ok"] for check in ("presence", "attribution", "replay")), report
                seconds.append((server.cpu_seconds() - before) / 3)
                print(f"the audit of {count} turns takes {seconds[-1]:.2f} s")
            print(f"ten times the turns take {seconds[1] / seconds[0]:.1f} times as long")

            visits = [asyncio.ensure_future(http.get(path)) for _ in range(6)]
            await asyncio.sleep(seconds[1] / 10)
            beside = await agent.turn()
            for visit in visits:
                visit.cancel()
            await asyncio.wait(visits)
            before = server.cpu_seconds()
            await asyncio.sleep(2)
            left = server.cpu_seconds() - before
            print(f"a turn beside six audits ends within {beside:.2f} s; abandoned, they use {left:.2f} s")


PARTS = {part.__name__: part for part in (screenshots, turns, memory, audits)}

if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("parts", nargs="*", choices=[[], *PARTS], metavar="PART", help=", ".join(PARTS))
    arguments.add_argument("--scale", type=float, default=1, help="of every size")
    arguments.add_argument("--api", action="append", choices=PATHS, help="of the client; by default, each")
    options = arguments.parse_args()
    for name in options.parts or PARTS:
        asyncio.run(PARTS[name](options.scale, options.api or list(PATHS)))
