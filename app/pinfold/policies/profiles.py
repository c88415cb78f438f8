"""Which policy a profile runs."""

import importlib

from pinfold.core.profile import Profile
from pinfold.policies.policy import Policy


def make_policy(profile: Profile) -> Policy:
    """Policy `x` is `XPolicy` in `policies/x.py`, imported on first use so that start-up pays for one only."""
    module = importlib.import_module(f"pinfold.policies.{profile.policy}")
    policy: Policy = getattr(module, f"{profile.policy.title()}Policy")(profile)
    return policy
