"""One tool call, as far as a client's stream has been given it."""

from dataclasses import dataclass, field

from pinfold.core.json import Json, dump
from pinfold.core.message import Call, clean
from pinfold.wire.opaque import call_extras, merge_extras


@dataclass
class StreamedCall:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    """Of its arguments."""
    extras: Json = field(default_factory=dict)
    """The opaque fields that the client has not been given yet."""

    def add(self, piece: Json) -> bool:
        """Returns whether the piece held any arguments."""
        function = piece.get("function") or {}
        self.id, self.name = self.id or piece.get("id") or "", self.name + (function.get("name") or "")
        merge_extras(self.extras, call_extras(piece))
        if arguments := function.get("arguments"):
            self.pieces.append(arguments if isinstance(arguments, str) else dump(arguments).decode())
        return bool(arguments)

    def take_extras(self) -> Json:
        extras, self.extras = self.extras, {}
        return extras

    def whole(self) -> Call:
        return Call(self.id, self.name, clean("".join(self.pieces)))

    def as_chat(self) -> Json:
        return {**self.extras, "id": self.id, "function": {"name": self.name, "arguments": "".join(self.pieces)}}
