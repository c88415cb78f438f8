"""A scripted stand-in for a model server. It enforces a window and each API's rules, and records what it is sent."""

import inspect
import json
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from pinfold.compiler.model_note import NOTE_MARKER
from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump
from pinfold.lab.scripted.chat import MODEL, Received, ScriptedApi, ScriptedChat, count, read_message
from pinfold.lab.scripted.messages import ScriptedMessages
from pinfold.lab.scripted.responses import ScriptedResponses
from pinfold.wire.chat.reply import Usage

Answer = str | Json | Response
"""Text, an assistant message, or a response to give as it stands."""
Script = Callable[[Json], Answer | Awaitable[Answer]]


def calling(name: str, **arguments: Any) -> Json:
    """An assistant message with one tool call."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {
        "id": f"call_{secrets.token_urlsafe(24).replace('-', '').replace('_', '')[:16]}",
        "type": "function",
        "function": function,
    }
    return {"role": "assistant", "content": None, "tool_calls": [call]}


class ScriptedBackend:
    """An ASGI app in `app`. It answers from `queue` while that has entries, and from `script` otherwise.

    A request for a fold's note is kept apart, and gets `note`, which by default is of no use.
    Scripts read and answer in chat form, whichever API was spoken. On the Messages and Responses routes, an answer's
    `reasoning_content` becomes signed thinking, which must come back as the real service demands.
    """

    def __init__(self, window: int = 8192, script: Script = lambda _: "Noted.") -> None:
        self.window, self.script = window, script
        self.note: Answer | Script = "Noted."
        self.note_requests: list[Received] = []
        self.queue: deque[Answer | Script] = deque()
        self.received: list[Received] = []
        self.refused: list[Received] = []
        chat, messages, responses = ScriptedChat(), ScriptedMessages(), ScriptedResponses()
        posts = {
            "/tokenize": partial(self._count, chat, "count"),
            "/v1/chat/completions": partial(self._generate, chat),
            "/v1/messages/count_tokens": partial(self._count, messages, "input_tokens"),
            "/v1/messages": partial(self._generate, messages),
            "/v1/responses/input_tokens": partial(self._count, responses, "input_tokens"),
            "/v1/responses": partial(self._generate, responses),
        }
        routes = [Route(path, handler, methods=["POST"]) for path, handler in posts.items()]
        self.app = Starlette(routes=[Route("/v1/models", self._models), *routes])

    def forget(self) -> None:
        self.received.clear()
        self.note_requests.clear()
        self.refused.clear()
        read_message.cache_clear()

    async def _models(self, _: Request) -> Response:
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "pinfold", "max_model_len": self.window}
        return JSONResponse({"object": "list", "data": [model]})

    async def _count(self, api: ScriptedApi, name: str, request: Request) -> Response:
        call = api.receive(await request.body(), dict(request.headers))
        return JSONResponse({name: call.tokens, "max_model_len": self.window})

    async def _generate(self, api: ScriptedApi, request: Request) -> Response:
        try:
            call = api.receive(await request.body(), dict(request.headers))
        except (ApiError, LookupError) as error:
            return JSONResponse({"error": {"message": f"The request is invalid: {error}"}}, 400)
        if refusal := api.refusal(call, self.window):
            self.refused.append(call)
            return refusal
        cached = max((call.shared_tokens(earlier) for earlier in self.received[-4:]), default=0)
        if NOTE_MARKER in call.messages[-1].text:
            self.note_requests.append(call)
            answer = await _answer(self.note, call.body)
        else:
            self.received.append(call)
            answer = await _answer(self.queue.popleft() if self.queue else self.script, call.body)
        if isinstance(answer, Response):
            return answer
        message = {"role": "assistant", "content": answer} if isinstance(answer, str) else answer
        return api.respond(call, message, Usage(call.tokens, read_message(dump(message)).tokens, cached))


async def _answer(source: Answer | Script, body: Json) -> Answer:
    if isinstance(source, str | dict | Response):
        return source
    answer = source(body)
    return await answer if inspect.isawaitable(answer) else answer


__all__ = ["MODEL", "Answer", "Received", "Script", "ScriptedBackend", "calling", "count"]
