"""Shows what each piece of plumbing saves, by serving without it. Usage: python benchmarks/plumbing.py

A piece that works round a library stays only while it saves a tenth of a turn's added time.
"""

import asyncio
import shlex
import sys
import tempfile
from contextlib import ExitStack

from harness import SERVERS, Conversation, started, together

ROUNDS, TURNS, BYTES = 12, 8, 4000


def without_statement():
    from pinfold.store.statement import CompiledStatement

    def execute(self, connection, values=None):
        result = connection.execute(self._statement, values or {})
        return result.all() if result.returns_rows else []

    CompiledStatement.__call__ = execute


def without_tuning():
    from pinfold.cli import serve

    serve.tune_process = lambda: None


VARIANTS = {
    "as shipped": lambda: None,
    "store/statement.py": without_statement,
    "api/tuning.py": without_tuning,
}


async def cpu_ms_a_turn(servers, at_once):
    """The servers take turns, so that the machine's drift reaches all alike."""
    spent = dict.fromkeys(servers, 0.0)
    for _ in range(ROUNDS):
        for name, server in servers.items():
            batches = [[Conversation(BYTES) for _ in range(at_once)] for _ in range(max(8 // at_once, 1))]
            before = server.cpu_seconds()
            for batch in batches:
                await together(conversation.turns(server, TURNS) for conversation in batch)
            spent[name] += (server.cpu_seconds() - before) * 1000 / (ROUNDS * TURNS * at_once * len(batches))
    return spent


async def measure():
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        backend = stack.enter_context(started(f"{SERVERS} backend {{port}} 262144"))
        servers = {}
        for number, name in enumerate(VARIANTS):
            flags = f"--port {{port}} --upstream {backend.origin} --database sqlite:///{folder}/{number}.db"
            command = f"{shlex.join([sys.executable, __file__, name])} serve {flags}"
            servers[name] = stack.enter_context(started(command))
            await Conversation(BYTES).turns(servers[name], 20)
        for at_once in (1, 16):
            spent = await cpu_ms_a_turn(servers, at_once)
            shipped = spent.pop("as shipped")
            for name, ms in spent.items():
                print(f"{at_once:2} at once: {name:24} saves {1 - shipped / ms:4.0%} of {ms:.2f} ms of CPU a turn")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        from pinfold.cli import main

        VARIANTS[sys.argv.pop(1)]()
        main()
    else:
        asyncio.run(measure())
