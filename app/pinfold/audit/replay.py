"""Replay: the stored bytes are the ones that were sent, and they say what the prompt in chat form says."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from sqlalchemy import Row

from pinfold.audit.commits import Findings, Logged, LoggedCommit, by_place, fact
from pinfold.core.json import Json, dump, load
from pinfold.protect.verify import Reading, read, reader_of
from pinfold.store import events, ids
from pinfold.store.commit import salted
from pinfold.store.conversations import Vault
from pinfold.store.evidence import AuditEvidence
from pinfold.store.records import Damaged, Place
from pinfold.wire.body import Fragments

# ----------------------------------------------------------------------------------------------------------------------
# Whether the bytes that left say what the prompt in chat form says, where a backend needed them written otherwise.

_FIELD_CHARACTERS = 40
_SYSTEM_AS_USER = re.compile(r"\[pinfold: (?:a system message from the application[^\]]*|end of the system message)\]")
_MEDIA_AS_USER = re.compile(r"\[pinfold: (?:attachments of th[^\]]*|end of the attachments)\]")
_TEXT_RESULTS = (None, "function_call_output", "custom_tool_call_output", "local_shell_call_output")


def check(commit: LoggedCommit, findings: Findings) -> None:
    snapshot = commit.snapshot
    if not snapshot.prompt or (snapshot.sent == snapshot.received and snapshot.prompt == snapshot.request):
        return
    try:
        sent_bytes, chat = b"".join(snapshot.sent), load(b"".join(snapshot.prompt))
        sent, prompt = read(commit.api, sent_bytes), read("chat", dump(chat))
        plain = read("chat", dump({"messages": list(_plain_messages(chat["messages"]))}))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Damaged(f"a stored body is not a {commit.api} request") from None
    texts = [text for _, text in sent.messages]
    if "system_as_user" in commit.causes.standing:
        texts = [piece for text in texts for piece in _SYSTEM_AS_USER.split(text)]
    if "media_as_user" in commit.causes.standing:
        texts = [piece for text in texts for piece in _MEDIA_AS_USER.split(text)]
    is_within = _in_any_order if "reordered" in commit.causes.standing else _in_order
    if not is_within(texts, [text for _, text in prompt.messages]):
        findings.add("unexplained_message", "The bytes that were sent hold text that the prompt lacks.", commit.turn)
    if not is_within([text for _, text in plain.messages], texts):
        findings.add("unexplained_message", "Text of the prompt is not in the bytes that were sent.", commit.turn)
    if _arguments(sent) != _arguments(plain):
        findings.add("unexplained_message", "The calls that were sent are not those of the prompt.", commit.turn)
    for name in _changed_fields(commit, chat, json.loads(sent_bytes)):
        findings.add(
            "unexplained_field",
            f"The field `{name[:_FIELD_CHARACTERS]}` was changed, and no event says so.",
            commit.turn,
        )


def _plain_messages(messages: list[Json]) -> Iterator[Json]:
    """The messages without documents and shell runs, which go to their own API as structures instead of text."""
    for message in messages:
        own = message.get("native_responses")
        if isinstance(own, dict) and own.get("type") not in _TEXT_RESULTS:
            continue
        content = message.get("content")
        if isinstance(content, list):
            content = [part for part in content if not (isinstance(part, dict) and "native_messages" in part)]
        calls = message.get("tool_calls") or []
        functions = [call for call in calls if call.get("native_responses", {}).get("type") in (None, "function_call")]
        yield {**message, "content": content or message.get("refusal"), "tool_calls": functions}


def _in_order(texts: Iterable[str], among: Iterable[str]) -> bool:
    """Whether `texts` occur in order. Spacing is ignored, since APIs join the parts of a message differently."""
    whole, at = "".join("".join(among).split()), 0
    for text in texts:
        wanted = "".join(text.split())
        if (at := whole.find(wanted, at)) < 0:
            return False
        at += len(wanted)
    return True


def _in_any_order(texts: Iterable[str], among: Iterable[str]) -> bool:
    """Whether each word of `texts` is there, as many times."""
    return not Counter(" ".join(texts).split()) - Counter(" ".join(among).split())


def _arguments(reading: Reading) -> list[Any]:
    """Each call's parsed arguments. Names are left out, as chat joins a namespace to them."""

    def value(arguments: Any) -> Any:
        try:
            parsed = json.loads(arguments or "{}") if isinstance(arguments, str | None) else arguments
        except (ValueError, RecursionError):
            parsed = None
        return parsed if isinstance(parsed, dict) else {"invalid_json": arguments}

    return [value(arguments) for _, arguments in reading.calls]


def _changed_fields(commit: LoggedCommit, chat: Json, sent: Json) -> list[str]:
    """The fields that changed without an event. Only fields that have one name on both sides can be compared."""
    named = {name for event in commit.causes.standing.values() for name in fact(event, "fields") or ()}
    is_chat = reader_of(commit.api).is_stored_form
    shared = chat.keys() | sent.keys() if is_chat else chat.keys() & {"model", "temperature", "top_p"}
    return sorted(name for name in shared - named - {"messages"} if chat.get(name) != sent.get(name))


# ----------------------------------------------------------------------------------------------------------------------
# Replay: the stored bytes are the ones that were sent, and the log is whole.

