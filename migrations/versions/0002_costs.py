"""Each turn's cost, its client and the counts that reports sum; names for pins; the list of conversations."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

COUNTS = (
    *("cost_cached", "cost_written", "unedited_prompt", "unedited_completion", "unedited_cached", "unedited_written"),
    *("planned_prompt", "planned_cached", "planned_written", "unpriced_calls", "unmetered_calls"),
    *("folds", "blocked", "demoted", "observed_folds", "observed_blocked", "observed_dropped"),
)
CACHE_MICROSECONDS = 300 * 10**6
KEY_INDEXES = {
    "history": ["history_key"],
    "reply": ["reply_key"],
    "exact_reply": ["reply_key", "exact_key"],
    "call_mark": ["call_mark"],
    "text_mark": ["text_mark"],
}

events = sa.table("events", sa.column("turn"), sa.column("type"), sa.column("actor"), sa.column("data", sa.JSON))
OLD = ("id", "follows", "created_at", "rounds", "tokens_received", "tokens_sent", "tokens_cached", "status")
turns = sa.table("turns", *(sa.column(name) for name in (*OLD, *COUNTS)))


def upgrade() -> None:
    for name in COUNTS:
        op.add_column("turns", sa.Column(name, sa.BigInteger(), nullable=False, server_default="0"))
    for name in ("bill", "bill_unedited", "bill_planned"):
        op.add_column("turns", sa.Column(name, sa.Float()))
    for name in ("client", "purpose", "run"):
        op.add_column("turns", sa.Column(name, sa.Text()))
    count_events()
    estimate_unedited_cache()
    op.create_index("turns_by_time", "turns", ["created_at"])
    in_a_run = sa.text("run IS NOT NULL")
    op.create_index("turns_by_run", "turns", ["run", "id"], sqlite_where=in_a_run, postgresql_where=in_a_run)
    op.create_index("pins_by_source", "pins", ["tenant", "source", "status", "created_at"])
    op.add_column("pins", sa.Column("name_key", sa.Text()))
    add_listings()
    index_keys_by_owner()


def index_keys_by_owner() -> None:
    for name in ("history", "reply", "call_mark", "text_mark"):
        op.drop_index(f"turns_by_{name}", "turns")
    op.add_column("turns", sa.Column("owner", sa.Text()))
    op.execute("UPDATE turns SET owner = (SELECT coalesce(user_key, '') FROM vaults WHERE vaults.id = turns.vault)")
    for name, keys in KEY_INDEXES.items():
        known, columns = sa.text(f"{keys[0]} IS NOT NULL"), [*keys, "owner", "vault"]
        op.create_index(f"turns_by_{name}", "turns", columns, sqlite_where=known, postgresql_where=known)


def add_listings() -> None:
    vault = sa.ForeignKey("vaults.id", ondelete="CASCADE")
    op.create_table(
        "listings",
        sa.Column("vault", sa.BigInteger(), vault, primary_key=True, autoincrement=False),
        sa.Column("progress", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("opening", sa.LargeBinary()),
        sa.Column("rule_dropped", sa.Boolean()),
        sa.Column("words_progress", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("words", sa.LargeBinary()),
    )
    trouble = sa.text("type IN ('guard.blocked', 'pin.demoted', 'turn.failed')")
    op.create_index(
        "events_of_trouble", "events", ["tenant", "type", "id"], sqlite_where=trouble, postgresql_where=trouble
    )


def count_events() -> None:
    """Until now, only the events had each call's cached tokens."""
    kind, data = events.c.type, events.c.data
    observed = sa.func.coalesce(data["observed"].as_boolean(), sa.false())
    answered, folded = kind == "turn.completed", kind.in_(["edit.folded", "edit.summarized"])

    def total(name: str, *conditions: sa.ColumnElement[bool]) -> sa.ColumnElement[int]:
        return sa.func.coalesce(sa.func.sum(data[name].as_integer()).filter(sa.and_(sa.true(), *conditions)), 0)

    figures = {
        "cost_cached": total("cached_tokens"),
        "unedited_completion": total("completion_tokens", answered),
        "folds": sa.func.count().filter(folded, ~observed),
        "observed_folds": sa.func.count().filter(folded, observed),
        "blocked": sa.func.count().filter(kind == "guard.blocked"),
        "demoted": sa.func.count().filter(kind == "pin.demoted", events.c.actor == "gateway"),
    }
    labelled = (figure.label(name) for name, figure in figures.items())
    sums = sa.select(events.c.turn, *labelled, sa.func.count(data["prompt_tokens"].as_integer()).label("metered"))
    sums = sums.group_by(events.c.turn).subquery()
    values = {name: sums.c[name] for name in figures}
    values["folds"] = sa.case((turns.c.rounds > 0, sums.c.folds), else_=0)  # a refused turn's prompt never left
    values["unmetered_calls"] = sa.case((sa.and_(sums.c.metered == 0, turns.c.status == "completed"), 1), else_=0)
    values["unedited_prompt"] = sa.case((sums.c.metered > 0, turns.c.tokens_received), else_=0)
    op.execute(sa.update(turns).where(turns.c.id == sums.c.turn).values(values))


def estimate_unedited_cache() -> None:
    """An edited turn's own history would have found the turn before it in the cache, if the backend showed one."""
    before = turns.alias("before")
    own = sa.func.coalesce(turns.c.tokens_cached, 0)
    shared = (
        sa.select(before.c.tokens_received)
        .where(
            before.c.id == turns.c.follows,
            before.c.tokens_received <= turns.c.tokens_received,
            turns.c.created_at - before.c.created_at < CACHE_MICROSECONDS,
            own + before.c.cost_cached > 0,
        )
        .scalar_subquery()
    )
    unedited = sa.and_(turns.c.tokens_sent == turns.c.tokens_received, turns.c.rounds == 1)
    at_most_all = sa.case((own < turns.c.tokens_received, own), else_=turns.c.tokens_received)
    cached = sa.case((unedited, at_most_all), else_=sa.func.coalesce(shared, at_most_all))
    op.execute(sa.update(turns).where(turns.c.unedited_prompt > 0).values(unedited_cached=cached))
