"""Finds the turn that a request continues."""

import hashlib
import re
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, Row

from pinfold.core.message import SYSTEM_ROLES, Message
from pinfold.core.snapshot import Snapshot
from pinfold.engine.carry_forward import Parse
from pinfold.engine.rewrites import (
    asks_for_summary,
    before_summary,
    is_agents_summary,
    is_summary,
    kept_part,
    unwrapped,
)
from pinfold.gateway.request import Purpose
from pinfold.store import ids, relatives
from pinfold.store.conversations import Vault, vault_of
from pinfold.store.records import Place
from pinfold.store.relatives import KeyName, SearchArea
from pinfold.wire.chat.message import without_thinking
from pinfold.wire.chat.request import ChatRequest

# ----------------------------------------------------------------------------------------------------------------------
# The digests by which a request is matched with earlier turns.

_KEY_BYTES = 12
LONG_TEXT = 160  # characters; shorter replies recur by chance
KEPT_START = 8  # how many opening messages a client may keep ahead of its summary
_BEFORE_SUMMARY = 200  # messages; Codex keeps all that the user typed ahead of its summary
_MOST_SUMMARIES = 2  # in one request
_BILLING = re.compile(r"\Ax-anthropic-billing-header:[^\n]*")  # Claude Code's, which changes at a compaction
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_MOMENT = re.compile(
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}:\d{2}(?::\d{2}(?:\.\d+)?)?(?: ?[AP]M)?"
    rf"|{_MONTH} \d{{1,2}}\b|\d{{1,2}} {_MONTH}|(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:[a-z]{{0,3}}day)?\b"
)
_RANDOM = re.compile(r"[A-Za-z0-9]{8,}")


class ReplyKeys(NamedTuple):
    """The columns by which later requests find a completed turn."""

    reply_key: bytes
    exact_key: bytes
    call_mark: bytes | None
    text_mark: bytes | None


class HistoryKeys:
    """A request's digests. They leave out the leading system messages and the tools, which hold dates and change."""

    def __init__(self, seed: bytes, request: ChatRequest) -> None:
        self._seed, self._request, self.history = seed, request, request.history
        self._joined = memoryview(b"".join([message.key for message in self.history]))

    def prefixes(self, depths: Iterable[int]) -> dict[int, bytes]:
        hasher, done, keys = hashlib.sha256(self._seed), 0, {}
        for depth in sorted(depths):
            hasher.update(self._joined[done * 16 : depth * 16])
            keys[depth], done = hasher.digest()[:_KEY_BYTES], depth
        return keys

    @cached_property
    def whole(self) -> bytes:
        return self.prefixes([len(self.history)])[len(self.history)]

    def exact(self, messages: Sequence[Message]) -> bytes:
        """Of the call ids, which matching ignores because some clients rewrite them."""
        return ids.digest(self._seed, " ".join([message.call_ids for message in messages if message.calls]), size=8)

    @cached_property
    def frame(self) -> bytes:
        """Of the system prompt and the tools' names."""
        texts = filter(None, map(_timeless_digest, self._request.system))
        return ids.digest(self._seed, *texts, *sorted(self._request.tools.names), size=8)

    @property
    def has_frame(self) -> bool:
        return bool(self._request.system or self._request.tools.names)

    def mark(self, name: KeyName, reply: Message) -> bytes | None:
        """What makes a reply distinctive: a random call id, or long text, which may be that of its calls."""
        if name == "call_mark":
            distinctive = reply.calls[0].id if reply.calls and is_random(reply.calls[0].id) else ""
        elif len(text := without_thinking(reply.text)) >= LONG_TEXT:
            distinctive = kept if len(kept := kept_part(text)) >= LONG_TEXT else text
        else:
            distinctive = reply.key.hex() if sum(len(call.arguments) for call in reply.calls) >= LONG_TEXT else ""
        return ids.digest(self._seed, distinctive, size=_KEY_BYTES) if distinctive else None

    @property
    def announces_summary(self) -> bool:
        in_system = any(before_summary(message.text) != message.text.strip() for message in self._request.system)
        return in_system or any(message.role != "tool" and is_summary(message.text) for message in self.history)

    def summary_marks(self) -> list[bytes]:
        """The marks of the replies that the client may have made its summary from."""
        candidates = map(unwrapped, (*self._request.system, *self.history[:_BEFORE_SUMMARY]))
        texts = set[str]().union(*islice(filter(None, candidates), _MOST_SUMMARIES))
        return [ids.digest(self._seed, text, size=_KEY_BYTES) for text in texts if len(text) >= LONG_TEXT]

    def with_reply(self, reply: Message) -> ReplyKeys:
        hasher = hashlib.sha256(self._seed)
        hasher.update(self._joined)
        hasher.update(reply.key)
        marks = self.mark("call_mark", reply), self.mark("text_mark", reply)
        return ReplyKeys(hasher.digest()[:_KEY_BYTES], self.exact([*self.history, reply]), *marks)


