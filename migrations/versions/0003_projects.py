"""Projects, and the file that owns each configured pin."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    add_projects()
    add_tokens()
    add_holds()
    op.execute("DELETE FROM listings")  # the inspector makes them anew, as what they hold has changed
    op.add_column("turns", sa.Column("planned_note", sa.BigInteger(), nullable=False, server_default="0"))


def add_projects() -> None:
    op.add_column("vaults", sa.Column("project", sa.LargeBinary()))
    op.create_index("ix_vaults_project", "vaults", ["project"])
    for name in ("project_key", "file_key", "file"):
        op.add_column("pins", sa.Column(name, sa.Text()))


def add_tokens() -> None:
    op.create_table(
        "tokens",
        sa.Column("digest", sa.LargeBinary(), primary_key=True),
        sa.Column("purpose", sa.Text(), nullable=False),
        sa.Column("key_digest", sa.LargeBinary(), nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
    )


def add_holds() -> None:
    op.create_table(
        "holds",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("vault", sa.BigInteger(), sa.ForeignKey("vaults.id", ondelete="CASCADE"), nullable=False),
        sa.Column("calls", sa.LargeBinary(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
    op.create_index("ix_holds_vault", "holds", ["vault"])
    op.create_index("holds_by_status", "holds", ["tenant", "status", "id"])
