"""Carries a branch forward to a new request."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count, takewhile

from msgspec import Struct, field
from msgspec.structs import replace

from pinfold.core.events import Event
from pinfold.core.json import dump, load
from pinfold.core.message import Message, from_runs
from pinfold.core.pin import Pin
from pinfold.core.snapshot import Mode, Snapshot
from pinfold.core.view import Item, View
from pinfold.engine.rewrites import blank, revoked, withdrawn
from pinfold.wire.chat.reply import Reply

Parse = Callable[[bytes], Message]


class Parent(Struct, frozen=True):
    """The branch that a request continues, and how. The defaults start a conversation."""

    branch: Snapshot = Snapshot()
    trimmed: bool = False
    """The client dropped or rewrote part of its history."""
    proven: bool = True
    """False if what the client dropped may be a stranger's, or text that its user edited out."""
    branches_off: bool = False
    """The request starts a thread of its own, under the branch's pins."""
    repeats: bool = False
    """The branch has this very history, so its view needs no new plan."""
    same_model: bool = True
    """Sizes that another model reported do not carry over."""
    window: int | None = None
    """The window that the branch was fitted to."""
    scale: float | None = None
    """The token scale that an earlier request with this history used. Using it again gives the same prompt."""


class CarriedBranch(Struct, frozen=True, dict=True):
    transcript: tuple[Message, ...]
    history: tuple[int, ...]
    order: tuple[int, ...]
    view: View
    arrived: int
    """The first number that is new in this turn."""
    events: tuple[Event, ...] = ()
    retold: frozenset[int] = frozenset()
    """New messages that stand for earlier ones, such as a summary: what they say is not said anew."""
    replaces: Mapping[int, int] = field(default_factory=dict)
    """For a message that the client changed in place, the number that it had."""
    revoked: frozenset[int] = frozenset()
    """The messages that a user has just deleted or edited, whose rules end."""
    taken_back: tuple[Message, ...] = ()
    """What the client has just redacted, edited or deleted, as it read before."""

    @cached_property
    def hidden(self) -> frozenset[int]:
        return frozenset(self.order).difference(self.history) if len(self.order) > len(self.history) else frozenset()

    @property
    def held(self) -> frozenset[int]:
        """The proxy's results just before the newest calls. After a mixed reply the model has yet to see them."""
        earlier = reversed(self.order if self.hidden else ())
        reply = next((n for n in earlier if self.transcript[n].role == "assistant"), None)
        if reply is None or not self.transcript[reply].calls:
            return frozenset()
        return frozenset(takewhile(lambda n: n in self.hidden and self.transcript[n].role == "tool", earlier))


def forked(rules: Sequence[Pin]) -> tuple[Parent, tuple[Pin, ...]]:
    """The start of a conversation that inherits rules and no other text. Each rule is a message that has left."""
    transcript = tuple(dump({"role": "user", "content": pin.text}) for pin in rules)
    numbered = tuple(replace(pin, number=number) for number, pin in enumerate(rules))
    return Parent(Snapshot(transcript=transcript)), numbered


def carry(parent: Parent, history: tuple[Message, ...], parse: Parse, mode: Mode) -> CarriedBranch:
    """The parent's branch, with the messages that are new in a request's history."""
    if parent.branches_off:
        return _branch_off(parent.branch, history, parse)
    if parent.trimmed:
        return _rebase(parent.branch, history, parse, mode, proven=parent.proven)
    return _extend(parent.branch, history, parse, mode)


def _extend(base: Snapshot, history: tuple[Message, ...], parse: Parse, mode: Mode) -> CarriedBranch:
    """For a history that starts with the base's. The client's newest spelling of each message is the one sent."""
    arrived, known = len(base.transcript), len(base.history)
    new = tuple(range(arrived, arrived + len(history) - known))
    if base.history == tuple(range(arrived)):
        transcript = history
    else:
        transcript = _overlay(base, base.history + new, history, parse)
    order = base.order + new
    # A view that was only observed was never sent.
    if base.edited and (base.mode != mode or _orphans(base.view, new, transcript)):
        reset = Event("request.unfolded", "gateway", "the earlier view cannot be carried over, so it is planned anew")
        return CarriedBranch(transcript, base.history + new, order, tuple(map(Item, order)), arrived, (reset,))
    return CarriedBranch(transcript, base.history + new, order, base.view + tuple(map(Item, new)), arrived)


def _rebase(base: Snapshot, history: tuple[Message, ...], parse: Parse, mode: Mode, *, proven: bool) -> CarriedBranch:
    """For a history that its client trimmed or rewrote in part, as many do on every turn.

    What it retains keeps its ref, its form and its hidden rounds. What it trimmed stays searchable, if it is `proven`
    to be the same client's. What it redacted or edited out does not.
    """
    arrived, reply = len(base.transcript), _find_reply(base, history)
    fresh = count(arrived)
    retained = _match(base, history[:reply], parse)
    numbers = tuple(next(fresh) if n is None else n for n in (*retained, *[None] * (len(history) - reply)))
    transcript = _overlay(base, numbers, history, parse)
    dropped = sorted(set(base.history).difference(numbers))
    gone = withdrawn(base, numbers, reply, transcript, proven=proven)
    order = tuple(number for number in _with_hidden(base, numbers, reply) if number not in gone)
    view = _carry_view(base, order, transcript) if base.mode == mode else tuple(map(Item, order))
    tokens = sum(transcript[number].tokens for number in dropped)
    refs = tuple(f"m{number}" for number in dropped)
    reason, facts = "the client dropped or rewrote these messages", {} if proven else {"proven": False}
    event = Event("request.trimmed", "client", reason, refs, tokens, 0, facts)
    replaces = _changed_in_place(base, numbers, reply, transcript)
    retold = frozenset(n for n in (*numbers[: _news(retained, reply, len(numbers))], *replaces) if n >= arrived)
    ended = frozenset(revoked(base, numbers, reply, transcript) if gone and proven else ())
    taken_back = tuple(transcript[number] for number in gone) if proven else ()
    if gone:
        transcript = tuple(parse(blank(old.role)) if n in gone else old for n, old in enumerate(transcript))
    return CarriedBranch(transcript, numbers, order, view, arrived, (event,), retold, replaces, ended, taken_back)


