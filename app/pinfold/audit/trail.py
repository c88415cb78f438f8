"""Follows a text through a conversation: where it entered, when it left the prompt, and which event removed it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

from pinfold.audit.absences import Reason, TurnTree
from pinfold.audit.bodies import Reader
from pinfold.audit.causes import Logged, fact, is_edit, numbers
from pinfold.audit.commits import LoggedCommit, commits
from pinfold.audit.diff import Diff
from pinfold.audit.matching import Piece
from pinfold.audit.needle import Needle
from pinfold.core.message import Message
from pinfold.store.evidence import Evidence
from pinfold.store.records import Place

Kind = Literal["entered", "withheld", "left", "returned", "moved"]


@dataclass(frozen=True)
class PresenceChange:
    """`withheld` text was cut as it arrived. `moved` text has lost its message, but a block still quotes it."""

    kind: Kind
    turn: str
    event: Logged | None = None
    number: int | None = None
    """The message concerned, if it is one of the history's."""
    holder: str = ""
    """A role, `tools`, or the kind of block that holds the text."""


@dataclass(frozen=True)
class _Branch:
    sources: tuple[int, ...] = ()
    """The messages that hold the text."""
    known: bool = False
    shown: bool = False
    whole: frozenset[int] = frozenset()
    """Those of `sources` that the last prompt had outside any fold."""
    since: tuple[Logged, ...] = ()
    """The events after the last prompt."""
    removal: Reason | None = None
    """Why the text is out of the prompt, if this branch has known it."""


@dataclass
class Trail:
    moves: list[PresenceChange] = field(default_factory=list)
    present: set[str] = field(default_factory=set)
    """The turns with a prompt that had the text."""
    absent: dict[str, Reason] = field(default_factory=dict)
    """From its arrival on, the turns of every branch with a prompt that lacked it. A turn of several can be in both."""
    sources: list[tuple[int, str, Message]] = field(default_factory=list)
    """Each message that holds it, with its number and the turn that brought it."""
    checked: set[str] = field(default_factory=set)
    """The turns whose prompts were read."""
    damaged: bool = False
    """Some records could not be read, so it may have gaps."""


class _Tracer:
    def __init__(self, text: str, tree: TurnTree) -> None:
        self.reader, self.trail, self.tree = Reader(), Trail(), tree
        self._in = Needle(text).is_in
        self.holds = cache(lambda raw: self._in(self.reader.message(raw).body))
        self.in_tools = cache(lambda raw: self._in(raw.decode(errors="replace")))
        self.lacking: dict[str, Reason | None] = {}
        """The turns with a prompt that lacked the text. None where their branch had not known it."""

    def step(self, branch: _Branch, commit: LoggedCommit) -> _Branch:
        start, transcript = len(commit.base.snapshot.transcript), commit.snapshot.transcript
        new = [number for number in range(start, len(transcript)) if self.holds(transcript[number])]
        self.trail.sources += [(number, commit.turn, self.reader.message(transcript[number])) for number in new]
        branch = replace(branch, sources=(*branch.sources, *new), since=(*branch.since, *commit.events))
        if not commit.is_round:
            return branch
        shown = any(map(self.holds, commit.sent.messages)) or self.in_tools(commit.sent.fields.get("tools", b""))
        whole = _unfolded(commit).intersection(branch.sources) if shown else frozenset[int]()
        moves = list(self._moves(branch, commit, shown, whole))
        # A sub-agent's history starts without the text, which takes it out of no prompt of the main thread.
        forked = next((event for event in branch.since if event.type == "request.branched"), None)
        self.trail.moves += [move for move in moves if not (forked and move.kind in ("left", "moved"))]
        self.trail.checked.add(commit.turn)
        if shown:
            self.trail.present.add(commit.turn)
            return _Branch(branch.sources, True, True, whole)
        removal = Reason("removed", commit.turn, moves[0].event) if moves else branch.removal
        if forked and removal:
            removal = self.tree.aside(commit.turn) or Reason("removed", commit.turn, forked)
        self.lacking[commit.turn] = removal
        return _Branch(branch.sources, branch.known or bool(branch.sources), removal=removal)

    def _moves(
        self, before: _Branch, commit: LoggedCommit, shown: bool, whole: frozenset[int]
    ) -> Iterator[PresenceChange]:
        if shown and not before.shown:
            piece = self._holder(commit)
            kind: Kind = "returned" if before.known else "entered"
            restored = _last(before.since, before.sources, ("edit.restored", "request.unfolded"))
            event = (piece.event if piece else None) or restored
            number = piece.number if piece else None
            yield PresenceChange(kind, commit.turn, event, number, (piece.role or piece.change) if piece else "tools")
        elif before.shown and not shown:
            yield PresenceChange(
                "left", commit.turn, _remover(before), min(before.whole or before.sources, default=None)
            )
        elif before.sources and not before.known:
            role = self.reader.message(commit.snapshot.transcript[before.sources[0]]).role
            yield PresenceChange("withheld", commit.turn, _last(before.since, before.sources), before.sources[0], role)
        elif before.whole and not whole and (piece := self._holder(commit)):
            yield PresenceChange("moved", commit.turn, _remover(before), min(before.whole), piece.role or piece.change)

    def _holder(self, commit: LoggedCommit) -> Piece | None:
        return next((piece for piece in Diff(commit, self.reader).pieces if self._in(piece.shown)), None)


def _unfolded(commit: LoggedCommit) -> frozenset[int]:
    snapshot = commit.snapshot
    if snapshot.mode != "apply":
        return frozenset(snapshot.history)
    return frozenset(item.number for item in snapshot.view if item.number is not None)


def _last(events: Sequence[Logged], among: Sequence[int], types: tuple[str, ...] = ()) -> Logged | None:
    """The newest event that changed one of these messages."""
    for event in reversed(events):
        wanted = event.type in types if types else _removes(event)
        if wanted and (not event.refs or not set(numbers(event)).isdisjoint(among)):
            return event
    return None


def _removes(event: Logged) -> bool:
    if event.type in ("edit.rejected", "edit.restored", "edit.recalled") or fact(event, "observed"):
        return False
    return is_edit(event) or event.type == "request.trimmed"


def _remover(before: _Branch) -> Logged | None:
    """An edit of a message that held the text; else the edit that rebuilt or withdrew the block that quoted it."""
    blocks = ("edit.folded", "edit.summarized", "edit.withdrawn", "request.unfolded") if before.sources else ()
    rebuilt = [event for event in before.since if event.type in blocks and "observed" not in event.data]
    repinned = [event for event in before.since if event.type in ("request.pinned", "pin.demoted")]
    return _last(before.since, before.sources) or next(iter(rebuilt[::-1] + repinned), None)


def follow(evidence: Evidence, text: str) -> Trail:
    tracer = _Tracer(text, TurnTree(evidence.turns))
    trail = tracer.trail
    branches: dict[Place | None, _Branch] = {None: _Branch()}
    for commit in commits(evidence):
        if commit.damage:
            trail.damaged = True
        else:
            branches[commit.place] = tracer.step(branches[commit.base.place], commit)
    trail.moves.sort(key=lambda move: move.turn)
    trail.sources.sort(key=lambda source: (source[1], source[0]))
    if trail.moves:
        arrival = trail.moves[0].turn
        for turn, removal in tracer.lacking.items():
            if removal or turn > arrival:
                trail.absent[turn] = removal or tracer.tree.parting(arrival, turn)
    return trail
