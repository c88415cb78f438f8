"""Measures pinfold beside a bare relay, in one run. Usage: python benchmarks/speed.py [--postgres URL] [PART ...]

The backend does no work, so every figure is the proxy's own. Times are what the proxy adds to a direct call.
"""

import argparse
import asyncio
import json
import shlex
import sys
import tempfile
import time
import timeit
from contextlib import contextmanager
from itertools import product
from statistics import mean, median

import sqlalchemy
from harness import SERVERS, Conversation, started, together
from long_day import PATHS, RULE

from pinfold.core.message import Call
from pinfold.core.pin import GuardSpec, Pin
from pinfold.protect.effects import Workplace
from pinfold.protect.guards import violations
from pinfold.protect.typed_rules import TypedRules
from pinfold.store.database import parse_url

SIZES = {"1K": 4_000, "30K": 120_000, "100K": 400_000}  # tokens: bytes
SHELL = {"name": "Bash", "parameters": {"type": "object", "properties": {"command": {"type": "string"}}}}
SHELLS = {
    "chat": {"type": "function", "function": SHELL},
    "messages": {"name": SHELL["name"], "input_schema": SHELL["parameters"]},
    "responses": {"type": "function", **SHELL},
}


@contextmanager
def servers(options, window, flags=""):
    """The backend, the relay and pinfold, and the URL of pinfold's database."""
    with tempfile.TemporaryDirectory() as folder, started(f"{SERVERS} backend {{port}} {window}") as backend:
        database = options.postgres or f"sqlite:///{folder}/log.db"
        serve = f"-m pinfold serve --port {{port}} --upstream {backend.origin} --database {shlex.quote(database)}"
        with (
            started(f"{SERVERS} relay {{port}} {backend.origin}") as relay,
            started(f"{shlex.quote(sys.executable)} {serve} {flags}") as pinfold,
        ):
            yield (backend, relay, pinfold), database


def report(name, relay, pinfold, direct=0):
    relay, pinfold = relay - direct, pinfold - direct
    print(
        f"{name:58} relay {relay:9.2f}   pinfold {pinfold:9.2f}   ratio {pinfold / max(relay, 1e-3):6.2f}", flush=True
    )


async def compare(name, measure, targets, *, added=True):
    direct, relay, pinfold = [await measure(target) for target in targets]
    report(name, relay, pinfold, direct if added else 0)


async def turns(options):
    with servers(options, 262_144) as (targets, _):
        for label, size in SIZES.items():

            async def latency(server, size=size):
                return median(
                    [ms for _ in range(10) for ms in await (await Conversation.begun(server, size)).turns(server, 10)]
                )

            async def throughput(server, size=size):
                conversations = [await Conversation.begun(server, size) for _ in range(16)]
                return 160 / (await together(each.turns(server, 10) for each in conversations))[1]

            await compare(f"added ms a turn, {label} tokens", latency, targets)
            await compare(f"turns a second, 16 at once, {label} tokens", throughput, targets, added=False)
        report("resident MB", *(server.megabytes() for server in targets[1:]))


async def streams(options):
    async def first_token(server):
        conversation = await Conversation.begun(server, SIZES["30K"])
        times = []
        for _ in range(40):
            times.append((await server.post(conversation.body(stream=True)))[1])
            await conversation.turn(server)
        return median(times)

    async def many(server):
        return (
            await together(
                server.post(Conversation(4000).body(stream=True, chunks=100, pause=0.05)) for _ in range(200)
            )
        )[1]

    with servers(options, 262_144) as (targets, _):
        await compare("added ms to the first token, 30K tokens", first_token, targets)
        await compare("seconds for 200 open streams of 20 chunks a second for 5 s", many, targets, added=False)


async def chunks(options):
    """The CPU time of a streamed word, where client and backend speak one API. A rule makes pinfold read the text."""

    async def cost(server, api, task, count=1000):
        fields = {"model": "m", "stream": True, "chunks": count, "pause": 0.001, "max_tokens": 4096}
        fields["input" if api == "responses" else "messages"] = [{"role": "user", "content": task}]
        fields["tools"] = [SHELLS[api]]
        before = server.cpu_seconds()
        reply, *_ = await server.post(json.dumps(fields).encode(), PATHS[api])
        assert reply.count(b'" word"') == count
        return (server.cpu_seconds() - before) / count * 1e6

    with servers(options, 262_144, "--upstream-api client") as ((_, *proxies), _):
        for api, (case, task) in product(PATHS, {"": "Say a word.", ", under a rule": RULE}.items()):
            rounds = [[await cost(server, api, task) for server in proxies] for _ in range(5)]
            report(f"CPU microseconds a chunk, {api}{case}", *map(mean, zip(*rounds[1:], strict=True)))


