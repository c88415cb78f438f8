"""The client APIs that the gateway serves, and the route that each generates on."""

from functools import partial

from fastapi import APIRouter, Request, Response

from pinfold.api.auth import client
from pinfold.api.proxy.client_format import ChatFormat, ClientFormat
from pinfold.api.proxy.messages import MessagesFormat
from pinfold.api.proxy.replying import TurnResponse
from pinfold.api.proxy.responses import ResponsesFormat
from pinfold.api.reading import read_body

FORMATS: tuple[type[ClientFormat], ...] = (ChatFormat, ResponsesFormat, MessagesFormat)

router = APIRouter(include_in_schema=False)


def format_at(path: str) -> type[ClientFormat]:
    """The format whose errors a caller of this path expects. Chat's serve for all other paths."""
    return next((kind for kind in FORMATS if path.startswith(kind.api.path)), ChatFormat)


async def _generate(kind: type[ClientFormat], request: Request) -> Response:
    client_format = kind(request, await client(request))
    ask = await client_format.with_headers(await client_format.parse(await read_body(request)))
    turn = await client_format.gateway.open(ask)
    return TurnResponse(turn, client_format)


for _kind in FORMATS:
    # Plain routes, as FastAPI has no parameters to work out here and takes its time over them.
    router.add_route(_kind.api.path, partial(_generate, _kind), ["POST"])
