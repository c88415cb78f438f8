"""One commit of a turn: its record, its events and its row, written together."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, insert, update

from pinfold.core.events import Event
from pinfold.core.snapshot import Snapshot
from pinfold.store import events, ids
from pinfold.store.conversations import Vault
from pinfold.store.records import Kind, Place, Record, encode
from pinfold.store.statement import CompiledStatement
from pinfold.store.tables import records, turns

# ----------------------------------------------------------------------------------------------------------------------
# A row of the `turns` table, while its turn is running.

Status = Literal["open", "completed", "failed", "cancelled"]


class TurnRow(Struct, kw_only=True):
    """A row of `turns`. `tables.py` says what each column means."""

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
    planned_note: int = 0
    """The output of the note that a planned fold would have had."""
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


# ----------------------------------------------------------------------------------------------------------------------
# One commit of a turn: a record, its events and the turn's row, written together.

_INSERT_RECORD = CompiledStatement(insert(records))
_INSERT_TURN = CompiledStatement(insert(turns))
_UPDATE_TURN = CompiledStatement(update(turns).where(turns.c.id == bindparam("turn")))


def salted(vault: Vault, data: bytes) -> str:
    """A digest under the vault's salt. Erasure deletes the salt, so a guess at the text cannot be tested."""
    return ids.digest(vault.salt, data).hex()


class Commit(Struct, frozen=True):
    record: Record
    row: dict[str, Any]
    events: list[dict[str, Any]]

    @classmethod
    def prepare(
        cls,
        tenant: str,
        vault: Vault,
        place: Place,
        kind: Kind,
        number: int,
        base: Record,
        snapshot: Snapshot,
        drafts: Sequence[Event],
    ) -> "Commit":
        """Encodes a record and seals its events. The last one holds the digests of the record and of the bytes sent."""
        data, dictionary = encode(snapshot, base.snapshot, base.dictionary)
        digests = {"record": salted(vault, data)}
        if kind in ("sent", "side_sent"):
            digests["body"] = ids.RunningDigest(vault.salt).after(snapshot.sent).hex()
        drafts = [*drafts[:-1], replace(drafts[-1], data={**drafts[-1].data, **digests})]
        rows = events.chain(drafts, tenant, vault.conversation, turn=place.turn, seq=place.seq, previous=base.head)
        head = rows[-1]["digest"]
        base_turn, base_seq = base.place or (None, None)
        row = {**place._asdict(), "vault": vault.id, "kind": kind, "number": number, "head": head, "data": data}
        return cls(
            Record(place, snapshot, head, dictionary), {**row, "base_turn": base_turn, "base_seq": base_seq}, rows
        )

    def write(self, connection: Connection, turn: dict[str, Any]) -> None:
        """Stores the commit. `turn` is the whole row at a turn's first commit, and the changed columns after that."""
        _INSERT_RECORD(connection, self.row)
        if "id" in turn:
            _INSERT_TURN(connection, turn)
        elif turn:
            _UPDATE_TURN(connection, {**turn, "turn": self.row["turn"]})
        events.write(connection, self.events)