# The kind of record that each closing event is committed with.
_KINDS = {
    "turn.sent": "sent",
    "turn.failed": "failed",
    "side.sent": "side_sent",
    **dict.fromkeys(("turn.completed", "round.completed", "round.refused"), "reply"),
    **dict.fromkeys(("side.completed", "side.failed"), "side_reply"),
}
_ENDINGS = {"completed": "turn.completed", "failed": "turn.failed", "cancelled": "turn.failed"}
_OPEN_FRAGMENTS = 32  # at a body's end, which the next body may not repeat


class BodyDigests:
    """Checks bodies against their digests. The start that a body shares with the one before is not hashed again."""

    def __init__(self, vault: Vault) -> None:
        self._vault, self._empty = vault, ids.RunningDigest(vault.salt)
        self._starts: dict[str, tuple[Fragments, ids.RunningDigest]] = {}
        """By the kind of record, so that a side call does not displace the rounds' start."""

    def match(self, commit: LoggedCommit, logged: object) -> bool:
        body = commit.snapshot.sent
        start, digest = self._starts.get(commit.row.kind, ((), self._empty))
        if body[: len(start)] != start:
            start, digest = (), self._empty
        settled = max(len(body) - _OPEN_FRAGMENTS, len(start))
        digest = digest.after(body[len(start) : settled])
        self._starts[commit.row.kind] = body[:settled], digest
        # Up to 0.2.0, a digest began with the body's length.
        return logged == digest.after(body[settled:]).hex() or logged == salted(self._vault, b"".join(body))


def check_commit(commit: LoggedCommit, vault: Vault, bodies: BodyDigests, findings: Findings) -> None:
    row, turn = commit.row, commit.turn
    if commit.damage:
        findings.add("record_unreadable", "A record cannot be rebuilt: it, or one that it builds on, is damaged.", turn)
    if not commit.events or commit.events[-1].digest != row.head:
        findings.add("event_missing", f"Record {row.seq} of {turn} does not end in the event that it names.", turn)
        return
    first, last = commit.events[0], commit.events[-1]
    if not commit.damage and first.previous != commit.base.head:
        findings.add("chain_broken", f"Event {first.id} does not follow the event before it.", turn, event=first.id)
    numbers = [number for name in ("round", "side") if (number := fact(last, name)) is not None]
    filed = _KINDS.get(last.type, row.kind) == row.kind and numbers in ([], [row.number])
    has_body = row.kind in ("sent", "side_sent") and not commit.damage
    if not filed or fact(last, "record") != salted(vault, row.data):
        findings.add("record_altered", f"Record {row.seq} of {turn} does not match its event.", turn, event=last.id)
    elif has_body and not bodies.match(commit, fact(last, "body")):
        findings.add("body_altered", "A replayed body is not the one that was sent.", turn)


def check_log(evidence: AuditEvidence, stored: set[Place], findings: Findings) -> None:
    """Checks the events' chain against the turns. Most of it needs no record, so it works after an erasure too."""
    _check_chain(evidence.events, findings)
    turns = {turn.id: turn for turn in evidence.turns}
    erased_at = max((event.id for event in evidence.events if event.type == "conversation.erased"), default=0)
    logged: dict[str, Counter[str]] = {turn: Counter() for turn in turns}
    for place, own in by_place(evidence.events).items():
        logged.get(place.turn, Counter()).update(event.type for event in own)
        if place.turn not in turns:
            findings.add("turn_missing", f"Turn {place.turn} has events, but is gone.", place.turn)
        if place not in stored and own[-1].id > erased_at:
            findings.add("record_missing", "A record is gone, and no erasure accounts for it.", place.turn)
        for before, event in pairwise(own):
            if event.previous != before.digest:
                message = f"Event {event.id} does not follow the event before it."
                findings.add("chain_broken", message, place.turn, event=event.id)
    for turn in turns.values():
        if not _agrees(turn, logged[turn.id], stored):
            findings.add("turn_altered", f"Turn {turn.id} is not as its events and records describe it.", turn.id)
        for relative in {turn.parent, turn.follows} - {None} - turns.keys():
            findings.add("turn_missing", f"Turn {relative} has a successor, but is gone.", turn.id)


def _check_chain(logged: Sequence[Logged], findings: Findings) -> None:
    earlier = {b""}
    for event in logged:
        if events.seal(event._mapping) != event.digest:
            findings.add("event_altered", f"Event {event.id} does not match its digest.", event.turn, event=event.id)
        if event.previous not in earlier:
            message = f"Event {event.id} does not follow the event before it."
            findings.add("chain_broken", message, event.turn, event=event.id)
        earlier.add(event.digest)


def _agrees(turn: Row[Any], logged: Counter[str], stored: set[Place]) -> bool:
    marks = {Place(turn.id, seq) for seq in (turn.asked, turn.answered) if seq is not None}
    if not logged or (turn.vault and not marks <= stored):
        return False
    ended = {type for type in _ENDINGS.values() if logged[type]}
    if turn.status == "open":
        return not ended
    if not ended and logged["side.sent"]:
        return True  # a side call's commit can write the new status just ahead of its event
    # A client that leaves while its answer is being committed can give a turn both endings.
    return _ENDINGS.get(turn.status) in ended and turn.rounds == logged["turn.sent"]
