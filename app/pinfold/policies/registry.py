"""Which policy a profile runs."""

from pkgutil import resolve_name

from pinfold.core.profile import PolicyName, Profile
from pinfold.policies.base import Policy

# By name, so that start-up imports only the policy in use.
_POLICIES: dict[PolicyName, str] = {
    "default": "default:DefaultPolicy",
    "handover": "handover:HandoverPolicy",
    "learned": "default:LearnedPolicy",
    "economy": "economy:EconomyPolicy",
    "agentic": "agentic:AgenticPolicy",
    "guided": "guided:GuidedPolicy",
    "editor": "editor:EditorPolicy",
    "selfcompact": "model_advised:SelfcompactPolicy",
    "budgeted": "model_advised:BudgetedPolicy",
    "routed": "model_advised:RoutedPolicy",
}


def make_policy(profile: Profile) -> Policy:
    policy: Policy = resolve_name(f"pinfold.policies.{_POLICIES[profile.policy]}")(profile)
    return policy
