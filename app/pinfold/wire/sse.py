"""Server-sent events, without I/O."""

import codecs
import re
from typing import Any

import msgspec

from pinfold.core.json import Json, dump

DONE = b"[DONE]"
KEEP_ALIVE = b": keep-alive\n\n"
MAX_EVENT_BYTES = 2**26
_ONE_EVENT = re.compile(rb"(?:event:.*\n)?data: (\{.*\})\n\n")  # as nearly every read of a live stream is


def frame(data: Any, event: str | None = None) -> bytes:
    if not isinstance(data, bytes):
        try:
            data = msgspec.json.encode(data)  # several times quicker than `dump`, whose spelling stored bytes need
        except UnicodeEncodeError:  # half a surrogate pair
            data = dump(data)
    head = b"event: %s\n" % event.encode() if event else b""
    return b"%sdata: %s\n\n" % (head, data)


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
        if len(self._rest) + len(received) > MAX_EVENT_BYTES:
            raise ValueError(f"an event is larger than {MAX_EVENT_BYTES} bytes")
        if not (self._rest or self._data) and (whole := _ONE_EVENT.fullmatch(received)):
            self._at_start = False
            return [whole[1]]
        self._rest += received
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
