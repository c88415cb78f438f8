"""Refs: `m12` is message 12 of a branch's transcript, and `m12:40-60` is a range of its lines."""

import re
from collections.abc import Iterable
from typing import NamedTuple

Runs = tuple[tuple[int, int], ...]
"""Message numbers as inclusive ranges."""

_REF = re.compile(r"m([0-9]{1,9})(?::([0-9]{1,9})(?:-([0-9]{1,9}))?)?")


class Ref(NamedTuple):
    number: int
    first: int | None = None
    last: int | None = None

    def __str__(self) -> str:
        if self.first is None:
            return f"m{self.number}"
        return f"m{self.number}:{self.first}" + ("" if self.last in (None, self.first) else f"-{self.last}")

    def cut(self, body: str) -> str:
        """The lines of a message's body that this ref names, byte for byte."""
        if self.first is None:
            return body
        return "\n".join(body.split("\n")[max(self.first - 1, 0) : self.last or self.first])


def parse_ref(text: str) -> Ref | None:
    match = _REF.fullmatch(text.strip())
    if not match:
        return None
    number, first, last = match.groups()
    return Ref(int(number), int(first) if first else None, int(last) if last else None)


def to_runs(numbers: Iterable[int]) -> Runs:
    runs: list[tuple[int, int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] >= number - 1:
            runs[-1] = (runs[-1][0], number)
        else:
            runs.append((number, number))
    return tuple(runs)


def from_runs(runs: Runs) -> list[int]:
    return [number for first, last in runs for number in range(first, last + 1)]


def name_runs(runs: Runs) -> str:
    """For people and models: `m1-m19, m21`."""
    return ", ".join(f"m{first}" if first == last else f"m{first}-m{last}" for first, last in runs)
