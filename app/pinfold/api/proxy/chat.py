"""Chat Completions."""

from collections.abc import AsyncGenerator, AsyncIterator

from fastapi import APIRouter, Request, Response

from pinfold.api.auth import client, gateway_of
from pinfold.api.proxy.replying import TurnResponse
from pinfold.api.reading import read_body, turn_request
from pinfold.core.errors import ApiError
from pinfold.core.json import Json
from pinfold.wire import sse

router = APIRouter(include_in_schema=False)


async def chat_completions(request: Request) -> Response:
    gateway, caller = gateway_of(request), await client(request)
    chat = await gateway.parse(await read_body(request))
    turn = await gateway.open(turn_request(request, caller, chat))
    return TurnResponse(turn, lambda answer: answer.raw, _frames)


# A plain route, as FastAPI has no parameters to work out here and takes its time over them.
router.add_route("/v1/chat/completions", chat_completions, ["POST"])


async def _frames(chunks: AsyncIterator[Json]) -> AsyncGenerator[bytes, None]:
    try:
        async for chunk in chunks:
            yield sse.frame(chunk)
    except ApiError as error:
        yield sse.frame(error.body())
    yield sse.frame(sse.DONE)
