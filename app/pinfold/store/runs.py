"""What the turns of one `pinfold run` came to."""

from typing import NamedTuple

from sqlalchemy import Connection, func, select

from pinfold.store import pins as registry
from pinfold.store.tables import pins, turns, vaults


class RunCounts(NamedTuple):
    turns: int
    failed: int
    folds: int
    blocked: int
    rules: int
    conversations: list[str]


def count(connection: Connection, tenant: str, run_key: str) -> RunCounts:
    """`run_key` already includes the tenant. Erasing a conversation takes its turns out of their run."""
    in_run = turns.c.run == run_key
    sums = [func.coalesce(func.sum(column), 0) for column in (turns.c.folds, turns.c.blocked)]
    totals = connection.execute(
        select(func.count(), func.count().filter(turns.c.status == "failed"), *sums).where(in_run)
    )
    in_main = in_run & turns.c.purpose.is_(None)  # Codex gives its request for a title a conversation of its own
    started = select(vaults.c.conversation, vaults.c.name, vaults.c.user_key).order_by(vaults.c.id)
    conversations = connection.execute(started.where(vaults.c.id.in_(select(turns.c.vault).where(in_main)))).all()

    keys = select(turns.c.conversation).where(in_main)
    found = select(pins.c.id).where(pins.c.tenant == tenant, pins.c.scope.in_(keys), pins.c.source != "registry")
    rules = set(connection.scalars(found.where(pins.c.status == "active")))
    for row in conversations:
        rules.update(pin.id for pin in registry.in_force(connection, tenant, row.user_key, row.conversation).registry)
    turn_count, failed, folds, blocked = map(int, totals.one())
    return RunCounts(turn_count, failed, folds, blocked, len(rules), [row.name.decode() for row in conversations])
