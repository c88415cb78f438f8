"""Lets an open page learn cheaply that it is out of date."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.inspector.pages import Route, Text
from pinfold.gateway.gateway import Gateway
from pinfold.gateway.request import Caller
from pinfold.store import events

router = APIRouter(route_class=Route)


async def stamp_of(gateway: Gateway, caller: Caller, conversation: str = "") -> str:
    """Changes with the tenant's log, or with one conversation's, given by key. Read it before what the page shows."""
    return await gateway.database.read(lambda connection: events.stamp(connection, caller.tenant, conversation))


@router.get("/stamp")
async def get_stamp(gateway: TheGateway, caller: Admin, conversation: Text = "") -> Response:
    key = conversation if conversation.isascii() and conversation.isprintable() else ""
    return PlainTextResponse(await stamp_of(gateway, caller, key))
