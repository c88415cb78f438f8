"""Keeps the list's rows up to date: what each user asked, whether a rule was dropped, and the words to search.

The work is done when the list is read, so that a turn pays nothing for it.
"""

import json
import re
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection, Row

from pinfold.api.inspector.display.sides import read_reply
from pinfold.audit import originals
from pinfold.audit.bodies import read_body
from pinfold.audit.needle import Needle, flatten, haystack
from pinfold.core.message import Message
from pinfold.core.snapshot import Snapshot
from pinfold.core.user_text import is_observation, prose_spans
from pinfold.gateway.gateway import Gateway
from pinfold.store import conversations, events, listings, records
from pinfold.store.listings import Part, Wanted
from pinfold.store.pins import Registry

_PATIENCE = 1.5  # seconds for each part; a page says how many conversations are left, and asks again
_OPENING_CHARACTERS = 200
_OPENING_TURNS = 5  # a client may begin with a few requests of its own
_GREETING_CHARACTERS = 12
_COMMAND = re.compile(r"/[\w:-]+")
_TICKET = re.compile(r"<(pr_description|issue_description)>")
_WORD = re.compile(r"[^\W_]+")
_LONGEST_WORD = 100  # longer runs of Latin letters and digits are encoded data
_SLICE = 500_000  # characters in one call of a pattern, which holds the GIL
_PLAIN_TAG = re.compile(r"</?(?:pin|task|user_query|user_request|user_message|query|question)\b[^<>]{0,100}>")


def search_terms(query: str) -> list[bytes]:
    """Each matches the start of a word or, in a script that may have no spaces, any part of one."""
    words = dict.fromkeys(_WORD.findall(flatten(query)) or query.split())
    return [f" {word[:_LONGEST_WORD]}".encode() if word.isascii() else word.encode() for word in words]


async def refresh(gateway: Gateway, wanted: Wanted, part: Part, among: Collection[str] | None = None) -> int:
    """Reads the newest conversations first. Returns how many there was no time for."""

    def read(connection: Connection) -> tuple[dict[int, dict[str, Any]], int]:
        stale, changes = listings.stale(connection, wanted, part, among), {}
        deadline = time.monotonic() + _PATIENCE
        for row in stale:
            reader = _Reader(connection, gateway, wanted.tenant, row)
            changes[row.vault] = {part: row.progress, **(reader.facts() if part == "progress" else reader.words())}
            if time.monotonic() > deadline:
                break
        return changes, len(stale) - len(changes)

    changes, left = await gateway.database.read(read)
    if changes:
        await gateway.database.write(lambda connection: listings.save(connection, changes))
    return left


async def opening_of(gateway: Gateway, tenant: str, key: str) -> str:
    await refresh(gateway, Wanted(tenant), "progress", [key])
    rows = await gateway.database.read(lambda connection: listings.rows(connection, tenant, [key]))
    return str(rows[0].opening.decode()) if rows and rows[0].opening else ""


class _Reader:
    """Of one conversation. It passes over damaged records, which the conversation's own page reports."""

    def __init__(self, connection: Connection, gateway: Gateway, tenant: str, row: Row[Any]) -> None:
        self._connection, self._gateway, self._tenant, self._row = connection, gateway, tenant, row

    def facts(self) -> dict[str, Any]:
        turns = conversations.turn_page(self._connection, self._row.key)
        main = [turn for turn in turns if not turn.purpose and turn.vault] or turns
        snapshots = filter(None, map(self._first_snapshot, main[:_OPENING_TURNS]))
        messages = (originals.parse(raw) for snapshot in snapshots for raw in snapshot.transcript)
        return {"opening": _opening(messages).encode(), "rule_dropped": self._has_dropped_a_rule(main)}

    def words(self) -> dict[str, Any]:
        row, found = self._row, set[str]()
        names = [name.decode() for name in (row.name, row.user) if name]
        for text in {*names, *self._texts()}:
            prepared = haystack(text)
            for start in range(0, len(prepared), _SLICE):  # slices overlap, so that a word on an edge is also whole
                found.update(_WORD.findall(prepared, start, start + _SLICE + _LONGEST_WORD))
        kept = (word for word in found if len(word) <= _LONGEST_WORD or not word.isascii())
        return {"words": " ".join(["", *kept]).encode()}

    def _texts(self) -> Iterator[str]:
        """Every message and reply. System prompts are left out, as they would match in every conversation."""
        for _, base, record in records.walk(self._connection, self._row.vault):
            if isinstance(record, records.Record):
                new = record.snapshot.transcript[len(base.snapshot.transcript) :]
                replies = map(read_reply, record.snapshot.answer)
                yield from (
                    message.body for message in (*map(originals.parse, new), *replies) if isinstance(message, Message)
                )

    def _first_snapshot(self, turn: Row[Any]) -> Snapshot | None:
        with suppress(records.Damaged):
            if place := records.find(self._connection, turn.id, ("sent", "failed"), 0):
                return self._gateway.services.records.load(self._connection, place).snapshot
        return None

    def _has_dropped_a_rule(self, turns: Sequence[Row[Any]]) -> bool:
        """Whether a new history began without a rule of the turns before it. Along a branch, pins are carried."""
        fresh_starts = [turn for turn in turns[1:] if not turn.parent and turn.rounds]
        if not fresh_starts:
            return False
        rules = self._rules({turn.id for turn in turns})
        for turn in fresh_starts:
            expected = [text for arrival, text in rules if arrival < turn.id]
            if expected and (snapshot := self._first_snapshot(turn)):
                sent = map(originals.parse, read_body(snapshot.prompt or snapshot.sent).messages)
                prompt = "\n".join(haystack(message.body) for message in sent)
                if not all(Needle(text).within(prompt) for text in expected):
                    return True
        return False

    def _rules(self, turns: Collection[str]) -> list[tuple[str, str]]:
        """The active pins that were found in these turns, each as the turn that brought it and its text."""
        registry = Registry(self._connection, self._gateway.database, self._tenant)
        created = events.page(self._connection, self._tenant, conversation=self._row.key, type="pin.created")
        pins = ((event.turn, registry.get(event.data["pin"])) for event in created if event.turn in turns)
        return [(turn, json.loads(pin.data)["text"]) for turn, pin in pins if pin and pin.status == "active"]


def _opening(messages: Iterable[Message]) -> str:
    """The first thing that the user typed, with the next if that was only a word or two. Else what they pasted."""
    typed, pasted = "", ""
    for text in (message.text for message in messages if message.role == "user"):
        line = _one_line(_request_in(text))
        if line and line not in typed and not _COMMAND.fullmatch(line):
            typed = f"{typed} · {line}" if typed else line
        if len(typed) > _GREETING_CHARACTERS:
            break
        if not pasted and not is_observation(text):
            pasted = _one_line(text)
    return _one_line(typed) or pasted


def _request_in(text: str) -> str:
    """A harness that is handed a ticket wraps it in a tag, and the words around it are the same in every run."""
    if ticket := _TICKET.search(text):
        return text[ticket.end() :].partition(f"</{ticket[1]}>")[0]
    return " ".join(text[start:end] for start, end in prose_spans(text))


def _one_line(text: str) -> str:
    line = " ".join(_PLAIN_TAG.sub(" ", text.lstrip()[: 10 * _OPENING_CHARACTERS]).split())
    return line if len(line) <= _OPENING_CHARACTERS else f"{line[:_OPENING_CHARACTERS]}…"