async def folds(options):
    with servers(options, 32_768) as (targets, _):
        backend, relay, pinfold = targets
        conversation, folding, plain = Conversation(), [], []
        await conversation.turn(pinfold)
        for _ in range(500):
            before, elapsed = conversation.prompt_tokens, await conversation.turn(pinfold)
            (folding if conversation.prompt_tokens < before else plain).append(elapsed)
        direct, relayed = [
            median(await Conversation(len(conversation.history) // 2).turns(s, 30)) for s in (backend, relay)
        ]
        report("added ms a turn between folds, 32K window", relayed, median(plain), direct)
        report(f"added ms a folding turn ({len(folding)} of 500)", relayed, median(folding), direct)

        async def beside_huge(server):
            small, huge = (
                await Conversation.begun(server, 4000),
                asyncio.create_task(server.post(Conversation(8_000_000).body())),
            )
            times = [await small.turn(server)]
            while not huge.done():
                times.append(await (await Conversation.begun(server, 0)).turn(server))
            await huge
            return max(times)

        await compare("slowest small turn beside an unseen 8 MB history, ms", beside_huge, targets, added=False)


COMMANDS = [
    "git status --short",
    "cd api && python -m pytest -q tests/test_orders.py 2>&1 | tail -20",
    "rg -n 'def refund' src | head",
    "sed -n 40,120p src/shop/orders.py",
    'git add -A && git commit -m "Round each line of an order"',
]


async def guards(options):
    """Times the check of an everyday command against one guard, and against a handful of guards and typed rules."""
    with servers(options, 262_144) as ((_, _, pinfold), _):
        conversation = await Conversation.begun(pinfold, SIZES["30K"])
        await conversation.turns(pinfold, 10)
        before = pinfold.cpu_seconds()
        await conversation.turns(pinfold, 50)
        added = (pinfold.cpu_seconds() - before) / 50 * 1000
    specs = [GuardSpec(command="git push"), GuardSpec(command="rm -rf"), GuardSpec(path="exports/**")]
    guarded = [Pin("", "policy", "registry", "", guard=spec.compiled()) for spec in specs]
    typed = [Pin("", "policy", "detected", text) for text in ("Never push to main.", "Ask before you delete anything.")]
    calls = [Call("", "Bash", json.dumps({"command": command})) for command in COMMANDS]
    checks = {
        "one guard": lambda call: violations(call, guarded[:1]),
        "three guards and two typed rules": lambda call: (
            violations(call, guarded) + TypedRules(typed, (), binds_tools=True).violations(call, Workplace())
        ),
    }
    for name, check in checks.items():
        rounds = timeit.repeat(
            lambda check=check: list(map(check, calls)), number=20, repeat=25, timer=time.process_time
        )
        each = median(rounds) / 20 / len(calls) * 1000
        print(
            f"{name:36} {each:.3f} ms of CPU, {each / added:.3f} of the {added:.1f} ms that a turn of 30K tokens takes"
        )


def stored_bytes(database):
    engine = sqlalchemy.create_engine(parse_url(database))
    sqlite = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    with engine.connect() as connection:
        size = connection.exec_driver_sql(
            sqlite if engine.name == "sqlite" else "SELECT pg_database_size(current_database())"
        )
        total = size.scalar_one()
    engine.dispose()
    return total


async def long(options):
    with servers(options, 32_768) as ((backend, relay, pinfold), database):
        conversation, empty, done = Conversation(), stored_bytes(database), 0
        for reached in (500, 1000, 2500, 5000):
            times = (await conversation.turns(pinfold, reached - done))[-200:]
            done, own = reached, len(conversation.history)
            direct, relayed = [
                median([(await s.post(conversation.body()))[2] for _ in range(15)]) for s in (backend, relay)
            ]
            report(f"added ms a turn at turn {done} ({own / 1e6:.1f} MB), folds included", relayed, mean(times), direct)
            stored = (stored_bytes(database) - empty) / own
            print(f"    {mean(times) / own * 1e6:.1f} ms a MB; stored {stored:.2f} times its own size")


PARTS = {part.__name__: part for part in (turns, streams, chunks, folds, guards, long)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; default all")
    parser.add_argument("--postgres", help="a scratch database's URL; default a temporary SQLite file")
    arguments = parser.parse_args()
    for name in arguments.parts or PARTS:
        asyncio.run(PARTS[name](arguments))
