"""How one round's prompt differs from the client's request, with the event behind each difference."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pinfold.audit.bodies import Reader
from pinfold.audit.causes import Logged, covered, fact, is_whole
from pinfold.audit.commits import LoggedCommit, commits
from pinfold.audit.matching import Matcher, Piece
from pinfold.core.json import load
from pinfold.core.view import Item
from pinfold.store.evidence import Evidence
from pinfold.store.records import Damaged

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
    def pieces(self) -> list[Piece]:
        """In the prompt's order. A fold is one piece, however many messages it stands for."""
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

    def _expected(self) -> Iterator[Piece]:
        messages = self.commit.request.messages
        for index, raw in enumerate(messages[: len(messages) - len(self.places)]):
            yield Piece("kept", source=self.reader.parsed(raw), received=index)
        for item in self._view:
            event = None if is_whole(item) else self.commit.causes.items.get(item)
            if item.number is None:
                yield Piece(item.change, event, item=item, text=item.text or "")
            else:
                yield self._message(item, item.change, event)

    def _message(self, item: Item, change: str, event: Logged | None) -> Piece:
        number, transcript = item.number or 0, self.commit.snapshot.transcript
        place = self.places.get(number)
        if place is None and number >= len(transcript):
            raise Damaged("a stored view names a message that does not exist")
        raw = transcript[number] if place is None else self.commit.request.messages[place]
        return Piece(change, event, self.reader.parsed(raw), item, place, text=item.text, hidden=place is None)

    def inside(self, piece: Piece) -> list[Piece]:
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
    """Their names. None unless the client's own are all there, first and unchanged."""
    own = old or []
    try:
        return [tool["function"]["name"] for tool in new[len(own) :]] if new[: len(own)] == own else None
    except (LookupError, TypeError):
        return None


def diff_of(evidence: Evidence, turn: str, round: int) -> Diff | None:
    for commit in commits(evidence):
        if commit.turn == turn and commit.row.kind == "sent" and commit.row.number == round:
            if commit.damage:
                raise commit.damage
            return Diff(commit, Reader())
    return None
