"""Works out what a turn would send, without storing anything or calling a model."""

from typing import NamedTuple

from pinfold.core.events import Event
from pinfold.core.threads import compute
from pinfold.gateway.services import Services
from pinfold.gateway.turn.branch import BranchEditor
from pinfold.gateway.turn.fitting import PromptFitter
from pinfold.gateway.turn.pins import RequiredPins, update_pins
from pinfold.gateway.turn.prompt import Prompt
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.gateway.turn.sizes import PromptSizes
from pinfold.gateway.turn.verification import verify_prompt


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
