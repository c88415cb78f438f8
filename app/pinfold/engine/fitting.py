"""Takes a branch from its policy's proposals to a prompt that fits."""

from collections.abc import Awaitable, Callable, Sequence

from pinfold.compiler.last_resort import force_fit
from pinfold.compiler.offload import drop_media, media_bytes, media_weights, parts_within, parts_within_bytes
from pinfold.compiler.plan import plan
from pinfold.core.context import Context
from pinfold.core.errors import ApiError
from pinfold.core.events import Event
from pinfold.core.message import marker
from pinfold.core.pin import Pin
from pinfold.core.threads import compute
from pinfold.core.view import Edit, Replace, Restore, Withdraw
from pinfold.engine.branch import BranchEditor, apply_undos
from pinfold.engine.inputs import TurnInputs
from pinfold.engine.pins import RequiredPins
from pinfold.engine.policy_runner import PolicyRunner
from pinfold.engine.prompt import ChatPrompt, PromptBuilder
from pinfold.engine.sizes import OwnCount, PromptSizes, surplus
from pinfold.policies.base import Offer, SideCalls
from pinfold.protect.find_pins import find_files
from pinfold.protect.instruction_files import InstructionFile

# ----------------------------------------------------------------------------------------------------------------------
# Takes replaced instruction files out of the messages that a fold leaves standing, such as the task.

_NOTE = marker("an older copy of an instruction file stood here")


def drop_old_copies(before: Context, after: Context) -> list[Replace]:
    """Only along with a fold, which costs the cache anyway."""
    newest = [InstructionFile(pin.file, pin.text) for pin in after.pins if pin.file]
    if not newest or [item.covers for item in after.view if item.covers] == [i.covers for i in before.view if i.covers]:
        return []
    whole = {item.number for item in after.view if item.text is None}
    edits = []
    for number in sorted((after.standing_requests & whole) - after.fixed):
        text = masked = after.text(number)  # which hides the copies that still hold
        for old in find_files(after.transcript[number]):
            if any(file.text != old.text and file.replaces(old.path, old.text) for file in newest):
                text = text.replace(old.text, _NOTE)
        if text != masked:
            edits.append(Replace(number, text, actor="gateway", reason="the client has sent a newer copy of a file"))
    return edits


# ----------------------------------------------------------------------------------------------------------------------
# Finds the rules that a client dropped from its history, which `observe` logs besides its plan.


def dropped_rules(inputs: TurnInputs, pins: Sequence[Pin]) -> list[Event]:
    """An event for each pin whose text the client's last request had, and this one has nowhere."""
    chat, carried = inputs.chat, inputs.carried
    removed = set(inputs.parent.branch.history).difference(carried.history)
    shown = [*chat.system, *chat.history]
    reason = "the client's history no longer shows this pin"
    return [
        Event(
            "pin.dropped", "client", reason, (f"m{pin.number}",), data={"pin": pin.id, "source": pin.source}
        ).observed()
        for pin in pins
        # A message that the client took back is blank by now, so only its number shows that it had the pin.
        if (pin.number in removed or any(pin.text in carried.transcript[number].text for number in removed))
        and not any(pin.text in message.text for message in shown)
    ]


# ----------------------------------------------------------------------------------------------------------------------
# Takes a branch from its policy's proposals to a prompt that fits.

_PLANS = 2  # tries with the default plan, before the last resort alone
_TRIES = 6
_HOPELESS_WINDOWS = 2  # a protected tier of this many windows is refused without trying
_BLAMELESS_SHARE = 0.5  # of the limit: a smaller protected tier does not explain repeated refusals
_MEDIA_SHARE = 0.75  # of the room, which images and attachments may keep when the prompt is too large
_BYTES_AFTER_REFUSAL = 0.75  # the share of a refused prompt's media, or text, that later prompts may have
_LEAST_FOLDED = 1000  # tokens beside the protected tier; a backend that refuses less has some other cause
_SLACK_PER_TRY = 0.04  # of the budget: each try aims lower, since the last one's estimate was too hopeful

CountPrompt = Callable[[ChatPrompt], Awaitable[int | None]]
"""Asks the backend for a prompt's size in its own tokens. None if it cannot say."""


