"""Module-level caches that hold text sign up here, so that erasure reaches them."""

from collections.abc import Callable

_clearers: list[Callable[[], None]] = []


def erasable(clear: Callable[[], None]) -> Callable[[], None]:
    _clearers.append(clear)
    return clear


def forget() -> None:
    for clear in _clearers:
        clear()
