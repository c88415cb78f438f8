"""Follows a text through a conversation: where it entered, when it left the prompt, and why."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal

from sqlalchemy import Row

from pinfold.audit.attribution import Diff, TracedText
from pinfold.audit.commits import Logged, LoggedCommit, Reader, commits, fact, is_edit, numbers
from pinfold.audit.originals import parse
from pinfold.core.json import dump, load
from pinfold.core.message import MAX_PARSED_ARGUMENTS, Call, Message, clean, quote
from pinfold.core.snapshot import Snapshot
from pinfold.core.text import without_colours
from pinfold.store.evidence import AuditEvidence
from pinfold.store.records import Place

# ----------------------------------------------------------------------------------------------------------------------
# The forms in which pages show stored text. They stand here because a trace must find each of them.

_UNSEEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def spelled_out(text: str) -> str:
    """A text with escapes in place of the characters that would hide or reorder it."""
    return _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], text)


def pretty(raw: bytes) -> str:
    try:
        return json.dumps(load(raw), indent=2, ensure_ascii=False)
    except ValueError:
        return raw.decode(errors="replace")


def spoken(message: Message) -> str:
    """A message for a row, which may show only its start. So its calls come first."""
    return " — ".join(filter(None, [*map(_deed, message.calls), message.text])) or message.reasoning


def _deed(call: Call) -> str:
    """A call's name, with its command if it has one, and else with all its arguments."""
    command = None
    if len(call.arguments) <= MAX_PARSED_ARGUMENTS:
        with suppress(ValueError, RecursionError, AttributeError):
            command = next(filter(None, map(json.loads(call.arguments).get, ("command", "cmd"))), None)
    if isinstance(command, list):
        command = " ".join(map(str, command))
    return f"{call.name} · {clean(command)}" if isinstance(command, str) else call.readable().replace("\n", " · ", 1)


def read_reply(raw: bytes) -> Message | str:
    """A stored reply. Anything but one message, such as an error, stays JSON."""
    try:
        (choice,) = load(raw)["choices"]
        return parse(dump({**choice["message"], "role": "assistant"}))
    except (ValueError, LookupError, TypeError):
        return pretty(raw)


def replies_in(snapshot: Snapshot) -> list[Message | str]:
    """What the backend answered in a commit, and what the client got."""
    return list(map(read_reply, dict.fromkeys([*snapshot.reply, *snapshot.answer])))


def shown_forms(said: Message | str) -> list[str]:
    if isinstance(said, str):
        return [said]
    return [said.body, *(clean(call.arguments) for call in said.calls), *([spoken(said)] if said.calls else [])]


# ----------------------------------------------------------------------------------------------------------------------
# Finds a text that a person saw or typed, in messages that may hold it with colour codes or inside JSON.

_ESCAPE = re.compile(r"""\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|([nrtbf"'/\\]))""")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
_DEEPEST_WRAPPING = 3


def _unescape(match: re.Match[str]) -> str:
    code = match[1] or match[2]
    return chr(int(code, 16)) if code else _ESCAPED.get(match[3], match[3])


def readings(text: str) -> Iterator[str]:
    """The text as it is, then as a terminal shows it, then with each layer of escapes undone.

    Escapes are undone wherever they stand, because a result that was cut or quoted is no longer valid JSON.
    """
    yield text
    for depth in range(_DEEPEST_WRAPPING + 1):
        shown = without_colours(text)
        if depth or shown != text:
            yield shown
        text, escapes = _ESCAPE.subn(_unescape, text) if "\\" in text else (text, 0)
        if not escapes:
            return
        text = clean(text)  # joins the halves of a surrogate pair


def flatten(text: str) -> str:
    """People paste text from wrapped lines, and do not recall its case."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def haystack(text: str) -> str:
    """Every reading of a text, flattened. A needle has no line break, so it cannot match across two of them."""
    spelled = map(spelled_out, (text, " ".join(text.split()))) if _UNSEEN.search(text) else ()  # in full, and in a row
    return "\n".join(map(flatten, [*readings(text), *spelled]))


def meant_by(pasted: str) -> list[str]:
    """The texts that a person may mean: as pasted, decoded, without the mark of a cut, and as a call's arguments."""
    uncut = pasted.strip().strip("…").removesuffix("...")
    arguments = [Call("", "", uncut).readable()] if uncut.startswith("{") else []
    return [form for form in dict.fromkeys([pasted, *readings(uncut), *arguments]) if form.strip()]


class Needle:
    def __init__(self, text: str) -> None:
        # The gateway quotes an imitation of its markers, which does not take it out of the prompt.
        self._forms = {flatten(each) for form in meant_by(text) for each in (form, quote(form))}

    def within(self, prepared: str) -> bool:
        """Whether the text is in `prepared`, which comes from `haystack`."""
        return any(form in prepared for form in self._forms)

    def is_in(self, said: Message | str) -> bool:
        return bool(self._forms) and any(self.within(haystack(form)) for form in shown_forms(said))


# ----------------------------------------------------------------------------------------------------------------------
# Why a turn's prompt lacks a text that an earlier turn had.

AbsenceKind = Literal[
    "removed", "demoted", "replaced",
    "rewound", "new_history", "other_frame", "earlier_branch",
    "subagent", "summary", "aside",
]  # fmt: skip


@dataclass(frozen=True, eq=False)
class Reason:
    """Turns that lack a text for the same reason share one of these.

    `removed`, `demoted` and `replaced` happened on the turn's own branch. The other kinds name a branch that never
    had the text: one that goes on from an earlier turn, a new history with the same or another system prompt and
    tools, one that began before the text arrived, or a client's call on the side of its main thread.
    """

    kind: AbsenceKind
    turn: str | None = None
    """Where it was removed or demoted, or the turn that the client rewound to."""
    event: Logged | None = None


