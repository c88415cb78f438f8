"""Traces a text through one conversation's prompts."""

import asyncio

from fastapi import APIRouter, Request, Response

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.inspector.display.highlight import Highlighter
from pinfold.api.inspector.display.outline import Outline
from pinfold.api.inspector.pages import Route, Text, page
from pinfold.api.inspector.routes.conversation import find
from pinfold.api.manage.audit import examine_evidence
from pinfold.api.manage.base import erased
from pinfold.audit import originals, trail
from pinfold.audit.absences import grouped
from pinfold.core.message import clean

_MOST_SOURCES = 20
_MOST_NEAR = 8

router = APIRouter(route_class=Route)


@router.get("/conversations/{conversation}/search")
async def trace(request: Request, conversation: str, gateway: TheGateway, caller: Admin, q: Text = "") -> Response:
    row, query = await find(gateway, caller, conversation), " ".join(clean(q).split())
    if not row.vault:
        raise erased()
    found, followed = await examine_evidence(
        request, row.key, lambda found: (found, trail.follow(found, query) if query else trail.Trail())
    )
    near: list[originals.OriginalMatch] = []
    if query and not followed.moves and not followed.sources:
        stored = await gateway.database.read(lambda connection: originals.originals(connection, row.vault))
        near = await asyncio.to_thread(originals.search, stored, query, _MOST_NEAR)
    return await page(
        request,
        "trace",
        outline=Outline(row, found.turns, found.events),
        q=query,
        lit=Highlighter(query),
        trail=followed,
        states=dict.fromkeys(followed.present, "present") | dict.fromkeys(followed.absent, "gone"),
        absences=grouped(followed.absent),
        sources=followed.sources[:_MOST_SOURCES],
        near=near,
    )
