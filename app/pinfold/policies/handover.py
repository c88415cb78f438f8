"""The default policy, plus a hand-over note that a model writes in the background for the next fold."""

import json

from pinfold.compiler.prepared_text import HANDOVER_NOTE, PreparedText, PreparedTexts
from pinfold.core.context import Context
from pinfold.policies.background.cache import PreparedTextCache
from pinfold.policies.background.handover_note import ACTOR, write_note
from pinfold.policies.context import PolicyContext, SideCalls
from pinfold.policies.default import DefaultPolicy
from pinfold.wire.chat.reply import Reply

WRITE_MARK = 0.7
"""The share of the budget from which a note is written. Any earlier, and it would be stale by the fold."""
NEWS_SHARE = 0.2
"""Of the budget: what must have been added since the last try, before the model is asked again."""

# Keys of the branch's state, where a note outlasts a restart and reaches other replicas.
_NOTE = "handover.note"
_ASKED_AT = "handover.asked_at"


class HandoverPolicy(DefaultPolicy):
    async def propose(self, work: PolicyContext) -> None:
        stored = _stored_note(work)
        if note := work.prepared.newer_note(work.context, after=stored.numbers[-1] if stored else -1):
            work.state[_NOTE] = json.dumps({"after": note.numbers[-1], "text": note.text}, ensure_ascii=False)
        await super().propose(work)

    def prepared_texts(self, work: PolicyContext) -> PreparedTexts:
        texts, note = super().prepared_texts(work), _stored_note(work)
        return {**texts, HANDOVER_NOTE: note} if note else texts

    async def review(self, work: PolicyContext, reply: Reply) -> None:
        context, previous = work.context, _stored_note(work)
        if _is_due(work) and self.jobs.start(work, lambda side: _write(side, work.prepared, context, previous)):
            work.state[_ASKED_AT] = str(len(context.transcript))
        await super().review(work, reply)


def _is_due(work: PolicyContext) -> bool:
    context, asked_at = work.context, int(work.state.get(_ASKED_AT, 0))
    if context.budget <= 0 or context.size < WRITE_MARK * context.budget:
        return False
    return sum(message.tokens for message in context.transcript[asked_at:]) >= NEWS_SHARE * context.budget


async def _write(side: SideCalls, cache: PreparedTextCache, context: Context, previous: PreparedText | None) -> None:
    text, objection = await write_note(side, context, previous)
    shown = tuple(sorted(item.number for item in context.view if item.number is not None))
    cache.put(context, PreparedText(shown, text, "noted", ACTOR), objection)


def _stored_note(work: PolicyContext) -> PreparedText | None:
    if _NOTE not in work.state:
        return None
    note = json.loads(work.state[_NOTE])
    return PreparedText((note["after"],), note["text"], "noted", ACTOR)
