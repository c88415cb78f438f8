"""The default policy. It calls no model unless summaries are switched on, and never waits for one."""

from pinfold.compiler.plan import plan
from pinfold.compiler.prepared_text import NOTHING_PREPARED, PreparedTexts
from pinfold.compiler.retrieval.evidence import find_evidence
from pinfold.core.context import Context
from pinfold.core.edit import Edit
from pinfold.core.profile import Profile
from pinfold.core.threads import compute
from pinfold.policies.background.cache import PreparedTextCache
from pinfold.policies.background.jobs import START_MARK, BackgroundJobs, prepared
from pinfold.policies.base import Offer, Policy
from pinfold.policies.context import PolicyContext
from pinfold.policies.tools.retrieval import RETRIEVAL
from pinfold.wire.chat.reply import Reply


class DefaultPolicy(Policy):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self._ahead = BackgroundJobs(summarizes=profile.summarize)

    def offer(self, work: PolicyContext) -> Offer:
        # A default vLLM refuses any request with tools, so only a client's own show that this one takes them.
        return Offer(RETRIEVAL, once_edited=True) if work.client_tools else Offer()

    def plan(self, context: Context, digests: PreparedTexts) -> list[Edit]:
        return plan(context, self.profile, digests)

    async def propose(self, work: PolicyContext) -> None:
        shelf = work.prepared if work.side else None
        if shelf:
            work.report_rejected_texts()
        if self.profile.recall:
            work.set_evidence(await find_evidence(work.retriever, work.context, by_meaning=work.side is not None))
        heavy = work.context.is_pressed or bool(work.context.evidence.passages)
        work.apply_all(await compute(heavy, self._plan_with, work.context, shelf))

    def _plan_with(self, context: Context, shelf: PreparedTextCache | None) -> list[Edit]:
        ready = shelf and context.size >= START_MARK * context.budget
        return self.plan(context, prepared(shelf, context) if shelf and ready else NOTHING_PREPARED)

    async def review(self, work: PolicyContext, reply: Reply) -> None:
        self._ahead.start(work)
