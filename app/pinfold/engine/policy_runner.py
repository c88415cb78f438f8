"""Calls a turn's policy, and decides which of its tools the model gets."""

import logging
from collections.abc import Awaitable
from functools import lru_cache

from msgspec.structs import replace

from pinfold.core.errors import Unavailable
from pinfold.core.message import Count
from pinfold.core.threads import compute, is_heavy
from pinfold.engine.branch import BranchEditor
from pinfold.engine.inputs import TurnInputs
from pinfold.policies.base import Offer, PolicyContext, SideCalls
from pinfold.policies.tools.deferred import ToolCatalogue
from pinfold.wire.chat.reply import Reply
from pinfold.wire.chat.request import is_constrained

log = logging.getLogger(__name__)

_LABEL_TOKENS = 9  # of the ref that some profiles put above a message
_MOST_TOOL_SHARE = 1 / 3  # of the room, for tools that the model can do without
_LEAST_ROUNDS_TO_LOAD = 3  # one to load a tool and one to call it, since the last round may only answer


@lru_cache(maxsize=64)
def _fixed_tokens(instructions: str, tools: tuple[bytes, ...], count: Count) -> int:
    """For the gateway's own text only, so that the cache holds nothing to erase."""
    return count(instructions + (f"[{b','.join(tools).decode()}]" if tools else ""))


class PolicyRunner:
    """Runs one turn's policy, and survives its failures.

    `frame_tokens` is the size of the system messages, the client's tools and the registry's pins.
    """

    def __init__(self, inputs: TurnInputs, branch: BranchEditor, window: int, frame_tokens: int) -> None:
        self._inputs, self._branch = inputs, branch
        self._frame_tokens, self._room = frame_tokens, window - frame_tokens
        self._policy, self._parser = inputs.resources.policy, inputs.resources.parser
        self._tools_possible = _tools_possible(inputs)
        self._offer_failed = False
        self._catalogue: ToolCatalogue | None = None

    @property
    def may_call_tools(self) -> bool:
        options = self._inputs.chat.options
        free = options.get("tool_choice") in (None, "auto", "required") and not is_constrained(options)
        return self._tools_possible and free

    @property
    def defers_tools(self) -> bool:
        return self._catalogue is not None and self._tools_possible

    async def list_deferrable_tools(self, room: int) -> None:
        """For `defer_tools`. `room` is the prompt's limit, less the system messages and the registry's pins."""
        profile, tools = self._inputs.profile, self._inputs.chat.tools
        if profile.defer_tools and tools.raw and profile.max_rounds >= _LEAST_ROUNDS_TO_LOAD and not self._catalogue:
            catalogue = await compute(is_heavy(decoded=len(tools.raw)), ToolCatalogue, tools, self._parser, room)
            self._catalogue = catalogue if catalogue.is_worthwhile else None

    def withdraw_tools(self) -> None:
        """For a backend that has shown that it cannot parse tool calls."""
        self._inputs.model.distrust_tools(self._inputs.tenant)
        self._tools_possible = False

    def policy_context(self, side: SideCalls | None = None) -> PolicyContext:
        chat, resources = self._inputs.chat, self._inputs.resources
        return PolicyContext(
            self._branch,
            round=self._branch.round,
            client_tools=chat.tools.names,
            tool_choice=chat.options.get("tool_choice"),
            may_call_tools=self.may_call_tools,
            prepared=resources.prepared,
            retriever=resources.retriever,
            compressor=resources.compressor,
            memories=resources.memories,
            terms=self._inputs.terms,
            frame_tokens=self._frame_tokens,
            side=side,
        )

    async def propose(self, side: SideCalls | None) -> bool:
        """Lets the policy edit the view. Returns False if it failed."""
        return await self.attempt(self._policy.propose(self.policy_context(side)))

    async def review(self, side: SideCalls | None, answer: Reply) -> None:
        if self._inputs.applies:
            await self.attempt(self._policy.review(self.policy_context(side), answer))

    async def attempt(self, optimising: Awaitable[None]) -> bool:
        """Awaits an optimiser's work. A failure is logged and returned as False, so that the turn goes on."""
        try:
            await optimising
        except Unavailable:
            raise
        except Exception as error:
            self._report(error)
            return False
        return True

    def _report(self, error: Exception) -> None:
        log.error("A policy failed, and the turn goes on without it.", exc_info=error)
        self._branch.report_failure(self._inputs.policy_actor, type(error).__name__)

    def _policys_offer(self) -> Offer:
        if not self._offer_failed:
            try:
                return self._policy.offer(self.policy_context())
            except Exception as error:
                self._offer_failed = True
                self._report(error)
        return Offer()

    def offer(self, *, eventually: bool = False) -> Offer:
        """What the policy offers, and the loader of deferred tools. `eventually` is as if there had been an edit."""
        offer, catalogue = self._usable_offer(eventually), self._catalogue
        if catalogue is None:
            return replace(offer, deferral=None) if offer.deferral else offer
        if not self._tools_possible:
            return replace(offer, unlisted=[*offer.unlisted, catalogue.loader], deferral=None)
        choice = self._inputs.chat.options.get("tool_choice")
        must_call = choice == "required" and self._inputs.is_last_round(self._branch.round)
        deferral = catalogue.deferral(self._branch.context.transcript, choice, must_call=must_call)
        return replace(offer, tools=[catalogue.loader, *offer.tools], deferral=deferral)

    def _usable_offer(self, eventually: bool) -> Offer:
        """What the policy offers, less what this request cannot take."""
        offer, profile = self._policys_offer(), self._inputs.profile
        if not offer.tools:
            return offer
        if offer.once_edited and not (eventually or self._branch.edited):
            return Offer()
        client_tools = self._inputs.chat.tools.names  # one of the same name wins
        offer = replace(offer, tools=[tool for tool in offer.tools if tool.name not in client_tools])
        room = self._room + (self._catalogue.deferrable_tokens if self._catalogue else 0)
        too_large = offer.once_edited and self.tokens(offer) > _MOST_TOOL_SHARE * room
        if self._tools_possible and not too_large:
            return offer
        may_still_call = client_tools and profile.proxy_tools and profile.max_rounds > 1
        return Offer(unlisted=offer.tools) if may_still_call else Offer()

    def tokens(self, offer: Offer) -> int:
        """What an offer adds to the prompt. The tools that it defers are not taken off."""
        context, catalogue = self._branch.context, self._catalogue
        own = tuple([tool.written for tool in offer.tools if not (catalogue and tool is catalogue.loader)])
        tokens = _fixed_tokens(offer.instructions, own, context.count)
        tokens += catalogue.loader_tokens if catalogue and offer.deferral else 0
        return tokens + (_LABEL_TOKENS * (len(context.view) // 2 + 1) if offer.labels else 0)


def _tools_possible(inputs: TurnInputs) -> bool:
    """Several choices have no one hidden round, and a reply that is continued or constrained cannot make a call."""
    chat, profile = inputs.chat, inputs.profile
    constrained = is_constrained(chat.options) or chat.options.get("functions")
    return (
        profile.proxy_tools
        and profile.max_rounds > 1
        and inputs.model.parses_tools(inputs.tenant)
        and (chat.options.get("n") or 1) == 1
        and not chat.options.get("continue_final_message")
        and (bool(chat.tools.raw) or not constrained)
    )
