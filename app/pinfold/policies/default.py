"""The default policy. It calls no model unless summaries are switched on, and never waits for one."""

from pinfold.compiler.plan import plan
from pinfold.compiler.prepared_text import NOTHING_PREPARED, PreparedTexts
from pinfold.compiler.retrieval.recall.evidence import find_evidence
from pinfold.core.context import Context
from pinfold.core.edit import Edit
from pinfold.core.profile import Profile
from pinfold.core.threads import compute
from pinfold.policies.background.jobs import BackgroundJobs
from pinfold.policies.background.preparing import is_fold_near, prepare_fold, ready_texts
from pinfold.policies.base import Offer, Policy
from pinfold.policies.context import PolicyContext
from pinfold.policies.tools.retrieval import RETRIEVAL
from pinfold.wire.chat.reply import Reply


class DefaultPolicy(Policy):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.jobs = BackgroundJobs()

    def offer(self, work: PolicyContext) -> Offer:
        # A default vLLM refuses any request with tools, so only a client's own show that this one takes them.
        return Offer(RETRIEVAL, once_edited=True) if work.client_tools else Offer()

    def plan(self, context: Context, digests: PreparedTexts) -> list[Edit]:
        return plan(context, self.profile, digests)

    def prepared_texts(self, work: PolicyContext) -> PreparedTexts:
        """What background jobs have ready for a fold. It may run in a thread."""
        return (
            ready_texts(work.prepared, work.context) if work.side and is_fold_near(work.context) else NOTHING_PREPARED
        )

    async def propose(self, work: PolicyContext) -> None:
        if work.side:
            work.report_rejected_texts()
        if self.profile.recall:
            work.set_evidence(await find_evidence(work.retriever, work.context, by_meaning=work.side is not None))
        heavy = work.context.is_pressed or bool(work.context.evidence.passages)
        work.apply_all(await compute(heavy, lambda: self.plan(work.context, self.prepared_texts(work))))

    async def review(self, work: PolicyContext, reply: Reply) -> None:
        context, compressor, summarizes = work.context, work.compressor, self.profile.summarize
        if is_fold_near(context):
            self.jobs.start(work, lambda side: prepare_fold(side, work.prepared, context, compressor, summarizes))
