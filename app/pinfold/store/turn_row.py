"""A row of the `turns` table, while its turn is running."""

from typing import Literal

from msgspec import Struct

Status = Literal["open", "completed", "failed", "cancelled"]


class TurnRow(Struct, kw_only=True):
    """`tables.py` says what each column means."""

    id: str
    conversation: str
    vault: int
    parent: str | None
    follows: str | None
    created_at: int
    status: Status = "open"
    wire: str
    profile: str
    model: bytes
    messages: int
    rounds: int = 0
    side_calls: int = 0
    window: int | None
    scale: float
    tokens_received: int
    tokens_sent: int | None = None
    tokens_cached: int | None = None
    cost_prompt: int = 0
    cost_completion: int = 0
    duration_ms: int | None = None
    asked: int | None = None
    answered: int | None = None
    history_key: bytes | None = None
    reply_key: bytes | None = None
    exact_key: bytes | None = None
    frame_key: bytes | None = None
    call_mark: bytes | None = None
    text_mark: bytes | None = None
