"""The turn loop: fit a prompt, verify it, log it, send it, and go round again until there is a reply for the client."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import NamedTuple

from pinfold.backends import refusals
from pinfold.backends.server import returned_headers
from pinfold.core.errors import ApiError, Unavailable, UpstreamError
from pinfold.core.events import Event
from pinfold.core.json import Json
from pinfold.core.threads import compute
from pinfold.gateway.services import Services
from pinfold.gateway.turn.branch import BranchEditor
from pinfold.gateway.turn.fitting import PromptFitter
from pinfold.gateway.turn.log import TurnLog
from pinfold.gateway.turn.pins import RequiredPins, update_pins
from pinfold.gateway.turn.prompt import Prompt, verify_prompt
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.gateway.turn.side_calls import PolicySideCaller, SideCaller
from pinfold.gateway.turn.sizes import PromptSizes
from pinfold.gateway.turn.tool_calls import ToolCalls, Withholds
from pinfold.wire.chat.reply import Reply
from pinfold.wire.chat.request import is_constrained
from pinfold.wire.chat.stream import Relay
from pinfold.wire.outgoing import Encoded

logger = logging.getLogger(__name__)

# ----------------------------------------------------------------------------------------------------------------------
# Mends the refusals of a backend that another try can get past.

MOST_OVERFLOWS = 4


async def recover(
    error: UpstreamError, prompt: Prompt, setup: TurnSetup, sizes: PromptSizes, fitter: PromptFitter
) -> str:
    """Changes what the next try will send, and returns the cause for the log. Raises a refusal that it cannot mend."""
    cause = await _change_prompt(error, prompt, setup, sizes, fitter) if setup.applies else None
    cause = cause or await compute(setup.heavy, fitter.builder.sender.mend, error, prompt.outgoing, prompt.encoded)
    if not cause:
        raise error
    return cause


async def _change_prompt(
    error: UpstreamError, prompt: Prompt, setup: TurnSetup, sizes: PromptSizes, fitter: PromptFitter
) -> str | None:
    if prompt.tools and not setup.request.chat.tools.names and refusals.refuses_tools(error):
        fitter.policy.withdraw_tools()
        return "the backend cannot parse tool calls"
    known = setup.cache.limits.get((setup.model.name, "media"))
    if (most := refusals.media_limit(error)) and (known is None or most < known):
        setup.cache.limits[setup.model.name, "media"] = most
        return "the prompt has too many images"
    if (overflow := refusals.overflow(error)) and not refusals.output_cap(error, prompt.encoded.body.raw):
        await _shrink(overflow, prompt, setup, sizes)
        return "the prompt is too long"
    if refusals.has_too_many_bytes(error) and fitter.limit_media_bytes():
        return "the prompt's images have too many bytes"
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
    sizes.refused(overflow, await model.count(prompt.encoded, headers))


# ----------------------------------------------------------------------------------------------------------------------
# The turn loop: fit a prompt, verify it, log it, send it, and go round again until there is a reply for the client.


class Turn:
    def __init__(self, services: Services, setup: TurnSetup, began: float) -> None:
        self._services, self._setup = services, setup
        self._branch, self._sizes = BranchEditor(setup, services.parser.count), PromptSizes(setup)
        self._log = TurnLog(services, setup, self._branch, self._sizes, began)
        chat, guarded = setup.request.chat, setup.applies and bool(setup.guards)
        one_document = is_constrained(chat.options)
        self._relay = Relay(chat.wants_usage, guarded=guarded, one_document=one_document) if chat.stream else None
        self._reply = Reply({})
        """The backend's reply in the newest round."""
        self.id = self._log.row.id
        self.created_at = self._log.row.created_at // 10**6
        self.answer: Reply | None = None
        """The completion that the client gets, once the turn has ended well."""
        self.backend_headers: dict[str, str] = {}
        """The newest round's response headers that go on to the client."""

    async def run(self) -> AsyncGenerator[Json | None, None]:
        """For a stream, yields None whenever the backend accepts a round, and the client's chunks. Else nothing."""
        services, setup, branch, sizes, log = self._services, self._setup, self._branch, self._sizes, self._log
        services.running_turns += 1
        try:
            required = await update_pins(setup, branch, sizes, SideCaller(services, setup, log).ask)
            log.pins_updated(required)
            fitter = PromptFitter(services, setup, branch, sizes, required)
            side = PolicySideCaller(services, setup, log, sizes, required, fitter)
            calls = ToolCalls(setup, branch, required, fitter.policy, side, services.parser)
            while True:
                prompt = await fitter.fit(side)
                await compute(setup.heavy, verify_prompt, setup, prompt, required)
                await log.sent(prompt)
                try:
                    async with aclosing(self._send(prompt.encoded, calls.withholds(prompt))) as chunks:
                        async for chunk in chunks:
                            yield chunk
                except UpstreamError as error:
                    await log.refused(error, await recover(error, prompt, setup, sizes, fitter))
                    continue
                fitter.builder.sender.succeeded()
                if warning := sizes.observe(self._reply.usage("prompt_tokens")):
                    branch.log(warning)
                log.replied(self._reply)
                if answer := await calls.resolve(self._reply, prompt):
                    break
                await log.hidden(self._reply)
                branch.round += 1
            answer, last_chunks = self._close(answer)
            await fitter.policy.review(side, answer)
            await log.completed(self._reply, answer)
            self.answer = answer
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
        """A stream's sizes are those of its first round, and estimates."""
        row = self._log.row
        return {
            "conversation": self._setup.vault.name,
            "turn": self.id,
            "tokens-received": str(row.tokens_received),
            "tokens-sent": str(row.tokens_sent or 0),
        }

    async def _send(self, encoded: Encoded, withholds: Withholds | None) -> AsyncGenerator[Json | None, None]:
        """Makes one upstream call, yields what the client may see of it now, and leaves its reply in `_reply`."""
        upstream, headers = self._setup.model.upstream, self._log.upstream_headers
        async with upstream.send(encoded, headers) as response:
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

    def _close(self, answer: Reply) -> tuple[Reply, list[Json]]:
        """All that the client will have been given, over every round, and the chunks that a stream still owes it."""
        if not self._relay:
            return answer, []
        last_chunks = self._relay.close(answer)
        return self._relay.seen.reply(), last_chunks

    async def _fail(self, error: BaseException) -> None:
        if isinstance(error, Unavailable) or self._log.row.answered is not None:
            return
        partial = self._relay.round.reply() if self._relay and self._relay.round.drafts else None
        with suppress(Unavailable, ApiError):
            await self._log.failed(as_api_error(error, self.id) if isinstance(error, Exception) else None, partial)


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
    prompt: Prompt
    required: RequiredPins
    events: list[Event]
    sizes: PromptSizes


async def dry_run(services: Services, setup: TurnSetup) -> DryRun:
    branch, sizes = BranchEditor(setup, services.parser.count), PromptSizes(setup)
    required = await update_pins(setup, branch, sizes)
    prompt = await PromptFitter(services, setup, branch, sizes, required).fit()
    await compute(setup.heavy, verify_prompt, setup, prompt, required)
    return DryRun(prompt, required, branch.take_events(), sizes)