class PromptFitter:
    """Makes each round's prompt fit: by the policy, then by the default plan, then by the last resort."""

    def __init__(
        self,
        inputs: TurnInputs,
        branch: BranchEditor,
        sizes: PromptSizes,
        required: RequiredPins,
        count: CountPrompt | None,
    ) -> None:
        self._inputs, self._branch, self._sizes, self._required, self.counter = inputs, branch, sizes, required, count
        self._frame_tokens = inputs.chat.frame_tokens + required.registry_tokens
        self.policy = PolicyRunner(inputs, branch, sizes.window, self._frame_tokens)
        self.builder = PromptBuilder(inputs, branch, sizes)
        self._measured_offer = Offer()
        self._edits_when_measured = 0
        # A retry gets the prompt of the request that it repeats, so its first round is not planned again.
        self._planned_round = 0 if inputs.parent.repeats else -1
        self._is_policy_sound = True

    async def fit(self, side: SideCalls | None) -> ChatPrompt:
        """The next round's prompt. Without `side`, the policy can call no model."""
        if not self._inputs.applies:
            await self._observe()
            return await compute(self._inputs.heavy, self.builder.unchanged)
        await self._edit_to_fit(side)
        return await compute(self._inputs.heavy, self.builder.build, self._branch.context, self._measured_offer)

    async def _edit_to_fit(self, side: SideCalls | None) -> None:
        branch, sizes = self._branch, self._sizes
        await apply_undos(branch, self._inputs.resources.undo_requests)
        tools_tokens = self._inputs.chat.tools.tokens
        await self.policy.list_deferrable_tools(room=sizes.limit - self._frame_tokens + tools_tokens)
        sizes.protected = sum(self._protected().values())
        if sizes.protected > _HOPELESS_WINDOWS * sizes.window:
            raise self._too_large()
        before = branch.checkpoint()
        if await self._try_to_fit(side):
            return
        branch.roll_back(before)
        # One odd report from the backend must not end a conversation.
        if sizes.forget() and await self._try_to_fit(None):
            return
        refusal = sizes.refused_throughout() if self._is_protected_tier_blameless() else self._too_large()
        branch.roll_back(before)  # no edit is logged for a prompt that never leaves
        raise refusal

    def _is_protected_tier_blameless(self) -> bool:
        """Each refusal raises the estimates, so after several even a small tier seems to fill the window."""
        sizes = self._sizes
        return sizes.overflows > 1 and sizes.protected * sizes.scale < sizes.limit * _BLAMELESS_SHARE

    async def _try_to_fit(self, side: SideCalls | None) -> bool:
        """Asks the policy, then the default plan, then the last resort. Returns whether the prompt fits."""
        branch, policy = self._branch, self.policy
        if self._has_larger_model():
            branch.apply_all(_restoring(branch.context))
        fits = await self._measure()
        if edits := self._excess_media(fits):
            branch.apply_all(edits)
            fits = await self._measure()
        measured = branch.context
        if self._planned_round < branch.round:
            self._planned_round = branch.round
            self._is_policy_sound = await policy.propose(side)
            if edits := drop_old_copies(measured, branch.context):
                branch.apply_all(edits)
        if fits and measured is branch.context and self._measured_offer == policy.offer():
            return True
        # The default policy is the default plan, so running that again would only fail again.
        may_plan = self._is_policy_sound or self._inputs.profile.policy != "default"
        for attempt in range(_TRIES):
            if await self._measure(slack=_SLACK_PER_TRY * attempt):
                return True
            if self._is_policy_sound and not attempt and side and self._inputs.profile.note:
                await policy.attempt(self._inputs.resources.policy.refit(policy.policy_context(side)))
            if may_plan and attempt < _PLANS and branch.context.size > branch.context.budget:
                may_plan = await policy.attempt(self._apply_default_plan())
            branch.apply_all(await compute(True, force_fit, branch.context))
        return await self._measure()

    async def _apply_default_plan(self) -> None:
        self._branch.apply_all(await compute(True, plan, self._branch.context, self._inputs.profile))

    def _has_larger_model(self) -> bool:
        """Whether the branch has just moved to a model with more room. That model's cache is cold anyway."""
        parent, is_first_fit = self._inputs.parent, self._planned_round < 0
        return is_first_fit and not parent.same_model and 0 < (parent.window or 0) < self._sizes.window

    def _excess_media(self, fits: bool) -> list[Replace]:
        """Edits for media past the backend's limit or, in a prompt that is too large, past their share of the room."""
        sizes, context = self._sizes, self._branch.context
        model, learnt = self._inputs.model.name, self._inputs.limits.learnt
        limits = [parts] if (parts := learnt.get((model, "media"))) else []
        if (most_bytes := learnt.get((model, "media_bytes"))) is not None:
            limits.append(parts_within_bytes(context, most_bytes))
        if not fits:
            room = sizes.limit - sizes.protected * sizes.ratio
            limits.append(max(parts_within(context, int(room * _MEDIA_SHARE // sizes.media_size)), 1))
        reason = "the prompt had more images or attachments than the backend takes"
        return drop_media(context, min(limits), "gateway", reason) if limits else []

    def limit_media_bytes(self) -> bool:
        """Makes later prompts carry less media than the one just refused for its bytes. False if none can give way."""
        context = self._branch.context
        most = int(sum(media_bytes(context)) * _BYTES_AFTER_REFUSAL)
        if not drop_media(context, parts_within_bytes(context, most), "gateway", ""):
            return False
        self._inputs.limits.learnt[self._inputs.model.name, "media_bytes"] = most
        return True

    def limit_text(self, refused_bytes: int) -> bool:
        """Lowers the budget below a prompt that was refused for its bytes. False if a fold could not save enough."""
        sizes, is_mostly_media = self._sizes, 2 * sum(media_bytes(self._branch.context)) > refused_bytes
        budget = int(sizes.size * _BYTES_AFTER_REFUSAL)
        if is_mostly_media or sizes.protected * sizes.ratio + _LEAST_FOLDED > budget:
            return False
        sizes.ceiling = self._inputs.limits.learnt[self._inputs.model.name, "budget"] = budget
        sizes.overflows += 1
        return True

    async def _observe(self) -> None:
        """Plans as usual, to log what would be done. Nothing here may fail the request."""
        if self._inputs.profile.mode == "observe":
            self._branch.log(*await compute(self._inputs.heavy, dropped_rules, self._inputs, self._branch.pins))
        if self._inputs.profile.mode == "observe" and self._sizes.window:
            with self._branch.only_observing():
                try:
                    await self._edit_to_fit(None)
                except ApiError as error:
                    self._branch.log(Event("request.refused", "gateway", error.code))
            self._sizes.planned = self._sizes.gauge.counted if self._sizes.gauge else 0
        self._sizes.gauge = None
        self._sizes.project(OwnCount(self._inputs.chat.tokens), edited=True)

    async def _measure(self, slack: float = 0) -> bool:
        """Sizes the prompt as it stands, gives the view its budget, and says whether it fits."""
        inputs, context, sizes, policy = self._inputs, self._branch.context, self._sizes, self.policy
        offer, coming = policy.offer(), policy.offer(eventually=True)
        self._measured_offer, offered = offer, policy.tokens(offer)
        edited = self._edits_when_measured != self._branch.edits
        self._edits_when_measured = self._branch.edits
        extra = await compute(inputs.heavy, self._surplus, context) if inputs.limits.cuts_silently else 0
        media, frame = sum(media_weights(context)), self._frame_tokens - offer.deferred_tokens
        sizes.project(OwnCount(frame + offered + context.size, media, extra), edited=edited)
        if sizes.in_doubt and inputs.applies:
            sizes.counted_by_backend(await self._count(offer))
        room = context.size + sizes.spare() - (policy.tokens(coming) - offered)
        readable = any(tool.name == "readChunk" for tool in coming.tools) and policy.may_call_tools
        self._branch.set_budget(int(room * (1 - slack)), readable)
        return sizes.size <= sizes.limit

    def _surplus(self, context: Context) -> int:
        texts = [message.text for message in self._inputs.chat.system]
        texts += [pin.text for pin in self._required.all]
        for item in context.view:
            calls = () if item.number is None else context.transcript[item.number].calls
            texts += [call.arguments for call in calls]
            texts.append(context.transcript[item.numbers[0]].text if item.text is None else item.text)
        return sum(map(surplus, texts))

    async def _count(self, offer: Offer) -> int | None:
        if not self.counter:
            return self._sizes.gauge.size if self._sizes.gauge else None
        if not self._inputs.model.may_count:
            return None
        return await self.counter(await compute(self._inputs.heavy, self.builder.build, self._branch.context, offer))

    def _protected(self) -> dict[str, int]:
        """The sizes of the parts that no edit can shrink."""
        context, chat = self._branch.context, self._inputs.chat
        fixed_tokens = sum(context.transcript[number].tokens for number in context.must_stay)
        carried = [pin for pin in context.pins if pin.number not in context.fixed]
        return {
            "system messages": chat.frame_tokens - chat.tools.tokens + fixed_tokens,
            "tools": max(chat.tools.tokens - self._deferred_tokens(), 0),
            "registry pins": self._required.registry_tokens,
            "marked and detected pins": context.carried_tokens(carried),
        }

    def _deferred_tokens(self) -> int:
        return self.policy.offer().deferred_tokens if self.policy.defers_tools else 0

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
        return ApiError(400, "protected_context_too_large", cause + self._advice_on_tools())

    def _advice_on_tools(self) -> str:
        if not self._inputs.chat.tools.tokens or self.policy.defers_tools:
            return ""
        if self._inputs.profile.defer_tools:
            return " `defer_tools` is on, but these tools are too small to defer, or the model cannot call `loadTools`."
        return " With `defer_tools = true` in the profile, a short list is sent in place of the tools' definitions."


def _restoring(context: Context) -> list[Edit]:
    """Edits that bring back all that was taken out for lack of room. What a model rewrote stays as it is."""
    reason = "the conversation moved to a model with a larger window"
    edited = [item for item in context.view if item.change not in ("kept", "rewritten")]
    return [
        Restore(item.numbers[0], actor="gateway", reason=reason)
        if item.numbers
        else Withdraw(item, actor="gateway", reason=reason)
        for item in edited
    ]
