"""Side calls: the probes, summaries and look-aheads that a turn makes besides its rounds."""

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from pinfold.backends.models import Model
from pinfold.core.context import Context
from pinfold.core.errors import ApiError
from pinfold.core.events import Event
from pinfold.core.json import Json, dump
from pinfold.core.threads import compute
from pinfold.core.view import Item
from pinfold.gateway.turn import prompt as prompts
from pinfold.gateway.turn.fitting import PromptFitter
from pinfold.gateway.turn.log import Journal
from pinfold.wire.body import Fragments
from pinfold.wire.chat.reply import Reply

SECONDS = 120
# The client's fields that would shape or reveal a side call's answer as if it were the client's own.
_CLIENTS_OWN = (
    *("seed", "stream", "stream_options", "n", "stop", "logprobs", "top_logprobs", "tool_choice"),
    *("response_format", "structured_outputs", "max_completion_tokens", "request_id"),
)


class SideCaller:
    def __init__(self, compiler: PromptFitter, journal: Journal) -> None:
        self._state, self._compiler, self._recorder = compiler.state, compiler, journal.recorder
        self._journal = journal

    async def _model(self) -> Model:
        state, name = self._state, self._state.profile.side_model
        return await state.parts.models.find(name, state.ask.headers) if name else state.model

    async def window(self) -> int:
        model = await self._model()
        return int(await model.window(self._state.ask.headers) / model.scale)

    def spawn(self, job: Coroutine[Any, Any, None]) -> None:
        self._state.parts.spawn(job)

    async def ask(self, purpose: str, messages: Sequence[Json], **fields: Any) -> Reply:
        model = await self._model()
        named = {"model": model.name} if model.name else {}
        return await self._call(
            purpose, model, (dump({**named, "messages": messages, **fields, **self._state.cache_salt}),)
        )

    async def look_ahead(self, purpose: str, context: Context, question: str = "", **fields: Any) -> Reply:
        state = self._state
        if question:
            context = replace(context, view=(*context.view, Item(None, "rewritten", question, tokens=1)))
        own = {**dict.fromkeys(_CLIENTS_OWN), "max_tokens": state.budget.reply_room // 2, **fields}
        offer = self._compiler.offer()
        if not (offer.tools or state.work.client_tools):
            own["tool_choice"] = None  # it is refused without tools
        prompt = await compute(state.heavy, prompts.build, state, context, offer, own)
        await compute(state.heavy, prompts.check, state, prompt)
        return await self._call(purpose, state.model, prompt.fragments)

    async def _call(self, purpose: str, model: Model, sent: Fragments) -> Reply:
        recorder, actor = self._recorder, f"policy:{self._state.profile.policy}"
        number = recorder.row["side_calls"]
        recorder.row["side_calls"] += 1

        def event(type: str, reason: str, **facts: Any) -> list[Event]:
            return [Event(type, actor, reason, data={"side": number, **facts})]

        base = recorder.record
        snapshot = msgspec.structs.replace(base.snapshot, sent=sent, reply=(), answer=())
        asked = await recorder.commit("side_sent", number, snapshot, event("side.sent", purpose), aside=base)
        try:
            reply = await self._fetch(model, b"".join(sent))
        except ApiError as error:
            snapshot = msgspec.structs.replace(snapshot, reply=(dump(error.body()),))
            await recorder.commit("side_reply", number, snapshot, event("side.failed", error.code), aside=asked)
            raise
        snapshot = msgspec.structs.replace(snapshot, reply=(reply.raw,))
        events = event("side.completed", purpose, **self._journal.charge(reply))
        await recorder.commit("side_reply", number, snapshot, events, aside=asked)
        return reply

    async def _fetch(self, model: Model, body: bytes) -> Reply:
        try:
            async with asyncio.timeout(SECONDS), model.backend.chat(body, self._state.ask.headers) as response:
                return Reply.read(await response.aread())
        except TimeoutError:
            raise ApiError(504, "upstream_timeout", f"A side call took more than {SECONDS} seconds.") from None
