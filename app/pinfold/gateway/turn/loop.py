"""The turn loop: fit a prompt, verify it, log it, send it, and go round again until there is a reply for the client."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import NamedTuple

from pinfold.backends import refusals
from pinfold.backends.server import Failover, Replica, returned_headers
from pinfold.core.errors import ApiError, Unavailable, UpstreamError
from pinfold.core.events import Event
from pinfold.core.json import Json
from pinfold.core.threads import compute
from pinfold.engine.pins import RequiredPins
from pinfold.engine.sizes import PromptSizes
from pinfold.engine.tool_calls import Withholds
from pinfold.engine.turn import TurnCompiler
from pinfold.gateway.holds import announce_block
from pinfold.gateway.services import Services
from pinfold.gateway.turn.commands import answer_command
from pinfold.gateway.turn.log import TurnLog
from pinfold.gateway.turn.prompt import Prompt, PromptEncoder, PromptWriter
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.gateway.turn.side_calls import SideCaller
from pinfold.wire.api import Api
from pinfold.wire.chat.reply import Reply, Usage
from pinfold.wire.chat.request import is_constrained
from pinfold.wire.chat.stream import Relay, as_chunks
from pinfold.wire.outgoing import Encoded
from pinfold.wire.registry import APIS

logger = logging.getLogger(__name__)

# ----------------------------------------------------------------------------------------------------------------------
# Mends the refusals of a backend that another try can get past.

MOST_OVERFLOWS = 4


async def recover(
    error: UpstreamError, prompt: Prompt, setup: TurnSetup, compiler: TurnCompiler, encoder: PromptEncoder
) -> str:
    """Changes what the next try will send, and returns the cause for the log. Raises a refusal that it cannot mend."""
    cause = await _change_prompt(error, prompt, setup, compiler) if setup.inputs.applies else None
    cause = cause or await compute(setup.inputs.heavy, encoder.mend, error, prompt.outgoing, prompt.encoded)
    if not cause:
        raise error
    return cause


async def _change_prompt(error: UpstreamError, prompt: Prompt, setup: TurnSetup, compiler: TurnCompiler) -> str | None:
    if prompt.compiled.tools and not setup.request.chat.tools.names and refusals.refuses_tools(error):
        compiler.fitter.policy.withdraw_tools()
        return "the backend cannot parse tool calls"
    known = setup.cache.limits.get((setup.model.name, "media"))
    if (most := refusals.media_limit(error)) and (known is None or most < known):
        setup.cache.limits[setup.model.name, "media"] = most
        return "the prompt has too many images"
    if (overflow := refusals.overflow(error)) and not refusals.output_cap(error, prompt.encoded.body.raw):
        await _shrink(overflow, prompt, setup, compiler.sizes)
        return "the prompt is too long"
    if refusals.has_too_many_bytes(error):
        if compiler.fitter.limit_media_bytes():
            return "the prompt's images have too many bytes"
        if compiler.sizes.overflows < MOST_OVERFLOWS and compiler.fitter.limit_text(len(prompt.encoded.body.raw)):
            return "the prompt has too many bytes"
    return None


async def _shrink(overflow: refusals.Overflow, prompt: Prompt, setup: TurnSetup, sizes: PromptSizes) -> None:
    model, headers = setup.model, setup.request.headers
    if sizes.overflows == MOST_OVERFLOWS:
        raise sizes.refused_throughout()
    if overflow.window and overflow.window < sizes.window:
        reported = await model.recheck_window(headers)
        if not reported or reported > overflow.window:
            # Only this conversation takes a refusal's word for it. The others go by what the backend reports.
            setup.cache.limits[model.name, "window"] = overflow.window
    sizes.refused(overflow.window, overflow.prompt_tokens or await model.count(prompt.encoded, headers))


# ----------------------------------------------------------------------------------------------------------------------
# The turn loop: fit a prompt, verify it, log it, send it, and go round again until there is a reply for the client.


class Turn:
    """One request, from its set-up to its stored reply. Nothing happens until `run` is iterated."""

    def __init__(self, services: Services, setup: TurnSetup, began: float) -> None:
        self._services, self._setup = services, setup
        self._compiler = TurnCompiler(setup.inputs)
        self._log = TurnLog(services, setup, self._compiler, began)
        chat = setup.request.chat
        self._relay = Relay(chat.wants_usage, one_document=is_constrained(chat.options)) if chat.stream else None
        self._marks: dict[str, str] = {}
        self._reply = Reply({})
        """The backend's reply in the newest round."""
        self.id = self._log.row.id
        self.created_at = self._log.row.created_at // 10**6
        self.answer: Reply | None = None
        """The completion that the client gets, once the turn has ended well."""
        self.backend_headers: dict[str, str] = {}
        """The newest round's response headers that go on to the client."""

    async def run(self) -> AsyncGenerator[Json | None, None]:
        """Runs the turn and sets `answer`. For a stream it yields chat chunks, and None when the headers may go."""
        services, setup, compiler, log = self._services, self._setup, self._compiler, self._log
        services.running_turns += 1
        try:
            writer = PromptWriter(setup, compiler)
            side = SideCaller(services, setup, log, compiler, writer)
            await compiler.start(side, writer.count)
            log.pins_updated(compiler.pins)
            answer = await self._without_model()
            if self._relay and answer:
                yield None
                for shown in filter(None, map(self._relay.feed, as_chunks(answer))):
                    yield shown
            elif self._relay:
                self._relay.guarded = bool(compiler.calls.rules)
            while not answer:
                if self._relay and not log.row.rounds:
                    async with _fitting(writer, side) as fitted:
                        if not fitted.done():
                            yield None
                        prompt = await fitted
                else:
                    prompt = await writer.next_prompt()
                failover = await log.sent(prompt)
                try:
                    async with aclosing(self._send(failover, prompt)) as chunks:
                        async for chunk in chunks:
                            yield chunk
                except UpstreamError as error:
                    await log.refused(error, await recover(error, prompt, setup, compiler, writer.encoder))
                    continue
                writer.encoder.succeeded()
                answer = await self._judge_reply(prompt)
            last_chunks = await self._finish(answer)
        except BaseException as error:
            await self._fail(error)
            raise
        finally:
            services.running_turns -= 1
        for chunk in last_chunks:
            yield chunk

    async def complete(self) -> Reply:
        """Runs the turn to its end."""
        async for _ in self.run():
            pass
        assert self.answer
        return self.answer

    @property
    def headers(self) -> dict[str, str]:
        """The `X-Pinfold-*` response headers. In a stream, the sizes are estimates for its first round."""
        row = self._log.row
        return {
            "conversation": self._setup.vault.name,
            "turn": self.id,
            "tokens-received": str(row.tokens_received),
            "tokens-sent": str(row.tokens_sent or 0),
            **self._marks,
        }

    def marked(self, last_event: Json) -> Json:
        """A stream's last event, with what its headers were sent too early to say."""
        return {**last_event, "pinfold": self._marks} if self._marks else last_event

    async def _without_model(self) -> Reply | None:
        """The answer to a command of the user's, or a held call that may now go."""
        compiler = self._compiler
        own = await answer_command(self._services, self._setup, compiler) or await compiler.calls.answer_hold()
        if not own:
            return None
        # Claude Code joins the messages that share an id, so a held reply's own cannot come twice.
        head = {"id": f"chatcmpl-{self.id}", "object": "chat.completion", "created": self.created_at}
        self._reply = Reply({**own.completion, **head, "usage": Usage(0).as_chat()})
        return self._reply

    async def _send(self, failover: Failover, prompt: Prompt) -> AsyncGenerator[Json | None, None]:
        """Makes one upstream call. It moves to another replica while the client has been shown nothing of it."""
        withholds, has_shown = self._compiler.calls.withholds(prompt.compiled), False
        while True:
            try:
                async with aclosing(self._send_to(failover.replica, prompt.encoded, withholds)) as chunks:
                    async for chunk in chunks:
                        has_shown = has_shown or _says_something(chunk or {}, APIS[self._setup.request.wire])
                        yield chunk
                return
            except ApiError as error:
                failover.move_on(error, may_repeat=not has_shown)

    async def _send_to(
        self, replica: Replica, encoded: Encoded, withholds: Withholds | None
    ) -> AsyncGenerator[Json | None, None]:
        """Yields what the client may see of a replica's answer now, and leaves its reply in `_reply`."""
        upstream, headers = self._setup.model.upstream, self._log.upstream_headers
        async with upstream.send(replica, encoded, headers) as response:
            self.backend_headers = returned_headers(response)
            if not self._relay:
                self._reply = await upstream.whole(response)
                return
            self._relay.begin_round(withholds)
            yield None
            async with aclosing(upstream.chunks(response)) as chunks:
                async for chunk in chunks:
                    if shown := self._relay.feed(chunk):
                        yield shown
        if not self._relay.round.finished:
            raise ApiError(502, "upstream_disconnected", "The backend's stream ended without a finish reason.")
        self._reply = self._relay.round.reply()

    async def _judge_reply(self, prompt: Prompt) -> Reply | None:
        """The round's reply as the client may have it. None if it is logged as hidden, and another round is due."""
        self._compiler.replied(self._reply)
        self._log.replied(self._reply)
        if not (answer := await self._compiler.resolve(self._reply, prompt.compiled)):
            await self._log.hidden(self._reply)
        return answer

    async def _finish(self, answer: Reply) -> list[Json]:
        """Commits the answer. Returns a stream's last chunks, which the client must not get before that."""
        self._marks = self._compiler.calls.marks
        answer, last_chunks = self._close(answer)
        if self._log.row.rounds:
            await self._compiler.review(answer)
        await self._log.completed(self._reply, answer)
        if pin := self._marks.get("blocked"):
            announce_block(self._services, self._setup.inputs.tenant, self._setup.vault.name, self.id, pin)
        self.answer = answer
        self._compiler.end()
        return last_chunks

    def _close(self, answer: Reply) -> tuple[Reply, list[Json]]:
        """All that the client will have been given, over every round, and the chunks that a stream still owes it."""
        if not self._relay:
            return answer, []
        *chunks, last = self._relay.close(answer)
        return self._relay.seen.reply(), [*chunks, self.marked(last)]

    async def _fail(self, error: BaseException) -> None:
        if isinstance(error, Unavailable) or self._log.row.answered is not None:
            return
        partial = self._relay.round.reply() if self._relay and self._relay.round.drafts else None
        with suppress(Unavailable, ApiError):
            await self._log.failed(as_api_error(error, self.id) if isinstance(error, Exception) else None, partial)


