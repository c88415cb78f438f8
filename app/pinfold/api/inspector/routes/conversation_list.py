"""The list of conversations, with its search and filters, and the rows that spare it reading the log."""

import json
import re
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from sqlalchemy import Connection, Row

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.inspector.display.sides import read_reply
from pinfold.api.inspector.pages import Count, Route, Text, go_to, page
from pinfold.api.manage.base import During
from pinfold.audit import originals
from pinfold.audit.commits import read_body
from pinfold.audit.trail import Needle, flatten, haystack
from pinfold.core.errors import ApiError
from pinfold.core.message import Message, clean
from pinfold.core.snapshot import Snapshot
from pinfold.core.user_text import is_observation, prose_spans
from pinfold.gateway.costs.report import report
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.request import Caller
from pinfold.store import conversations, events, ids, listings, records
from pinfold.store import listings as store
from pinfold.store.listings import Part, Trouble, Wanted
from pinfold.store.pins import Registry
from pinfold.store.reports import ReportFilter
from pinfold.store.scope import Scope

# ----------------------------------------------------------------------------------------------------------------------
# Keeps the list's rows up to date: what each user asked, whether a rule was dropped, and the words to search.
#
# The work is done when the list is read, so that a turn pays nothing for it.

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


async def refresh(gateway: GatewayCore, wanted: Wanted, part: Part, among: Collection[str] | None = None) -> int:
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


async def opening_of(gateway: GatewayCore, tenant: str, key: str) -> str:
    await refresh(gateway, Wanted(tenant), "progress", [key])
    rows = await gateway.database.read(lambda connection: listings.rows(connection, tenant, [key]))
    return str(rows[0].opening.decode()) if rows and rows[0].opening else ""


class _Reader:
    """Of one conversation. It passes over damaged records, which the conversation's own page reports."""

    def __init__(self, connection: Connection, gateway: GatewayCore, tenant: str, row: Row[Any]) -> None:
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


# ----------------------------------------------------------------------------------------------------------------------
# Lets an open page learn cheaply that it is out of date.

router = APIRouter(route_class=Route)


async def stamp_of(gateway: GatewayCore, caller: Caller, conversation: str = "") -> str:
    """Changes with the tenant's log, or with one conversation's, given by key. Read it before what the page shows."""
    return await gateway.database.read(lambda connection: events.stamp(connection, caller.tenant, conversation))


@router.get("/stamp")
async def get_stamp(gateway: TheGateway, caller: Admin, conversation: Text = "") -> Response:
    key = conversation if conversation.isascii() and conversation.isprintable() else ""
    return PlainTextResponse(await stamp_of(gateway, caller, key))


# ----------------------------------------------------------------------------------------------------------------------
# The list of conversations, with its search and filters.

Last = Literal["", "hour", "day", "week", "month"]

_HOURS = {"hour": 1, "day": 24, "week": 7 * 24, "month": 30 * 24}
_PAGE = 50
_LONGEST_PAGE = 500  # an open page grows at the top, so that its last rows stay
_MOST_WORDS = 32
_FILTERS = ("find", "user", "trouble", "client", "model", "last", "since", "until")


@router.get("/")
async def list_conversations(
    request: Request,
    gateway: TheGateway,
    caller: Admin,
    period: During,
    find: Text = "",
    user: Text = "",
    trouble: Trouble = "",
    client: Text = "",
    model: Text = "",
    last: Last = "",
    before: Count = 0,
    oldest: Count = 0,
) -> Response:
    database, tenant, query = gateway.database, caller.tenant, clean(find).strip()
    stamp = await stamp_of(gateway, caller)

    def jump(connection: Connection) -> str | None:
        if row := conversations.find(connection, database, tenant, query):
            return f"/ui/conversations/{row.key}"
        turn = conversations.find_turn(connection, tenant, query)
        return f"/ui/turns/{turn.id}" if turn else None

    if query and not oldest and (place := await database.read(jump)):
        return go_to(place)
    words = search_terms(query)
    if len(words) > _MOST_WORDS:
        raise ApiError(400, "invalid_request", f"A search may have at most {_MOST_WORDS} words.")
    since = max(period.since or 0, ids.now() - _HOURS[last] * 3600 * 10**6) if last else period.since
    user_key = Scope(tenant, user=user).keys(database).user
    wanted = Wanted(tenant, words, user_key, trouble, client.replace("\0", " "), model, since, period.until)

    unread = await refresh(gateway, wanted, "words_progress") if words else 0
    if wanted.needs_every_listing:
        unread = max(unread, await refresh(gateway, wanted, "progress"))
    size = _LONGEST_PAGE if oldest else _PAGE
    keys = await database.read(lambda connection: store.keys(connection, wanted, before, oldest, size))
    unfinished = await refresh(gateway, Wanted(tenant), "progress", keys)
    rows = await database.read(lambda connection: store.rows(connection, tenant, keys))
    older = await database.read(lambda c: store.keys(c, wanted, rows[-1].created_at, 0, 1)) if rows else []
    filters = {name: value for name in _FILTERS if (value := request.query_params.get(name, "").strip())}
    return await page(
        request,
        "conversations",
        rows=rows,
        bills=(await report(gateway.services, ReportFilter(tenant, conversations=keys), "conversation")).lines,
        menus=await database.read(lambda connection: store.recent_clients_and_models(connection, tenant)),
        filters=filters,
        period=period,
        url=f"/ui/?{urlencode(filters)}",
        before=before,
        has_older=bool(older),
        unread=unread,
        stamp="" if unread or unfinished else stamp,
        origin=str(request.base_url),
    )
