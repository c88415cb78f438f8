"""Times `GET /api/v1/report` over a long log, by each grouping.

    python benchmarks/report.py                                         # on SQLite
    python benchmarks/report.py --database postgresql://USER@HOST/NAME  # an empty database

A few real turns go through the gateway, and their rows are then copied over many conversations, users, models and days.
It exits with 1 if a report takes over a second.
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time

import httpx2
from sqlalchemy import func, insert, select

from pinfold.api.app import create_app
from pinfold.api.server import in_thread
from pinfold.gateway.admin_key import admin_key
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.settings import Settings
from pinfold.lab.scripted import MODEL, ScriptedBackend
from pinfold.store import conversations, ids
from pinfold.store.scope import Scope
from pinfold.store.tables import turns

MOST_SECONDS = 1
REPEATS = 5
REAL_TURNS, USERS, MODELS, DAYS = 10, 200, 5, 90
PRICES = {"*": {"input": 3, "cached": 0.3, "cache_write": 3.75, "output": 15}}


def play(http):
    messages = []
    for number in range(REAL_TURNS):
        messages.append({"role": "user", "content": f"Here is part {number} of the log. " * 100})
        reply = http.post("/v1/chat/completions", json={"model": MODEL, "messages": messages}).raise_for_status()
        messages.append(reply.json()["choices"][0]["message"])


def multiply(connection, database, total, per_conversation):
    """A tenth of the copies have no bill, as the turns of 0.1.0 have none, so the report must price them itself."""
    rng, real = random.Random(0), connection.execute(select(turns)).mappings().all()
    for start in range(len(real), total, per_conversation):
        user, model = f"user-{rng.randrange(USERS)}", f"model-{rng.randrange(MODELS)}".encode()
        vault = conversations.ensure_vault(connection, database, Scope("default", None, user, f"conversation-{start}"))
        began = ids.now() - rng.randrange(DAYS * 86_400 * 10**6)
        own = {"conversation": vault.conversation, "vault": vault.id, "model": model}
        own |= {"bill": None, "bill_unedited": None} if rng.random() < 0.1 else {}
        rows = [
            {**rng.choice(real), **own, "id": ids.new_id("turn"), "created_at": began + step * 10**7}
            for step in range(min(per_conversation, total - start))
        ]
        connection.execute(insert(turns), rows)
    connection.exec_driver_sql("ANALYZE")
    return connection.execute(select(func.count()).select_from(turns)).scalar_one()


def measure(http, total, **query):
    seconds = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        response = http.get("/api/v1/report", params=query).raise_for_status()
        seconds.append(time.perf_counter() - began)
    report = response.json()
    assert report["total"]["turns"] == total and not report["total"]["unpriced"]
    return len(report["data"]), statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--database", help="Default: a temporary SQLite file.")
    parser.add_argument("--turns", type=int, default=100_000)
    parser.add_argument("--per-conversation", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, in_thread(ScriptedBackend(4096).app) as upstream:
        url = options.database or f"sqlite:///{folder}/log.db"
        gateway = GatewayCore(Settings(upstream=f"{upstream}/v1", database=url, prices=PRICES))
        database = gateway.database
        if asyncio.run(database.read(lambda connection: connection.execute(select(turns).limit(1)).first())):
            sys.exit("This database has a log already. Give an empty one.")
        with in_thread(create_app(gateway)) as origin, httpx2.Client(base_url=origin, timeout=60) as http:
            play(http)
            http.headers["authorization"] = f"Bearer {admin_key(gateway.settings)}"
            total = asyncio.run(
                database.write(lambda c: multiply(c, database, options.turns, options.per_conversation))
            )
            print(f"{total:,} turns on {database.url.get_backend_name()}; the median of {REPEATS}")
            results = {by: measure(http, total, by=by) for by in ("day", "hour", "model", "user", "conversation")}
    for by, (lines, seconds) in results.items():
        print(f"by {by:<13}{lines:>7,} lines {seconds:6.2f} s")
    sys.exit(any(seconds > MOST_SECONDS for _, seconds in results.values()))


if __name__ == "__main__":
    main()
