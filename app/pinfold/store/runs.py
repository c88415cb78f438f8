"""What the turns of one `pinfold run` came to."""

from typing import NamedTuple

from sqlalchemy import Connection, func, select

from pinfold.store import pins as registry
from pinfold.store.records import Place
from pinfold.store.scope import ScopeKeys
from pinfold.store.tables import conversations, events, pins, turns, vaults

_RECENT_TURNS = 500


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
    begun = connection.execute(started.where(vaults.c.id.in_(select(turns.c.vault).where(in_main)))).all()

    keys = select(turns.c.conversation).where(in_main)
    found = select(pins.c.id).where(pins.c.tenant == tenant, pins.c.scope.in_(keys), pins.c.source != "registry")
    rules = set(connection.scalars(found.where(pins.c.status == "active")))
    for row in begun:
        sent = select(events.c.data).where(events.c.conversation == row.conversation, events.c.type == "turn.sent")
        within = (connection.scalar(sent.order_by(events.c.id.desc()).limit(1)) or {}).get("within", ())
        project = next((key for key in within if key.startswith("p_")), None)
        scope = ScopeKeys(tenant, project, row.user_key, row.conversation)
        rules.update(pin.id for pin in registry.in_force(connection, scope, within).registry)
    turn_count, failed, folds, blocked = map(int, totals.one())
    return RunCounts(turn_count, failed, folds, blocked, len(rules), [row.name.decode() for row in begun])


def newest_requests(
    connection: Connection, tenant: str, run_key: str | None, conversation_key: str | None, most: int
) -> list[Place]:
    """The last main turn of each of the `most` recent conversations. Sub-agents and titles are offered fewer tools."""
    query = select(turns.c.conversation, turns.c.id, turns.c.answered)
    query = query.join(conversations, conversations.c.key == turns.c.conversation)
    query = query.where(conversations.c.tenant == tenant, turns.c.vault.is_not(None))
    query = query.where(turns.c.status == "completed", turns.c.purpose.is_(None))
    for column, key in ((turns.c.run, run_key), (turns.c.conversation, conversation_key)):
        query = query.where(column == key) if key else query
    newest: dict[str, Place] = {}
    for row in connection.execute(query.order_by(turns.c.created_at.desc()).limit(_RECENT_TURNS)):
        newest.setdefault(row.conversation, Place(row.id, row.answered))
    return list(newest.values())[:most]
