"""The default policy's plan: which edits a view needs now."""

from pinfold.compiler.digest import NO_DIGESTS, Digests
from pinfold.compiler.edits import apply
from pinfold.compiler.fold import fold
from pinfold.compiler.shrink import shrink
from pinfold.core.context import Context
from pinfold.core.edit import Edit, Replace
from pinfold.core.profile import Profile

ACTOR = "default"


def plan(context: Context, profile: Profile, digests: Digests = NO_DIGESTS) -> list[Edit]:
    """Edits to apply in order. Called before every round, so it is quick when there is nothing to do."""
    return compact(context, profile, digests) if context.size > context.budget else []


def next_fold(context: Context) -> list[int]:
    """The messages that a fold would take now, in order, those of earlier folds among them."""
    steps, room = context.steps[:-1], context.budget // 5
    while steps and not steps[-1][0].covers and (room := room - sum(map(context.tokens, steps[-1]))) > 0:
        steps = steps[:-1]
    return [n for step in steps for item in step for n in item.numbers if n not in context.unfoldable]


def compact(
    context: Context,
    profile: Profile,
    digests: Digests = NO_DIGESTS,
    *,
    actor: str = ACTOR,
    reason: str = "over budget",
) -> list[Edit]:
    edits: list[Edit] = []
    if numbers := next_fold(context):
        edits.append(fold(context, numbers, context.budget // 4, actor=actor, reason=reason, digests=digests))
        context = apply(context, edits[-1])
    for item in context.view:
        n = item.number
        if n is not None and n not in context.fixed | context.held and context.tokens(item) > context.budget // 3:
            text = shrink(context.text(n), n, context.budget // 4, context.count, readable=context.readable)
            edits.append(Replace(n, text, actor=actor, reason=reason))
    return edits
