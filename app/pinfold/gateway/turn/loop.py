"""The turn loop."""

import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from pinfold.backends import faults
from pinfold.backends.base import chunks
from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.json import Json
from pinfold.gateway.turn.fitting import PromptFitter
from pinfold.gateway.turn.log import Journal
from pinfold.gateway.turn.pins import update_pins
from pinfold.gateway.turn.prompt import Prompt
from pinfold.gateway.turn.side_calls import SideCaller
from pinfold.gateway.turn.sizes import Budget
from pinfold.gateway.turn.state import TurnState
from pinfold.gateway.turn.tool_calls import resolve_tool_calls
from pinfold.store.database import Unavailable
from pinfold.wire.chat.relay import Relay
from pinfold.wire.chat.reply import Reply

log = logging.getLogger(__name__)

MOST_OVERFLOWS = 4


class Turn:
    def __init__(self, state: TurnState, began: float) -> None:
        self.state, self.compiler, self.journal = state, PromptFitter(state), Journal(state, began)
        self.id: str = self.journal.row["id"]
        self.created_at: int = self.journal.row["created_at"] // 10**6
        self.answer: Reply | None = None
        """The completion that the client gets, once the turn has ended well."""
        self._relay = Relay(state.ask.request.wants_usage) if state.ask.request.stream else None
        self._reply = Reply({})
        if state.applies:
            state.work.side = SideCaller(self.compiler, self.journal)

    async def run(self) -> AsyncGenerator[Json | None, None]:
        """For a stream, yields None whenever the backend accepts a round, and the client's chunks. Else nothing."""
        state, journal = self.state, self.journal
        try:
            journal.recorder.found, journal.recorder.demoted = await update_pins(state)
            while True:
                prompt = await self.compiler.compile()
                await journal.sent(prompt)
                try:
                    async with aclosing(self._call(prompt)) as stream:
                        async for chunk in stream:
                            yield chunk
                except UpstreamError as error:
                    await self._recover(error, prompt)
                    continue
                journal.replied(self._reply)
                if answer := await resolve_tool_calls(state, self._reply, prompt):
                    break
                await journal.hidden(self._reply)
                state.work.round += 1
            ending = await self._finish(answer)
        except BaseException as error:
            await self._fail(error)
            raise
        finally:
            state.work.side = None  # a cycle, which would hold the request's body until the next collection
        for chunk in ending:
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
        row = self.journal.row
        return {
            "conversation": self.state.work.vault.name,
            "turn": self.id,
            "tokens-received": str(row["tokens_received"]),
            "tokens-sent": str(row.get("tokens_sent") or 0),
        }

    async def _call(self, prompt: Prompt) -> AsyncGenerator[Json | None, None]:
        async with self.state.model.backend.chat(prompt.body, self.state.ask.headers) as response:
            if not self._relay:
                self._reply = Reply.read(await response.aread())
                return
            self._relay.begin_round(self._withholds(prompt))
            yield None
            async with aclosing(chunks(response)) as stream:
                async for chunk in stream:
                    if shown := self._relay.feed(chunk):
                        yield shown
        if not self._relay.round.finished:
            raise ApiError(502, "upstream_disconnected", "The backend's stream ended without a finish reason.")
        self._reply = self._relay.round.reply()

    def _withholds(self, prompt: Prompt) -> Callable[[str], bool] | None:
        if self.state.guards:
            return lambda _: True  # one blocked call takes the others in its reply with it
        return prompt.tools.__contains__ if prompt.tools else None

    async def _recover(self, error: UpstreamError, prompt: Prompt) -> None:
        """Prepares another try after a refusal that the gateway can mend, and raises any other."""
        state, budget = self.state, self.state.budget
        if state.applies and prompt.tools and not state.work.client_tools and faults.refuses_tools(error):
            state.model.distrust_tools(state.work.tenant)
            state.work.tools_possible = False
            await self.journal.refused(error, "the backend cannot parse tool calls")
        elif state.applies and (overflow := faults.overflow(error)):
            if budget.overflows == MOST_OVERFLOWS:
                cause = (
                    f"This model's maximum context length is {budget.window} tokens, and it refused every compaction."
                )
                raise ApiError(400, "context_length_exceeded", cause)
            if overflow.window and overflow.window < budget.window:
                # Only this conversation takes a refusal's word for it. The others go by what the backend lists.
                state.work.scratch[Budget] = overflow.window
                await state.model.check_window(state.ask.headers)
            budget.refused(overflow, await state.model.count(prompt.body, state.ask.headers))
            await self.journal.refused(error, "the prompt is too long")
        else:
            raise error

    async def _finish(self, answer: Reply) -> list[Json]:
        ending = []
        if self._relay:
            ending = self._relay.close(answer)
            answer = self._relay.seen.reply()
        await self.compiler.review(answer)
        await self.journal.completed(self._reply, answer)
        self.answer = answer
        return ending

    async def _fail(self, error: BaseException) -> None:
        if isinstance(error, Unavailable) or self.journal.recorder.row.get("answered") is not None:
            return
        partial = self._relay.round.reply() if self._relay and self._relay.round.drafts else None
        with suppress(Unavailable, ApiError):
            await self.journal.failed(as_api_error(error, self.id) if isinstance(error, Exception) else None, partial)


def as_api_error(error: Exception, turn: str | None = None) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Unavailable):
        log.error("The database is unavailable.", extra={"facts": {"turn": turn, "cause": str(error)}})
        return ApiError(
            503, "database_unavailable", "The gateway cannot reach its log. Try again shortly.", retry_after="2"
        )
    log.error("An unexpected error.", exc_info=error, extra={"facts": {"turn": turn}})
    return ApiError(500, "internal_error", "The gateway failed unexpectedly. Its own log says where.")
