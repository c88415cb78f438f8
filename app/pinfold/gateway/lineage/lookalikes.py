"""Conversations whose requests cannot be told apart: their guards hold in each other, and erasure finds their copies.

Strangers can share an opening and its reply, so such a request starts a new conversation. It takes along the guards of
every conversation that it may really belong to, but not their text, which may be a stranger's. A retry of
an opening starts a new conversation for the same reason.
"""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace
from sqlalchemy import Connection

from pinfold.core.pin import Pin
from pinfold.gateway.lineage.history_keys import HistoryKeys, history_seed, opening_key
from pinfold.gateway.services import Services
from pinfold.store import conversations, pins, relatives
from pinfold.store.records import Damaged, Place

_WITHHELD = "A guard on a conversation that began just as this one did."
_MOST_REPLIES = 400  # keys in one query


def find_lookalikes(
    connection: Connection, tenant: str, user_key: str | None, keys: HistoryKeys, alike: Sequence[str]
) -> set[str]:
    """The conversations that have a registry pin of their own, and are `alike` or share a turn with this history."""
    ends = [index + 1 for index, message in enumerate(keys.history) if message.role == "assistant"]
    starts = [end - 1 for end in ends] + [len(keys.history)]
    reply_keys, history_keys = (keys.prefixes(_both_ends(depths)).values() for depths in (ends, starts))
    return relatives.pinned_conversations(connection, tenant, user_key, list(reply_keys), list(history_keys), alike)


def guards_of(connection: Connection, tenant: str, user_key: str | None, others: Sequence[str]) -> list[Pin]:
    """Read for every request, so that a release holds at once."""
    return [
        replace(pin, text=_WITHHELD) for pin in pins.of_conversations(connection, tenant, user_key, others) if pin.guard
    ]


def abandoned_openings(connection: Connection, services: Services, tenant: str, conversation: str) -> list[str]:
    """The keys of the conversations that hold this one's opening, a reply to it, and nothing else."""
    vault = conversations.find_vault(connection, conversation)
    if not vault or vault.named:
        return []
    turns = conversations.turn_page(connection, conversation, limit=1)
    if not turns or turns[0].asked is None:
        return []
    first, keys = turns[0], {turns[0].history_key}
    # If two tries got the same reply, the conversation began only with the request after them.
    with suppress(Damaged):
        snapshot = services.records.load(connection, Place(first.id, first.asked)).snapshot
        history = map(services.parser.message, snapshot.transcript)
        keys.add(opening_key(history_seed(services.database.secret, tenant), history))
    return relatives.abandoned(connection, conversation, list(keys), first.frame_key)


def _both_ends(depths: list[int]) -> list[int]:
    half = _MOST_REPLIES // 2
    return depths if len(depths) <= _MOST_REPLIES else depths[:half] + depths[-half:]
