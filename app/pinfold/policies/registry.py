"""Which policy a profile runs."""

from pkgutil import resolve_name

from pinfold.core.profile import PolicyName, Profile
from pinfold.policies.base import Policy

# By name, so that start-up imports only the policy in use.
_POLICIES: dict[PolicyName, str] = {
    "default": "default:DefaultPolicy",
    "handover": "handover:HandoverPolicy",
    "learned": "learned:LearnedPolicy",
    "economy": "economy.policy:EconomyPolicy",
    "agentic": "agentic:AgenticPolicy",
    "guided": "guided.policy:GuidedPolicy",
    "editor": "editor.policy:EditorPolicy",
    "selfcompact": "model_advised.selfcompact:SelfcompactPolicy",
    "budgeted": "model_advised.budgeted:BudgetedPolicy",
    "routed": "model_advised.routed:RoutedPolicy",
}


def make_policy(profile: Profile) -> Policy:
    policy: Policy = resolve_name(f"pinfold.policies.{_POLICIES[profile.policy]}")(profile)
    return policy
