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
    client: str | None = None
    purpose: str | None = None
    run: str | None = None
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
    cost_cached: int = 0
    cost_written: int = 0
    unedited_prompt: int = 0
    unedited_completion: int = 0
    unedited_cached: int = 0
    unedited_written: int = 0
    planned_prompt: int = 0
    planned_cached: int = 0
    planned_written: int = 0
    bill: float | None = None
    bill_unedited: float | None = None
    bill_planned: float | None = None
    unpriced_calls: int = 0
    unmetered_calls: int = 0
    folds: int = 0
    blocked: int = 0
    demoted: int = 0
    observed_folds: int = 0
    observed_blocked: int = 0
    observed_dropped: int = 0
    duration_ms: int | None = None
    asked: int | None = None
    answered: int | None = None
    history_key: bytes | None = None
    reply_key: bytes | None = None
    exact_key: bytes | None = None
    frame_key: bytes | None = None
    call_mark: bytes | None = None
    text_mark: bytes | None = None
