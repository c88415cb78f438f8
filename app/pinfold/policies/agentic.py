"""The model manages its own optional context, with ContextPilot's tools. The default plan stays as the net."""

from pinfold.core.message import marker
from pinfold.core.profile import Profile
from pinfold.policies.base import Offer, PolicyContext
from pinfold.policies.default import DefaultPolicy
from pinfold.policies.tools.memory import MEMORY, show_catalogue
from pinfold.policies.tools.offloading import ANALYZE, OFFLOADING, PLAN, check_budget
from pinfold.policies.tools.retrieval import BUILD_INDEX, READ_SEVERAL, RETRIEVAL

INSTRUCTIONS = marker(
    "your context is limited, and you have tools to manage it, which the user does not see. A ref such as m12 stands "
    "at the top of each user and tool message. Whatever is omitted can be searched and read, so look before you guess. "
    "Note what you will need, then take out what you are done with. Pinned text cannot be edited."
)


class AgenticPolicy(DefaultPolicy):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        tools = (ANALYZE, check_budget(profile), PLAN, BUILD_INDEX, *RETRIEVAL, READ_SEVERAL, *MEMORY, *OFFLOADING)
        self._offer = Offer(tools, instructions=INSTRUCTIONS, labels=True)

    def offer(self, turn: PolicyContext) -> Offer:
        return self._offer

    async def propose(self, turn: PolicyContext) -> None:
        await super().propose(turn)
        await show_catalogue(turn, "policy:agentic")
