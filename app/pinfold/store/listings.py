"""The inspector's list of conversations: its filters, and the rows that spare it reading every record."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, LargeBinary, Row, Select, exists, func, literal, or_, select, update

from pinfold.store.database import insert_new
from pinfold.store.statement import during
from pinfold.store.tables import conversations, listings, turns, vaults

Trouble = Literal["", "any", "failed", "blocked", "rule"]
Part = Literal["progress", "words_progress"]
"""A part of a listing, by the column that says how fresh it is. Words cost more, so only a search reads them."""

_RECENT_TURNS = 5000
_t = turns.c
_OWN = _t.conversation == conversations.c.key
_MARKS = {
    "failed": _t.status == "failed",
    "blocked": _t.blocked > 0,
    "would_block": _t.observed_blocked > 0,
    "demoted": (_t.demoted > 0) & (_t.rounds > 0),
    "dropped": _t.observed_dropped > 0,
}
_TROUBLES = {"failed": ["failed"], "blocked": ["blocked", "would_block"], "rule": ["demoted", "dropped"], "any": _MARKS}
_NEWEST_TURN = select(_t.created_at).where(_OWN).order_by(_t.id.desc()).limit(1).correlate(conversations)
_ACTIVE_AT = func.coalesce(_NEWEST_TURN.scalar_subquery(), conversations.c.created_at)
# Grows when a turn starts and when it ends, in whatever order turns commit.
_PROGRESS = select(func.count() + func.count().filter(_t.status != "open")).where(_OWN).scalar_subquery()


@dataclass(frozen=True)
class Wanted:
    """Which conversations to list. One of its turns must meet all that is asked of turns. Times are microseconds."""

    tenant: str
    words: Sequence[bytes] = ()
    user_key: str | None = None
    trouble: Trouble = ""
    client: str = ""
    model: str = ""
    since: int | None = None
    until: int | None = None
    project: str = ""

    @property
    def needs_every_listing(self) -> bool:
        return self.trouble in ("rule", "any")

    def of_turns(self) -> list[ColumnElement[bool]]:
        conditions = during(_t.created_at, self.since, self.until)
        if self.client:
            conditions.append(_t.client == self.client)
        if self.model:
            conditions.append(_t.model == self.model.encode())
        return conditions


def _joined(tenant: str, *columns: Any) -> Select[Any]:
    """A query for a tenant's conversations with their vaults and listings, the most recently active first."""
    tables = conversations.outerjoin(vaults, vaults.c.conversation == conversations.c.key)
    query = select(conversations.c.key, vaults.c.id.label("vault"), vaults.c.name, vaults.c.user, *columns)
    query = query.select_from(tables.outerjoin(listings, listings.c.vault == vaults.c.id))
    return query.where(conversations.c.tenant == tenant).order_by(_ACTIVE_AT.desc())


def _narrowed(query: Select[Any], wanted: Wanted) -> Select[Any]:
    """The query with the filters that need no listing: the project's, the user's and the turns'."""
    if wanted.project:
        query = query.where(vaults.c.project == wanted.project.encode())
    if wanted.user_key:
        query = query.where(vaults.c.user_key == wanted.user_key)
    return query.where(exists().where(_OWN, *conditions)) if (conditions := wanted.of_turns()) else query


def keys(connection: Connection, wanted: Wanted, before: int, oldest: int, limit: int) -> list[str]:
    """A page of the list, by the times at which conversations were last active. 0 is no bound."""
    query = _narrowed(_joined(wanted.tenant), wanted).where(*during(_ACTIVE_AT, oldest or None, before or None))
    if wanted.trouble:
        marked = or_(*(_MARKS[mark] for mark in _TROUBLES[wanted.trouble]))
        in_a_turn = exists().where(_OWN, marked, *wanted.of_turns())
        query = query.where(or_(in_a_turn, listings.c.rule_dropped) if wanted.needs_every_listing else in_a_turn)
    place = func.instr if connection.dialect.name == "sqlite" else func.pg_catalog.position
    query = query.where(*(place(listings.c.words, literal(word, LargeBinary)) > 0 for word in wanted.words))
    return list(connection.scalars(query.limit(limit)))


def rows(connection: Connection, tenant: str, among: Collection[str]) -> Sequence[Row[Any]]:
    """What the list shows of each conversation. Its client and model are those of its main thread's newest turn."""

    def newest(column: ColumnElement[Any]) -> ColumnElement[Any]:
        query = select(column).where(_OWN, column.is_not(None)).order_by(_t.purpose.is_not(None), _t.id.desc())
        return query.limit(1).correlate(conversations).scalar_subquery()

    marks = (func.count().filter(condition).label(name) for name, condition in _MARKS.items())
    counts = select(_t.conversation, func.count().label("turns"), *marks)
    counted = counts.where(_t.conversation.in_(among)).group_by(_t.conversation).subquery()
    own = _ACTIVE_AT.label("active_at"), vaults.c.named, vaults.c.project, listings.c.opening, listings.c.rule_dropped
    query = _joined(tenant, *own, counted, newest(_t.client).label("client"), newest(_t.model).label("model"))
    query = query.outerjoin(counted, counted.c.conversation == conversations.c.key)
    return connection.execute(query.where(conversations.c.key.in_(among))).all()


def stale(connection: Connection, wanted: Wanted, part: Part, among: Collection[str] | None) -> Sequence[Row[Any]]:
    """The conversations that have moved on since this part of their listing was made, each with its `progress`."""
    query = _narrowed(_joined(wanted.tenant, _PROGRESS.label("progress")), wanted)
    query = query.where(vaults.c.id.is_not(None), func.coalesce(listings.c[part], 0) != _PROGRESS)
    return connection.execute(query if among is None else query.where(conversations.c.key.in_(among))).all()


def save(connection: Connection, changes: Mapping[int, Mapping[str, Any]]) -> None:
    """Updates listings, by vault. A vault erased meanwhile is skipped, and a lock keeps the others alive."""
    alive = select(vaults.c.id).where(vaults.c.id.in_(changes)).order_by(vaults.c.id)
    for vault in connection.scalars(alive.with_for_update(read=True, key_share=True)).all():
        connection.execute(insert_new(connection, listings), {"vault": vault})
        connection.execute(update(listings).where(listings.c.vault == vault).values(dict(changes[vault])))


def menus(connection: Connection, tenant: str) -> dict[str, list[str]]:
    """The choices for the filters: the projects, clients and models of a tenant's recent turns."""
    query = select(vaults.c.project, _t.client, _t.model).where(_OWN, conversations.c.tenant == tenant)
    recent = query.where(vaults.c.id == _t.vault).order_by(_t.created_at.desc()).limit(_RECENT_TURNS).subquery()
    found = connection.execute(select(recent).distinct()).all()
    return {
        "project": sorted({row.project.decode() for row in found if row.project}),
        "client": sorted({row.client for row in found if row.client}),
        "model": sorted({row.model.decode() for row in found if row.model}),
    }
