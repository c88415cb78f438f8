"""The default policy, with trained weights deciding what a fold keeps, when to fold and what to recall."""

from pinfold.compiler.plan import plan
from pinfold.compiler.prepared_text import PreparedTexts
from pinfold.compiler.ranking.weights import Learned, load_weights
from pinfold.core.context import Context
from pinfold.core.edit import Edit
from pinfold.core.profile import Profile
from pinfold.policies.default import DefaultPolicy


class LearnedPolicy(DefaultPolicy):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.strategy = Learned(load_weights(profile.weights))

    def plan(self, context: Context, digests: PreparedTexts) -> list[Edit]:
        return plan(context, self.profile, digests, self.strategy)
