"""The schema. Whatever a client wrote is stored as bytes, in rows that erasure deletes. Times are microseconds."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

REVISION = "0003"
"""The newest migration, which leads to this schema."""

metadata = MetaData()
_Serial = BigInteger().with_variant(Integer, "sqlite")  # only INTEGER counts up by itself there


def _key_index(name: str, *keys: str) -> Index:
    """An index of turns by key. Thousands can share one, so it also narrows by user and conversation."""
    known = text(f"{keys[0]} IS NOT NULL")
    return Index(f"turns_by_{name}", *keys, "owner", "vault", sqlite_where=known, postgresql_where=known)


def _count(name: str) -> Column[int]:
    return Column(name, BigInteger, nullable=False, server_default="0")


installation = Table(
    "installation",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("secret", LargeBinary, nullable=False),
    Column("erasures", BigInteger, nullable=False),  # replicas empty their caches when it changes
)

keys = Table(
    "keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", LargeBinary, nullable=False, unique=True),
    Column("tenant", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("user", LargeBinary),
    Column("created_at", BigInteger, nullable=False),
    Column("revoked_at", BigInteger),
)

# What stands in for a key for a while: a link that signs in, a browser's sign-in, and the key of a run's agent.
tokens = Table(
    "tokens",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    Column("purpose", Text, nullable=False),
    Column("key_digest", LargeBinary, nullable=False),
    Column("expires_at", BigInteger, nullable=False),
)

# `key` is a keyed digest of the conversation's id, so the id still finds its events after erasure.
conversations = Table(
    "conversations",
    metadata,
    Column("key", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("erased_at", BigInteger),
    Index("conversations_by_time", "tenant", "created_at"),
)

# The erasable half of a conversation. Deleting it takes the records along, and makes a turn in flight fail to add more.
vaults = Table(
    "vaults",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("conversation", Text, ForeignKey("conversations.key"), nullable=False, unique=True),
    Column("name", LargeBinary, nullable=False),
    Column("named", Boolean, nullable=False),  # by the client
    Column("user", LargeBinary),
    Column("user_key", Text, index=True),
    Column("salt", LargeBinary, nullable=False),
    Column("project", LargeBinary, index=True),  # the first that a request named
    sqlite_autoincrement=True,
)

turns = Table(
    "turns",
    metadata,
    Column("id", Text, primary_key=True),
    Column("conversation", Text, nullable=False),
    Column("vault", BigInteger),  # null once erased
    Column("parent", Text),
    Column("follows", Text),  # the turn whose view it started from: its parent, or a sibling
    Column("created_at", BigInteger, nullable=False),
    Column("status", Text, nullable=False),
    Column("wire", Text, nullable=False),
    Column("profile", Text, nullable=False),
    Column("client", Text),  # a name from our own list, never the client's text
    Column("purpose", Text),  # null for the main thread, else "subagent", "summary" or "aside"
    Column("run", Text),  # a keyed digest of the id of the `pinfold run` that sent it
    Column("model", LargeBinary),
    Column("messages", Integer, nullable=False),
    Column("rounds", Integer, nullable=False),
    Column("side_calls", Integer, nullable=False),
    Column("window", Integer),
    Column("scale", Float, nullable=False),
    Column("tokens_received", BigInteger, nullable=False),
    Column("tokens_sent", BigInteger),
    Column("tokens_cached", BigInteger),
    # The tokens of all rounds and side calls. Those read from a cache or written to one are part of the prompt's.
    Column("cost_prompt", BigInteger, nullable=False),
    Column("cost_completion", BigInteger, nullable=False),
    _count("cost_cached"),
    _count("cost_written"),
    # The same, estimated for one call with the client's own history and a cache of its own.
    _count("unedited_prompt"),
    _count("unedited_completion"),
    _count("unedited_cached"),
    _count("unedited_written"),
    # Under `observe`, the same for the prompt that the profile would have sent. Its reply is taken to be as long.
    _count("planned_prompt"),
    _count("planned_cached"),
    _count("planned_written"),
    _count("planned_note"),
    # The three in money, at the prices of the day. Null if the served model had none.
    Column("bill", Float),
    Column("bill_unedited", Float),
    Column("bill_planned", Float),
    _count("unpriced_calls"),  # side calls that `bill` leaves out, because their model had no price
    _count("unmetered_calls"),  # calls whose tokens are our own count, because the backend reported none
    # How many events of these kinds the turn had, so that a report need not read them.
    _count("folds"),
    _count("blocked"),
    _count("demoted"),  # pins, at their cap
    _count("observed_folds"),
    _count("observed_blocked"),
    _count("observed_dropped"),  # pins that the client's own history no longer shows
    Column("duration_ms", BigInteger),
    Column("asked", Integer),  # the record before any hidden round
    Column("answered", Integer),  # the last record
    # Keyed digests for finding a parent; erasure clears them.
    Column("owner", Text),  # the key of its conversation's user at the time, else empty
    Column("history_key", LargeBinary),
    Column("reply_key", LargeBinary),
    Column("exact_key", LargeBinary),
    Column("frame_key", LargeBinary),
    Column("call_mark", LargeBinary),
    Column("text_mark", LargeBinary),
    Index("turns_by_conversation", "conversation", "id"),
    Index("turns_by_time", "created_at"),
    Index("turns_by_run", "run", "id", sqlite_where=text("run IS NOT NULL"), postgresql_where=text("run IS NOT NULL")),
    _key_index("history", "history_key"),
    _key_index("reply", "reply_key"),
    _key_index("exact_reply", "reply_key", "exact_key"),
    _key_index("call_mark", "call_mark"),
    _key_index("text_mark", "text_mark"),
)

# One for each commit: a snapshot, as its change from the base record's.
records = Table(
    "records",
    metadata,
    Column("turn", Text, primary_key=True),
    Column("seq", Integer, primary_key=True, autoincrement=False),
    Column("vault", BigInteger, ForeignKey("vaults.id", ondelete="CASCADE"), nullable=False, index=True),
    Column("kind", Text, nullable=False),
    Column("number", Integer, nullable=False),  # of the round or the side call
    Column("base_turn", Text),
    Column("base_seq", Integer),
    Column("head", LargeBinary, nullable=False),  # the digest of the commit's last event
    Column("data", LargeBinary, nullable=False),
)

TROUBLE = text("type IN ('guard.blocked', 'pin.demoted', 'turn.failed')")
"""SQLite uses the index of these events only for a query that repeats this very condition."""

# Triggers that the first migration made refuse to change or delete a row.
events = Table(
    "events",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("conversation", Text),
    Column("turn", Text),
    Column("seq", Integer),  # the record that it was committed with
    Column("created_at", BigInteger, nullable=False),
    Column("type", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("refs", JSON, nullable=False),
    Column("tokens_before", BigInteger),
    Column("tokens_after", BigInteger),
    Column("data", JSON, nullable=False),
    Column("previous", LargeBinary, nullable=False),
    Column("digest", LargeBinary, nullable=False),
    Index("events_by_tenant", "tenant", "id"),
    Index("events_by_conversation", "conversation", "id"),
    Index("events_of_trouble", "tenant", "type", "id", sqlite_where=TROUBLE, postgresql_where=TROUBLE),
    Index(
        "events_outside_turns", "tenant", "id", sqlite_where=text("turn IS NULL"), postgresql_where=text("turn IS NULL")
    ),
)

# What the list of conversations shows and searches. A row is made when the inspector is read, never in a turn.
listings = Table(
    "listings",
    metadata,
    Column("vault", BigInteger, ForeignKey("vaults.id", ondelete="CASCADE"), primary_key=True, autoincrement=False),
    _count("progress"),  # how far the conversation had come when the next two were read
    Column("opening", LargeBinary),
    Column("rule_dropped", Boolean),
    _count("words_progress"),
    Column("words", LargeBinary),
)

pins = Table(
    "pins",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("source", Text, nullable=False),
    Column("scope", Text, nullable=False),  # a conversation's key, else a user's, else a project's, else empty
    Column("user_key", Text),
    Column("status", Text, nullable=False),
    Column("configured", Boolean, nullable=False),  # by the config file, which alone may change it
    Column("version", Integer, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger),
    Column("ended_at", BigInteger),
    Column("salt", LargeBinary, nullable=False),
    Column("name_key", Text),  # a keyed digest of its name, if it has one
    Column("project_key", Text),
    # For a configured pin, the file that owns it, and its path. Before schema 0003, neither was stored.
    Column("file_key", Text),
    Column("file", Text),
    Index("pins_by_scope", "tenant", "scope", "status"),
    # Detected pins far outnumber the registry's. Without `scope` it is no rival to the index above, for a turn's query.
    Index("pins_by_source", "tenant", "source", "status", "created_at"),
)

pin_versions = Table(
    "pin_versions",
    metadata,
    Column("pin", Text, ForeignKey("pins.id", ondelete="CASCADE"), primary_key=True),
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("created_at", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
)

memories = Table(
    "memories",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("user_key", Text, nullable=False),
    # Where it was last written: erasing that conversation erases it too.
    Column("vault", BigInteger, ForeignKey("vaults.id", ondelete="CASCADE"), nullable=False, index=True),
    Column("updated_at", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("memories_by_user", "tenant", "user_key"),
)

# A reply whose calls wait for a person.
holds = Table(
    "holds",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("vault", BigInteger, ForeignKey("vaults.id", ondelete="CASCADE"), nullable=False, index=True),
    Column("calls", LargeBinary, nullable=False),  # their digest, under the vault's salt
    Column("status", Text, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("holds_by_status", "tenant", "status", "id"),
)
