"""Lays a diff out as rows of what was received beside what was sent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from pinfold.api.inspector.display.words import Author, Highlighter
from pinfold.audit.attribution import Diff, TracedText
from pinfold.audit.commits import LoggedCommit
from pinfold.audit.trail import read_reply
from pinfold.core.json import load
from pinfold.core.message import Call, Message

_EDGE = 2  # unchanged messages left open at each end of a run


@dataclass(frozen=True)
class Section:
    pieces: Sequence[TracedText]
    closed: bool = False


def sections(diff: Diff, highlighter: Highlighter) -> Iterator[Section]:
    """Closes the middle of each long run of unchanged messages, so that the changes can be seen together."""
    pinned = {pin.number for pin in diff.commit.snapshot.pins}

    def finds(piece: TracedText) -> bool:
        return highlighter.finds(piece.source.message if piece.source else piece.shown)

    def is_plain(piece: TracedText) -> bool:
        return piece.change in ("kept", "labelled") and piece.number not in pinned and not finds(piece)

    for plain, group in groupby(diff.pieces, is_plain):
        run = list(group)
        if plain and len(run) > 2 * _EDGE + 2:
            yield from (Section(run[:_EDGE]), Section(run[_EDGE:-_EDGE], closed=True), Section(run[-_EDGE:]))
        else:
            yield Section(run)


def author(piece: TracedText) -> Author:
    if piece.role is None:
        return "block" if piece.event else "client"
    from_a_proxy_tool = piece.hidden and piece.role == "tool"
    return "edited" if from_a_proxy_tool or (piece.text is not None and piece.event) else "client"


def calls_apart(message: Message | None, shown: str) -> tuple[str, Sequence[Call], str]:
    """A message's text, calls and reasoning, from all of it that was shown."""
    if not message or not message.calls:
        return shown, (), ""
    text, found, reasoning = shown.rpartition("\n".join(call.readable() for call in message.calls))
    return (text.removesuffix("\n"), message.calls, reasoning.removeprefix("\n")) if found else (shown, (), "")


def tool_names(raw: bytes | None) -> list[str]:
    functions = [tool.get("function") or tool.get("custom") or tool for tool in load(raw or b"null") or []]
    return [str(function.get("name", function.get("type"))) for function in functions if isinstance(function, dict)]


def replies(commit: LoggedCommit) -> tuple[Message | str, Message | str | None]:
    """What the backend answered and, if that differs, what the client got. Anything but a message stays JSON."""
    reply, answer = (read_reply(body[0]) if body else None for body in (commit.snapshot.reply, commit.snapshot.answer))
    same = reply == answer or (isinstance(reply, Message) and isinstance(answer, Message) and reply.key == answer.key)
    return reply or answer or "", None if same or not reply else answer
