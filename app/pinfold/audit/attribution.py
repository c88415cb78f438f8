"""Attribution: every difference between what came in and what went out has an event."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pinfold.audit import replay
from pinfold.audit.commits import Findings, Logged, LoggedCommit, Parsed, Reader, commits, covered, fact, is_whole
from pinfold.core.json import load
from pinfold.core.message import name_runs, quote, to_runs
from pinfold.core.pin import PLACEMENTS, Pin
from pinfold.core.view import Item
from pinfold.protect.verify import reader_of
from pinfold.store.evidence import AuditEvidence
from pinfold.store.records import Damaged
from pinfold.wire.opaque import without_reasoning

# ----------------------------------------------------------------------------------------------------------------------
# Accounts for every character of the messages that were sent.
#
# The stored view only says what to look for. Text that it does not predict, and anything predicted that is not there,
# comes out without an event. No code is shared with the renderer, and the patterns must go on matching old logs.

_BREAKS = re.compile(r"\n*")
_PINS_START = re.compile(r"\[pinfold: pinned [^\]\n]{0,400}\]\n")
_PINS_END = "[pinfold: end of pins]"
_GAP = "[pinfold: the messages here are folded above]"
_LOOK_AHEAD = 50  # pieces, when finding the thread again after an unexplained difference


@dataclass(slots=True)
class TracedText:
    """A message or a block on its way from the request to the prompt."""

    change: str
    event: Logged | None = None
    source: Parsed | None = None
    item: Item | None = None
    received: int | None = None
    """Its place among the client's messages."""
    sent: int | None = None
    """The place of the sent message that holds it."""
    text: str | None = None
    """What was sent, where that is not the message's own text."""
    hidden: bool = False

    @property
    def number(self) -> int | None:
        return self.item.number if self.item else None

    @property
    def role(self) -> str | None:
        return self.source.message.role if self.source else None

    @property
    def label(self) -> str:
        """How some profiles show the model a message's ref."""
        return f"[pinfold: m{self.number}]"

    @property
    def texts(self) -> list[str]:
        return [self.text] if self.text is not None else self.source.texts if self.source else []

    @property
    def shown(self) -> str:
        """The text of this piece that the model could read."""
        if self.sent is None or not self.source:
            return "" if self.sent is None else self.text or ""
        message, edited = self.source.message, self.item and self.item.change != "kept"
        parts = [message.text if self.text is None else self.text, *(call.readable() for call in message.calls)]
        return "\n".join(filter(None, [*parts, "" if edited else message.reasoning]))

    @property
    def media(self) -> list[Any]:
        if not self.source or (self.item and not self.item.images):
            return []
        return self.source.media[self.item.images_left_out if self.item else 0 :]


