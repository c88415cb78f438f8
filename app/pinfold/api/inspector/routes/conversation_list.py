"""The list of conversations, with its search and filters."""

from typing import Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.inspector import listings
from pinfold.api.inspector.pages import Count, Route, Text, go_to, page
from pinfold.api.inspector.routes.live import stamp_of
from pinfold.api.manage.times import During
from pinfold.core.errors import ApiError
from pinfold.core.message import clean
from pinfold.gateway.costs.report import report
from pinfold.store import conversations, ids
from pinfold.store import listings as store
from pinfold.store.listings import Trouble, Wanted
from pinfold.store.reports import Scope

Last = Literal["", "hour", "day", "week", "month"]

_HOURS = {"hour": 1, "day": 24, "week": 7 * 24, "month": 30 * 24}
_PAGE = 50
_LONGEST_PAGE = 500  # an open page grows at the top, so that its last rows stay
_MOST_WORDS = 32
_FILTERS = ("find", "user", "trouble", "client", "model", "last", "since", "until")

router = APIRouter(route_class=Route)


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
    words = listings.search_terms(query)
    if len(words) > _MOST_WORDS:
        raise ApiError(400, "invalid_request", f"A search may have at most {_MOST_WORDS} words.")
    since = max(period.since or 0, ids.now() - _HOURS[last] * 3600 * 10**6) if last else period.since
    user_key = database.key("user", tenant, user) if user else None
    wanted = Wanted(tenant, words, user_key, trouble, client.replace("\0", " "), model, since, period.until)

    unread = await listings.refresh(gateway, wanted, "words_progress") if words else 0
    if wanted.needs_every_listing:
        unread = max(unread, await listings.refresh(gateway, wanted, "progress"))
    size = _LONGEST_PAGE if oldest else _PAGE
    keys = await database.read(lambda connection: store.keys(connection, wanted, before, oldest, size))
    unfinished = await listings.refresh(gateway, Wanted(tenant), "progress", keys)
    rows = await database.read(lambda connection: store.rows(connection, tenant, keys))
    older = await database.read(lambda c: store.keys(c, wanted, rows[-1].created_at, 0, 1)) if rows else []
    filters = {name: value for name in _FILTERS if (value := request.query_params.get(name, "").strip())}
    return await page(
        request,
        "conversations",
        rows=rows,
        bills=(await report(gateway.services, Scope(tenant, conversations=keys), "conversation")).lines,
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
