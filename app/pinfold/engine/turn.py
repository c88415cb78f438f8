"""The engine's entry points: `TurnCompiler` for a turn of several rounds, and `compile_prompt` for a single prompt."""

from typing import NamedTuple

from pinfold.core.events import Event
from pinfold.core.snapshot import Snapshot
from pinfold.core.threads import compute
from pinfold.engine.branch import BranchEditor
from pinfold.engine.fitting import CountPrompt, PromptFitter
from pinfold.engine.inputs import TurnInputs
from pinfold.engine.pins import RequiredPins, update_pins, with_demotions
from pinfold.engine.prompt import ChatPrompt, chat_faults, refuse_faults
from pinfold.engine.sizes import PromptSizes
from pinfold.engine.tool_calls import ToolCalls
from pinfold.policies.base import SideCalls
from pinfold.wire.chat.reply import Reply


class TurnCompiler:
    """Compiles the prompts of one turn, and judges its replies. The caller verifies, logs and sends each prompt.

    Call `start`; then `fit`, `replied` and `resolve` for each round; then `review`, keep the `snapshot`, and `end`.
    """

    # Set by `start`, which may need a side call.
    pins: RequiredPins
    fitter: PromptFitter
    calls: ToolCalls

    def __init__(self, inputs: TurnInputs) -> None:
        self.inputs, self.branch, self.sizes = inputs, BranchEditor(inputs), PromptSizes(inputs)
        self._transcript: tuple[bytes, ...] = ()

    async def start(self, side: SideCalls | None = None, count: CountPrompt | None = None) -> None:
        """Fixes the pins. Without `side` no model is called, and without `count` the estimates are taken as exact."""
        self._side = side
        self.pins = await update_pins(self.inputs, self.branch, self.sizes, side)
        self.fitter = PromptFitter(self.inputs, self.branch, self.sizes, self.pins, count)
        self.calls = ToolCalls(self.inputs, self.branch, self.pins, self.fitter.policy, side)

    async def fit(self) -> ChatPrompt:
        """The next round's prompt, not yet verified."""
        return await self.fitter.fit(self._side)

    def replied(self, reply: Reply) -> None:
        """Learns the prompt's true size from a reply's usage."""
        if warning := self.sizes.observe(reply.usage("prompt_tokens")):
            self.branch.log(warning)

    async def resolve(self, reply: Reply, prompt: ChatPrompt) -> Reply | None:
        """Returns the reply as the client may have it, or None if there is to be another round."""
        answer = await self.calls.resolve(reply, prompt)
        self.branch.round += answer is None
        return with_demotions(answer, self.inputs, self.branch) if answer else None

    async def review(self, answer: Reply) -> None:
        """Shows the policy the turn's last reply, so that it can start work for later turns."""
        await self.fitter.policy.review(self._side, answer)

    def end(self) -> None:
        """Lets go of `side` and `count`, which point back here. In a cycle, the request would stay in memory."""
        self._side = self.fitter.counter = None
        del self.calls

    def snapshot(self) -> Snapshot:
        """The branch as it stands, to be a later turn's `Parent.branch`."""
        inputs, branch, context = self.inputs, self.branch, self.branch.context
        # Within a turn a transcript only grows.
        self._transcript += tuple([message.raw for message in context.transcript[len(self._transcript) :]])
        return Snapshot(
            transcript=self._transcript,
            history=inputs.carried.history,
            order=tuple(context.order),
            view=context.view,
            pins=branch.pins,
            registry=inputs.pins.registry,
            state=tuple(branch.state.items()),
            standing=tuple(branch.standing.items()),
            mode=inputs.profile.mode,
            edited=branch.edited,
            gauge=self.sizes.gauge if inputs.applies else None,
        )


class Compiled(NamedTuple):
    prompt: ChatPrompt
    events: list[Event]
    branch: Snapshot


async def compile_prompt(compiler: TurnCompiler) -> Compiled:
    """A turn's first prompt, verified in chat form. It calls no model."""
    await compiler.start()
    inputs, prompt = compiler.inputs, await compiler.fit()
    if inputs.applies:
        checked = prompt.body.raw, inputs.chat, compiler.pins.all, prompt.deferred
        refuse_faults(await compute(inputs.heavy, chat_faults, *checked))
    return Compiled(prompt, compiler.branch.take_events(), compiler.snapshot())
