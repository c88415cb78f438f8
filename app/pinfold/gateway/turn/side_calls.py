"""Side calls: the probes, summaries and look-aheads that a turn makes besides its rounds."""

import asyncio
import dataclasses
from collections.abc import Coroutine, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from pinfold.backends.models import Model
from pinfold.backends.server import Headers, without_client_key
from pinfold.core.context import Context
from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump
from pinfold.core.threads import compute
from pinfold.core.view import Item
from pinfold.engine.turn import TurnCompiler
from pinfold.gateway.services import Services
from pinfold.gateway.turn.log import TurnLog
from pinfold.gateway.turn.prompt import PromptEncoder, PromptWriter
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.wire.body import Body
from pinfold.wire.chat.reply import Reply
from pinfold.wire.outgoing import Encoded, Outgoing

SECONDS = 120
# The client's fields that would shape or reveal a side call's answer as if it were the client's own.
_CLIENTS_OWN = (
    *("seed", "stream", "stream_options", "n", "stop", "logprobs", "top_logprobs", "tool_choice"),
    *("response_format", "structured_outputs", "max_completion_tokens", "request_id"),
)


class SideCaller:
    """Makes a turn's side calls for the engine, and logs each."""

    def __init__(
        self, services: Services, setup: TurnSetup, log: TurnLog, compiler: TurnCompiler, writer: PromptWriter
    ) -> None:
        self._compiler, self._writer = compiler, writer
        self._services, self._setup, self._log = services, setup, log

    async def _side_model(self) -> Model:
        setup, request, name = self._setup, self._setup.request, self._setup.inputs.profile.side_model
        return await self._services.models.find(name, request.headers, request.wire) if name else setup.model

    def _headers(self, model: Model) -> Headers:
        headers = self._setup.request.headers
        return headers if model.backend is self._setup.model.backend else without_client_key(headers)

    async def window(self) -> int:
        model = await self._side_model()
        return int(await model.window(self._headers(model)) / model.scale)

    def spawn(self, job: Coroutine[Any, Any, None]) -> None:
        self._services.spawn(job)

    async def ask(self, purpose: str, messages: Sequence[Json], **fields: Any) -> Reply:
        model = await self._side_model()
        named = {"model": dump(model.name)} if model.name else {}
        options = {name: dump(value) for name, value in {**fields, **self._setup.inputs.cache_salt}.items()}
        body = Body.of({**named, "messages": b"", **options}, list(map(dump, messages)))
        outgoing, sender = Outgoing(body, is_side_call=True), PromptEncoder(model, self._setup.request.caller.tenant)
        return await sender.complete(outgoing, sender.encode(outgoing), partial(self._call, purpose, model, outgoing))

    async def _call(self, purpose: str, model: Model, outgoing: Outgoing, encoded: Encoded) -> Reply:
        call = await self._log.side_sent(purpose, model, outgoing.stored(encoded))
        headers = {**self._headers(model), **call.trace.headers}
        if not outgoing.original:  # with it, the backend refuses any form of request but Codex's own
            headers.pop("x-openai-internal-codex-responses-lite", None)
        try:
            reply = await self._fetch(model, encoded, headers)
        except ApiError as error:
            await self._log.side_failed(call, error)
            raise
        await self._log.side_completed(call, purpose, reply)
        return reply

    async def _fetch(self, model: Model, encoded: Encoded, headers: Headers) -> Reply:
        try:
            async with asyncio.timeout(SECONDS):
                return await model.upstream.complete(encoded, headers)
        except TimeoutError:
            raise ApiError(504, "upstream_timeout", f"A side call took more than {SECONDS} seconds.") from None

    async def look_ahead(self, purpose: str, context: Context, question: str = "", **fields: Any) -> Reply:
        setup, offer = self._setup, self._compiler.fitter.policy.offer()
        if question:
            context = dataclasses.replace(context, view=(*context.view, Item(None, "rewritten", question, tokens=1)))
        own = {**dict.fromkeys(_CLIENTS_OWN), "max_tokens": self._compiler.sizes.reply_room // 2, **fields}
        if not (offer.tools or setup.request.chat.tools.names):
            own["tool_choice"] = None  # it is refused without tools
        compiled = await compute(setup.inputs.heavy, self._compiler.fitter.builder.build, context, offer, own)
        prompt = await compute(setup.inputs.heavy, self._writer.write, compiled, is_side_call=True)

        async def verified_call(encoded: Encoded) -> Reply:
            await self._writer.verify(replace(prompt, encoded=encoded))
            return await self._call(purpose, setup.model, prompt.outgoing, encoded)

        # It works on a copy of the branch's state: what this view does to signed thinking need not hold for the turn's.
        sender = PromptEncoder(setup.model, setup.request.caller.tenant, dict(self._writer.sender.branch_state))
        return await sender.complete(prompt.outgoing, prompt.encoded, verified_call)