class Matcher:
    def __init__(self, commit: LoggedCommit, reader: Reader, expected: Iterable[TracedText]) -> None:
        self._commit, self._reader, self._standing = commit, reader, commit.causes.standing
        self._waiting = deque(expected)
        self._pieces: list[TracedText] = []

    def run(self) -> list[TracedText]:
        """The expected pieces and any others, in the order in which they were sent."""
        for index, raw in enumerate(self._commit.sent.messages):
            if not (self._take_whole(index, raw, 1) or self._take_apart(index, self._reader.parsed(raw))):
                self._take_stranger(index, raw)
        self._drop(len(self._waiting))
        return self._pieces

    def _take_whole(self, index: int, raw: bytes, reach: int) -> bool:
        for skipped, piece in zip(range(reach), self._waiting, strict=False):
            if piece.change == "kept" and piece.source and piece.source.message.raw == raw:
                self._drop(skipped)
                self._take(index)
                return True
        return False

    def _take_stranger(self, index: int, raw: bytes) -> None:
        if self._take_whole(index, raw, _LOOK_AHEAD):
            return
        message = self._reader.message(raw)
        if self._waiting and (self._waiting[0].role or "user") == message.role:
            piece = self._take(index)
            piece.change, piece.event, piece.text = "changed", None, message.text
        else:
            self._pieces.append(TracedText("added", sent=index, text=message.body))

    def _take(self, index: int) -> TracedText:
        piece = self._waiting.popleft()
        piece.sent = index
        self._pieces.append(piece)
        return piece

    def _drop(self, count: int) -> None:
        for _ in range(count):
            piece = self._waiting.popleft()
            piece.change, piece.event, piece.text = "dropped", None, None
            self._pieces.append(piece)

    def _take_apart(self, index: int, sent: Parsed) -> bool:
        """Splits a message that the gateway wrote or rewrote into pieces. False if none of it is as expected."""
        text, start = sent.message.text, len(self._pieces)
        at = 0
        while True:
            end = self._next_piece(index, sent, at, self._pieces[start:])
            if end is None and at < len(text):
                end = self._next_addition(index, text, at)
            if end is None:
                break
            at = _past_breaks(text, end)
        own = self._pieces[start:]
        if not own:
            return False
        if at < len(text):
            self._pieces.append(TracedText("added", sent=index, text=text[at:]))
        only_respelled = len(self._pieces) == start + 1 and own[0].change == "kept"
        if only_respelled or not _same_besides_text(own, sent):
            own[0].change, own[0].event, own[0].text = "changed", None, text
        return True

    def _next_piece(self, index: int, sent: Parsed, at: int, before: Sequence[TracedText]) -> int | None:
        """Where the next expected piece ends, if it is here. `before` has this message's earlier pieces."""
        if not self._waiting:
            return None
        piece, role, text = self._waiting[0], sent.message.role, sent.message.text
        fits = piece.role == role and (role == "user" or not before) if piece.role else role in ("user", "tool")
        labelled = "instructed" in self._standing and text.startswith(piece.label, at)
        if not fits or not (labelled or "".join(piece.texts).strip("\n") or self._is_here(index, sent, before)):
            return None
        start, at = at, at + len(piece.label) * labelled
        end, notice = _past(text, at, piece.texts), "instructed" if labelled else None
        if end is None and piece.text is None:
            end, notice = _past(text, at, map(quote, piece.texts)), "quoted"
        if end is not None:
            self._take(index)
            if notice and piece.change == "kept":
                piece.change = "quoted" if notice == "quoted" else "labelled"
                piece.event, piece.text = self._standing.get(notice), text[start:end]
        return end

    def _is_here(self, index: int, sent: Parsed, before: Sequence[TracedText]) -> bool:
        """Whether a piece without text belongs here, judged by its label, its images or the next message."""
        piece, following = self._waiting[0], self._commit.sent.messages[index + 1 : index + 2]
        if piece.role != "user" or not piece.source:
            return True
        texts = (self._reader.message(raw).text for raw in (sent.message.raw, *following))
        if "instructed" in self._standing and any(piece.label in text.split("\n") for text in texts):
            return False
        if piece.media:
            return len(sent.media) > sum(len(each.media) for each in before)
        return not before or following != [piece.source.message.raw]

    def _next_addition(self, index: int, text: str, at: int) -> int | None:
        """Text that is no part of the view: pins, a profile's instructions, or the filler between two replies."""
        if found := self._pin_block(text, at):
            change, (end, event) = "pinned", found
        elif text.startswith(_GAP, at):
            folds = [piece.event for piece in self._pieces if piece.item and piece.item.covers]
            change, end, event = "added", at + len(_GAP), folds[-1] if folds else None
        elif index == 0 and self._may_instruct():
            starts = (match.start() for match in _PINS_START.finditer(text, at + 1))
            end = next((start for start in starts if self._pin_block(text, start)), len(text))
            change, event = "instructed", self._standing["instructed"]
        else:
            return None
        self._pieces.append(TracedText(change, event, sent=index, text=text[at:end].rstrip("\n")))
        return end

    def _may_instruct(self) -> bool:
        role = self._reader.message(self._commit.sent.messages[0]).role
        once = all(piece.change not in ("instructed", "pinned") for piece in self._pieces)
        return "instructed" in self._standing and role in ("system", "developer") and once

    def _pin_block(self, text: str, at: int) -> tuple[int, Logged | None] | None:
        """Where a block of known pins ends, and its event. It has none unless every pin in it has one."""
        if not (heading := _PINS_START.match(text, at)):
            return None
        registry, own = self._commit.snapshot.registry, self._commit.snapshot.pins
        for pins in (*([pin for pin in registry if pin.placement == place] for place in PLACEMENTS), own):
            end, found = _past_pins(text, heading.end(), pins)
            if found and text.startswith(_PINS_END, end):
                notice = self._standing.get("pinned")
                named = set(map(str, fact(notice, "pins") or ()))
                created = self._commit.causes.pins
                events = [notice if f"{pin.id}@{pin.version}" in named else created.get(pin.id) for pin in found]
                return end + len(_PINS_END), events[0] if all(events) else None
        return None


