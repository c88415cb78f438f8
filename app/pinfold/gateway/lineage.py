"""Finds the turn that a request continues. Clients are stateless, resend everything, and mostly send no id."""

import hashlib
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Row

from pinfold.core.message import Message
from pinfold.gateway.retelling import before_summary, is_summary, unwrapped
from pinfold.store import ids, relatives
from pinfold.store.conversations import Vault, vault_of
from pinfold.store.records import Place
from pinfold.store.relatives import KeyName, Scope
from pinfold.wire.chat import ChatRequest
from pinfold.wire.message import without_thinking

_KEY_BYTES = 12
_LONG_TEXT = 160  # characters; shorter replies recur by chance
_TRAILING = 4  # how many messages may have been added to a request that got no reply
_KEPT_START = 8  # how many opening messages a client may keep ahead of its summary
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_MOMENT = re.compile(
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}:\d{2}(?::\d{2}(?:\.\d+)?)?(?: ?[AP]M)?"
    rf"|{_MONTH} \d{{1,2}}\b|\d{{1,2}} {_MONTH}|(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:[a-z]{{0,3}}day)?\b"
)
_RANDOM = re.compile(r"[A-Za-z0-9]{8,}")


class Keys:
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
            distinctive = reply.calls[0].id if reply.calls and _is_random(reply.calls[0].id) else ""
        elif len(text := without_thinking(reply.text)) >= _LONG_TEXT:
            distinctive = text
        else:
            distinctive = reply.key.hex() * (sum(len(call.arguments) for call in reply.calls) >= _LONG_TEXT)
        return ids.digest(self._seed, distinctive, size=_KEY_BYTES) if distinctive else None

    def summary_marks(self) -> list[bytes]:
        """The marks of the replies that the client may have made its summary from."""
        texts = {
            text for message in (*self._request.system, *self.history[:_KEPT_START]) for text in unwrapped(message)
        }
        return [ids.digest(self._seed, text, size=_KEY_BYTES) for text in texts if len(text) >= _LONG_TEXT]

    def with_reply(self, reply: Message) -> dict[str, bytes | None]:
        """The columns by which later requests will find this turn."""
        hasher = hashlib.sha256(self._seed)
        hasher.update(self._joined)
        hasher.update(reply.key)
        return {
            "reply_key": hasher.digest()[:_KEY_BYTES],
            "exact_key": self.exact([*self.history, reply]),
            "call_mark": self.mark("call_mark", reply),
            "text_mark": self.mark("text_mark", reply),
        }


_timeless: WeakKeyDictionary[Message, bytes] = WeakKeyDictionary()


def _timeless_digest(system: Message) -> bytes:
    """Worked out once for each system message, since a long one takes milliseconds."""
    if system not in _timeless:
        text = _MOMENT.sub("", before_summary(system.text))
        _timeless[system] = hashlib.sha256(text.encode()).digest() if text else b""
    return _timeless[system]


def _is_random(call_id: str) -> bool:
    """Unlike `call_0` or `functions.read_document:3`."""
    return ":" not in call_id and any(len(set(run)) >= 6 for run in _RANDOM.findall(call_id))


@dataclass(frozen=True)
class Origin:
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


def _after(turn: Row[Any], *, trimmed: bool = False, presumed: bool = False) -> Origin:
    return Origin(vault_of(turn), turn.id, Place(turn.id, turn.answered), trimmed, presumed, model=turn.model)


def _one_conversation(turns: Sequence[Row[Any]]) -> bool:
    return len({turn.vault for turn in turns}) == 1


@dataclass
class Search:
    connection: Connection
    keys: Keys
    scope: Scope

    def __post_init__(self) -> None:
        self.history = self.keys.history
        self.replies = [index for index, message in enumerate(self.history) if message.role == "assistant"]

    def origin(self) -> Origin:
        depth, parents, unsure = self._parents()
        parent = parents[0] if _one_conversation(parents) else None  # strangers can share an opening and its reply
        lent, lender = self._lender(depth, parent)
        if parents and not parent and lender and (lender.follows or lent < len(self.history)):
            lent, lender = 0, None  # and they can go on alike
        if marked := self._marked(range(max(depth, lent), len(self.history))):
            # If all before the reply is the same, the client changed only how the reply reads.
            return _after(marked, trimmed=not lender or marked.history_key != lender.history_key)
        # Under another call id, the parent's reply may really be a later turn's that reads the same.
        if parent and unsure and (marked := self._marked([depth - 1])) and marked.id != parent.id:
            return _after(marked, trimmed=True)
        newest = self._summarised(parent, lender, max(depth if parent else 0, lent))
        if newest and all(newest.id > turn.id for turn in (parent, lender) if turn):
            return _after(newest, trimmed=True, presumed=True)
        if lender:
            return self._beside(lender, lent)
        if parent:
            return _after(parent)
        summariser = None if parents else self._summariser()
        return _after(summariser, trimmed=True) if summariser else Origin()

    def _summariser(self) -> Row[Any] | None:
        """The turn in which the model wrote this history's summary, if it was asked within the conversation."""
        marks = sorted(relatives.known(self.connection, "text_mark", self.keys.summary_marks()))
        turns = (self._served_once("text_mark", mark) for mark in marks)
        return next((turn for turn in turns if turn and turn.follows), None)

    def _served_once(self, name: KeyName, mark: bytes) -> Row[Any] | None:
        """A retry that got the same reply does not count."""
        turns = self._matching(name, mark)
        return turns[0] if len({(turn.vault, turn.history_key) for turn in turns}) == 1 else None

    def _summarised(self, parent: Row[Any] | None, lender: Row[Any] | None, matched: int) -> Row[Any] | None:
        """The turn that this history may be a summary of, though it retains no distinctive reply."""
        vault, rest = parent.vault if parent else self.scope.vault, self.history[matched:]
        if not vault or not rest:
            return None
        announced = matched <= _KEPT_START and any(m.role != "tool" and is_summary(m.text) for m in rest)
        forks = parent or (lender and lender.follows)
        if not announced and (forks or not self.keys.has_frame):
            return None
        turns = relatives.matching(self.connection, self.scope._replace(vault=vault), "frame_key", self.keys.frame)
        answered = [turn for turn in turns if turn.status == "completed"]
        if not self.keys.has_frame:
            answered.sort(key=lambda turn: not turn.follows)  # a title request has no frame either, and no past
        return next(iter(answered), None)

    def _matching(self, name: KeyName, key: bytes, exact: bytes | None = None) -> list[Row[Any]]:
        return relatives.matching(self.connection, self.scope, name, key, exact)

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
                return depth, turns[0]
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
        return Origin(vault_of(lender), lender.parent, place, repeats=repeats, model=lender.model, scale=scale)

    def _marked(self, among: Container[int]) -> Row[Any] | None:
        """The turn of the last distinctive reply at these places in the history."""
        best: tuple[int, Row[Any] | None] = (-1, None)
        for name in ("call_mark", "text_mark"):
            later = (index for index in self.replies if index in among and index > best[0])
            marks = {index: mark for index in later if (mark := self.keys.mark(name, self.history[index]))}
            for index, mark in self._deepest_first(name, marks, 0):
                if turn := self._served_once(name, mark):
                    best = index, turn
                    break
        return best[1]
