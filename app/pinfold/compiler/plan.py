"""The default policy's plan: which edits a view needs now."""

from pinfold.core.context import Context
from pinfold.core.edit import Edit
from pinfold.core.profile import Profile


def plan(context: Context, profile: Profile) -> list[Edit]:
    """Edits to apply in order. Called before every round, so it is quick when there is nothing to do."""
    return []
