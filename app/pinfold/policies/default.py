"""The default policy, and `learned`, which is the same with trained weights."""

from pinfold.compiler.plan import plan
from pinfold.compiler.prepared_text import NOTHING_PREPARED, PreparedTexts
from pinfold.compiler.ranking.weights import Learned, load_weights
from pinfold.compiler.retrieval.evidence import find_evidence
from pinfold.core.context import Context
from pinfold.core.profile import Profile
from pinfold.core.threads import compute
from pinfold.core.view import Edit
from pinfold.policies.background import BackgroundJobs, is_fold_near, prepare_fold, ready_texts
from pinfold.policies.base import Offer, Policy, PolicyContext
from pinfold.policies.tools.retrieval import RETRIEVAL
from pinfold.wire.chat.reply import Reply

# ----------------------------------------------------------------------------------------------------------------------
# The default policy. It calls no model unless summaries are switched on, and never waits for one.


class DefaultPolicy(Policy):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.jobs = BackgroundJobs()

    def offer(self, turn: PolicyContext) -> Offer:
        # A default vLLM refuses any request with tools, so only a client's own show that this one takes them.
        return Offer(RETRIEVAL, once_edited=True) if turn.client_tools else Offer()

    def plan(self, context: Context, prepared: PreparedTexts) -> list[Edit]:
        return plan(context, self.profile, prepared)

    def prepared_texts(self, turn: PolicyContext) -> PreparedTexts:
        """What background jobs have ready for a fold. It may run in a thread."""
        return (
            ready_texts(turn.prepared, turn.context) if turn.side and is_fold_near(turn.context) else NOTHING_PREPARED
        )

    async def propose(self, turn: PolicyContext) -> None:
        if turn.side:
            turn.report_rejected_texts()
        if self.profile.recall:
            turn.set_evidence(await find_evidence(turn.retriever, turn.context, by_meaning=turn.side is not None))
        heavy = turn.context.is_pressed or bool(turn.context.evidence.passages)
        turn.apply_all(await compute(heavy, lambda: self.plan(turn.context, self.prepared_texts(turn))))

    async def review(self, turn: PolicyContext, reply: Reply) -> None:
        context, compressor, summarizes = turn.context, turn.compressor, self.profile.summarize
        if is_fold_near(context):
            self.jobs.start(turn, lambda side: prepare_fold(side, turn.prepared, context, compressor, summarizes))


# ----------------------------------------------------------------------------------------------------------------------
# The default policy, with trained weights deciding what a fold keeps, when to fold and what to recall.


class LearnedPolicy(DefaultPolicy):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.strategy = Learned(load_weights(profile.weights))

    def plan(self, context: Context, prepared: PreparedTexts) -> list[Edit]:
        return plan(context, self.profile, prepared, self.strategy)
