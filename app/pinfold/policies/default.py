"""The default policy, which calls no model."""

from pinfold.compiler.digest import Digests
from pinfold.compiler.plan import plan
from pinfold.core.context import Context
from pinfold.core.edit import Edit
from pinfold.policies.effort import compute
from pinfold.policies.policy import Offer, Policy
from pinfold.policies.tools.retrieval import RETRIEVAL
from pinfold.policies.workspace import Workspace


class DefaultPolicy(Policy):
    def offer(self, work: Workspace) -> Offer:
        # A default vLLM refuses any request with tools, so only a client's own show that this one takes them.
        return Offer(RETRIEVAL, once_edited=True) if work.client_tools else Offer()

    def plan(self, context: Context, digests: Digests) -> list[Edit]:
        return plan(context, self.profile, digests)

    async def propose(self, work: Workspace) -> None:
        work.apply_all(await compute(work.context.is_pressed, self.plan, work.context, {}))
