"""The conversations that a request with no parent may belong to: those that it quotes, and those that it resembles."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec.structs import replace
from sqlalchemy import Connection, Row

from pinfold.core.message import Message
from pinfold.core.pin import Pin
from pinfold.core.snapshot import Snapshot
from pinfold.core.user_text import prose_spans
from pinfold.engine.carry_forward import Parse, served_reply
from pinfold.engine.rewrites import is_summary
from pinfold.gateway.lineage.find_parent import (
    LONG_TEXT,
    HistoryKeys,
    Origin,
    history_seed,
    is_random,
    newest_main_turn,
    opening_key,
    serving,
    shares_an_id,
)
from pinfold.gateway.request import Purpose, TurnRequest
from pinfold.gateway.services import Services
from pinfold.store import conversations, ids, pins, relatives
from pinfold.store.records import Damaged, Place
from pinfold.store.relatives import SearchArea

# ----------------------------------------------------------------------------------------------------------------------
# Finds the conversation that a request without an id was made for, by what the request quotes of it.
#
# A client that wants a summary may paste the history into one message. A sub-agent's task is an argument of a call.
# Strangers' chats can read alike, so only a run's id or a quoted step is proof.

_CONVERSATIONS = 8  # the most recently active; each costs the loading of a record
_RECENT_MICROSECONDS = 24 * 3600 * 10**6
_SAMPLED_MESSAGES = 64  # from the history's start, which is what gets summarised
_READ_CHARACTERS = 300_000
_LEAST_QUOTED = 60  # characters in all; less may match by chance
_LEAST_TASK = 20
_SAMPLE_FROM = 2000  # characters of a message
_UNESCAPED = re.compile(r'[^\n"\\]{4,200}')  # reads the same inside JSON
_USER_LABEL = re.compile(r"^[#\[<* ]{0,4}(?:user|human)\b", re.I | re.M)
_MODEL_LABEL = re.compile(r"^[#\[<* ]{0,4}(?:assistant|ai)\b", re.I | re.M)


def likely_purpose(request: TurnRequest) -> Purpose | None:
    """What a request with no reply in it is for. An unknown client's is told by a transcript and the word "summary"."""
    chat = request.chat
    if request.sender.purpose == "aside" or not chat.history or any(m.role == "assistant" for m in chat.history):
        return None
    if request.sender.purpose or chat.tools.names:
        return request.sender.purpose
    text = chat.history[-1].text
    asked = " ".join([*(message.text[:_SAMPLE_FROM] for message in chat.system), text[:200], text[-_SAMPLE_FROM:]])
    if "summar" not in asked.lower() or " title" in asked.lower():
        return None
    labelled = all(label.search(text, 0, _READ_CHARACTERS) for label in (_USER_LABEL, _MODEL_LABEL))
    return "summary" if labelled else None


def find_quoted(
    connection: Connection,
    request: TurnRequest,
    scope: SearchArea,
    purpose: Purpose,
    load: Callable[[Place], Snapshot],
    parse: Parse,
) -> Origin | None:
    """None unless one conversation is quoted more than any other. Without proof, it is merely `alike`."""
    since, text = ids.now() - _RECENT_MICROSECONDS, request.chat.history[-1].text
    scored: list[tuple[int, Row[Any], Snapshot]] = []
    for vault in relatives.active_vaults(connection, request.caller.tenant, scope.user_key, since)[:_CONVERSATIONS]:
        if (turn := newest_main_turn(connection, vault)) and (place := serving(turn, purpose).base):
            snapshot = load(place)
            score = _delegated(snapshot, text) if purpose == "subagent" else _quoted(snapshot, text, parse)
            scored.append((score, turn, snapshot))
    most = max((score for score, _, _ in scored), default=0)
    best = [(turn, snapshot) for score, turn, snapshot in scored if score == most]
    if not most or len(best) > 1:
        return None
    ((turn, snapshot),) = best
    is_step = len(_task(text)) >= LONG_TEXT if purpose == "subagent" else _quotes_a_step(snapshot, text, parse)
    if is_step or shares_an_id(scope, turn):
        return serving(turn, purpose)
    return Origin(in_doubt=True, alike=(turn.conversation, *snapshot.lookalikes))


def _task(text: str) -> str:
    return "".join(text[start:end] for start, end in prose_spans(text)[-1:]).strip()


