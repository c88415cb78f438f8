"""The tools for notes and memories."""

from functools import partial

import msgspec

from pinfold.compiler.retrieval.index.search import search
from pinfold.core.errors import ToolError
from pinfold.core.json import Json
from pinfold.core.markers import marker, quote
from pinfold.core.message import clean
from pinfold.core.threads import compute
from pinfold.policies.base import Tool
from pinfold.policies.context import PolicyContext
from pinfold.policies.result_budget import head
from pinfold.policies.tools.arguments import INTEGER, TEXT, TEXTS, cleaned, takes
from pinfold.policies.tools.memory.catalogue import SAVED, fitting, line
from pinfold.policies.tools.memory.graph import neighbours
from pinfold.policies.tools.memory.store import store_for
from pinfold.policies.tools.reading import PAST
from pinfold.store.memories import Memory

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


async def _save(kind: str, work: PolicyContext, fields: Json, onto: Memory | None = None) -> str:
    piece = msgspec.convert(fields, Memory)
    whole = onto.extended(piece) if onto else piece
    if len(msgspec.json.encode(whole)) > MOST_BYTES:
        raise ToolError(f"A {kind} may have {MOST_BYTES} bytes. Nothing was saved; use a second key.")
    await store_for(work, kind).put(piece, append=onto is not None)
    return f"{SAVED}\n{line(kind, whole)}"


async def _write(kind: str, work: PolicyContext, arguments: Json) -> str:
    fields = _given(kind, arguments)
    old = await store_for(work, kind).get(fields["key"])
    receipt = await _save(kind, work, fields)
    if old and old != msgspec.convert(fields, Memory):  # the model may never have seen it
        return f"{receipt}\n{marker('it replaces one with this summary')}\n{quote(old.summary)}"
    return receipt


async def _update(kind: str, work: PolicyContext, arguments: Json) -> str:
    fields = _given(kind, arguments)
    old = await _find(kind, work, fields["key"])
    if arguments["mode"] == "delete":
        await store_for(work, kind).remove(old.key)
        return marker("deleted")
    if len(fields) == 1:
        raise ToolError("Give the new content or summary.")
    if arguments["mode"] == "append":
        return await _save(kind, work, fields, onto=old)
    return await _save(kind, work, msgspec.to_builtins(old) | fields)


async def _find(kind: str, work: PolicyContext, key: str) -> Memory:
    if found := await store_for(work, kind).get(key):
        return found
    known = await store_for(work, kind).newest()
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


async def _read(kind: str, work: PolicyContext, arguments: Json) -> str:
    memory, count = await _find(kind, work, _key(arguments)), work.context.count
    skip, tokens = max(int(arguments.get("skip", 0)), 0), work.results.room(work.context, _PAGE_TOKENS)
    near = neighbours(memory, await store_for(work, kind).newest()) if kind == "memory" and not skip else []
    linked = fitting((line(kind, other) for other in near), tokens // 2, count)
    top, rest = f"{marker(f'you saved this earlier; {PAST}')}\n{line(kind, memory)}", _text(memory)[skip:]
    text = head(rest, max(tokens - count("\n".join([top, *linked])) - _FRAME_TOKENS, 16), count)
    ending = marker(f"more with skip={skip + len(text)}" if len(text) < len(rest) else "end")
    links = [marker("linked memories, closest first"), *linked] if linked else []
    return work.results.spend(work.context, "\n".join([top, quote(text), *links, ending]))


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
