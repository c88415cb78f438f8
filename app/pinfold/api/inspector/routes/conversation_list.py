"""The list of conversations, with its search and filters, and the rows that spare it reading the log."""

import re
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from sqlalchemy import Connection, Row

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.inspector.pages import Count, Route, Text, go_to, page
from pinfold.api.manage.base import During
from pinfold.audit import originals
from pinfold.audit.report import gather, has_lost_a_rule
from pinfold.audit.trail import haystack, readings, replies_in
from pinfold.compiler.retrieval.terms import plain_letters
from pinfold.core.errors import ApiError
from pinfold.core.message import Message, clean
from pinfold.core.snapshot import Snapshot
from pinfold.core.user_text import is_observation, prose_spans
from pinfold.gateway.costs.report import report
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.request import Caller
from pinfold.store import conversations, events, ids, listings, records
from pinfold.store.listings import Part, Trouble, Wanted
from pinfold.store.reports import PERIOD_MICROSECONDS, ReportFilter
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
_HALF_PASSAGE = re.compile(r".{1,120}(?:\W|$)|.{1,120}")
_PLAIN_TAG = re.compile(r"</?(?:pin|task|user_query|user_request|user_message|query|question)\b[^<>]{0,100}>")


def search_terms(query: str) -> list[bytes]:
    """Each matches the start of a word or, in a script that may have no spaces, any part of one."""
    words = dict.fromkeys(_WORD.findall(plain_letters(query)) or query.split())
    return [f" {word[:_LONGEST_WORD]}".encode() if word.isascii() else word.encode() for word in words]


def stored_texts(connection: Connection, vault: int) -> Iterator[str]:
    """Every message, reply and error. System prompts are left out, as they would match in every conversation."""
    for row, base, record in records.walk(connection, vault):
        if isinstance(record, records.Record):
            new = map(originals.parse, record.snapshot.transcript[len(base.snapshot.transcript) :])
            replies = replies_in(record.snapshot) if row.kind in ("reply", "failed") else []
            yield from (said if isinstance(said, str) else said.body for said in (*new, *replies))


def passages(texts: Iterable[str], query: str) -> list[str]:
    """What a search found: the passage with the most of its words, and then one for each word that is left."""
    wanted, found = {term.decode() for term in search_terms(query)}, dict[frozenset[str], str]()

    def among(text: str) -> frozenset[str]:
        words = " ".join(["", *_WORD.findall(plain_letters(text))])
        return frozenset(term for term in wanted if term in words)

    # The last reading is the plainest. An earlier one may have a word that undoing escapes took apart.
    decoded = (reading for text in texts for reading in reversed(list(readings(text))))
    for line in (line for text in decoded if among(text) for line in text.split("\n") if among(line)):
        for piece in _pieces(line.strip()):
            found.setdefault(among(piece), piece)
        if frozenset(wanted) in found:
            break
    chosen = []
    while found and wanted & (best := max(found, key=lambda terms: len(terms & wanted))):
        chosen.append(found[best])
        wanted -= best
    return chosen


def _pieces(line: str) -> Iterator[str]:
    """A line, or else overlapping parts of it that are short enough to read."""
    halves = [half[0] for half in _HALF_PASSAGE.finditer(line)]
    return ("".join(halves[at : at + 2]).strip() for at in range(max(len(halves) - 1, 1)))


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
        snapshots = filter(None, map(self._first_snapshot, [*main[:_OPENING_TURNS], *main[_OPENING_TURNS:][-1:]]))
        messages = (originals.parse(raw) for snapshot in snapshots for raw in snapshot.transcript)
        lost = has_lost_a_rule(*gather(self._connection, self._tenant, self._row.key))
        return {"opening": _opening(messages).encode(), "rule_dropped": lost}

    def words(self) -> dict[str, Any]:
        row, found = self._row, set[str]()
        names = [name.decode() for name in (row.name, row.user) if name]
        for text in {*names, *stored_texts(self._connection, row.vault)}:
            prepared = plain_letters(haystack(text))
            for start in range(0, len(prepared), _SLICE):  # slices overlap, so that a word on an edge is also whole
                found.update(_WORD.findall(prepared, start, start + _SLICE + _LONGEST_WORD))
        kept = (word for word in found if len(word) <= _LONGEST_WORD or not word.isascii())
        return {"words": " ".join(["", *kept]).encode()}

    def _first_snapshot(self, turn: Row[Any]) -> Snapshot | None:
        with suppress(records.Damaged):
            if place := records.find(self._connection, turn.id, ("sent", "reply", "failed"), 0):
                return self._gateway.services.records.load(self._connection, place).snapshot
        return None


def _opening(messages: Iterable[Message]) -> str:
    """The first thing that the user typed, with the next if that was only a word or two. Else what they pasted."""
    typed, pasted, reported = "", "", ""
    for text in (message.text for message in messages if message.role == "user"):
        line = _one_line(_request_in(text))
        if line and line not in typed and not _COMMAND.fullmatch(line):
            typed = f"{typed} · {line}" if typed else line
        if len(typed) > _GREETING_CHARACTERS:
            break
        if not pasted and not is_observation(text):
            pasted = _one_line(text)
        reported = reported or _one_line(text)  # it reads like a tool's output, but a person may have sent it
    return _one_line(typed) or pasted or reported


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

Last = Literal["", "hour", "today", "day", "week", "month"]

_HOURS = {"hour": 1, "day": 24, "week": 7 * 24, "month": 30 * 24}
_PAGE = 50
_LONGEST_PAGE = 500  # an open page grows at the top, so that its last rows stay
_MOST_WORDS = 32
_FILTERS = ("find", "project", "user", "trouble", "client", "model", "last", "since", "until")


def _start_of(last: Last) -> int:
    now = ids.now()
    return now - (now % PERIOD_MICROSECONDS["day"] if last == "today" else _HOURS[last] * PERIOD_MICROSECONDS["hour"])


@router.get("/")
async def list_conversations(
    request: Request,
    gateway: TheGateway,
    caller: Admin,
    period: During,
    find: Text = "",
    project: Text = "",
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
    since = max(period.since or 0, _start_of(last)) if last else period.since
    user_key = Scope(tenant, user=user).keys(database).user
    wanted = Wanted(tenant, words, user_key, trouble, client.replace("\0", " "), model, since, period.until, project)

    unread = await refresh(gateway, wanted, "words_progress") if words else 0
    if wanted.needs_every_listing:
        unread = max(unread, await refresh(gateway, wanted, "progress"))
    size = _LONGEST_PAGE if oldest else _PAGE
    keys = await database.read(lambda connection: listings.keys(connection, wanted, before, oldest, size))
    unfinished = await refresh(gateway, Wanted(tenant), "progress", keys)
    rows = await database.read(lambda connection: listings.rows(connection, tenant, keys))
    older = await database.read(lambda c: listings.keys(c, wanted, rows[-1].active_at, 0, 1)) if rows else []
    filters = {name: value for name in _FILTERS if (value := request.query_params.get(name, "").strip())}
    return await page(
        request,
        "conversations",
        rows=rows,
        bills=(await report(gateway.services, ReportFilter(tenant, conversations=keys), "conversation")).lines,
        menus=await database.read(lambda connection: listings.menus(connection, tenant)),
        filters=filters,
        period=period,
        url=f"/ui/?{urlencode(filters)}",
        before=before,
        has_older=bool(older),
        unread=unread,
        stamp="" if unread or unfinished else stamp,
        origin=str(request.base_url),
    )