def _quotes_a_step(snapshot: Snapshot, text: str, parse: Parse) -> bool:
    """Whether the text holds the random id of one of the conversation's calls, or much of a call's arguments."""
    text = text[:_READ_CHARACTERS]
    calls = (
        call for number in snapshot.history[:_SAMPLED_MESSAGES] for call in parse(snapshot.transcript[number]).calls
    )
    for call in islice(calls, _SAMPLED_MESSAGES):
        stretches = set(_UNESCAPED.findall(call.readable()[:_SAMPLE_FROM]))
        if (is_random(call.id) and call.id in text) or sum(len(s) for s in stretches if s in text) >= LONG_TEXT:
            return True
    return False


def _delegated(snapshot: Snapshot, text: str) -> int:
    """1 if the conversation's last reply made a call that holds this task."""
    task, reply = _task(text), served_reply(snapshot)
    return int(bool(reply and len(task) >= _LEAST_TASK and any(task in call.readable() for call in reply.calls)))


def _quoted(snapshot: Snapshot, text: str, parse: Parse) -> int:
    """How many characters of the samples the text holds. Strangers share tool output, so both speakers must show."""
    text = text[:_READ_CHARACTERS] + text[_READ_CHARACTERS:][-_READ_CHARACTERS:]
    messages = [parse(snapshot.transcript[number]) for number in snapshot.history[:_SAMPLED_MESSAGES]]
    messages += filter(None, [served_reply(snapshot)])
    found = {
        role: {sample for message in messages if message.role == role and (sample := _sample(message)) in text} - {""}
        for role in ("user", "assistant", "tool")
    }
    size = sum(len(sample) for samples in found.values() for sample in samples)
    return size if found["user"] and found["assistant"] and size >= _LEAST_QUOTED else 0


def _sample(message: Message) -> str:
    """A message's most telling stretch. For a user's, that is of what was typed, or of the client's last summary."""
    texts: Iterable[str] = [message.text, *(call.arguments for call in message.calls)]
    if message.role == "user":
        if is_summary(message.text):
            texts = [message.text.strip().partition("\n")[2]]  # past the client's heading
        else:
            texts = (message.text[start:end] for start, end in prose_spans(message.text)[:1])
    stretches = (stretch.strip() for text in texts for stretch in _UNESCAPED.findall(text[:_SAMPLE_FROM]))
    return max(stretches, key=len, default="")


# ----------------------------------------------------------------------------------------------------------------------
# Conversations whose requests cannot be told apart: their guards hold in each other, and erasure finds their copies.
#
# Strangers can share an opening and its reply, so such a request starts a new conversation. It takes along the guards
# of
# every conversation that it may really belong to, but not their text, which may be a stranger's. A retry of
# an opening starts a new conversation for the same reason.

_WITHHELD = "A guard on a conversation that began just as this one did."
_MOST_REPLIES = 400  # keys in one query


def find_lookalikes(
    connection: Connection, tenant: str, user_key: str | None, keys: HistoryKeys, alike: Sequence[str]
) -> set[str]:
    """The conversations that have a registry pin of their own, and are `alike` or share a turn with this history."""
    ends = [index + 1 for index, message in enumerate(keys.history) if message.role == "assistant"]
    starts = [end - 1 for end in ends] + [len(keys.history)]
    reply_keys, history_keys = (keys.prefixes(_both_ends(depths)).values() for depths in (ends, starts))
    return relatives.pinned_conversations(connection, tenant, user_key, list(reply_keys), list(history_keys), alike)


def guards_of(
    connection: Connection, tenant: str, user_key: str | None, others: Sequence[str], files: Sequence[str]
) -> list[Pin]:
    """Read for every request, so that a release holds at once."""
    found = pins.of_conversations(connection, tenant, user_key, others, files)
    return [replace(pin, text=_WITHHELD) for pin in found if pin.guard]


def abandoned_openings(connection: Connection, services: Services, tenant: str, conversation: str) -> list[str]:
    """The keys of the conversations that hold this one's opening, a reply to it, and nothing else."""
    vault = conversations.find_vault(connection, conversation)
    if not vault or vault.named:
        return []
    turns = conversations.turn_page(connection, conversation, limit=1)
    if not turns or turns[0].asked is None:
        return []
    first, keys = turns[0], {turns[0].history_key}
    # If two tries got the same reply, the conversation began only with the request after them.
    with suppress(Damaged):
        snapshot = services.records.load(connection, Place(first.id, first.asked)).snapshot
        history = map(services.parser.message, snapshot.transcript)
        keys.add(opening_key(history_seed(services.database.secret, tenant), history))
    return relatives.abandoned(connection, conversation, list(keys), first.frame_key)


def _both_ends(depths: list[int]) -> list[int]:
    half = _MOST_REPLIES // 2
    return depths if len(depths) <= _MOST_REPLIES else depths[:half] + depths[-half:]
