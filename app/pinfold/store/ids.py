"""Ids, times and keyed digests."""

import base64
import hashlib
import secrets
import threading
import time
from collections.abc import Sequence

_lock = threading.Lock()
_last = 0


def now() -> int:
    """Microseconds since the epoch, never the same twice in a process."""
    global _last
    with _lock:
        _last = max(_last + 1, time.time_ns() // 1000)
        return _last


def spell(data: bytes) -> str:
    """Spells bytes in digits and lower-case letters, which sort as the bytes do."""
    return base64.b32hexencode(data).decode().rstrip("=").lower()


def new_id(prefix: str) -> str:
    """A new id. Ids sort by time, so lists page by id."""
    return f"{prefix}_{spell((now() << 28 | secrets.randbits(28)).to_bytes(10))}"


class RunningDigest:
    """The keyed digest of a body, fed in fragments. A copy can go on from where a longer body's start ends."""

    def __init__(self, key: bytes) -> None:
        self._hasher = hashlib.sha256(key)

    def after(self, fragments: Sequence[bytes]) -> "RunningDigest":
        other = RunningDigest(b"")
        other._hasher = self._hasher.copy()
        for start in range(0, len(fragments), 64):  # never a second copy of a whole body
            other._hasher.update(b"".join(fragments[start : start + 64]))
        return other

    def hex(self) -> str:
        return self._hasher.digest()[:16].hex()


def digest(key: bytes, *parts: bytes | str, size: int = 16) -> bytes:
    hasher = hashlib.sha256(key)
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        hasher.update(len(data).to_bytes(8))
        hasher.update(data)
    return hasher.digest()[:size]
