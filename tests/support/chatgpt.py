"""A stand-in for the backend that Codex calls with a ChatGPT sign-in. It refuses what users say that one does."""

import json

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from pinfold.lab.scripted.responses import ScriptedResponses

PATH = "/backend-api/codex"
ACCOUNT = "a-made-up-account"
LITE = "x-openai-internal-codex-responses-lite"
_FIELDS = {
    *("model", "input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "text", "store"),
    *("stream", "include", "service_tier", "prompt_cache_key", "client_metadata"),
}


def _faults(body, headers):
    yield from (f"Unsupported parameter: {name}" for name in body.keys() - _FIELDS)
    if body.get("stream") is not True:
        yield "Stream must be set to true"
    if body.get("store") is not False:
        yield "Store must be set to false"
    if LITE in headers and body.get("parallel_tool_calls") is not False:
        yield "X-OpenAI-Internal-Codex-Responses-Lite requires `parallel_tool_calls` to be false."
    if LITE not in headers and not body.get("instructions"):
        yield "Instructions are required"
    if any(item.get("role") == "system" for item in body["input"]):
        yield "System messages are not allowed"
    if headers.get("chatgpt-account-id") != ACCOUNT or not headers.get("authorization"):
        yield "Unauthorized"


class ChatGpt:
    """An ASGI app in `app`, in front of a scripted backend. `catalogue` is Codex's list of models."""

    def __init__(self, backend, catalogue):
        self.backend, self.catalogue, self.refusals = backend, catalogue, []
        self.app = Starlette(
            routes=[
                Route(f"{PATH}/models", self._models),
                Route(f"{PATH}/responses", self._responses, methods=["POST"]),
                Route(f"{PATH}/{{rest:path}}", self._unknown, methods=["POST"]),
            ]
        )

    async def _models(self, request):
        if "client_version" not in request.query_params:
            return JSONResponse({"detail": "client_version is required"}, 400)
        return JSONResponse({"models": self.catalogue})

    async def _responses(self, request):
        if fault := next(_faults(json.loads(await request.body()), request.headers), None):
            self.refusals.append(fault)
            return JSONResponse({"detail": fault}, 400)
        response = await self.backend._generate(ScriptedResponses(), request)
        del response.headers["content-type"]
        return response

    async def _unknown(self, request):
        self.refusals.append(f"There is no {request.url.path}")
        return Response(status_code=404)
