"""Server-sent events, without I/O."""

import codecs
from typing import Any

from pinfold.core.json import Json, dump

DONE = b"[DONE]"
KEEP_ALIVE = b": keep-alive\n\n"
MAX_EVENT_BYTES = 2**26


def frame(data: Any, event: str | None = None) -> bytes:
    head = b"event: %s\n" % event.encode() if event else b""
    return b"%sdata: %s\n\n" % (head, data if isinstance(data, bytes) else dump(data))


def typed_frames(events: list[Json]) -> bytes:
    """For APIs that name each event by its `type`."""
    return b"".join([frame(event, str(event["type"]).replace("\n", " ")) for event in events])


class Decoder:
    """Gives each event's data, however the bytes were cut. It works on bytes, so no character is ever split."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._data: list[bytes] = []
        self._at_start = True

    def feed(self, received: bytes) -> list[bytes]:
        self._rest += received
        if len(self._rest) > MAX_EVENT_BYTES:
            raise ValueError(f"an event is larger than {MAX_EVENT_BYTES} bytes")
        if b"\n" not in received:
            return []
        *lines, rest = bytes(self._rest).split(b"\n")
        self._rest = bytearray(rest)
        if self._at_start:
            lines[0], self._at_start = lines[0].removeprefix(codecs.BOM_UTF8), False
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
            elif self._data and not line.strip():
                events.append(b"\n".join(self._data))
                self._data = []
        return [event for event in events if event]

    def close(self) -> list[bytes]:
        """The last event, if the stream ended without its blank line."""
        return self.feed(b"\n\n")
