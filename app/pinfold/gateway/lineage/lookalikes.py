"""Keeps a conversation's guards in force when its requests cannot be told from those of another.

Strangers can share an opening and its reply, so such a request starts a new conversation. It takes along the guards of
every conversation that it may really belong to, but not their text, which may be a stranger's.
"""

from collections.abc import Sequence

from msgspec.structs import replace
from sqlalchemy import Connection

from pinfold.core.pin import Pin
from pinfold.gateway.lineage.history_keys import HistoryKeys
from pinfold.store import pins, relatives

_WITHHELD = "A guard on a conversation that began just as this one did."
_MOST_REPLIES = 400  # keys in one query


def find_lookalikes(connection: Connection, tenant: str, user_key: str | None, keys: HistoryKeys) -> set[str]:
    """The conversations that have a registry pin of their own, and a turn that this history repeats or continues."""
    ends = [index + 1 for index, message in enumerate(keys.history) if message.role == "assistant"]
    starts = [end - 1 for end in ends] + [len(keys.history)]
    reply_keys, history_keys = (keys.prefixes(_both_ends(depths)).values() for depths in (ends, starts))
    return relatives.pinned_conversations(connection, tenant, user_key, list(reply_keys), list(history_keys))


def guards_of(connection: Connection, tenant: str, user_key: str | None, conversations: Sequence[str]) -> list[Pin]:
    """Read for every request, so that a release holds at once."""
    return [
        replace(pin, text=_WITHHELD)
        for pin in pins.of_conversations(connection, tenant, user_key, conversations)
        if pin.guard
    ]


def _both_ends(depths: list[int]) -> list[int]:
    half = _MOST_REPLIES // 2
    return depths if len(depths) <= _MOST_REPLIES else depths[:half] + depths[-half:]
