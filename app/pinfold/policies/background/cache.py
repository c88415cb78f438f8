"""Text prepared for a conversation's next fold, kept on this replica only."""

import hashlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pinfold.compiler.prepared_text import PreparedText
from pinfold.core.context import Context
from pinfold.core.edit import Rejected
from pinfold.core.message import clean

_MOST_ENTRIES = 64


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
    """A failed attempt is kept as a digest with no text, so that it is not made again on every turn."""

    def __init__(self) -> None:
        self._digests: dict[_Key, PreparedText] = {}
        self._rejections: dict[_Key, str] = {}
        self.busy = False
        """Whether a background job is filling it."""

    def put(self, context: Context, digest: PreparedText, rejection: str = "") -> None:
        key = _Key(digest.change, digest.numbers, _fingerprint(context, digest.numbers))
        self._digests[key] = digest
        if rejection:
            self._rejections[key] = rejection
        if len(self._digests) > _MOST_ENTRIES:
            oldest = next(iter(self._digests))
            del self._digests[oldest]
            self._rejections.pop(oldest, None)

    def find(self, context: Context, change: str, numbers: Collection[int]) -> Iterator[PreparedText]:
        """This branch's digests within these messages, newest first. None overlaps another."""
        free = set(numbers)
        for key, digest in reversed(self._digests.copy().items()):
            if key.change == change and free.issuperset(key.numbers) and key.holds_for(context):
                free.difference_update(key.numbers)
                yield digest

    def take_rejections(self, context: Context) -> Iterator[tuple[str, tuple[int, ...], Rejected]]:
        """The actor, messages and cause of each rejection, once. A background job has no turn to log them in."""
        for key in [key for key in self._rejections if key.holds_for(context)]:
            yield self._digests[key].actor, key.numbers, Rejected(self._rejections.pop(key))
