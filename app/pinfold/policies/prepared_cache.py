"""Text prepared for a conversation's next fold, kept in this process only, and outside `cache_mb`."""

import asyncio
import hashlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

from cachetools import LRUCache

from pinfold.compiler.model_note import Note
from pinfold.compiler.prepared_text import PreparedText
from pinfold.core.context import Context
from pinfold.core.message import clean
from pinfold.core.view import Rejected

_MOST_ENTRIES = 64
_MOST_NOTES = 4  # one for each branch that is near a fold


class NoteOutcome(NamedTuple):
    """How a request for a note ended."""

    note: Note | None
    finding: str = ""
    """Why there is none, or what the check changed in it. It is logged, so it quotes nothing."""
    is_hopeless: bool = False
    """Whether the model answered with something that is no note, as it then would again."""


class _Key(NamedTuple):
    change: str
    numbers: tuple[int, ...]
    fingerprint: bytes
    """Branches number their messages alike, and a pin made later takes its text away from optimisers."""

    def holds_for(self, context: Context) -> bool:
        known = max(self.numbers) < len(context.transcript)
        return known and _fingerprint(context, self.numbers) == self.fingerprint


def _fingerprint(context: Context, numbers: tuple[int, ...]) -> bytes:
    hasher = hashlib.blake2b(digest_size=16)
    for number in numbers:
        body = context.body(number)
        hasher.update(f"{context.transcript[number].role} {len(body)} {clean(body)}".encode())
    return hasher.digest()


class PreparedTextCache:
    """Summaries, notes and compressed prose that background jobs have made for one conversation.

    A failed attempt is kept as an entry with no text, so that it is not made again on every turn.
    """

    def __init__(self) -> None:
        self._texts: dict[_Key, PreparedText] = {}
        self._rejections: dict[_Key, str] = {}
        self.notes: LRUCache[str, asyncio.Future[NoteOutcome]] = LRUCache(_MOST_NOTES)
        """Written or being written, by a digest of the view that each stands for."""
        self.busy = False
        """Whether a background job is filling it."""

    def put(self, context: Context, prepared: PreparedText, rejection: str = "") -> None:
        key = _Key(prepared.change, prepared.numbers, _fingerprint(context, prepared.numbers))
        self._texts[key] = prepared
        if rejection:
            self._rejections[key] = rejection
        if len(self._texts) > _MOST_ENTRIES:
            oldest = next(iter(self._texts))
            del self._texts[oldest]
            self._rejections.pop(oldest, None)

    def find(self, context: Context, change: str, numbers: Collection[int]) -> Iterator[PreparedText]:
        """This branch's prepared texts within these messages, newest first. None overlaps another."""
        free = set(numbers)
        for key, prepared in reversed(self._texts.copy().items()):
            if key.change == change and free.issuperset(key.numbers) and key.holds_for(context):
                free.difference_update(key.numbers)
                yield prepared

    def take_rejections(self, context: Context) -> Iterator[tuple[str, tuple[int, ...], Rejected]]:
        """The actor, messages and cause of each rejection, once. A background job has no turn to log them in."""
        for key in [key for key in self._rejections if key.holds_for(context)]:
            yield self._texts[key].actor, key.numbers, Rejected(self._rejections.pop(key))
