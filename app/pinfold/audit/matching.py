"""Accounts for every character of the messages that were sent.

The stored view only says what to look for. Text that it does not predict, and anything predicted that is not there,
comes out without an event. No code is shared with the renderer, and the patterns must go on matching old logs.
"""

import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pinfold.audit.bodies import Parsed, Reader
from pinfold.audit.causes import Logged, fact
from pinfold.audit.commits import LoggedCommit
from pinfold.core.markers import quote
from pinfold.core.pin import PLACEMENTS, Pin
from pinfold.core.view import Item
from pinfold.wire.opaque import without_reasoning

_BREAKS = re.compile(r"\n*")
_PINS_START = re.compile(r"\[pinfold: pinned [^\]\n]{0,400}\]\n")
_PINS_END = "[pinfold: end of pins]"
_GAP = "[pinfold: the messages here are folded above]"
_LOOK_AHEAD = 50  # pieces, when finding the thread again after an unexplained difference


@dataclass(slots=True)
class Piece:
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
        """All of it that the model could read."""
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
    def __init__(self, commit: LoggedCommit, reader: Reader, expected: Iterable[Piece]) -> None:
        self._commit, self._reader, self._standing = commit, reader, commit.causes.standing
        self._waiting = deque(expected)
        self._pieces: list[Piece] = []

    def run(self) -> list[Piece]:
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
            self._pieces.append(Piece("added", sent=index, text=message.body))

    def _take(self, index: int) -> Piece:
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
        """For a message that the gateway wrote or rewrote. False if none of it is as expected."""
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
            self._pieces.append(Piece("added", sent=index, text=text[at:]))
        only_respelled = len(self._pieces) == start + 1 and own[0].change == "kept"
        if only_respelled or not _same_besides_text(own, sent):
            own[0].change, own[0].event, own[0].text = "changed", None, text
        return True

    def _next_piece(self, index: int, sent: Parsed, at: int, before: Sequence[Piece]) -> int | None:
        """`before` is what this message has held so far. Only a user message can hold several messages."""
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

    def _is_here(self, index: int, sent: Parsed, before: Sequence[Piece]) -> bool:
        """A piece without text would match anywhere, so its label, its images or the next message must place it."""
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
        self._pieces.append(Piece(change, event, sent=index, text=text[at:end].rstrip("\n")))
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


def _same_besides_text(pieces: Sequence[Piece], sent: Parsed) -> bool:
    """Calls, ids and images. An edit takes a message's reasoning with it."""
    head = pieces[0]
    envelope = head.source.envelope if head.source else {"role": sent.message.role}
    allowed = [envelope]
    if head.item and head.item.change != "kept":
        # Logs from 0.1.0 keep none of it.
        allowed = [without_reasoning(envelope), {k: v for k, v in envelope.items() if not k.startswith("reasoning")}]
    return sent.envelope in allowed and [part for piece in pieces for part in piece.media] == sent.media
