"""The links between memories. They are worked out when one is read, so a deleted memory leaves none behind."""

from collections.abc import Iterable
from typing import NamedTuple

from pinfold.compiler.retrieval.query.terms import terms
from pinfold.store.memories import Memory

ENTITY, RELATION, TIME, FACET = 3, 3, 2, 1
"""What a link scores for each shared entity, connecting relation, shared time and word that both keys have."""
NEIGHBOURS = 5


class _Node(NamedTuple):
    entities: frozenset[str]
    names: frozenset[str]
    """What a relation may call it: its key, or one of its entities."""
    relations: frozenset[tuple[str, str, str]]
    times: frozenset[str]
    facets: frozenset[str]
    """The words of its key."""


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _node(memory: Memory) -> _Node:
    entities = frozenset(map(_plain, memory.entities)) - {""}
    return _Node(
        entities,
        entities | {_plain(memory.key)},
        frozenset((_plain(r.source), _plain(r.relation), _plain(r.target)) for r in memory.relations),
        frozenset(_plain(episode.time) for episode in memory.episodes) - {""},
        frozenset(terms(memory.key)),
    )


def _score(a: _Node, b: _Node) -> int:
    connecting = sum(
        (source in a.names and target in b.names) or (source in b.names and target in a.names)
        for source, _, target in a.relations | b.relations
    )
    shared = ENTITY * len(a.entities & b.entities) + TIME * len(a.times & b.times) + FACET * len(a.facets & b.facets)
    return shared + RELATION * connecting


def neighbours(memory: Memory, others: Iterable[Memory]) -> list[Memory]:
    """The memories that are most closely linked to this one, closest first. Equals keep their order."""
    node = _node(memory)
    scored = [(_score(node, _node(other)), other) for other in others if other.key != memory.key]
    return [other for score, other in sorted(scored, key=lambda pair: -pair[0])[:NEIGHBOURS] if score]