def grouped(reasons: Mapping[str, Reason]) -> list[tuple[Reason, list[str]]]:
    """Each reason with its turns, oldest first."""
    turns: dict[Reason, list[str]] = {}
    for turn in sorted(reasons):
        turns.setdefault(reasons[turn], []).append(turn)
    return list(turns.items())


class TurnTree:
    def __init__(self, turns: Sequence[Row[Any]]) -> None:
        self._turns = {turn.id: turn for turn in turns}
        self._reason = cache(Reason)
        self._partings = cache(self._find_partings)

    def aside(self, turn: str) -> Reason | None:
        """The reason for a turn that is a sub-agent's, or the client's own request for a summary or a title."""
        purpose = self._turns[turn].purpose if turn in self._turns else None
        return self._reason(purpose) if purpose else None

    def parting(self, arrival: str, turn: str) -> Reason:
        """Why `turn` does not follow on from `arrival`, the turn that brought a text."""
        return self.aside(turn) or self._partings(arrival).get(turn) or self._reason("removed")

    def _find_partings(self, arrival: str) -> dict[str, Reason]:
        ancestors, wanted = set(), arrival
        for turn in reversed(self._turns.values()):
            if turn.id == wanted:
                ancestors.add(turn.id)
                wanted = turn.parent
        frame = self._turns[arrival].frame_key if arrival in self._turns else None
        found: dict[str, Reason] = {}
        for turn in self._turns.values():
            if turn.id in ancestors or turn.parent == arrival:
                continue
            if turn.id < arrival:
                found[turn.id] = self._reason("earlier_branch")
            elif turn.parent is None:
                found[turn.id] = self._reason("other_frame" if frame and turn.frame_key != frame else "new_history")
            elif turn.parent in ancestors:
                found[turn.id] = self._reason("rewound", turn.parent)
            elif turn.parent in found:
                found[turn.id] = found[turn.parent]
        return found


# ----------------------------------------------------------------------------------------------------------------------
# Follows a text through a conversation: where it entered, when it left the prompt, and which event removed it.

Kind = Literal["entered", "withheld", "left", "returned", "moved"]


@dataclass(frozen=True)
class PresenceChange:
    """A text entering or leaving the prompt. If `withheld`, it was cut on arrival; if `moved`, a block quotes it."""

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
    """The messages among `sources` that the last prompt had outside any fold."""
    since: tuple[Logged, ...] = ()
    """The events after the last prompt."""
    removal: Reason | None = None
    """Why the text is out of the prompt, if this branch has known it."""
    by_an_edit: bool = False
    """Whether an edit put the text into the last prompt, as with a fold's note."""


@dataclass
class Trail:
    moves: list[PresenceChange] = field(default_factory=list)
    present: set[str] = field(default_factory=set)
    """The turns with a prompt that had the text."""
    absent: dict[str, Reason] = field(default_factory=dict)
    """From its arrival on, the turns of every branch with a prompt that lacked it. A turn of several can be in both."""
    sources: list[tuple[int, str, Message]] = field(default_factory=list)
    """Each message that holds it, with its number and the turn that brought it."""
    replies: dict[str, Message | str] = field(default_factory=dict)
    """The turns that ended in a reply or an error with the text, or had such a hidden reply."""
    checked: set[str] = field(default_factory=set)
    """The turns whose prompts were read."""
    damaged: bool = False
    """Some records could not be read, so it may have gaps."""


class _Tracer:
    def __init__(self, text: str, tree: TurnTree) -> None:
        self.reader, self.trail, self.tree = Reader(), Trail(), tree
        self._in = Needle(text).is_in
        self.holds = cache(lambda raw: self._in(self.reader.message(raw)))
        self.in_tools = cache(lambda raw: self._in(raw.decode(errors="replace")) or self._in(pretty(raw)))
        self.lacking: dict[str, Reason | None] = {}
        """The turns with a prompt that lacked the text. None where their branch had not known it."""

    def step(self, branch: _Branch, commit: LoggedCommit) -> _Branch:
        start, transcript = len(commit.base.snapshot.transcript), commit.snapshot.transcript
        new = [number for number in range(start, len(transcript)) if self.holds(transcript[number])]
        self.trail.sources += [(number, commit.turn, self.reader.message(transcript[number])) for number in new]
        branch = replace(branch, sources=(*branch.sources, *new), since=(*branch.since, *commit.events))
        if commit.row.kind in ("reply", "failed"):
            for reply in filter(self._in, replies_in(commit.snapshot)):
                self.trail.replies.setdefault(commit.turn, reply)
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
            cause = moves[0].event if moves else None
            return _Branch(branch.sources, True, True, whole, by_an_edit=is_edit(cause) if cause else branch.by_an_edit)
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

    def _holder(self, commit: LoggedCommit) -> TracedText | None:
        return next(filter(self._shows, Diff(commit, self.reader).pieces), None)

    def _shows(self, piece: TracedText) -> bool:
        message = piece.source.message if piece.source else None
        return self._in(piece.shown) or bool(message and message.body in piece.shown and self._in(message))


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
    blocks = ("edit.folded", "edit.summarized", "edit.withdrawn", "request.unfolded")
    rebuilt = [event for event in before.since if event.type in blocks and "observed" not in event.data]
    if not before.sources:
        edits = [event for event in before.since if _removes(event) or event.type == "edit.restored"]
        rebuilt = (rebuilt or edits) if before.by_an_edit else []
    repinned = [event for event in before.since if event.type in ("request.pinned", "pin.demoted")]
    return _last(before.since, before.sources) or next(iter(rebuilt[::-1] + repinned), None)


def follow(evidence: AuditEvidence, text: str) -> Trail:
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
