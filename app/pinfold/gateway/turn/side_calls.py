"""Side calls: the probes, summaries and look-aheads that a turn makes besides its rounds."""

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from typing import Any

from pinfold.backends.models import Model
from pinfold.backends.server import Headers, without_client_key
from pinfold.core.context import Context
from pinfold.core.errors import ApiError
from pinfold.core.json import Json, dump
from pinfold.core.threads import compute
from pinfold.core.view import Item
from pinfold.gateway.services import Services
from pinfold.gateway.turn.fitting import PromptFitter
from pinfold.gateway.turn.log import TurnLog
from pinfold.gateway.turn.pins import RequiredPins
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.gateway.turn.sizes import PromptSizes
from pinfold.gateway.turn.verification import encode_and_verify
from pinfold.wire.body import Payload
from pinfold.wire.chat.reply import Reply

SECONDS = 120
# The client's fields that would shape or reveal a side call's answer as if it were the client's own.
_CLIENTS_OWN = (
    *("seed", "stream", "stream_options", "n", "stop", "logprobs", "top_logprobs", "tool_choice"),
    *("response_format", "structured_outputs", "max_completion_tokens", "request_id"),
)


class SideCaller:
    """Asks the side model about text that it is given, and logs each call."""

    def __init__(self, services: Services, setup: TurnSetup, log: TurnLog) -> None:
        self._services, self._setup, self._log = services, setup, log

    async def _side_model(self) -> Model:
        setup, name = self._setup, self._setup.profile.side_model
        return await self._services.models.find(name, setup.request.headers) if name else setup.model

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
        named = {"model": model.name} if model.name else {}
        chat = Payload.joined((dump({**named, "messages": messages, **fields, **self._setup.cache_salt}),))
        return await self._call(purpose, model, model.upstream.encode(chat))

    async def _call(self, purpose: str, model: Model, body: Payload) -> Reply:
        call = await self._log.side_sent(purpose, model, body.fragments)
        try:
            reply = await self._fetch(model, body.raw, {**self._headers(model), **call.trace.headers})
        except ApiError as error:
            await self._log.side_failed(call, error)
            raise
        await self._log.side_completed(call, purpose, reply)
        return reply

    async def _fetch(self, model: Model, body: bytes, headers: Headers) -> Reply:
        try:
            async with asyncio.timeout(SECONDS):
                return await model.upstream.complete(body, headers)
        except TimeoutError:
            raise ApiError(504, "upstream_timeout", f"A side call took more than {SECONDS} seconds.") from None


class PolicySideCaller(SideCaller):
    """Can also send a whole view to the served model. That needs the turn's pins, so it is made once they are fixed."""

    def __init__(
        self,
        services: Services,
        setup: TurnSetup,
        log: TurnLog,
        sizes: PromptSizes,
        required: RequiredPins,
        fitter: PromptFitter,
    ) -> None:
        super().__init__(services, setup, log)
        self._sizes, self._required, self._fitter = sizes, required, fitter

    async def look_ahead(self, purpose: str, context: Context, question: str = "", **fields: Any) -> Reply:
        setup, offer = self._setup, self._fitter.policy.offer()
        if question:
            context = replace(context, view=(*context.view, Item(None, "rewritten", question, tokens=1)))
        own = {**dict.fromkeys(_CLIENTS_OWN), "max_tokens": self._sizes.reply_room // 2, **fields}
        if not (offer.tools or setup.request.chat.tools.names):
            own["tool_choice"] = None  # it is refused without tools
        prompt = await compute(setup.heavy, self._fitter.builder.build, context, offer, own)
        body = await compute(setup.heavy, encode_and_verify, setup, prompt, self._required)
        return await self._call(purpose, setup.model, body)
