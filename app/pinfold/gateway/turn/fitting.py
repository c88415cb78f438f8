"""Takes a turn from its policy's proposals to a prompt that fits."""

import logging
from collections.abc import Awaitable
from dataclasses import replace
from functools import lru_cache

from pinfold.compiler.last_resort import force_fit
from pinfold.compiler.plan import plan
from pinfold.compiler.render import pin_block
from pinfold.core.context import Context
from pinfold.core.errors import ApiError
from pinfold.core.events import Event
from pinfold.core.json import dump
from pinfold.core.message import Count
from pinfold.core.threads import compute
from pinfold.gateway.turn import prompt as prompts
from pinfold.gateway.turn.prompt import Prompt
from pinfold.gateway.turn.state import TurnState
from pinfold.policies.base import Offer
from pinfold.policies.editor.undo import take_back
from pinfold.store import ids
from pinfold.store.database import Unavailable
from pinfold.wire.chat.reply import Reply

log = logging.getLogger(__name__)

_PLANS = 2  # tries with the default plan, before the last resort alone
_TRIES = 6
_LABEL_TOKENS = 9


@lru_cache(maxsize=64)
def _fixed_tokens(text: str, count: Count) -> int:
    """For the gateway's own text only, so that the cache holds nothing to erase."""
    return count(text)


