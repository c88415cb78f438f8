"""Leaves out of a round the messages that an earlier round has accounted for, so that an audit takes linear time.

Each request repeats the one before it, and so does its prompt. Once a round is found sound, and is still sound without
its older steps, those steps match each other in the request, the view, the prompt and the bytes that left. While all
four keep them unchanged, a later round needs only the rest checked. A finding always comes from the whole round.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec import structs

from pinfold.audit.commits import LoggedCommit, read_body
from pinfold.core.snapshot import Snapshot
from pinfold.protect.verify import SYSTEM_ROLES, read, reader_of
from pinfold.wire.body import Fragments

_OPEN_STEPS = 3  # the newest steps still change, as cache breakpoints and tail pins move on
_STEPS_AT_ONCE = 4


class _Span(NamedTuple):
    """The fragments of a body that are left out: from the end of its system messages to the start of a reply."""

    start: int = 0
    end: int = 0
    pinned: Fragments = ()
    """The fragments among them that hold a pin. The presence check gets them back."""

    def cut(self, body: Fragments, *, keep_pinned: bool = False) -> Fragments:
        return body[: self.start] + (self.pinned if keep_pinned else ()) + body[self.end :] if self.end else body

    def is_unchanged(self, before: Fragments, body: Fragments) -> bool:
        return body is before or body[self.start : self.end] == before[self.start : self.end]


class Settled(NamedTuple):
    """What a branch's rounds have accounted for so far. It starts empty."""

    request: _Span = _Span()
    prompt: _Span = _Span()
    sent: _Span = _Span()
    history: int = 0
    view: int = 0
    """How many entries of the snapshot's list are left out, as for `history`."""

    def carried(self, commit: LoggedCommit) -> "Settled":
        """What still holds after a commit: all of it, or nothing."""
        before, now = commit.base.snapshot, commit.snapshot
        holds = (
            (before.mode, before.registry, before.pins) == (now.mode, now.registry, now.pins[: len(before.pins)])
            and dict(before.standing).keys() <= dict(now.standing).keys()
            and self.request.is_unchanged(before.request, now.request)
            and self.prompt.is_unchanged(before.prompt, now.prompt)
            and self.sent.is_unchanged(before.sent, now.sent)
            and (before.history is now.history or before.history[: self.history] == now.history[: self.history])
            and (before.view is now.view or before.view[: self.view] == now.view[: self.view])
            and bool(before.prompt) == bool(now.prompt)
        )
        return self if holds else Settled()

    def abridged(self, commit: LoggedCommit) -> tuple[LoggedCommit, LoggedCommit]:
        """The round without what is settled, for attribution; and the same with its pinned messages, for presence."""
        whole = commit.snapshot
        request, prompt, sent = (
            self.request.cut(whole.request),
            self.prompt.cut(whole.prompt),
            self.sent.cut(whole.sent),
        )
        short = structs.replace(
            whole,
            request=request,
            received=request if whole.received == whole.request else sent if whole.received == whole.sent else (),
            prompt=prompt,
            sent=sent,
            history=whole.history[self.history :],
            view=whole.view[self.view :],
        )
        pinned = structs.replace(
            short,
            prompt=self.prompt.cut(whole.prompt, keep_pinned=True),
            sent=self.sent.cut(whole.sent, keep_pinned=True),
            history=whole.history if whole.mode == "apply" else short.history,  # it says which role a pin goes in
        )
        return replace(commit, snapshot=short), replace(commit, snapshot=pinned)

    def is_in_place(self, short: LoggedCommit) -> bool:
        """Whether each body was cut among its messages, and the request just where its history begins."""
        request, snapshot = short.request, short.snapshot
        system = len(request.messages) - len(snapshot.history)
        bodies = (self.prompt, snapshot.prompt, "chat"), (self.sent, snapshot.sent, short.api)
        return request.fragment_of(system) == self.request.start and all(
            _span_start(body, api) == span.start for span, body, api in bodies if body
        )

    def further(self, short: LoggedCommit, role_of: Callable[[bytes], str]) -> "Settled | None":
        """Settles all but the newest steps of a round that is abridged already. None if there are too few."""
        snapshot, applies = short.snapshot, short.snapshot.mode == "apply"
        numbers = [item.number for item in snapshot.view] if applies else snapshot.history
        replies = _replies([n is not None and role_of(snapshot.transcript[n]) == "assistant" for n in numbers])
        if len(replies) < _OPEN_STEPS + _STEPS_AT_ONCE or numbers[replies[-_OPEN_STEPS]] not in snapshot.history:
            return None
        view = replies[-_OPEN_STEPS]
        history = snapshot.history.index(numbers[view])
        system = len(short.request.messages) - len(snapshot.history)
        start, end = map(short.request.fragment_of, (system, system + history))
        prompt = _widened(self.prompt, snapshot.prompt, "chat", snapshot) if snapshot.prompt else _Span()
        sent = _widened(self.sent, snapshot.sent, short.api, snapshot)
        if not (start and end and prompt and sent):
            return None
        request = _Span(start, end + self.request.end - self.request.start)
        return Settled(request, prompt, sent, self.history + history, self.view + view if applies else 0)


def _replies(is_assistants: Sequence[bool]) -> list[int]:
    """Where each run of the assistant's entries starts."""
    return [at for at, flag in enumerate(is_assistants) if flag and not (at and is_assistants[at - 1])]


def _role(raw: bytes) -> str:
    """The role of a message in any API, or that which a Responses item stands in."""
    entry: Any = json.loads(raw)
    kind = str(entry.get("type"))
    implied = "system" if kind == "additional_tools" else "tool" if kind.endswith("_output") else "assistant"
    return str(entry.get("role") or implied)


def _leading_system(messages: Iterable[bytes]) -> int:
    return sum(1 for _ in takewhile(lambda raw: _role(raw) in SYSTEM_ROLES, messages))


def _span_start(fragments: Fragments, api: str) -> int | None:
    body = read_body(fragments, reader_of(api).history_field)
    return body.fragment_of(_leading_system(body.messages))


def _widened(span: _Span, fragments: Fragments, api: str, snapshot: Snapshot) -> _Span | None:
    """Extends a span up to the open steps of a body that it has been cut from."""
    body = read_body(fragments, reader_of(api).history_field)
    replies = _replies([_role(raw) == "assistant" for raw in body.messages])
    start = body.fragment_of(_leading_system(body.messages))
    if not (start and len(replies) >= _OPEN_STEPS and (end := body.fragment_of(replies[-_OPEN_STEPS]))):
        return None
    pinned = list(span.pinned)
    for at in range(start, end, 2) if snapshot.pins else ():
        said = read(api, b'{"%s":[%s]}' % (reader_of(api).history_field.encode(), fragments[at])).messages
        if any(role in (pin.role, "user") and pin.text in text for role, text in said for pin in snapshot.pins):
            pinned += fragments[at : at + 2]
    return _Span(start, end + span.end - span.start, tuple(pinned))
