"""Measures turns in a crowded log, beside the same turns in a small one. Usage: python benchmarks/crowds.py

Every conversation in the crowd has the same opening and the same reply, and one user owns a quarter of them.
"""

import argparse
import asyncio
import itertools
import json
import shlex
import sys
import tempfile
import time
from statistics import median

import httpx2
from harness import AS_ADMIN, SERVERS, Conversation, started, together

FEW, MANY, AT_ONCE = 200, 20_000, 16
OPENING = [{"role": "system", "content": "You answer for the shop."}, {"role": "user", "content": "Hello."}]
_numbers = itertools.count()


def owner(number):
    """The user who is erased, nobody, or one of many."""
    return ["leaver", None, f"user-{number}", f"user-{number}"][number % 4]


async def ask(server, messages, user):
    reply, _, elapsed = await server.post(json.dumps({"model": "m", "messages": messages, "user": user}).encode())
    return json.loads(reply)["choices"][0]["message"], elapsed


async def fill(server, count):
    async def open_some():
        for _ in range(count // AT_ONCE):
            await ask(server, OPENING, owner(next(_numbers)))

    await together(open_some() for _ in range(AT_ONCE))


async def two_turns(server, user):
    """The milliseconds of an opening and of the turn after it."""
    reply, first = await ask(server, OPENING, user)
    result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "Done."}
    return first + (await ask(server, [*OPENING, reply, result], user))[1]


async def parent_search(small, crowded):
    for label, user in (("a new user", "new-{}"), ("the largest user", "leaver"), ("no user", "")):
        times = {small: [], crowded: []}
        for number, server in itertools.product(range(100), times):
            times[server].append(await two_turns(server, user.format(number) or None))
        ratio = median(times[crowded]) / median(times[small])
        print(f"two turns of {label}, among {MANY} alike: {ratio:.2f} times those among {FEW}", flush=True)


async def erasure(server):
    conversation = Conversation(4000)
    usual = median(await conversation.turns(server, 30))
    async with httpx2.AsyncClient(headers=AS_ADMIN, trust_env=False, timeout=600) as http:
        began, times = time.perf_counter(), []
        erasing = asyncio.create_task(http.delete(f"{server.origin}/api/v1/users/leaver"))
        while not erasing.done():
            times += await Conversation(4000).turns(server, 5)
        count, seconds = (await erasing).json()["conversations"], time.perf_counter() - began
    print(f"erasing {count} conversations took {seconds:.1f} s. Beside it, {len(times)} other turns took")
    print(f"    {median(times) / usual:.1f} times their usual {usual:.1f} ms, and the slowest {max(times):.0f} ms")


async def measure(postgres):
    with tempfile.TemporaryDirectory() as folder, started(f"{SERVERS} backend {{port}} 262144") as backend:
        urls = postgres or [f"sqlite:///{folder}/{name}.db" for name in ("small", "crowded")]
        serve = f"{shlex.quote(sys.executable)} -m pinfold serve --port {{port}} --upstream {backend.origin} --database"
        with started(f"{serve} {shlex.quote(urls[0])}") as small, started(f"{serve} {shlex.quote(urls[1])}") as crowded:
            await fill(small, FEW)
            await fill(crowded, MANY)
            await parent_search(small, crowded)
            await erasure(crowded)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", nargs=2, metavar="URL", help="two scratch databases; default SQLite files")
    asyncio.run(measure(parser.parse_args().postgres))
