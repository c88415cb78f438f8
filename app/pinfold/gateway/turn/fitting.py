"""Takes a branch from its policy's proposals to a prompt that fits."""

from collections.abc import Sequence

from pinfold.backends.tokens import surplus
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
from pinfold.gateway.services import Services
from pinfold.gateway.turn.branch import BranchEditor
from pinfold.gateway.turn.pins import RequiredPins
from pinfold.gateway.turn.policy_runner import PolicyRunner
from pinfold.gateway.turn.prompt import Prompt, PromptBuilder, log_changes
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.gateway.turn.sizes import OwnCount, PromptSizes
from pinfold.gateway.turn.undo import apply_undos
from pinfold.policies.base import Offer, SideCalls
from pinfold.protect.find_pins import find_files
from pinfold.protect.guards import violation
from pinfold.protect.instruction_files import InstructionFile
from pinfold.wire.chat.reply import Reply, readings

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
# What a trial under `observe` logs besides its plan: the harm that pins and guards would have prevented.


def dropped_rules(setup: TurnSetup, pins: Sequence[Pin]) -> list[Event]:
    """An event for each pin whose text the client's last request had, and this one has nowhere."""
    chat, carried = setup.request.chat, setup.carried
    removed = [carried.transcript[number] for number in set(setup.base.snapshot.history).difference(carried.history)]
    shown = [*chat.system, *chat.history]
    reason = "the client's history no longer shows this pin"
    return [
        Event(
            "pin.dropped", "client", reason, (f"m{pin.number}",), data={"pin": pin.id, "source": pin.source}
        ).observed()
        for pin in pins
        if any(pin.text in message.text for message in removed)
        and not any(pin.text in message.text for message in shown)
    ]


def forbidden_calls(setup: TurnSetup, reply: Reply) -> list[Event]:
    """An event for each call that a guard would have blocked. It names the call by its place among the readings."""
    guards = setup.guards
    events: dict[tuple[int, str, str], Event] = {}
    for number, choice in enumerate(reply.choices if guards else ()):
        for place, (call, _) in enumerate(readings(choice)):
            if found := violation(call, guards):
                facts = {"pin": found.pin.id, "version": found.pin.version, "choice": number, "call": place}
                event = Event("guard.blocked", "guard", "a call broke this pin's guard", data=facts)
                events.setdefault((number, call.name, call.arguments), event.observed())
    return list(events.values())


# ----------------------------------------------------------------------------------------------------------------------
# Takes a branch from its policy's proposals to a prompt that fits.

_PLANS = 2  # tries with the default plan, before the last resort alone
_TRIES = 6
_HOPELESS_WINDOWS = 2  # a protected tier of this many windows is refused without trying
_BLAMELESS_SHARE = 0.5  # of the limit: a smaller protected tier does not explain repeated refusals
_MEDIA_SHARE = 0.75  # of the room, which images and attachments may keep when the prompt is too large
_BYTES_AFTER_REFUSAL = 0.75  # the share of a refused prompt's media that later prompts may have
_SLACK_PER_TRY = 0.04  # of the budget: each try aims lower, since the last one's estimate was too hopeful


