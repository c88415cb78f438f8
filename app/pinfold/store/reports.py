"""Sums over turns, for reports and for a run's last lines."""

import json
from collections import namedtuple
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Connection, Row, case, cast, func, literal_column, null, select

from pinfold.core.pin import Pin
from pinfold.store import pins as registry
from pinfold.store.records import Place
from pinfold.store.scope import ScopeKeys
from pinfold.store.statement import during
from pinfold.store.tables import conversations, events, pin_versions, pins, turns, vaults

# ----------------------------------------------------------------------------------------------------------------------
# Sums over turns, for reports. They read only the turns' rows, never events or records.

By = Literal["day", "hour", "model", "user", "project", "conversation"]

PERIOD_MICROSECONDS = {"day": 86_400 * 10**6, "hour": 3_600 * 10**6}

_t = turns.c
_COUNTS = {
    "turns": func.count(),
    "failed": func.count().filter(_t.status == "failed"),
    "overflowed": func.count().filter(_t.tokens_received > _t.window, _t.tokens_sent.is_not(None)),
    "observed": func.count().filter(_t.planned_prompt > 0),
    "charged": func.count().filter(_t.cost_prompt > 0),
    "partly_priced": func.count().filter(_t.unpriced_calls > 0),
    "estimated": func.count().filter(_t.unmetered_calls > 0),
    "cache_reported": func.count(_t.tokens_cached),
    "tokens_received": func.sum(_t.tokens_received).filter(_t.tokens_sent.is_not(None)),
    # Before schema 0002, a call without usage added nothing to `cost_prompt`.
    "tokens_uncharged": func.sum(_t.tokens_sent).filter(_t.cost_prompt == 0, _t.status == "completed"),
    **{name: func.sum(_t[name]) for name in ("folds", "blocked", "observed_folds", "observed_blocked")},
    **{
        name: func.sum(_t[name])
        for name in ("observed_dropped", "cost_completion", "unedited_completion", "planned_note")
    },
    **{
        f"{kind}_{part}": func.sum(_t[f"{kind}_{part}"])
        for kind in ("cost", "unedited", "planned")
        for part in ("prompt", "cached", "written")
    },
}
_MONEY = ("bill", "bill_unedited", "bill_planned")
# A report may have a row for each of many thousand conversations, and SQLAlchemy's rows are slow to read by name.
_Sums = namedtuple("_Sums", ["key", "unpriced_model", *_COUNTS, *_MONEY, "name"])  # type: ignore[misc]


@dataclass(frozen=True)
class ReportFilter:
    """Which turns a report covers. Times are microseconds."""

    tenant: str
    since: int | None = None
    until: int | None = None
    conversations: Collection[str] | None = None
    """Their keys."""

    def conditions(self) -> list[ColumnElement[bool]]:
        conditions = [conversations.c.key == _t.conversation, conversations.c.tenant == self.tenant]
        if self.conversations is not None:
            conditions.append(conversations.c.key.in_(self.conversations))
        return conditions + during(_t.created_at, self.since, self.until)


def sums(connection: Connection, scope: ReportFilter, by: By) -> list[Any]:
    """Rows with a `key`, a `name` for a conversation, and the sums above.

    One key may have several rows, so that the turns of each are priced alike: observed turns are summed apart, and so
    are those of each `unpriced_model`, which had no price when they ran.
    """
    key = _key(by)
    unpriced_model = case((_t.bill.is_(None), _t.model))
    query = select(
        key.label("key"),
        unpriced_model.label("unpriced_model"),
        *(cast(func.coalesce(total, 0), BigInteger).label(name) for name, total in _COUNTS.items()),
        *(func.sum(_t[name]).label(name) for name in _MONEY),
    )
    query = query.select_from(turns.outerjoin(vaults, vaults.c.id == _t.vault) if by in ("user", "project") else turns)
    summed = query.where(*scope.conditions()).group_by(key, unpriced_model, _t.planned_prompt > 0).subquery()
    if by == "conversation":
        named = select(summed, vaults.c.name).outerjoin(vaults, vaults.c.conversation == summed.c.key)
    else:
        named = select(summed, null())
    return list(map(_Sums._make, connection.execute(named).all()))


def _key(by: By) -> ColumnElement[Any]:
    if by in PERIOD_MICROSECONDS:
        return _t.created_at // literal_column(str(PERIOD_MICROSECONDS[by]), BigInteger)
    return {"model": _t.model, "user": vaults.c.user, "project": vaults.c.project, "conversation": _t.conversation}[by]


def observed_events(
    connection: Connection, scope: ReportFilter, type: Literal["guard.blocked", "pin.dropped"], limit: int
) -> Sequence[Row[Any]]:
    """The newest events of a type logged under `observe`, each with its conversation's `name`."""
    count = _t.observed_blocked if type == "guard.blocked" else _t.observed_dropped
    found = select(_t.id, _t.conversation).where(*scope.conditions(), count > 0)
    newest = found.order_by(_t.created_at.desc()).limit(limit).subquery()
    query = select(events, vaults.c.name).outerjoin(vaults, vaults.c.conversation == events.c.conversation)
    query = query.where(events.c.conversation == newest.c.conversation, events.c.turn == newest.c.id)
    return connection.execute(query.where(events.c.type == type).order_by(events.c.id.desc()).limit(limit)).all()


# ----------------------------------------------------------------------------------------------------------------------
# What the turns of one `pinfold run` came to.

_RECENT_TURNS = 500


class RunCounts(NamedTuple):
    turns: int
    failed: int
    folds: int
    blocked: int
    rules: int
    conversations: list[str]


def count(connection: Connection, tenant: str, run_key: str) -> RunCounts:
    """A run's totals. `run_key` already includes the tenant. Erased conversations do not count."""
    in_run = turns.c.run == run_key
    sums = [func.coalesce(func.sum(column), 0) for column in (turns.c.folds, turns.c.blocked)]
    totals = connection.execute(
        select(func.count(), func.count().filter(turns.c.status == "failed"), *sums).where(in_run)
    )
    in_main = in_run & turns.c.purpose.is_(None)  # Codex gives its request for a title a conversation of its own
    started = select(vaults.c.conversation, vaults.c.name, vaults.c.user_key).order_by(vaults.c.id)
    begun = connection.execute(started.where(vaults.c.id.in_(select(turns.c.vault).where(in_main)))).all()

    keys = select(turns.c.conversation).where(in_main)
    found = select(pins.c.id, pin_versions.c.data).join_from(pins, pin_versions)
    found = found.where(pins.c.tenant == tenant, pins.c.scope.in_(keys), pins.c.source != "registry")
    typed = {row.id: json.loads(row.data)["text"] for row in connection.execute(found.where(pins.c.status == "active"))}
    registered: list[Pin] = []
    for row in begun:
        sent = select(events.c.data).where(events.c.conversation == row.conversation, events.c.type == "turn.sent")
        within = (connection.scalar(sent.order_by(events.c.id.desc()).limit(1)) or {}).get("within", ())
        project = next((key for key in within if key.startswith("p_")), None)
        scope = ScopeKeys(tenant, project, row.user_key, row.conversation)
        registered += registry.in_force(connection, scope, within).registry
    kept = {pin.text for pin in registered if pin.typed}  # each is also still its conversation's
    rules = {pin.id for pin in registered} | {pin for pin, text in typed.items() if text not in kept}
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
