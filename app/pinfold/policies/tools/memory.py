"""Notes and memories that the model keeps through the proxy's tools."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, Protocol

import msgspec

from pinfold.compiler.retrieval.search import search
from pinfold.compiler.retrieval.terms import terms
from pinfold.core.context import Context
from pinfold.core.errors import ToolError
from pinfold.core.json import Json
from pinfold.core.memory import Memory
from pinfold.core.message import MESSAGE_TOKENS, Count, clean, marker, quote
from pinfold.core.threads import compute
from pinfold.core.view import Insert
from pinfold.policies.base import LastingMemories, PolicyContext, Tool, head
from pinfold.policies.tools.arguments import INTEGER, TEXT, TEXTS, cleaned, takes
from pinfold.policies.tools.retrieval import PAST

# ----------------------------------------------------------------------------------------------------------------------
# Where notes and memories are kept: in the branch, or for a named user.

MOST_ENTRIES = 500
_FULL = f"There are {MOST_ENTRIES} already, which is the limit. Update or delete one."


class MemoryStore(Protocol):
    async def get(self, key: str) -> Memory | None: ...

    async def newest(self, limit: int = MOST_ENTRIES) -> list[Memory]: ...

    async def put(self, piece: Memory, *, append: bool) -> None: ...

    async def remove(self, key: str) -> None: ...


class _BranchStore:
    def __init__(self, turn: PolicyContext, prefix: str) -> None:
        self._state, self._prefix = turn.state, prefix

    def _names(self) -> list[str]:
        return [name for name in reversed(self._state) if name.startswith(self._prefix)]

    async def get(self, key: str) -> Memory | None:
        written = self._state.get(self._prefix + key)
        return msgspec.json.decode(written, type=Memory) if written else None

    async def newest(self, limit: int = MOST_ENTRIES) -> list[Memory]:
        return [msgspec.json.decode(self._state[name], type=Memory) for name in self._names()[:limit]]

    async def put(self, piece: Memory, *, append: bool) -> None:
        old = await self.get(piece.key)
        if not old and len(self._names()) >= MOST_ENTRIES:
            raise ToolError(_FULL)
        await self.remove(piece.key)  # so that it becomes the newest
        memory = old.extended(piece) if old and append else piece
        self._state[self._prefix + piece.key] = msgspec.json.encode(memory).decode()

    async def remove(self, key: str) -> None:
        self._state.pop(self._prefix + key, None)


class _UserStore:
    def __init__(self, turn: PolicyContext, memories: LastingMemories) -> None:
        self._turn, self._memories = turn, memories

    async def get(self, key: str) -> Memory | None:
        return await self._memories.get(key)

    async def newest(self, limit: int = MOST_ENTRIES) -> list[Memory]:
        return await self._memories.newest(limit)

    async def put(self, piece: Memory, *, append: bool) -> None:
        number = len(self._turn.context.transcript)
        if not await self._memories.put(piece, number, append=append, limit=MOST_ENTRIES):
            raise ToolError(_FULL)

    async def remove(self, key: str) -> None:
        await self._memories.remove(key)


def store_for(turn: PolicyContext, kind: str) -> MemoryStore:
    """`kind` is "note" or "memory". There is no shared place for the memories of unnamed users."""
    if kind == "memory" and turn.memories:
        return _UserStore(turn, turn.memories)
    return _BranchStore(turn, f"{kind}:")


# ----------------------------------------------------------------------------------------------------------------------
# The links between memories. They are worked out when one is read, so a deleted memory leaves none behind.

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


# ----------------------------------------------------------------------------------------------------------------------
# Tells the model which notes and memories there are, without touching what it was sent before.

HEADING = marker(f"you saved these earlier; {PAST}. readNote and readMemory read one by its key")
SAVED = marker("saved")
_ENDING = marker("end of list")
_SHARE = 0.04  # of the budget, for each kind
_MOST_TOKENS = 800
_MOST_LINES = 40


def line(kind: str, memory: Memory) -> str:
    return quote(f'{kind} "{memory.key}": {memory.summary}')


def fitting(lines: Iterable[str], tokens: int, count: Count) -> list[str]:
    kept = []
    for text in lines:
        if (tokens := tokens - count(text) - 1) < 0:
            break
        kept.append(text)
    return kept


def _shown(context: Context) -> set[str]:
    """The lines of the earlier lists and receipts that are still in the prompt."""
    texts = (
        item.text or ""
        if item.number is None or item.text is not None or not context.is_own(item.number)
        else context.transcript[item.number].text
        for item in context.view
    )
    return {row for text in texts if text.startswith((HEADING, SAVED)) for row in text.split("\n")}


async def show_catalogue(turn: PolicyContext, actor: str) -> None:
    """Adds, at the end of the prompt, the newest entries that it does not mention: new ones, or after a fold, all."""
    context = turn.context
    if not turn.may_call_tools or not context.transcript:
        return
    tokens, lines = min(max(int(_SHARE * context.budget), 120), _MOST_TOKENS), []
    for kind in ("memory", "note"):
        newest = await store_for(turn, kind).newest(_MOST_LINES)
        lines += fitting((line(kind, memory) for memory in newest), tokens, context.count)
    shown = _shown(context) if lines else set()
    if missing := [row for row in lines if row not in shown]:
        text = "\n".join([HEADING, *missing, _ENDING])
        if context.size + context.count(text) + MESSAGE_TOKENS <= context.budget:
            reason = "the catalogue of notes and memories"
            turn.apply(Insert((len(context.transcript) - 1,), text, actor=actor, reason=reason))


# ----------------------------------------------------------------------------------------------------------------------
# The tools for notes and memories.

KEY_CHARACTERS = 80
SUMMARY_CHARACTERS = 240
MOST_BYTES = 32_000
_PAGE_TOKENS = 4000
_FRAME_TOKENS = 50
_SUGGESTED = 12

_MODE: Json = {"type": "string", "enum": ["append", "overwrite", "delete"]}
_LINKS: Json = {
    "entities": TEXTS,
    "episodes": {"type": "array", "items": takes(time=TEXT, event=TEXT)},
    "relations": {"type": "array", "items": takes(source=TEXT, relation=TEXT, target=TEXT)},
}


def _key(arguments: Json) -> str:
    key = " ".join(clean(arguments["key"]).split())
    if not 0 < len(key) <= KEY_CHARACTERS:
        raise ToolError(f"A key must have from 1 to {KEY_CHARACTERS} characters.")
    return key


def _given(kind: str, arguments: Json) -> Json:
    names = ("summary", "content", *(_LINKS if kind == "memory" else ()))
    given = {name: cleaned(arguments[name]) for name in names if name in arguments}
    if "summary" in given:
        given["summary"] = " ".join(given["summary"].split())
        if len(given["summary"]) > SUMMARY_CHARACTERS:
            raise ToolError(f"A summary may have {SUMMARY_CHARACTERS} characters. Put the rest in the content.")
    return {**given, "key": _key(arguments)}


async def _save(kind: str, turn: PolicyContext, fields: Json, onto: Memory | None = None) -> str:
    piece = msgspec.convert(fields, Memory)
    whole = onto.extended(piece) if onto else piece
    if len(msgspec.json.encode(whole)) > MOST_BYTES:
        raise ToolError(f"A {kind} may have {MOST_BYTES} bytes. Nothing was saved; use a second key.")
    await store_for(turn, kind).put(piece, append=onto is not None)
    return f"{SAVED}\n{line(kind, whole)}"


async def _write(kind: str, turn: PolicyContext, arguments: Json) -> str:
    fields = _given(kind, arguments)
    old = await store_for(turn, kind).get(fields["key"])
    receipt = await _save(kind, turn, fields)
    if old and old != msgspec.convert(fields, Memory):  # the model may never have seen it
        return f"{receipt}\n{marker('it replaces one with this summary')}\n{quote(old.summary)}"
    return receipt


async def _update(kind: str, turn: PolicyContext, arguments: Json) -> str:
    fields = _given(kind, arguments)
    old = await _find(kind, turn, fields["key"])
    if arguments["mode"] == "delete":
        await store_for(turn, kind).remove(old.key)
        return marker("deleted")
    if len(fields) == 1:
        raise ToolError("Give the new content or summary.")
    if arguments["mode"] == "append":
        return await _save(kind, turn, fields, onto=old)
    return await _save(kind, turn, msgspec.to_builtins(old) | fields)


async def _find(kind: str, turn: PolicyContext, key: str) -> Memory:
    if found := await store_for(turn, kind).get(key):
        return found
    known = await store_for(turn, kind).newest()
    if not known:
        raise ToolError(f"No {kind} has been saved.")
    texts = [f"{memory.key} {memory.summary}\n{_text(memory)}" for memory in known]
    closest = [hit.ref.number for hit in await compute(True, search, texts, key, _SUGGESTED)]
    keys = [f'"{known[position].key}"' for position in list(dict.fromkeys([*closest, *range(len(known))]))[:_SUGGESTED]]
    raise ToolError(f"No {kind} has that key. The closest of {len(known)}: {', '.join(keys)}.")


def _text(memory: Memory) -> str:
    rows = [memory.content, *([f"entities: {', '.join(memory.entities)}"] if memory.entities else [])]
    rows += [f"episode: {episode.time}: {episode.event}" for episode in memory.episodes]
    rows += [f"relation: {r.source} | {r.relation} | {r.target}" for r in memory.relations]
    return "\n".join(rows)


async def _read(kind: str, turn: PolicyContext, arguments: Json) -> str:
    memory, count = await _find(kind, turn, _key(arguments)), turn.context.count
    skip, tokens = max(int(arguments.get("skip", 0)), 0), turn.results.room(turn.context, _PAGE_TOKENS)
    near = neighbours(memory, await store_for(turn, kind).newest()) if kind == "memory" and not skip else []
    linked = fitting((line(kind, other) for other in near), tokens // 2, count)
    top, rest = f"{marker(f'you saved this earlier; {PAST}')}\n{line(kind, memory)}", _text(memory)[skip:]
    text = head(rest, max(tokens - count("\n".join([top, *linked])) - _FRAME_TOKENS, 16), count)
    ending = marker(f"more with skip={skip + len(text)}" if len(text) < len(rest) else "end")
    links = [marker("linked memories, closest first"), *linked] if linked else []
    return turn.results.spend(turn.context, "\n".join([top, quote(text), *links, ending]))


_WRITES = {"key": TEXT, "summary": TEXT, "content": TEXT}
_UPDATES = {"key": TEXT, "mode": _MODE, "summary": TEXT, "content": TEXT}
_READS = takes(("skip",), key=TEXT, skip=INTEGER)
_OPTIONAL = ("summary", "content", *_LINKS)

NOTE = Tool(
    "note", "Save a note for this conversation, with a one-line summary.", takes(**_WRITES), partial(_write, "note")
)
READ_NOTE = Tool("readNote", "Read a note.", _READS, partial(_read, "note"))
UPDATE_NOTE = Tool("updateNote", "Change a note.", takes(_OPTIONAL, **_UPDATES), partial(_update, "note"))
MEMORIZE = Tool(
    "memorize",
    "Save a lasting fact for later conversations with this user.",
    takes(_LINKS, **_WRITES, **_LINKS),
    partial(_write, "memory"),
)
READ_MEMORY = Tool("readMemory", "Read a memory, and list those linked to it.", _READS, partial(_read, "memory"))
UPDATE_MEMORY = Tool(
    "updateMemory", "Change a memory.", takes(_OPTIONAL, **_UPDATES, **_LINKS), partial(_update, "memory")
)

MEMORY = (NOTE, READ_NOTE, UPDATE_NOTE, MEMORIZE, READ_MEMORY, UPDATE_MEMORY)
