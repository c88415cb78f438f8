"""A cache for what has been worked out from a piece of JSON that clients resend."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """Values by their JSON, in two generations: a look-up costs one dict access, and threads need no lock."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self.young: dict[bytes, T] = {}
        self.old: dict[bytes, T] = {}
        self.size = 0

    def add(self, raw: bytes, value: T) -> T:
        if self.size > self.capacity // 2:
            self.young, self.old, self.size = {}, self.young, 0
        self.young[raw] = value
        self.size += 3 * len(raw) + 2000  # with the parsed text, the object around it and a fold's facts
        return value
