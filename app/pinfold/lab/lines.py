"""JSON Lines files that a long run adds to, and picks up again after it was stopped."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")

_OPENING = b'{"run":'  # how every line that a run writes begins


def read(path: Path, kind: type[T]) -> Iterator[T]:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        yield msgspec.json.decode(line, type=kind)
                except (msgspec.DecodeError, RecursionError) as error:
                    raise ValueError(f"{path}, line {number}: {error}") from error
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def resume(path: Path, kind: type[T]) -> Iterator[T]:
    """Creates the file or reads it, first dropping a line that a killed run left half written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(0)
        last = b"".join(deque(file, maxlen=1))
        if last.startswith(_OPENING) and not last.endswith(b"\n"):
            try:
                msgspec.json.decode(last)
            except msgspec.DecodeError:
                file.truncate(file.tell() - len(last))
    return read(path, kind)


def append(path: Path, values: Iterable[object]) -> None:
    with path.open("a+b") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        unfinished = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * unfinished + msgspec.json.Encoder().encode_lines(values))