def _past_breaks(text: str, at: int) -> int:
    return match.end() if (match := _BREAKS.match(text, at)) else at


def _past(text: str, at: int, wanted: Iterable[str]) -> int | None:
    """Where these runs of text end, if they come next. The line breaks that join them may vary."""
    for run in wanted:
        at, run = _past_breaks(text, at), run.strip("\n")
        if not text.startswith(run, at):
            return None
        at += len(run)
        if run and text[at : at + 1] not in ("", "\n"):
            return None
    return at


def _past_pins(text: str, at: int, pins: Sequence[Pin]) -> tuple[int, list[Pin]]:
    found = []
    for pin in pins:
        kind = "project" if pin.placement == "project" else pin.kind
        labels = [kind] if pin.source == "registry" else [f"m{pin.number}", f"m{pin.number}, {pin.role} text"]
        for label in labels:
            if text.startswith(line := f"({label}) {pin.text}\n", at):
                at += len(line)
                found.append(pin)
                break
    return at, found


def _same_besides_text(pieces: Sequence[TracedText], sent: Parsed) -> bool:
    """Whether the calls, ids and images are unchanged. An edit takes a message's reasoning with it."""
    head = pieces[0]
    envelope = head.source.envelope if head.source else {"role": sent.message.role}
    allowed = [envelope]
    if head.item and head.item.change != "kept":
        # Logs from 0.1.0 keep none of it.
        allowed = [without_reasoning(envelope), {k: v for k, v in envelope.items() if not k.startswith("reasoning")}]
    return sent.envelope in allowed and [part for piece in pieces for part in piece.media] == sent.media


# ----------------------------------------------------------------------------------------------------------------------
# How one round's prompt differs from the client's request, with the event behind each difference.

_NOTICES = {"cache_salt": "salted", "stream_options": "usage_asked", "tool_choice": "capped"}


class FieldChange(NamedTuple):
    name: str
    received: bytes | None
    sent: bytes | None
    event: Logged | None


@dataclass(frozen=True)
class Diff:
    commit: LoggedCommit
    reader: Reader

    @cached_property
    def places(self) -> dict[int, int]:
        """Each history message's place in the request, by number."""
        history, count = self.commit.snapshot.history, len(self.commit.request.messages)
        if len(history) > count:
            raise Damaged("a stored history is longer than its request")
        return dict(zip(history, range(count - len(history), count), strict=True))

    @cached_property
    def _view(self) -> tuple[Item, ...]:
        snapshot = self.commit.snapshot
        return snapshot.view if snapshot.mode == "apply" else tuple(map(Item, snapshot.history))

    @cached_property
    def pieces(self) -> list[TracedText]:
        """The pieces that the prompt should hold, in order. A fold is one, however many messages it stands for."""
        pieces = Matcher(self.commit, self.reader, self._expected()).run()
        reached = -1
        for piece in pieces:
            if piece.received is not None and piece.sent is not None:
                if piece.received <= reached:
                    piece.change, piece.event = "moved", None
                reached = max(reached, piece.received)
            if piece.hidden and piece.number not in self.commit.causes.spliced:
                piece.change, piece.event = "added", None
            elif piece.hidden and piece.change == "kept":
                piece.change, piece.event = "hidden", self.commit.causes.spliced[piece.number or 0]
        gone = self.places.keys() - {item.number for item in self._view} - covered(self._view)
        return pieces + [self._message(Item(number), "dropped", None) for number in sorted(gone)]

    def _expected(self) -> Iterator[TracedText]:
        messages = self.commit.request.messages
        for index, raw in enumerate(messages[: len(messages) - len(self.places)]):
            yield TracedText("kept", source=self.reader.parsed(raw), received=index)
        for item in self._view:
            event = None if is_whole(item) else self.commit.causes.items.get(item)
            if item.number is None:
                yield TracedText(item.change, event, item=item, text=item.text or "")
            else:
                yield self._message(item, item.change, event)

    def _message(self, item: Item, change: str, event: Logged | None) -> TracedText:
        number, transcript = item.number or 0, self.commit.snapshot.transcript
        place = self.places.get(number)
        if place is None and number >= len(transcript):
            raise Damaged("a stored view names a message that does not exist")
        raw = transcript[number] if place is None else self.commit.request.messages[place]
        return TracedText(change, event, self.reader.parsed(raw), item, place, text=item.text, hidden=place is None)

    def inside(self, piece: TracedText) -> list[TracedText]:
        """The messages that a fold stands for."""
        if not piece.item or not piece.item.covers:
            return []
        folded = self.commit.causes.folded
        return [self._message(Item(number), piece.change, folded.get(number)) for number in piece.item.numbers]

    def folded_without_event(self) -> set[int]:
        return covered(self._view) - self.commit.causes.folded.keys()

    @cached_property
    def fields(self) -> list[FieldChange]:
        before, after = self.commit.request.fields, self.commit.sent.fields
        changed = [name for name in {**before, **after} if before.get(name) != after.get(name)]
        standing = self.commit.causes.standing
        return [
            FieldChange(name, before.get(name), after.get(name), _notice(name, before, after, standing))
            for name in changed
        ]


