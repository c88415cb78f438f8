"""Takes a branch from its policy's proposals to a prompt that fits."""

from pinfold.compiler.last_resort import force_fit
from pinfold.compiler.plan import plan
from pinfold.core.errors import ApiError
from pinfold.core.events import Event
from pinfold.core.json import dump
from pinfold.core.threads import compute
from pinfold.gateway.services import Services
from pinfold.gateway.turn.branch import BranchEditor
from pinfold.gateway.turn.pins import RequiredPins
from pinfold.gateway.turn.policy_runner import PolicyRunner
from pinfold.gateway.turn.prompt import Prompt, PromptBuilder
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.gateway.turn.sizes import PromptSizes
from pinfold.gateway.turn.undo import apply_undos
from pinfold.policies.base import Offer
from pinfold.policies.context import SideCalls
from pinfold.store import ids

_PLANS = 2  # tries with the default plan, before the last resort alone
_TRIES = 6
_SLACK_PER_TRY = 0.04  # of the budget: each try aims lower, since the last one's estimate was too hopeful


class PromptFitter:
    def __init__(
        self, services: Services, setup: TurnSetup, branch: BranchEditor, sizes: PromptSizes, required: RequiredPins
    ) -> None:
        self._database, self._setup, self._branch, self._sizes = services.database, setup, branch, sizes
        self._frame_tokens = setup.request.chat.frame_tokens + required.registry_tokens
        self._required = required
        self.policy = PolicyRunner(services, setup, branch, room=sizes.window - self._frame_tokens)
        self.builder = PromptBuilder(setup, branch, sizes, required)
        self._edits_when_measured = 0 if setup.origin.base and not setup.origin.trimmed else -1
        # A retry gets the prompt of the request that it repeats, so its first round is not planned again.
        self._planned_round = 0 if setup.origin.repeats else -1

    async def fit(self, side: SideCalls | None = None) -> Prompt:
        """The next round's prompt. Without `side`, the policy can call no model."""
        if self._setup.applies:
            await self._edit_to_fit(side)
            prompt = await compute(self._setup.heavy, self.builder.build, self._branch.context, self.policy.offer())
        else:
            await self._observe()
            prompt = self.builder.unchanged()
        self._log_changes(prompt)
        return prompt

    async def _edit_to_fit(self, side: SideCalls | None) -> None:
        branch = self._branch
        await apply_undos(branch, self._database, self._setup.vault.conversation)
        self._check_protected()
        fits, measured = await self._measure(), (branch.context, self.policy.offer())
        if self._planned_round < branch.round:
            self._planned_round = branch.round
            await self.policy.propose(side)
        if fits and measured == (branch.context, self.policy.offer()):
            return
        for attempt in range(_TRIES):
            if await self._measure(slack=_SLACK_PER_TRY * attempt):
                return
            if attempt < _PLANS:
                branch.apply_all(await compute(True, plan, branch.context, self._setup.profile))
            branch.apply_all(await compute(True, force_fit, branch.context))
        if not await self._measure():
            raise self._too_large()

    async def _observe(self) -> None:
        """Plans as usual, to log what would be done. Nothing here may fail the request."""
        if self._setup.profile.mode == "observe" and self._sizes.window:
            with self._branch.only_observing():
                try:
                    await self._edit_to_fit(None)
                except ApiError as error:
                    self._branch.log(Event("request.refused", "gateway", error.code))
        self._sizes.gauge = None
        self._sizes.project(self._setup.request.chat.tokens, edited=True)

    async def _measure(self, slack: float = 0) -> bool:
        """Sizes the prompt as it stands, gives the view its budget, and says whether it fits."""
        setup, context, sizes, policy = self._setup, self._branch.context, self._sizes, self.policy
        offer, coming = policy.offer(), policy.offer(eventually=True)
        offered = policy.tokens(offer)
        edited = self._edits_when_measured != self._branch.edits
        self._edits_when_measured = self._branch.edits
        sizes.project(self._frame_tokens + offered + context.size, edited=edited)
        if sizes.in_doubt and setup.applies:
            sizes.counted_by_backend(await self._count(offer))
        room = context.size + sizes.spare() - (policy.tokens(coming) - offered)
        readable = any(tool.name == "readChunk" for tool in coming.tools) and policy.may_call_tools
        self._branch.set_budget(int(room * (1 - slack)), readable)
        return sizes.size <= sizes.limit

    async def _count(self, offer: Offer) -> int | None:
        setup = self._setup
        if not setup.model.may_count:
            return None
        prompt = await compute(setup.heavy, self.builder.build, self._branch.context, offer)
        return await setup.model.count(prompt.chat.raw, setup.request.headers)

    def _protected(self) -> dict[str, int]:
        """The sizes of the parts that no edit can shrink."""
        context, chat = self._branch.context, self._setup.request.chat
        fixed_tokens = sum(context.transcript[number].tokens for number in context.fixed)
        carried = [pin for pin in context.pins if pin.number not in context.fixed]
        return {
            "system messages": chat.frame_tokens - chat.tools.tokens + fixed_tokens,
            "tools": chat.tools.tokens,
            "registry pins": self._required.registry_tokens,
            "marked and detected pins": context.carried_tokens(carried),
        }

    def _check_protected(self) -> None:
        """Spares planning where no plan can help. Anything closer is settled by trying."""
        self._sizes.protected = sum(self._protected().values())
        if self._sizes.protected > 2 * self._sizes.window:
            raise self._too_large()

    def _too_large(self) -> ApiError:
        sizes = self._sizes
        parts = {**self._protected(), "the profile's own tools": self.policy.tokens(self.policy.offer())}
        listed = ", ".join(f"{name} {round(size * sizes.ratio)}" for name, size in parts.items() if size)
        capped = sizes.limit == sizes.ceiling
        fix = "raise the budget that the request or its profile sets" if capped else "use a larger window"
        cause = (
            f"The protected context leaves no room for the conversation. In tokens: {listed or 'none'}. The prompt may "
            f"have {sizes.limit}, in a window of {sizes.window}. Shorten or release pins, or {fix}."
        )
        return ApiError(400, "protected_context_too_large", cause)

    def _log_changes(self, prompt: Prompt) -> None:
        """A change is logged when it starts, differs or stops, not again on every turn that it holds for."""
        branch = self._branch
        before, now = branch.standing, {}
        for name, reason, data in prompt.changes:
            now[name] = ids.digest(b"", dump(data), size=6).hex()
            if before.get(name) != now[name]:
                facts = {key: value for key, value in data.items() if key != "refs"}
                branch.log(Event(f"request.{name}", "gateway", reason, tuple(data.get("refs", ())), data=facts))
        if "pinned" in before and "pinned" not in now:
            branch.log(Event("request.pinned", "gateway", "no pin is added any more", data={"pins": []}))
        branch.standing = now
