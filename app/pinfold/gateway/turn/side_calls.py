"""Side calls: the probes, summaries and look-aheads that a turn makes besides its rounds."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace
from sqlalchemy import Connection

from pinfold.backends.models import Model
from pinfold.backends.server import Headers, without_client_key
from pinfold.compiler.model_note import Frame
from pinfold.core.context import Context
from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.json import Json, dump
from pinfold.core.message import SYSTEM_ROLES, marker, to_runs
from pinfold.core.threads import compute
from pinfold.core.view import Change, Item
from pinfold.engine.pins import ended_pins
from pinfold.engine.turn import TurnCompiler
from pinfold.gateway.services import Services
from pinfold.gateway.turn.log import TurnLog
from pinfold.gateway.turn.prompt import PromptEncoder, PromptWriter
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.store import events, records
from pinfold.wire.body import Body
from pinfold.wire.chat.reply import Reply
from pinfold.wire.outgoing import Encoded, Outgoing

SECONDS = 120
NOTE = "note"
"""The purpose of a call for a fold's note."""
_PATIENT_SECONDS = 5  # a stream is not opened sooner, since an error can then no longer have its status
_REASONING_TOKENS = 8000
# The client's fields that would shape or reveal a side call's answer as if it were the client's own.
_CLIENTS_OWN = (
    *("seed", "stream", "stream_options", "n", "stop", "logprobs", "top_logprobs", "tool_choice"),
    *("response_format", "structured_outputs", "max_completion_tokens", "request_id"),
)


T = TypeVar("T")


async def _within(seconds: float, call: Awaitable[Reply]) -> Reply:
    try:
        async with asyncio.timeout(seconds):
            return await call
    except TimeoutError:
        raise ApiError(504, "upstream_timeout", f"A side call took more than {seconds:g} seconds.") from None


