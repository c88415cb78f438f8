"""The latency that `pinfold.Gateway` adds, beside that of `pinfold serve`. Usage: python benchmarks/in_process.py

The backend does no work. The three ways take turns, call by call, so that a busy machine slows them alike.
"""

import asyncio
import os
import shlex
import sys
import tempfile
import time
from statistics import median

import httpx2
import msgspec
from harness import HEADERS, SERVERS, Conversation, started

import pinfold

SIZES = {"1K": 4_000, "30K": 120_000, "100K": 400_000}  # tokens: bytes
CONVERSATIONS, TURNS = 10, 10


class Way:
    """A way to reach the backend, in the shape of the harness's `Server`. With `streams` it times the first byte."""

    def __init__(self, client, origin, streams):
        self.client, self.url, self.streams = client, f"{origin}/v1/chat/completions", streams

    async def post(self, body):
        first = None
        if self.streams:
            first = (await self._timed(msgspec.json.encode(msgspec.json.decode(body) | {"stream": True})))[1]
        reply, _, last = await self._timed(body)
        return reply, None, first or last

    async def _timed(self, body):
        request = self.client.build_request("POST", self.url, content=body, headers=HEADERS)
        began = time.perf_counter()
        if isinstance(self.client, httpx2.Client):
            response = self.client.send(request, stream=True)
            pieces = [(piece, time.perf_counter()) for piece in response.iter_bytes()]
        else:
            response = await self.client.send(request, stream=True)
            pieces = [(piece, time.perf_counter()) async for piece in response.aiter_bytes()]
        response.raise_for_status()
        return b"".join(piece for piece, _ in pieces), (pieces[0][1] - began) * 1e3, (pieces[-1][1] - began) * 1e3


async def compare(name, ways, size):
    times = [[] for _ in ways]
    for _ in range(CONVERSATIONS):
        conversations = [await Conversation.begun(way, size) for way in ways]
        for _ in range(TURNS):
            for way, conversation, own in zip(ways, conversations, times, strict=True):
                own.append(await conversation.turn(way))
    direct, served, inside = map(median, times)
    served, inside = served - direct, inside - direct
    print(f"{name:42} server {served:7.2f}   in process {inside:7.2f}   ratio {inside / served:5.2f}", flush=True)


async def main():
    with tempfile.TemporaryDirectory() as folder, started(f"{SERVERS} backend {{port}} 262144") as backend:
        flags = (
            f"--upstream {backend.origin} --config {os.devnull} --database {shlex.quote(f'sqlite:///{folder}/a.db')}"
        )
        with (
            started(f"{shlex.quote(sys.executable)} -m pinfold serve --port {{port}} {flags}") as server,
            pinfold.Gateway(database=f"sqlite:///{folder}/b.db") as gateway,
        ):
            options = {"timeout": 600, "trust_env": False}
            for kind, plain, own in (
                ("sync", httpx2.Client(**options), gateway.http_client()),
                ("async", httpx2.AsyncClient(**options), gateway.async_http_client()),
            ):
                targets = (plain, backend.origin), (plain, server.origin), (own, backend.origin)
                for label, size in SIZES.items():
                    await compare(f"added ms, {kind}, {label} tokens", [Way(*to, False) for to in targets], size)
                ways = [Way(*to, True) for to in targets]
                await compare(f"added ms to the first token, {kind}, 30K", ways, SIZES["30K"])


if __name__ == "__main__":
    asyncio.run(main())