def _branch_off(base: Snapshot, history: tuple[Message, ...], parse: Parse) -> CarriedBranch:
    """For a sub-agent or a request for a summary. All of its history is new, and the base's pins come along."""
    arrived = len(base.transcript)
    numbers = tuple(range(arrived, arrived + len(history)))
    event = Event("request.branched", "client", "a thread of its own starts here, under the conversation's pins")
    transcript = _overlay(base, numbers, history, parse)
    return CarriedBranch(transcript, numbers, numbers, tuple(map(Item, numbers)), arrived, (event,))


def served_reply(base: Snapshot) -> Message | None:
    return Reply(load(base.answer[0])).resent() if base.answer else None


def _identity(message: Message) -> tuple[bytes, str, str]:
    return message.key, message.call_ids, message.call_id


def _find_reply(base: Snapshot, history: Sequence[Message]) -> int:
    """Where the history has the base's reply, or else its end. All from there on is new, even if it reads as before."""
    if not (served := served_reply(base)):
        return len(history)
    alike = [index for index, message in enumerate(history) if message.key == served.key]
    same = [index for index, message in enumerate(history) if served.calls and message.call_ids == served.call_ids]
    return max([index for index in same if index in alike] or alike or same, default=len(history))


def _match(base: Snapshot, history: Sequence[Message], parse: Parse) -> list[int | None]:
    """The number that each message had in the base. Past a shared start, the newest of equals are the ones retained."""
    known = [_identity(parse(base.transcript[number])) for number in base.history]
    given = list(map(_identity, history))
    start = _shared(known, given)
    equals: dict[object, list[int]] = defaultdict(list)
    for identity, number in zip(known[start:], base.history[start:], strict=True):
        equals[identity].append(number)
    backwards = [same.pop() if (same := equals.get(identity)) else None for identity in reversed(given[start:])]
    return [*base.history[:start], *reversed(backwards)]


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common start."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _news(retained: Sequence[int | None], reply: int, length: int) -> int:
    """Where the news begins: at the reply, or else after the retained tail."""
    if reply < length:
        return reply
    # The opening task alone (message 0) is no tail: a summary follows it.
    return max((index for index, number in enumerate(retained) if number), default=length)


def _changed_in_place(
    base: Snapshot, numbers: Sequence[int], reply: int, transcript: Sequence[Message]
) -> dict[int, int]:
    """Empty unless the history is otherwise whole, so that a summary is never taken for a new version of a message."""
    if reply == len(numbers):
        return {}
    pairs = list(zip(numbers[:reply], base.history, strict=False))
    closing = base.history[reply:]
    if len(closing) == 1 and transcript[closing[0]].pin and transcript[numbers[-1]].pin:
        pairs.append((numbers[-1], closing[0]))  # state that the client adds at the end of each request
    changed = {new: old for new, old in pairs if new != old}
    aligned = all(
        new >= len(base.transcript) and transcript[new].role == transcript[old].role for new, old in changed.items()
    )
    return changed if aligned and all(transcript[number].role != "assistant" for number in closing) else {}


def _with_hidden(base: Snapshot, numbers: Sequence[int], reply: int) -> Iterator[int]:
    """Hidden rounds stay ahead of the reply that they led to, for as long as the client retains it."""
    seen, rounds, run = set(base.history), dict[int, list[int]](), list[int]()
    for number in base.order:
        if number in seen:
            rounds[number], run = run, []
        else:
            run.append(number)
    for index, number in enumerate(numbers):
        yield from run if index == reply else rounds.get(number, ())
        yield number


def _carry_view(base: Snapshot, order: Sequence[int], transcript: Sequence[Message]) -> View:
    """The view holds up to the first change, which keeps the cache. After that only the edits of single messages do."""
    same = set(order[: _shared(base.order, order)])
    start = tuple(takewhile(lambda item: same.issuperset(item.numbers + from_runs(item.quotes)), base.view))
    placed = {number for item in start for number in item.numbers}
    rest = [number for number in order if number not in placed]
    if _orphans(start, rest, transcript):
        start, rest = (), list(order)
    forms = {item.number: item for item in base.view}
    return start + tuple(forms.get(number) or Item(number) for number in rest)


def _orphans(view: View, following: Sequence[int], transcript: Sequence[Message]) -> bool:
    """Whether a result would follow a block instead of its call, which backends refuse."""
    return bool(view and following) and view[-1].number is None and transcript[following[0]].role == "tool"


def _overlay(base: Snapshot, numbers: Sequence[int], history: Sequence[Message], parse: Parse) -> tuple[Message, ...]:
    current = dict(zip(numbers, history, strict=True))
    size = max(len(base.transcript), max(numbers, default=-1) + 1)
    return tuple(current.get(number) or parse(base.transcript[number]) for number in range(size))
