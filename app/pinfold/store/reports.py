"""Sums over turns, for reports. They read only the turns' rows, never events or records."""

from collections import namedtuple
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import BigInteger, ColumnElement, Connection, Row, case, cast, func, literal_column, null, select

from pinfold.store.tables import conversations, events, turns, vaults
from pinfold.store.times import during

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
    "tokens_received": func.sum(_t.tokens_received).filter(_t.tokens_sent.is_not(None)),
    # Before schema 0002, a call without usage added nothing to `cost_prompt`.
    "tokens_uncharged": func.sum(_t.tokens_sent).filter(_t.cost_prompt == 0, _t.status == "completed"),
    **{name: func.sum(_t[name]) for name in ("folds", "blocked", "observed_folds", "observed_blocked")},
    **{name: func.sum(_t[name]) for name in ("observed_dropped", "cost_completion", "unedited_completion")},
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
class Scope:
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


def sums(connection: Connection, scope: Scope, by: By) -> list[Any]:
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
    connection: Connection, scope: Scope, type: Literal["guard.blocked", "pin.dropped"], limit: int
) -> Sequence[Row[Any]]:
    """The newest of those logged under `observe`, each with its conversation's `name`."""
    count = _t.observed_blocked if type == "guard.blocked" else _t.observed_dropped
    found = select(_t.id, _t.conversation).where(*scope.conditions(), count > 0)
    newest = found.order_by(_t.created_at.desc()).limit(limit).subquery()
    query = select(events, vaults.c.name).outerjoin(vaults, vaults.c.conversation == events.c.conversation)
    query = query.where(events.c.conversation == newest.c.conversation, events.c.turn == newest.c.id)
    return connection.execute(query.where(events.c.type == type).order_by(events.c.id.desc()).limit(limit)).all()
