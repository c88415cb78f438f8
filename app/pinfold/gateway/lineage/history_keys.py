"""The digests by which a request is matched with earlier turns."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice, takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pinfold.core.message import Message
from pinfold.gateway.lineage.client_summaries import before_summary, is_summary, kept_part, unwrapped
from pinfold.store import ids
from pinfold.store.relatives import KeyName
from pinfold.wire.chat.message import without_thinking
from pinfold.wire.chat.request import ChatRequest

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