def _notice(
    name: str, before: Mapping[str, bytes], after: Mapping[str, bytes], standing: Mapping[str, Logged]
) -> Logged | None:
    """The event that allows this field to have this value."""
    try:
        old, new = load(before.get(name, b"null")), load(after.get(name, b"null"))
    except ValueError:
        return None
    if name == "tools":
        deferred, adding = deferred_tools(standing), standing.get("tools_added")
        sent = [tool for place, tool in enumerate(old) if place not in deferred] if isinstance(old, list) else old
        if added_tools(sent, new) != (fact(adding, "tools") or []):
            return None
        return standing["tools_deferred"] if deferred else adding or standing.get("tools_deferred")
    if name in ("max_tokens", "max_completion_tokens") and new == fact(standing.get("clamped"), "sent"):
        return standing.get("clamped")
    if name in (fact(standing.get("steered"), "fields") or ()):
        return standing["steered"]
    return standing.get(_NOTICES.get(name, ""))


def deferred_tools(standing: Mapping[str, Logged]) -> set[int]:
    """The places, in the client's list, of the tools that an event says were left out."""
    places = fact(standing.get("tools_deferred"), "deferred")
    return {place for place in places if isinstance(place, int)} if isinstance(places, list) else set()


def added_tools(old: Any, new: Any) -> list[str] | None:
    """The names of the tools that were added. None unless the client's own are all there, first and unchanged."""
    own = old or []
    try:
        return [tool["function"]["name"] for tool in new[len(own) :]] if new[: len(own)] == own else None
    except (LookupError, TypeError):
        return None


def diff_of(evidence: AuditEvidence, turn: str, round: int) -> Diff | None:
    for commit in commits(evidence):
        if commit.turn == turn and commit.row.kind == "sent" and commit.row.number == round:
            if commit.damage:
                raise commit.damage
            return Diff(commit, Reader())
    return None


# ----------------------------------------------------------------------------------------------------------------------
# Attribution: every difference between what came in and what went out has an event.

_FIELD_CHARACTERS = 40


def check(diff: Diff, wire: str | None, findings: Findings) -> None:
    turn, snapshot = diff.commit.turn, diff.commit.snapshot
    if reader_of(wire).is_stored_form and snapshot.received != snapshot.request:
        findings.add("unexplained_request", "The request that was compiled is not the one that the client sent.", turn)
    replay.check(diff.commit, findings)
    if (snapshot.prompt or snapshot.sent) == snapshot.request:
        return
    for piece in diff.pieces:
        if piece.change != "kept" and not piece.event:
            findings.add("unexplained_message", f"{_subject(piece)}, and no event says so.", turn)
    if folded := diff.folded_without_event():
        message = f"The fold of {name_runs(to_runs(folded))} has no event."
        findings.add("unexplained_message", message, turn)
    for field in diff.fields:
        if not field.event:
            message = f"The field `{field.name[:_FIELD_CHARACTERS]}` was changed, and no event says so."
            findings.add("unexplained_field", message, turn)


def _subject(piece: TracedText) -> str:
    if piece.number is not None:
        return f"Message m{piece.number} was {piece.change}"
    if piece.source:
        return f"A system message was {piece.change}"
    return f"A block of {piece.change} text was sent" if piece.sent is not None else "A block of text was dropped"
