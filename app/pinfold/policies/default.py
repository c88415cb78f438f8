"""The default policy, and `learned`, which is the same with trained weights."""

from dataclasses import replace

from pinfold.compiler.model_note import Note, is_noted
from pinfold.compiler.plan import DEEP, plan, plan_without_fold
from pinfold.compiler.prepared_text import NOTHING_PREPARED, PreparedTexts
from pinfold.compiler.ranking.strategy import DEFAULT, FoldShape
from pinfold.compiler.ranking.weights import Learned, load_weights
from pinfold.compiler.retrieval.evidence import find_evidence
from pinfold.core.context import Context
from pinfold.core.profile import Profile
from pinfold.core.threads import compute
from pinfold.core.view import Edit, Fold
from pinfold.policies.background import BackgroundJobs, is_fold_near, prepare_fold, ready_texts
from pinfold.policies.base import Offer, Policy, PolicyContext
from pinfold.policies.note_taking import NoteTaker
from pinfold.policies.prepared_cache import NoteOutcome
from pinfold.policies.tools.retrieval import RETRIEVAL
from pinfold.wire.chat.reply import Reply

# ----------------------------------------------------------------------------------------------------------------------
# The default policy. It folds when it must, with the model's note if it can get one.


class DefaultPolicy(Policy):
    """Recalls what a request points at, and edits the view by `compiler/plan.py`."""

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.jobs, self.notes, self.strategy = BackgroundJobs(), NoteTaker(profile), DEFAULT

    def offer(self, turn: PolicyContext) -> Offer:
        # A default vLLM refuses any request with tools, so only a client's own show that this one takes them.
        return Offer(RETRIEVAL, once_edited=True) if turn.client_tools else Offer()

    def plan(
        self, context: Context, prepared: PreparedTexts, note: Note | None = None, shape: FoldShape | None = None
    ) -> list[Edit]:
        return plan(context, self.profile, prepared, self.strategy, note, shape)

    def plan_without_fold(self, context: Context) -> list[Edit] | None:
        return plan_without_fold(context, self.profile, self.strategy)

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
        await self.refit(turn)

    async def refit(self, turn: PolicyContext) -> None:
        """Plans and applies a round's edits. It takes a note only when a fold cannot be put off."""
        heavy = turn.context.is_pressed or bool(turn.context.evidence.passages)
        may_wait = self.notes.is_on(turn) or self.notes.is_assumed()
        if may_wait and (edits := await compute(heavy, self.plan_without_fold, turn.context)) is not None:
            return turn.apply_all(edits)
        outcome, shape = await self.notes.take(turn), None
        if self.notes.is_assumed():  # the conversation's own words stand in for the note
            sizes = self.notes.usual_sizes(turn.context)
            shape = DEEP._replace(notes=sizes.block / turn.context.budget)
            turn.assume_note(sizes)
        edits = await compute(heavy, lambda: self.plan(turn.context, self.prepared_texts(turn), outcome.note, shape))
        return self.apply(turn, edits, outcome)

    def apply(self, turn: PolicyContext, edits: list[Edit], outcome: NoteOutcome) -> None:
        """Applies a plan. The event of its fold says whether that has a fresh note, and if not, why."""
        folds = any(isinstance(edit, Fold) for edit in edits)
        if not (folds and self.profile.note and turn.side):
            return turn.apply_all(edits)
        for edit in edits:
            if not isinstance(edit, Fold):
                turn.apply(edit)
            elif outcome.note and is_noted(edit):
                turn.apply(edit, note=True)
            else:
                cause = "the note had no room" if outcome.note else outcome.finding
                turn.apply(
                    replace(edit, reason=f"{edit.reason}; it fell back on the fold with no model, as {cause}"),
                    note=False,
                )
        return None

    async def review(self, turn: PolicyContext, reply: Reply) -> None:
        self.notes.start_ahead(turn, reply)
        context, compressor, summarizes = turn.context, turn.compressor, self.profile.summarize
        if is_fold_near(context):
            self.jobs.start(turn, lambda side: prepare_fold(side, turn.prepared, context, compressor, summarizes))


# ----------------------------------------------------------------------------------------------------------------------
# The default policy, with trained weights deciding what a fold keeps, when to fold and what to recall.


class LearnedPolicy(DefaultPolicy):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.strategy = Learned(load_weights(profile.weights))