@asynccontextmanager
async def _fitting(writer: PromptWriter, side: SideCaller) -> AsyncIterator[asyncio.Task[Prompt]]:
    """Fits a prompt in a task. Enters when it is done, or sooner if a slow note means that the stream should open."""
    fitted, woken = asyncio.ensure_future(writer.next_prompt()), asyncio.Event()
    side.on_long_wait = woken.set
    fitted.add_done_callback(lambda _: woken.set())
    try:
        await woken.wait()
        yield fitted
    finally:
        if fitted.cancel():
            await asyncio.wait([fitted])


def _says_something(chunk: Json, client_api: Api) -> bool:
    """Whether a chunk has more than the role, which a server may send before it has read the prompt."""
    deltas = (choice.get("delta") or {} for choice in chunk.get("choices") or ())
    has_delta = any(value for delta in deltas for name, value in delta.items() if name != "role")
    return has_delta or client_api.shows_event(chunk)


def as_api_error(error: Exception, turn: str | None = None) -> ApiError:
    """What to tell the client of any error. An unexpected one goes to the process's log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Unavailable):
        logger.error("The database is unavailable.", extra={"facts": {"turn": turn, "cause": str(error)}})
        if error.is_disk_full:
            cause = "The disk that holds the gateway's log is full. Free some space; `retention_days` keeps it free."
            return ApiError(503, "disk_full", cause, retry_after="2")
        return ApiError(
            503, "database_unavailable", "The gateway cannot use its log. Try again shortly.", retry_after="2"
        )
    logger.error("An unexpected error.", exc_info=error, extra={"facts": {"turn": turn}})
    return ApiError(500, "internal_error", "The gateway failed unexpectedly. Its own log says where.")


# ----------------------------------------------------------------------------------------------------------------------
# Works out what a turn would send, without storing anything or calling a model.


class DryRun(NamedTuple):
    """The first prompt that a request would get, with its pins, edits and sizes."""

    prompt: Prompt
    required: RequiredPins
    events: list[Event]
    sizes: PromptSizes


async def dry_run(setup: TurnSetup) -> DryRun:
    compiler = TurnCompiler(setup.inputs)
    writer = PromptWriter(setup, compiler)
    await compiler.start(count=writer.count)
    prompt = await writer.next_prompt()
    return DryRun(prompt, compiler.pins, compiler.branch.take_events(), compiler.sizes)
