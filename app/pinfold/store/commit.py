"""One commit of a turn: a record, its events and the turn's row, written together."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, insert, update

from pinfold.core.events import Event
from pinfold.core.snapshot import Snapshot
from pinfold.store import delta, events, ids
from pinfold.store.conversations import Vault
from pinfold.store.records import Kind, Place, Record
from pinfold.store.statement import Statement
from pinfold.store.tables import records, turns

_INSERT_RECORD = Statement(insert(records))
_INSERT_TURN = Statement(insert(turns))
_UPDATE_TURN = Statement(update(turns).where(turns.c.id == bindparam("turn")))


def salted(vault: Vault, data: bytes) -> str:
    """The salt goes with erasure, which leaves nothing to test a guess against."""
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
        """The last event vouches for the stored data, and for the bytes that went upstream."""
        data, dictionary = delta.encode(snapshot, base.snapshot, base.dictionary)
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
        """`turn` is the whole row at a turn's first commit, and the columns that changed after that."""
        _INSERT_RECORD(connection, self.row)
        if "id" in turn:
            _INSERT_TURN(connection, turn)
        elif turn:
            _UPDATE_TURN(connection, {**turn, "turn": self.row["turn"]})
        events.write(connection, self.events)
