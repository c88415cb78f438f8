"""A row of the `turns` table, while its turn is running."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from pinfold.core.events import Event

Status = Literal["open", "completed", "failed", "cancelled"]


class TurnRow(Struct, kw_only=True):
    """`tables.py` says what each column means."""

    id: str
    conversation: str
    vault: int
    owner: str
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


def count_events(row: TurnRow, events: Iterable[Event]) -> None:
    """Adds a commit's events to the counts that reports sum."""
    for event in events:
        match event.type, "observed" in event.data:
            case "edit.folded" | "edit.summarized", False:
                row.folds += 1
            case "edit.folded" | "edit.summarized", True:
                row.observed_folds += 1
            case "guard.blocked", False:
                row.blocked += 1
            case "guard.blocked", True:
                row.observed_blocked += 1
            case "pin.dropped", True:
                row.observed_dropped += 1
            case "pin.demoted", _ if event.actor == "gateway":
                row.demoted += 1
