"""The management route that searches every conversation."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Annotated, Any, NamedTuple

import numpy as np
from fastapi import Query
from pydantic import BaseModel, Field
from sqlalchemy import Connection, Row

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.manage import schemas
from pinfold.api.manage.base import During, Period, management_router
from pinfold.api.manage.log import AfterNumber
from pinfold.api.manage.schemas import Limit, Page
from pinfold.audit import originals
from pinfold.compiler.retrieval.index import Index, best
from pinfold.compiler.retrieval.query import Query as Question
from pinfold.compiler.retrieval.search import best_lines
from pinfold.compiler.retrieval.terms import other_forms, terms
from pinfold.core.json import load
from pinfold.core.message import SYSTEM_ROLES, Message, clean
from pinfold.core.user_text import prose_spans
from pinfold.store import conversations, events, records
from pinfold.wire.chat.reply import Reply

router = management_router("log")

# How a question asks, as against what it asks about. These words only rank what the others find.
_ASKING = frozenset(terms("decide decision agree settle conclude choose chose discuss talk say ask today yesterday"))
_SLIGHT = 0.3  # the weight of those words, and of what tools and harnesses wrote
_LINES = 3
_NEXT_CHARACTERS = 300
_ALL = 2**31


class Found(BaseModel):
    id: str = Field(description="Its place in the results, for `after`.")
    conversation: str
    project: str | None
    turn: str = Field(description="The turn in which the message first appeared.")
    created_at: datetime
    role: str
    lines: list[schemas.Line]
    next: str | None = Field(description="The start of the other side's answer, where a decision often stands.")


class _Said(NamedTuple):
    conversation: Row[Any]
    turn: str
    created_at: int
    role: str
    text: str
    is_talk: bool
    """Whether a user typed it or the model wrote it for them."""
    next: str | None = None


@router.get("/search")
async def search_log(
    q: Annotated[str, Query(min_length=1, max_length=1000)],
    gateway: TheGateway,
    caller: Admin,
    period: During,
    project: Annotated[str | None, Query(max_length=256)] = None,
    limit: Limit = 20,
    after: AfterNumber = 0,
) -> Page[Found]:
    """The messages and replies of all conversations that best match some words or a question."""

    def read(connection: Connection) -> Page[Found]:
        weights = _weights(clean(q))
        subject = frozenset(term for term in weights if term not in _ASKING) or frozenset(weights)
        rows = conversations.page(connection, caller.tenant, None, None, _ALL, *period, project=project)
        every = (said for row in rows if row.vault for said in _said_in(connection, caller.tenant, row, period))
        # By text, so that an instruction file that opens every conversation is found once.
        matching = {said.text: said for said in every if _mentions(said.text, subject)}
        ranked = _ranked(sorted(matching.values(), key=lambda said: said.created_at), weights, subject)
        return schemas.page(list(islice(ranked, after, after + limit + 1)), limit, lambda found: found)

    return await gateway.database.read(read)


def _weights(query: str) -> dict[str, float]:
    emphasis = Question.of(query).emphasis or dict.fromkeys(terms(query), 1.0)
    weights = {form: weight for term, weight in emphasis.items() for form in other_forms(term)} | emphasis
    return {term: _SLIGHT if term in _ASKING else weight for term, weight in weights.items()}


def _mentions(text: str, subject: frozenset[str]) -> bool:
    """Whether a text has a term of the subject. Stemming is slow, so it first looks for each stem's start."""
    lower = text.lower()
    may_hold = not text.isascii() or any(term[:-1] in lower for term in subject)
    return may_hold and not subject.isdisjoint(terms(text))


def _said_in(connection: Connection, tenant: str, conversation: Row[Any], period: Period) -> Iterator[_Said]:
    """Each message of every branch, dated by its first turn, but for those that the client redacted or edited out."""
    turns = {turn.id: turn for turn in conversations.turn_page(connection, conversation.key)}
    vault = conversations.find_vault(connection, conversation.key)
    trimmings = events.page(connection, tenant, conversation=conversation.key, type="request.trimmed")
    unproven = {event.turn for event in trimmings if event.data.get("proven") is False}
    first: dict[tuple[str, str], _Said] = {}
    withdrawn: set[tuple[str, str]] = set()
    for row, base, record in records.walk(connection, conversation.vault):
        if isinstance(record, records.Damaged) or not (turn := turns.get(row.turn)):
            continue
        before, now = base.snapshot.transcript, record.snapshot.transcript
        # With no id and no other proof, a branch also blanks what its client merely trimmed.
        if (turn.run or (vault and vault.named) or turn.id not in unproven) and now[: len(before)] != before:
            blanked = (originals.parse(old) for old, new in zip(before, now, strict=False) if old != new)
            withdrawn.update((message.role, text) for message in blanked for text, _ in _parts(message))
        choices = (choice for raw in record.snapshot.answer for choice in load(raw).get("choices", ()))
        answers = filter(None, (Reply({"choices": [choice]}).resent() for choice in choices))
        for message in (*map(originals.parse, now[len(before) :]), *answers):
            for text, is_talk in _parts(message):
                said = _Said(conversation, turn.id, turn.created_at, message.role, text, is_talk)
                if said.turn < first.setdefault((message.role, text), said).turn:
                    first[message.role, text] = said
    kept = (said for name, said in first.items() if name not in withdrawn)
    following: dict[str, str] = {}  # by role, the talk that comes next
    for said in sorted(kept, key=lambda said: said.turn)[::-1]:
        answer = following.get("assistant" if said.role == "user" else "user") if said.is_talk else None
        if said.is_talk:
            following[said.role] = said.text[:_NEXT_CHARACTERS]
        if (period.since or 0) <= said.created_at < (period.until or 2**63):
            yield said._replace(next=answer)


def _parts(message: Message) -> Iterator[tuple[str, bool]]:
    """A message's talk, and then the rest of it: calls, pasted text or a harness's own words."""
    if message.role in SYSTEM_ROLES:  # it would match in every conversation
        return
    talk = message.text if message.role == "assistant" else ""
    if message.role == "user":
        talk = "\n".join(message.text[start:end] for start, end in prose_spans(message.text))
    if talk.strip():
        yield talk, True
    if (rest := message.body.replace(talk, "", 1)).strip():
        yield rest, False


def _ranked(matching: Sequence[_Said], weights: dict[str, float], subject: frozenset[str]) -> Iterator[Found]:
    """The matching messages, best first, each scored by its best passage."""
    if not matching:
        return
    index, seen = Index.of([said.text for said in matching]), set[int]()
    matches = index.match(list(weights))
    # Every text here has some term of the subject, so one that all have would count for nothing by rarity alone.
    weights = {term: weight * (1 + matches.rarity[term]) for term, weight in weights.items()}
    on_subject = matches.scores(dict.fromkeys(subject, 1.0)) > 0
    voices = np.array([1.0 if said.is_talk else _SLIGHT for said in matching])[index.numbers]
    for passage in map(index.passage, best(matches.scores(weights) * voices * on_subject, _ALL)):
        if passage.ref.number not in seen:
            seen.add(passage.ref.number)
            said = matching[passage.ref.number]
            yield Found(
                id=str(len(seen)),
                conversation=said.conversation.name.decode(),
                project=said.conversation.project and said.conversation.project.decode(),
                turn=said.turn,
                created_at=schemas.moment(said.created_at),
                role=said.role,
                lines=[schemas.Line(**line._asdict()) for line in best_lines(passage, weights, _LINES)],
                next=said.next,
            )
