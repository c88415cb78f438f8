"""The log, pins, memories and keys."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "conversations",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("erased_at", sa.BigInteger()),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_index("conversations_by_time", "conversations", ["tenant", "created_at"])
    op.create_table(
        "events",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("conversation", sa.Text()),
        sa.Column("turn", sa.Text()),
        sa.Column("seq", sa.Integer()),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("refs", sa.JSON(), nullable=False),
        sa.Column("tokens_before", sa.BigInteger()),
        sa.Column("tokens_after", sa.BigInteger()),
        sa.Column("data", sa.JSON(), nullable=False),
        sa.Column("previous", sa.LargeBinary(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("events_by_conversation", "events", ["conversation", "id"])
    op.create_index("events_by_tenant", "events", ["tenant", "id"])
    op.create_index(
        "events_outside_turns",
        "events",
        ["tenant", "id"],
        sqlite_where=sa.text("turn IS NULL"),
        postgresql_where=sa.text("turn IS NULL"),
    )
    op.create_table(
        "installation",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("secret", sa.LargeBinary(), nullable=False),
        sa.Column("erasures", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "keys",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("user", sa.LargeBinary()),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("revoked_at", sa.BigInteger()),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("digest"),
    )
    op.create_table(
        "pins",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("user_key", sa.Text()),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("configured", sa.Boolean(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.BigInteger()),
        sa.Column("ended_at", sa.BigInteger()),
        sa.Column("salt", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("pins_by_scope", "pins", ["tenant", "scope", "status"])
    op.create_table(
        "turns",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("conversation", sa.Text(), nullable=False),
        sa.Column("vault", sa.BigInteger()),
        sa.Column("parent", sa.Text()),
        sa.Column("follows", sa.Text()),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("wire", sa.Text(), nullable=False),
        sa.Column("profile", sa.Text(), nullable=False),
        sa.Column("model", sa.LargeBinary()),
        sa.Column("messages", sa.Integer(), nullable=False),
        sa.Column("rounds", sa.Integer(), nullable=False),
        sa.Column("side_calls", sa.Integer(), nullable=False),
        sa.Column("window", sa.Integer()),
        sa.Column("scale", sa.Float(), nullable=False),
        sa.Column("tokens_received", sa.BigInteger(), nullable=False),
        sa.Column("tokens_sent", sa.BigInteger()),
        sa.Column("tokens_cached", sa.BigInteger()),
        sa.Column("cost_prompt", sa.BigInteger(), nullable=False),
        sa.Column("cost_completion", sa.BigInteger(), nullable=False),
        sa.Column("duration_ms", sa.BigInteger()),
        sa.Column("asked", sa.Integer()),
        sa.Column("answered", sa.Integer()),
        sa.Column("history_key", sa.LargeBinary()),
        sa.Column("reply_key", sa.LargeBinary()),
        sa.Column("exact_key", sa.LargeBinary()),
        sa.Column("frame_key", sa.LargeBinary()),
        sa.Column("call_mark", sa.LargeBinary()),
        sa.Column("text_mark", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("turns_by_call_mark", "turns", ["call_mark"])
    op.create_index("turns_by_conversation", "turns", ["conversation", "id"])
    op.create_index("turns_by_history", "turns", ["history_key"])
    op.create_index("turns_by_reply", "turns", ["reply_key", "exact_key"])
    op.create_index("turns_by_text_mark", "turns", ["text_mark"])
    op.create_table(
        "pin_versions",
        sa.Column("pin", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["pin"], ["pins.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("pin", "version"),
    )
    op.create_table(
        "vaults",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("conversation", sa.Text(), nullable=False),
        sa.Column("name", sa.LargeBinary(), nullable=False),
        sa.Column("named", sa.Boolean(), nullable=False),
        sa.Column("user", sa.LargeBinary()),
        sa.Column("user_key", sa.Text()),
        sa.Column("salt", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["conversation"],
            ["conversations.key"],
        ),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("conversation"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_vaults_user_key", "vaults", ["user_key"])
    op.create_table(
        "memories",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("user_key", sa.Text(), nullable=False),
        sa.Column("vault", sa.BigInteger(), nullable=False),
        sa.Column("updated_at", sa.BigInteger(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["vault"], ["vaults.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_memories_vault", "memories", ["vault"])
    op.create_index("memories_by_user", "memories", ["tenant", "user_key"])
    op.create_table(
        "records",
        sa.Column("turn", sa.Text(), nullable=False),
        sa.Column("seq", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("vault", sa.BigInteger(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("base_turn", sa.Text()),
        sa.Column("base_seq", sa.Integer()),
        sa.Column("head", sa.LargeBinary(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["vault"], ["vaults.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("turn", "seq"),
    )
    op.create_index("ix_records_vault", "records", ["vault"])
    _make_events_append_only()


def _make_events_append_only() -> None:
    if op.get_bind().dialect.name == "sqlite":
        refuse = "BEGIN SELECT RAISE(ABORT, 'events are append-only'); END"
        op.execute(f"CREATE TRIGGER events_no_update BEFORE UPDATE ON events {refuse}")
        op.execute(f"CREATE TRIGGER events_no_delete BEFORE DELETE ON events {refuse}")
        # INSERT OR REPLACE would remove a row without firing the trigger above.
        taken = "WHEN EXISTS (SELECT 1 FROM events WHERE id = NEW.id)"
        op.execute(f"CREATE TRIGGER events_no_replace BEFORE INSERT ON events {taken} {refuse}")
    else:
        op.execute(
            "CREATE FUNCTION refuse_event_change() RETURNS trigger LANGUAGE plpgsql "
            "AS $$ BEGIN RAISE EXCEPTION 'events are append-only'; END $$"
        )
        op.execute(
            "CREATE TRIGGER events_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON events "
            "FOR EACH STATEMENT EXECUTE FUNCTION refuse_event_change()"
        )