def history_seed(secret: bytes, tenant: str) -> bytes:
    return ids.digest(secret, "history", tenant)


def opening_key(seed: bytes, history: Iterable[Message]) -> bytes:
    """The `whole` key of the request that a history began with."""
    opening = takewhile(lambda message: message.role != "assistant", history)
    return hashlib.sha256(seed + b"".join(message.key for message in opening)).digest()[:_KEY_BYTES]


_timeless: WeakKeyDictionary[Message, bytes] = WeakKeyDictionary()


def _timeless_digest(system: Message) -> bytes:
    """Worked out once for each system message, since a long one takes milliseconds."""
    if system not in _timeless:
        text = _MOMENT.sub("", before_summary(_BILLING.sub("", system.text)))
        _timeless[system] = hashlib.sha256(text.encode()).digest() if text else b""
    return _timeless[system]


def is_random(call_id: str) -> bool:
    """Unlike `call_0` or `functions.read_document:3`."""
    return ":" not in call_id and any(len(set(run)) >= 6 for run in _RANDOM.findall(call_id))


# ----------------------------------------------------------------------------------------------------------------------
# Finds the turn that a request continues. Clients are stateless, resend everything, and mostly send no id.
#
# A history that:
# - starts with a turn's history and reply continues that turn: the deepest, preferring equal call ids.
# - starts with a deeper turn's history alone gets that turn's view. So a retry is a sibling, and needs no lock.
# - retains a step that was served once, and has a random call id or a long text, continues that turn as trimmed.
# - retains a long answer that was served once does so only on further proof, since applications cache answers. Without
#   proof it must have that turn's opening and all its replies, and it gets nothing that it did not send itself.
# - matches nothing, but has an id and the same system prompt and tools, continues the newest such turn as trimmed.
# - announces a summary continues the newest main turn as trimmed, given an id or a retained step. Without either, it
#   continues the turn in which the model was asked for that summary.
# - has a new id and a summary that was written in another conversation starts its own, with the rules typed there.
# - comes from a sub-agent or asks for a summary is a thread of its own in the conversation that it names, or of which
#   it quotes a step.
# - matches turns of several conversations equally, or is merely like one, starts a new one under the guards of them
# all.
#
# Text crosses from one history into another only on proof: the id of a conversation or a run, a step, or such a
# summary.
#
# Without an id, a repeated opening always starts a new conversation, because it cannot be told from a stranger's. With
# one, a first message that is rewritten from scratch cannot be told from a summary, so it inherits the pins, but
# none of the earlier text.

_TRAILING = 4  # how many messages may have been added to a request that got no reply
_SMALL_REQUEST = 3  # messages
_MARKS: tuple[KeyName, ...] = ("call_mark", "text_mark")


class Origin(Struct, frozen=True):
    vault: Vault | None = None
    parent: str | None = None
    base: Place | None = None
    """The record whose view, pins and notes the turn starts from."""
    trimmed: bool = False
    """The client dropped or rewrote part of the base's history."""
    presumed: bool = False
    """No reply says so. The base is merely the newest turn with this system prompt and these tools."""
    repeats: bool = False
    """The base has this very history, so its view needs no new plan."""
    model: bytes | None = None
    """The base's. Sizes that another model reported do not carry over."""
    scale: float | None = None
    """The token scale that an earlier request with this history used. Using it again gives the same prompt."""
    window: int | None = None
    """The base's."""
    in_doubt: bool = False
    """Turns of other conversations match too, so the request may really continue one of those."""
    serves: Purpose | None = None
    """The request starts a thread of its own, as a sub-agent or to get a summary, under the rules of the base."""
    proven: bool = True
    """False if what the client dropped may be a stranger's, or text that its user edited out."""
    alike: tuple[str, ...] = ()
    """Conversations that the request resembles too little to continue. Their guards apply to it."""