class PromptFitter:
    def __init__(
        self, services: Services, setup: TurnSetup, branch: BranchEditor, sizes: PromptSizes, required: RequiredPins
    ) -> None:
        self._database, self._setup, self._branch, self._sizes = services.database, setup, branch, sizes
        self._frame_tokens = setup.request.chat.frame_tokens + required.registry_tokens
        self._required = required
        self.policy = PolicyRunner(services, setup, branch, sizes.window, self._frame_tokens)
        self.builder = PromptBuilder(setup, branch, sizes, required, services.parser.encodings)
        self._measured_offer = Offer()
        self._edits_when_measured = 0 if setup.origin.base and not setup.origin.trimmed else -1
        # A retry gets the prompt of the request that it repeats, so its first round is not planned again.
        self._planned_round = 0 if setup.origin.repeats else -1

    async def fit(self, side: SideCalls | None = None) -> Prompt:
        """The next round's prompt. Without `side`, the policy can call no model."""
        if self._setup.applies:
            await self._edit_to_fit(side)
            prompt = await compute(self._setup.heavy, self.builder.build, self._branch.context, self._measured_offer)
        else:
            await self._observe()
            prompt = await compute(self._setup.heavy, self.builder.unchanged)
        log_changes(self._branch, prompt)
        return prompt

    async def _edit_to_fit(self, side: SideCalls | None) -> None:
        branch, sizes = self._branch, self._sizes
        await apply_undos(branch, self._database, self._setup.vault.conversation)
        tools_tokens = self._setup.request.chat.tools.tokens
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
        measured, may_plan = branch.context, True
        if self._planned_round < branch.round:
            self._planned_round = branch.round
            # The default policy is the default plan, so running that again would only fail again.
            may_plan = await policy.propose(side) or self._setup.profile.policy != "default"
            if edits := drop_old_copies(measured, branch.context):
                branch.apply_all(edits)
        if fits and measured is branch.context and self._measured_offer == policy.offer():
            return True
        for attempt in range(_TRIES):
            if await self._measure(slack=_SLACK_PER_TRY * attempt):
                return True
            if may_plan and attempt < _PLANS:
                may_plan = await policy.attempt(self._apply_default_plan())
            branch.apply_all(await compute(True, force_fit, branch.context))
        return await self._measure()

    async def _apply_default_plan(self) -> None:
        self._branch.apply_all(await compute(True, plan, self._branch.context, self._setup.profile))

    def _has_larger_model(self) -> bool:
        """Whether the branch has just moved to a model with more room. That model's cache is cold anyway."""
        origin, is_first_fit = self._setup.origin, self._planned_round < 0
        switched = is_first_fit and origin.window and origin.model != self._setup.model_name
        return bool(switched) and self._sizes.window > (origin.window or 0)

    def _excess_media(self, fits: bool) -> list[Replace]:
        """Edits for media past the backend's limit or, in a prompt that is too large, past their share of the room."""
        sizes, context = self._sizes, self._branch.context
        model, learnt = self._setup.model.name, self._setup.cache.limits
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
        self._setup.cache.limits[self._setup.model.name, "media_bytes"] = most
        return True

    async def _observe(self) -> None:
        """Plans as usual, to log what would be done. Nothing here may fail the request."""
        if self._setup.profile.mode == "observe":
            self._branch.log(*await compute(self._setup.heavy, dropped_rules, self._setup, self._branch.pins))
        if self._setup.profile.mode == "observe" and self._sizes.window:
            with self._branch.only_observing():
                try:
                    await self._edit_to_fit(None)
                except ApiError as error:
                    self._branch.log(Event("request.refused", "gateway", error.code))
            self._sizes.planned = self._sizes.gauge.counted if self._sizes.gauge else 0
        self._sizes.gauge = None
        self._sizes.project(OwnCount(self._setup.request.chat.tokens), edited=True)

    async def _measure(self, slack: float = 0) -> bool:
        """Sizes the prompt as it stands, gives the view its budget, and says whether it fits."""
        setup, context, sizes, policy = self._setup, self._branch.context, self._sizes, self.policy
        offer, coming = policy.offer(), policy.offer(eventually=True)
        self._measured_offer, offered = offer, policy.tokens(offer)
        edited = self._edits_when_measured != self._branch.edits
        self._edits_when_measured = self._branch.edits
        cuts_silently = setup.model.dialect.cuts_silently
        extra = await compute(setup.heavy, self._surplus, context) if cuts_silently else 0
        media, frame = sum(media_weights(context)), self._frame_tokens - offer.deferred_tokens
        sizes.project(OwnCount(frame + offered + context.size, media, extra), edited=edited)
        if sizes.in_doubt and setup.applies:
            sizes.counted_by_backend(await self._count(offer))
        room = context.size + sizes.spare() - (policy.tokens(coming) - offered)
        readable = any(tool.name == "readChunk" for tool in coming.tools) and policy.may_call_tools
        self._branch.set_budget(int(room * (1 - slack)), readable)
        return sizes.size <= sizes.limit

    def _surplus(self, context: Context) -> int:
        texts = [message.text for message in self._setup.request.chat.system]
        texts += [pin.text for pin in self._required.all]
        for item in context.view:
            calls = () if item.number is None else context.transcript[item.number].calls
            texts += [call.arguments for call in calls]
            texts.append(context.transcript[item.numbers[0]].text if item.text is None else item.text)
        return sum(map(surplus, texts))

    async def _count(self, offer: Offer) -> int | None:
        setup = self._setup
        if not setup.model.may_count:
            return None
        prompt = await compute(setup.heavy, self.builder.build, self._branch.context, offer)
        return await setup.model.count(prompt.encoded, setup.request.headers)

    def _protected(self) -> dict[str, int]:
        """The sizes of the parts that no edit can shrink."""
        context, chat = self._branch.context, self._setup.request.chat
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
        if not self._setup.request.chat.tools.tokens or self.policy.defers_tools:
            return ""
        if self._setup.profile.defer_tools:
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
