"""A conversation's stored messages, over all its branches."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from sqlalchemy import Connection

from pinfold.compiler.retrieval.index import search as searching
from pinfold.core.message import Message
from pinfold.core.refs import Ref
from pinfold.store.records import Damaged, walk
from pinfold.wire.chat.message import parse_message


class Original(NamedTuple):
    number: int
    turn: str
    """Where it first appeared."""
    message: Message


class OriginalMatch(NamedTuple):
    ref: str
    original: Original
    lines: Sequence[searching.Line]


def parse(raw: bytes) -> Message:
    """Without counting, and without filling the cache of live conversations."""
    return parse_message(raw, lambda _: 0)


def originals(connection: Connection, vault: int) -> list[Original]:
    """Oldest first. Branches number their messages alike, so one number can occur several times."""
    first: dict[tuple[int, bytes], str] = {}
    for row, base, record in walk(connection, vault):
        if not isinstance(record, Damaged):
            start = len(base.snapshot.transcript)
            for entry in enumerate(record.snapshot.transcript[start:], start):
                first[entry] = min(row.turn, first.get(entry, row.turn))
    found = (Original(number, turn, parse(raw)) for (number, raw), turn in first.items())
    return sorted(found, key=lambda original: (original.turn, original.number))


def newest(stored: Sequence[Original]) -> dict[int, Original]:
    """What a ref means when it names no turn."""
    return {original.number: original for original in stored}


def search(stored: Sequence[Original], query: str, limit: int) -> list[OriginalMatch]:
    """The messages that hold the exact text, oldest first; if there are none, the best matches for its words."""
    texts = [original.message.body for original in stored]
    needle = query.casefold()
    holding = islice((index for index, text in enumerate(texts) if needle in text.casefold()), limit)
    exact = [hit for index in holding for hit in searching.find({index: texts[index]}, query, 20).hits[:1]]
    usual = newest(stored)
    matches = []
    for hit in exact or searching.search(texts, query, limit):
        original = stored[hit.ref.number]
        ref = str(Ref(original.number)) + ("" if usual[original.number] is original else f"@{original.turn}")
        matches.append(OriginalMatch(ref, original, hit.lines))
    return matches