def _last_record(turn: Row[Any]) -> Place:
    """A turn may have no answer: it failed, or its reply has started a sub-agent before it ended."""
    return Place(turn.id, turn.asked if turn.answered is None else turn.answered)


def _after(turn: Row[Any], *, trimmed: bool = False, presumed: bool = False) -> Origin:
    place = _last_record(turn)
    return Origin(vault_of(turn), turn.id, place, trimmed, presumed, model=turn.model, window=turn.window)


def shares_an_id(scope: SearchArea, turn: Row[Any]) -> bool:
    """Whether the request names this turn's conversation, or came through the same run."""
    return bool(scope.vault or (scope.run and scope.run == turn.run))


def _opening(history: Iterable[Message]) -> bytes | None:
    return next((message.key for message in history if message.role not in SYSTEM_ROLES), None)


def newest_main_turn(connection: Connection, vault: int) -> Row[Any] | None:
    """Not one of the small requests, such as for a title, that clients send under the same id."""
    turns = relatives.main_thread(connection, vault)
    frames = {turn.frame_key for turn in turns if turn.call_mark or turn.messages > _SMALL_REQUEST}
    largest = max(turns, key=lambda turn: turn.tokens_received, default=None)
    return next((turn for turn in turns if turn.frame_key in frames), largest)


def serving(turn: Row[Any], purpose: Purpose) -> Origin:
    return Origin(vault_of(turn), turn.id, _last_record(turn), serves=purpose)


def _thread(purpose: str | None) -> str | None:
    """None for the main thread, to which its requests for a summary belong."""
    return None if purpose == "summary" else purpose


def _one_conversation(turns: Sequence[Row[Any]]) -> bool:
    return len({turn.vault for turn in turns}) == 1


