"""SelfCompact (arXiv 2606.23525): the model answers a rubric, with evidence, on whether this is the time to fold."""

import re

from pinfold.compiler.plan import next_fold
from pinfold.core.context import Context
from pinfold.core.markers import marker
from pinfold.policies.context import PolicyContext, SideCalls
from pinfold.policies.model_advised.asking import AskingPolicy, Unusable, ask, fullness, summary_fold

BACKSTOP = 0.9
RUBRIC = f"""{marker("pause the task, and say whether your earlier steps can be summarized now")}
Write four lines. Each has yes or no, then a short exact quotation from above as evidence: CLOSED: yes "..."
CLOSED: is your last step finished?
FACTS: would three to five facts carry all that you still need?
PROGRESS: have you made progress since the last summary, or the start?
STUCK: did three of your last four searches or attempts find nothing new?"""

_TO_FOLD = {"closed": "yes", "facts": "yes", "progress": "yes", "stuck": "no"}
_ANSWER = re.compile(r"^[\W\d]{0,8}(closed|facts|progress|stuck)\W{1,8}(yes|no)\b(.*)", re.I | re.M)
_QUOTATION = re.compile(r"[\"“«](.{8,})[\"”»]")


class SelfcompactPolicy(AskingPolicy):
    MARK = 0.6

    async def consult(self, work: PolicyContext, side: SideCalls) -> None:
        context = work.context
        if fullness(context) >= BACKSTOP:
            reason = "the prompt reached the backstop"
        elif _says_fold(await ask(side, "rubric", context, RUBRIC), context):
            reason = "the model's answers to the rubric call for a fold"
        else:
            return
        work.apply(await summary_fold(work, side, next_fold(context), self.actor, reason))


def _says_fold(answer: str, context: Context) -> bool:
    lines = {name.lower(): (verdict.lower(), rest) for name, verdict, rest in _ANSWER.findall(answer)}
    if lines.keys() != _TO_FOLD.keys():
        raise Unusable("the model did not answer the rubric")
    if any(lines[name][0] != verdict for name, verdict in _TO_FOLD.items()):
        return False
    shown = [context.transcript[item.numbers[0]].body if item.text is None else item.text for item in context.view]
    prompt = " ".join(" ".join(shown).split())
    for _, rest in lines.values():
        quotation = _QUOTATION.search(rest)
        words = " ".join(quotation[1].split()).strip(".… ") if quotation else ""
        if not words or words not in prompt:
            raise Unusable("an answer to the rubric has no quotation from the prompt")
    return True
