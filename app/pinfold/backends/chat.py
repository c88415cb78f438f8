"""Backends that speak Chat Completions."""

from pinfold.backends.base import ReadEvent, Upstream
from pinfold.wire.chat import upstream
from pinfold.wire.chat.reply import Reply, read_chunk
from pinfold.wire.outgoing import Encoded, Outgoing


class ChatUpstream(Upstream):
    api, title, path = "chat", "Chat Completions", "/v1/chat/completions"

    def encode(self, outgoing: Outgoing) -> Encoded:
        return upstream.encode(outgoing)

    def _read_whole(self, raw: bytes) -> Reply:
        return Reply.read(raw)

    def _event_reader(self) -> ReadEvent:
        return lambda data: [read_chunk(data)]