class SideCaller:
    """Makes a turn's side calls for the engine, and logs each."""

    def __init__(
        self, services: Services, setup: TurnSetup, log: TurnLog, compiler: TurnCompiler, writer: PromptWriter
    ) -> None:
        self._compiler, self._writer = compiler, writer
        self._services, self._setup, self._log = services, setup, log
        self.on_long_wait: Callable[[], object] | None = None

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
        outgoing, encoder = Outgoing(body, is_side_call=True), PromptEncoder(model, self._setup.request.caller.tenant)
        return await encoder.complete(outgoing, encoder.encode(outgoing), partial(self._call, purpose, model, outgoing))

    async def _call(self, purpose: str, model: Model, outgoing: Outgoing, encoded: Encoded) -> Reply:
        call = await self._log.side_sent(purpose, model, outgoing.stored(encoded))
        headers = {**self._headers(model), **call.trace.headers}
        if not outgoing.original:  # with it, the backend refuses any form of request but Codex's own
            headers.pop("x-openai-internal-codex-responses-lite", None)
        seconds = self._services.settings.note_timeout if purpose == NOTE else SECONDS
        try:
            reply = await _within(seconds, model.upstream.complete(encoded, headers, call.failover))
        except ApiError as error:
            await self._log.side_failed(call, error)
            raise
        await self._log.side_completed(call, purpose, reply)
        return reply

    async def look_ahead(self, purpose: str, context: Context, question: str = "", **fields: Any) -> Reply:
        return await self._send_view(purpose, _ending_in(context, question, "rewritten"), fields)

    async def ask_for_note(self, context: Context, question: str, tokens: int, *, may_call: bool = True) -> Reply:
        """The client's tools, its choice among them and its output limit stay, unless they would force a call."""
        chat, size = self._setup.request.chat, self._frame_tokens() + context.size + context.count(question)
        room, context = self._compiler.sizes.side_output(size), self._with_protected_rest(context)
        limit = max(min(max(chat.output_limit or 0, tokens + _REASONING_TOKENS), room), tokens)
        choice = chat.options.get("tool_choice")
        fields: Json = {"tool_choice": choice if may_call and choice in (None, "auto") else "none", "max_tokens": None}
        limit_field = "max_completion_tokens" if chat.options.get("max_completion_tokens") else "max_tokens"
        try:
            return await self._send_view(NOTE, _ending_in(context, question, "asked"), {**fields, limit_field: limit})
        except UpstreamError as error:
            if error.status != 400:
                raise
        # Some templates take no user's message after a result, and the room may have been misjudged.
        return await self._send_view(NOTE, _ending_in(context, question, "rewritten"), {**fields, limit_field: tokens})

    def _with_protected_rest(self, context: Context) -> Context:
        """Adds the system messages and pins of the steps that a view stops short of. At its end, they miss no cache."""
        whole = self._compiler.branch.context
        shown = {item.number for item in context.view}
        rest = [item for item in whole.view if item.number is not None and item.number not in shown]
        added = [item for item in rest if whole.role(item) in SYSTEM_ROLES]
        pinned = {item.numbers[0] for item in rest if item not in added} & {pin.number for pin in whole.pins}
        if pinned:
            added.append(Item(None, "asked", marker("later messages are not shown here"), to_runs(pinned), tokens=1))
        return dataclasses.replace(context, view=(*context.view, *added))

    def room_for_view(self, tokens: int) -> int:
        return self._compiler.sizes.largest_side_prompt(tokens) - self._frame_tokens()

    def _frame_tokens(self) -> int:
        policy = self._compiler.fitter.policy
        offer = policy.offer()
        own = self._compiler.pins.registry_tokens + policy.tokens(offer) - offer.deferred_tokens
        return self._setup.request.chat.frame_tokens + own

    def frame(self) -> Frame:
        chat, pins = self._setup.request.chat, self._compiler.pins
        offered = [tool.name for tool in self._compiler.fitter.policy.offer(eventually=True).tools]
        texts = [*(message.text for message in chat.system), *chat.tools.names, *offered]
        rules = [pin.text for pin in pins.all if not pin.file]
        return Frame("\n".join([*texts, *rules]), (*rules, *ended_pins(self._compiler.branch)))

    @property
    def turn(self) -> str:
        return self._log.row.id

    async def logged_note(self, turn: str) -> Reply | None:
        tenant, conversation = self._setup.request.caller.tenant, self._setup.vault.conversation

        def read(connection: Connection) -> Reply | None:
            calls = events.page(connection, tenant, conversation=conversation, turn=turn, type="side.completed")
            for call in reversed([call for call in calls if call.reason == NOTE]):
                if place := records.find(connection, turn, ("side_reply",), call.data["side"]):
                    return Reply.read(self._services.records.load(connection, place).snapshot.reply[0])
            return None

        return await self._services.database.read(read)

    async def wait(self, job: asyncio.Future[T]) -> T:
        async with asyncio.timeout(self._services.settings.note_timeout):
            await asyncio.wait([job], timeout=_PATIENT_SECONDS)
            if not job.done() and self.on_long_wait:
                self.on_long_wait()
            return await asyncio.shield(job)

    async def _send_view(self, purpose: str, context: Context, fields: Json) -> Reply:
        setup, offer = self._setup, self._compiler.fitter.policy.offer()
        own = {**dict.fromkeys(_CLIENTS_OWN), "max_tokens": self._compiler.sizes.reply_room // 2, **fields}
        if not (offer.tools or setup.request.chat.tools.names):
            own["tool_choice"] = None  # it is refused without tools
        compiled = await compute(setup.inputs.heavy, self._compiler.fitter.builder.build, context, offer, own)
        prompt = await compute(setup.inputs.heavy, self._writer.write, compiled, is_side_call=True)

        async def verified_call(encoded: Encoded) -> Reply:
            await self._writer.verify(replace(prompt, encoded=encoded))
            return await self._call(purpose, setup.model, prompt.outgoing, encoded)

        # It works on a copy of the branch's state: what this view does to signed thinking need not hold for the turn's.
        encoder = PromptEncoder(setup.model, setup.request.caller.tenant, dict(self._writer.encoder.branch_state))
        return await encoder.complete(prompt.outgoing, prompt.encoded, verified_call)


def _ending_in(context: Context, question: str, change: Change) -> Context:
    block = Item(None, change, question, tokens=1)
    return dataclasses.replace(context, view=(*context.view, block)) if question else context