@dataclass
class ParentSearch:
    connection: Connection
    keys: HistoryKeys
    scope: SearchArea
    purpose: Purpose | None
    load: Callable[[Place], Snapshot]
    parse: Parse

    def __post_init__(self) -> None:
        self.history = self.keys.history
        self.replies = [index for index, message in enumerate(self.history) if message.role == "assistant"]
        self._matched: set[int] = set()
        """The vaults of all the turns that have matched in any way."""
        self._alike: set[str] = set()

    def origin(self) -> Origin:
        origin = self._best()
        others = self._matched - {origin.vault.id if origin.vault else None}
        return replace(origin, in_doubt=True, alike=tuple(self._alike)) if others or self._alike else origin

    def forked_from(self) -> Origin | None:
        """For a summarised history under a new id, the turn of another conversation that it provably goes on from."""
        if writer := self._summariser():
            return _after(writer)
        turn, proven = self._marked(range(len(self.history))) or (None, False)
        return _after(turn) if turn and proven else None

    def _best(self) -> Origin:
        depth, parents, unsure = self._parents()
        parent = parents[0] if _one_conversation(parents) else None  # strangers can share an opening and its reply
        if parent and self._hides_a_past(parent, depth):
            parent = None
        lent, lender = self._lender(depth, parent)
        if parents and not parent and lender and (lender.follows or lent < len(self.history)):
            lent, lender = 0, None  # and they can go on alike
        if marked := self._marked(range(max(depth, lent), len(self.history))):
            # If all before the reply is the same, the client changed only how the reply reads.
            turn, proven = marked
            return replace(_after(turn, trimmed=not lender or turn.history_key != lender.history_key), proven=proven)
        # Under another call id, the parent's reply may really be a later turn's that reads the same.
        if parent and unsure and (marked := self._marked([depth - 1])) and marked[0].id != parent.id:
            return replace(_after(marked[0], trimmed=True), proven=marked[1])
        matched = max(depth if parent else 0, lent)
        earlier = max((turn.id for turn in (parent, lender) if turn), default="")
        presumed = self._summarised(parent, lender, matched)
        writer = self._summariser() if matched <= KEPT_START else None
        if writer and all(turn.vault != writer.vault for turn in (parent, lender) if turn):
            earlier = ""  # a summary is proof, and a stranger's like opening is none
        if writer and writer.id > max(earlier, presumed.id if presumed and self.purpose != "subagent" else ""):
            return _after(writer, trimmed=True)
        if presumed and presumed.id > earlier:
            return replace(_after(presumed, trimmed=True, presumed=True), proven=not self._may_be_edit(presumed))
        if lender:
            return self._beside(lender, lent)
        if parent:
            return _after(parent)
        return self._served() or Origin()

    def _served(self) -> Origin | None:
        """The turn that a new sub-agent or a request for a summary works for."""
        if self.purpose not in ("subagent", "summary") or not self.scope.vault:
            return None
        main = newest_main_turn(self.connection, self.scope.vault)
        return serving(main, self.purpose) if main and self.purpose else None

    def _summariser(self) -> Row[Any] | None:
        """The turn in which the model wrote this history's summary, if it was asked within the conversation."""
        for mark in sorted(relatives.known(self.connection, "text_mark", self.keys.summary_marks())):
            turns = self._matching("text_mark", mark)
            if _one_conversation(turns) and turns[0].follows:
                if shares_an_id(self.scope, turns[0]) or self._wrote_summary(turns[0]):
                    return turns[0]
                self._note_alike(turns[0])
        return None

    def _may_be_edit(self, turn: Row[Any]) -> bool:
        """Whether nothing tells this history from a first message that its user has rewritten."""
        return not (self.replies or self.keys.announces_summary or self._wrote_summary(turn))

    def _hides_a_past(self, turn: Row[Any], depth: int) -> bool:
        """Whether a turn holds earlier text, behind a history so slight that a stranger may send the same."""
        shared = self.history[:depth] if depth <= KEPT_START else None
        if not shared or shares_an_id(self.scope, turn) or not turn.follows:
            return False
        if sum(len(message.body) for message in shared) >= LONG_TEXT or any(message.calls for message in shared):
            return False
        base = self.load(_last_record(turn))
        return len(base.transcript) > len(base.order)

    def _wrote_summary(self, turn: Row[Any]) -> bool:
        if turn.purpose == "summary":
            return True
        base = self.load(_last_record(turn))
        return bool(base.history) and asks_for_summary(self.parse(base.transcript[base.history[-1]]).text)

    def _retains_all(self, turn: Row[Any]) -> bool:
        """Whether this history has a turn's opening, replies and pins, as when a client moves a note about in it."""
        base = self.load(_last_record(turn))
        known = [self.parse(base.transcript[number]) for number in base.history]
        if turn.named or _opening(known) != _opening(self.history):
            return False
        own = iter(self.history)
        replies = (message.key for message in known if message.role == "assistant")
        if not all(any(key == message.key for message in own) for key in replies):
            return False
        texts = [message.text for message in self.history]
        return all(any(pin.text in text for text in texts) for pin in base.pins if pin.number in base.history)

    def _note_alike(self, turn: Row[Any]) -> None:
        self._alike.update([turn.conversation, *self.load(_last_record(turn)).lookalikes])

    def _served_once(self, name: KeyName, mark: bytes) -> Row[Any] | None:
        """A retry that got the same reply does not count."""
        turns = self._matching(name, mark)
        return turns[0] if len({(turn.vault, turn.history_key) for turn in turns}) == 1 else None

    def _summarised(self, parent: Row[Any] | None, lender: Row[Any] | None, matched: int) -> Row[Any] | None:
        """The turn that this history may be a summary of, though it retains no distinctive reply."""
        vault, rest = parent.vault if parent else self.scope.vault, self.history[matched:]
        if not vault or not rest:
            return None
        announced = matched <= KEPT_START and any(m.role != "tool" and is_summary(m.text) for m in rest)
        forks = parent or (lender and lender.follows)
        if not announced and (forks or self.purpose or not self.keys.has_frame):
            return None
        if parent and not (shares_an_id(self.scope, parent) or self._has_step(parent, matched)):
            return None  # strangers share greetings
        turns = relatives.matching(self.connection, self.scope._replace(vault=vault), "frame_key", self.keys.frame)
        thread = _thread(self.purpose)
        answered = [turn for turn in turns if turn.status == "completed" and _thread(turn.purpose) == thread]
        if not self.keys.has_frame:
            answered.sort(key=lambda turn: not turn.follows)  # a title request has no frame either, and no past
        # A compaction is when an agent rebuilds its system prompt, so that may differ now.
        by_agent = announced and not thread and any(m.role == "user" and is_agents_summary(m.text) for m in rest)
        main = newest_main_turn(self.connection, vault) if by_agent else None
        return max(filter(None, [*answered[:1], main]), key=lambda turn: turn.id, default=None)

    def _has_step(self, parent: Row[Any], matched: int) -> bool:
        """Whether the history's start holds a distinctive step that was served in the parent's conversation alone."""
        steps = (message for message in self.history[: min(matched, KEPT_START)] if message.calls)
        marks = ((name, self.keys.mark(name, step)) for step in steps for name in _MARKS)
        turns = (self._served_once(name, mark) for name, mark in marks if mark)
        return any(turn and turn.vault == parent.vault for turn in turns)

    def _matching(self, name: KeyName, key: bytes, exact: bytes | None = None) -> list[Row[Any]]:
        turns = relatives.matching(self.connection, self.scope, name, key, exact)
        self._matched.update(turn.vault for turn in turns)
        return turns

    def _deepest_first(self, name: KeyName, keys: dict[int, bytes], likely: int) -> Iterable[tuple[int, bytes]]:
        """The likely keys are tried one by one. Of the rest, one query says which are worth trying."""
        ordered = sorted(keys.items(), reverse=True)
        yield from ordered[:likely]
        known = relatives.known(self.connection, name, [key for _, key in ordered[likely:]])
        yield from (entry for entry in ordered[likely:] if entry[1] in known)

    def _parents(self) -> tuple[int, list[Row[Any]], bool]:
        """The deepest turns whose history and reply are a prefix of this history, and whether their call ids differ."""
        for indexes, likely in ((self.replies[-1:], 1), (self.replies[:-1], 0)):
            for depth, key in self._deepest_first("reply_key", self.keys.prefixes(i + 1 for i in indexes), likely):
                exact = self.keys.exact(self.history[:depth])
                if turns := self._matching("reply_key", key, exact) or self._matching("reply_key", key):
                    return depth, turns, turns[0].exact_key != exact
        return 0, [], False

    def _lender(self, beyond: int, parent: Row[Any] | None) -> tuple[int, Row[Any] | None]:
        """The deepest turn past the parent whose history alone is a prefix of this one."""
        end = len(self.history)
        trailing = (depth for depth in range(max(end - _TRAILING, 1), end) if self.history[depth].role == "user")
        depths = {end, *(depth for depth in (*self.replies, *trailing) if depth > beyond)}
        for depth, key in self._deepest_first("history_key", self.keys.prefixes(depths), 1):
            turns = [turn for turn in self._matching("history_key", key) if self._may_lend(turn, depth, parent)]
            if turns and (_one_conversation(turns) or (depth == end and not turns[0].follows)):
                return (0, None) if self._hides_a_past(turns[0], depth) else (depth, turns[0])
        return 0, None

    def _may_lend(self, turn: Row[Any], depth: int, parent: Row[Any] | None) -> bool:
        same = depth == len(self.history)
        if parent:
            return bool(turn.vault == parent.vault)
        # No reply of ours vouches for this history, so it must look like a retry, or a mangled or missing reply.
        plausible = same or self.history[depth].role == "assistant" or turn.status != "completed"
        alike = not turn.named and turn.frame_key == self.keys.frame and turn.user_key == self.scope.user_key
        return plausible and bool(self.scope.vault or alike or (same and not turn.follows))

    def _beside(self, lender: Row[Any], depth: int) -> Origin:
        same = depth == len(self.history)
        if same and not lender.follows and not self.scope.vault:
            return Origin(scale=lender.scale)  # a retried opening cannot be told from a stranger's
        repeats = same and lender.frame_key == self.keys.frame
        place = Place(lender.id, lender.asked)
        scale = lender.scale if same else None
        return Origin(
            vault_of(lender),
            lender.parent,
            place,
            repeats=repeats,
            model=lender.model,
            scale=scale,
            window=lender.window,
        )

    def _marked(self, among: Container[int]) -> tuple[Row[Any], bool] | None:
        """The turn of the last distinctive reply at these places in the history, and whether there is proof of it."""
        found: list[tuple[int, Row[Any]]] = []
        for name in _MARKS:
            later = (index for index in self.replies if index in among and (not found or index > found[-1][0]))
            marks = {index: mark for index in later if (mark := self.keys.mark(name, self.history[index]))}
            for index, mark in self._deepest_first(name, marks, 0):
                if turn := self._served_once(name, mark):
                    found.append((index, turn))
                    break
        stepped = {turn.vault for index, turn in found if self.history[index].calls}
        for _, turn in reversed(found):
            if shares_an_id(self.scope, turn) or turn.vault in stepped or self._wrote_summary(turn):
                return turn, True
            if self._retains_all(turn):
                return turn, False
            self._note_alike(turn)
        return None
