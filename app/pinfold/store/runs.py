"""What the turns of one `pinfold run` came to."""

from typing import NamedTuple

from sqlalchemy import Connection, func, select

from pinfold.store import pins as registry
from pinfold.store.scope import ScopeKeys
from pinfold.store.tables import events, pins, turns, vaults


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
        sent = select(events.c.data).where(events.c.conversation == row.conversation, events.c.type == "turn.sent")
        within = (connection.scalar(sent.order_by(events.c.id.desc()).limit(1)) or {}).get("within", ())
        project = next((key for key in within if key.startswith("p_")), None)
        scope = ScopeKeys(tenant, project, row.user_key, row.conversation)
        rules.update(pin.id for pin in registry.in_force(connection, scope, within).registry)
    turn_count, failed, folds, blocked = map(int, totals.one())
    return RunCounts(turn_count, failed, folds, blocked, len(rules), [row.name.decode() for row in conversations])
