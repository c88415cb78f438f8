"""A memory or a note that the model keeps. These structs are stored."""

from msgspec import Struct


class MemoryEpisode(Struct, frozen=True):
    time: str
    event: str = ""


class Relation(Struct, frozen=True):
    source: str
    relation: str
    target: str


class Memory(Struct, frozen=True, omit_defaults=True):
    """A note is one too, without links."""

    key: str
    summary: str = ""
    content: str = ""
    entities: tuple[str, ...] = ()
    episodes: tuple[MemoryEpisode, ...] = ()
    relations: tuple[Relation, ...] = ()

    def extended(self, piece: "Memory") -> "Memory":
        return Memory(
            self.key,
            piece.summary or self.summary,
            "\n".join(filter(None, [self.content, piece.content])),
            tuple(dict.fromkeys(self.entities + piece.entities)),
            tuple(dict.fromkeys(self.episodes + piece.episodes)),
            tuple(dict.fromkeys(self.relations + piece.relations)),
        )