class PromptFitter:
    def __init__(self, state: TurnState) -> None:
        self.state, self.work, self.budget = state, state.work, state.budget
        self.policy = state.parts.policy(state.profile_name)
        self._weighed_edits = 0 if state.origin.base and not state.origin.trimmed else -1
        self._planned_round = 0 if state.origin.repeats else -1
        count, registry = self.work.context.count, state.in_force.registry
        self._pin_tokens = sum(count(pin_block(registry, placement)) for placement in ("system", "tail"))

    async def compile(self) -> Prompt:
        state = self.state
        if not state.applies:
            await self._observe()
            prompt = prompts.unchanged(state)
        else:
            await self._fit()
            prompt = await compute(state.heavy, prompts.build, state, self.work.context, self.offer())
            await compute(state.heavy, prompts.check, state, prompt)
        self._log_changes(prompt)
        return prompt

    async def _fit(self) -> None:
        await take_back(self.work)
        self._check_protected()
        fits, weighed = await self._weigh(), (self.work.context, self.offer())
        if self._planned_round < self.work.round:  # a retry gets the prompt of the request that it repeats
            self._planned_round = self.work.round
            await self._consult(self.policy.propose(self.work))
        if fits and weighed == (self.work.context, self.offer()):
            return
        for attempt in range(_TRIES):
            if await self._weigh(slack=0.04 * attempt):
                return
            if attempt < _PLANS:
                self.work.apply_all(await compute(True, plan, self.work.context, self.state.profile))
            self.work.apply_all(await compute(True, force_fit, self.work.context))
        if not await self._weigh():
            raise self._too_large()

    async def review(self, answer: Reply) -> None:
        if self.state.applies:
            await self._consult(self.policy.review(self.work, answer))

    async def _consult(self, policy_call: Awaitable[None]) -> None:
        try:
            await policy_call
        except Unavailable:
            raise
        except Exception as error:
            log.error("A policy failed, and the default plan takes over.", exc_info=error)
            self.work.events.append(Event("policy.failed", f"policy:{self.state.profile.policy}", type(error).__name__))

    async def _observe(self) -> None:
        """Plans as usual, to log what would be done. Nothing here may fail the request."""
        start = len(self.work.events)
        if self.state.profile.mode == "observe" and self.budget.window:
            try:
                await self._fit()
            except ApiError as error:
                self.work.events.append(Event("request.refused", "gateway", error.code))
        would = self.work.events[start:]
        self.work.events[start:] = [event.observed() for event in would]
        self.budget.gauge = None
        self.budget.project(self.state.ask.request.tokens, edited=True)

    def offer(self, *, eventually: bool = False) -> Offer:
        """What the policy offers, less what this request cannot take. `eventually` is as if there had been an edit."""
        offer, work = self.policy.offer(self.work), self.work
        if not offer.tools:
            return offer
        # A client's tool of the same name wins.
        offer = replace(offer, tools=[tool for tool in offer.tools if tool.name not in work.client_tools])
        if offer.once_edited and not (eventually or self.state.edited):
            return Offer()
        if work.tools_possible and not (offer.once_edited and self._crowds(offer)):
            return offer
        may_still_call = work.client_tools and self.state.profile.proxy_tools and self.state.profile.max_rounds > 1
        return Offer(unlisted=offer.tools) if may_still_call else Offer()

    def _crowds(self, offer: Offer) -> bool:
        return (
            self._offer_tokens(offer) * 3 > self.budget.window - self.state.ask.request.frame_tokens - self._pin_tokens
        )

    def _offer_tokens(self, offer: Offer) -> int:
        text = offer.instructions + (dump([tool.definition for tool in offer.tools]).decode() if offer.tools else "")
        context = self.work.context
        return _fixed_tokens(text, context.count) + _LABEL_TOKENS * offer.labels * (len(context.view) // 2 + 1)

    async def _weigh(self, slack: float = 0) -> bool:
        """Sizes the prompt as it stands, gives the view its budget, and says whether it fits."""
        state, context, budget = self.state, self.work.context, self.budget
        offer, coming = self.offer(), self.offer(eventually=True)
        offered = self._offer_tokens(offer)
        counted = state.ask.request.frame_tokens + self._pin_tokens + offered + context.size
        budget.project(counted, edited=self._weighed_edits != self.work.edits)
        self._weighed_edits = self.work.edits
        if budget.in_doubt and state.applies and state.model.can_count:
            prompt = await compute(state.heavy, prompts.build, state, context, offer)
            if size := await state.model.count(prompt.body, state.ask.headers):
                budget.settle(size)
        budget.caution = state.model.caution
        room = context.size + budget.spare() - (self._offer_tokens(coming) - offered)
        readable = any(tool.name == "readChunk" for tool in coming.tools) and self.work.may_call_tools
        self.work.context = context.budgeted(int(room * (1 - slack)), readable)
        return budget.size <= budget.limit

    def _protected(self) -> dict[str, int]:
        context, request = self.work.context, self.state.ask.request
        fixed = context.fixed
        return {
            "system messages": request.frame_tokens - request.tools.tokens + _tokens(context, fixed),
            "tools": request.tools.tokens,
            "registry pins": self._pin_tokens,
            "marked and detected pins": context.carried_tokens(
                [pin for pin in context.pins if pin.number not in fixed]
            ),
        }

    def _check_protected(self) -> None:
        """Spares planning where no plan can help. Anything closer is settled by trying."""
        self.budget.protected = sum(self._protected().values())
        if self.budget.protected > 2 * self.budget.window:
            raise self._too_large()

    def _too_large(self) -> ApiError:
        budget = self.budget
        sizes = {**self._protected(), "the profile's own tools": self._offer_tokens(self.offer())}
        parts = ", ".join(f"{name} {round(size * budget.ratio)}" for name, size in sizes.items() if size)
        fix = "raise the budget that the request or its profile sets" if budget.limit == budget.ceiling else ""
        cause = (
            f"The protected context leaves no room for the conversation. In tokens: {parts or 'none'}. The prompt may "
            f"have {budget.limit}, in a window of {budget.window}. Shorten or release pins, or "
            f"{fix or 'use a larger window'}."
        )
        return ApiError(400, "protected_context_too_large", cause)

    def _log_changes(self, prompt: Prompt) -> None:
        """A change is logged when it starts, differs or stops, not again on every turn that it holds for."""
        before, now = self.state.standing, {}
        for name, reason, data in prompt.changes:
            now[name] = ids.digest(b"", dump(data), size=6).hex()
            if before.get(name) != now[name]:
                facts = {key: value for key, value in data.items() if key != "refs"}
                self.work.events.append(
                    Event(f"request.{name}", "gateway", reason, tuple(data.get("refs", ())), data=facts)
                )
        if "pinned" in before and "pinned" not in now:
            self.work.events.append(Event("request.pinned", "gateway", "no pin is added any more", data={"pins": []}))
        self.state.standing = now


def _tokens(context: Context, numbers: frozenset[int]) -> int:
    return sum(context.transcript[number].tokens for number in numbers)
