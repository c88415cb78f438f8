"""The tools that tell the model its context's size and the rounds left, and record its plan."""

from pinfold.core.json import Json
from pinfold.core.profile import Profile
from pinfold.policies.base import Tool
from pinfold.policies.context import PolicyContext
from pinfold.policies.tools.arguments import TEXT, takes
from pinfold.policies.tools.corpus import searchable
from pinfold.policies.tools.reading import role

_LISTED = 5


async def _analyze(work: PolicyContext, _: Json) -> Json:
    context = work.context
    sizes = {number: context.transcript[number].tokens for number in searchable(context, work.client_tools)}
    changes = {number: item.change for item in context.view for number in item.numbers}
    largest = [
        f"m{number}: {role(context, number)}, {sizes[number]} tokens, "
        f"{context.transcript[number].body.count(chr(10)) + 1} lines, {changes.get(number, 'dropped')}"
        for number in sorted(sizes, key=lambda number: -sizes[number])[:_LISTED]
    ]
    away = [size for number, size in sizes.items() if changes.get(number) != "kept"]
    return {
        "all": {"messages": len(sizes), "tokens": sum(sizes.values())},
        "not_shown_whole": {"messages": len(away), "tokens": sum(away)},
        "largest": largest,
    }


async def _plan(_work: PolicyContext, _arguments: Json) -> Json:
    """Stores nothing: the plan stays in the transcript, as the arguments of this call."""
    return {"recorded": True}


def check_budget(profile: Profile) -> Tool:
    async def run(work: PolicyContext, _: Json) -> Json:
        context = work.context
        # This round is spent, and the last one must answer.
        rounds = profile.max_rounds - work.round - 2
        return {
            "tokens_used": context.size,
            "tokens_left": max(context.budget - context.size, 0),
            "rounds_left": rounds,
        }

    return Tool("checkBudget", "Tokens and rounds of these tools left.", takes(), run)


ANALYZE = Tool("analyzeText", "Sizes and refs of the documents, and of what is omitted.", takes(), _analyze)
PLAN = Tool("plan", "Record what you will do next.", takes(strategy=TEXT), _plan)
