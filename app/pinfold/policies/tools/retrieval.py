"""`searchContext` and `readChunk`, and the two further tools that model-driven profiles read with."""

import re
from collections.abc import Sequence

from pinfold.compiler.retrieval.index.bm25 import Index
from pinfold.compiler.retrieval.index.search import LINE_CHARACTERS, Hit, Line, find, ranked
from pinfold.compiler.retrieval.index.vectors import Vector
from pinfold.compiler.retrieval.recall.labels import speaker
from pinfold.core.context import Context
from pinfold.core.errors import ToolError
from pinfold.core.json import Json
from pinfold.core.markers import marker, quote
from pinfold.core.message import clean
from pinfold.core.refs import to_runs
from pinfold.core.threads import compute
from pinfold.policies.base import Tool
from pinfold.policies.context import PolicyContext
from pinfold.policies.result_budget import head
from pinfold.policies.tools.arguments import INTEGER, TEXT, TEXTS, TextPosition, places, takes
from pinfold.policies.tools.corpus import searchable
from pinfold.policies.tools.reading import PAST, page

NO_MATCH = marker("no match. Try other words, or fewer")
PAGE_TOKENS = 8000
HITS_TOKENS = 1500
MOST_REFS = 3
_RANKED = 8
_LINES = 4  # of each ranked hit
_EXACT = 100
_MOST_SKIPPED = 1000
_MOST_QUERY = 4000  # characters
_COUNTED = 6
_ENDING_TOKENS = 16


async def _search(work: PolicyContext, arguments: Json) -> str:
    query, skip = clean(arguments["query"]), max(int(arguments.get("skip", 0)), 0)
    if not query.strip() or len(query) > _MOST_QUERY:
        raise ToolError(f"The query must have from 1 to {_MOST_QUERY} characters.")
    scope = places(work.context, arguments["ref"]) if arguments.get("ref") else None
    if scope and scope[0].ref.first:
        raise ToolError("A search takes whole messages as its ref, such as m3 or m3-m9.")
    tokens = work.results.room(work.context, HITS_TOKENS)
    if arguments.get("exact"):
        found = await compute(True, lambda: _exact(work, _within(work, scope), query, skip, tokens))
    else:
        meaning = await _meaning(work, query)
        found = await compute(True, lambda: _ranked(work, _within(work, scope), query, meaning, skip, tokens))
    return work.results.spend(work.context, found)


async def _meaning(work: PolicyContext, query: str) -> Vector | None:
    if not (vectors := work.retriever.vectors):
        return None
    vectors.add(work.context.transcript)
    await vectors.catch_up()
    return await vectors.of_query(query)


def _within(work: PolicyContext, scope: Sequence[TextPosition] | None) -> list[int]:
    numbers = searchable(work.context, work.client_tools)
    return [n for n in numbers if scope[0].ref.number <= n <= scope[-1].ref.number] if scope else numbers


def _index(work: PolicyContext, numbers: Sequence[int]) -> Index:
    return work.retriever.index(work.context.transcript, to_runs(numbers))


def _ranked(
    work: PolicyContext, numbers: Sequence[int], query: str, meaning: Vector | None, skip: int, tokens: int
) -> str:
    index = _index(work, numbers)
    similar = work.retriever.similarity(work.context.transcript, index, meaning)
    matches = ranked(index, query, min(skip, _MOST_SKIPPED) + _RANKED + 1, _LINES, similar)
    entries = [_entry(work.context, match) for match in matches[skip : skip + _RANKED]]
    if not entries:
        return NO_MATCH
    # A count from a few ranked passages would be wrong, and small models seldom think of `exact`.
    total = find({number: work.context.transcript[number].body for number in numbers}, query, 0).total
    title = f"best matches first; lines that hold the exact query: {total}" if total else "best matches first"
    return _listing(work.context, title, entries, skip, len(matches), tokens)


def _entry(context: Context, hit: Hit) -> str:
    heading = marker(f"{TextPosition(hit.ref, hit.offset)}, {speaker(context, hit.ref.number)}")
    return "\n".join([heading, *(f"{line.number}: {quote(line.text)}" for line in hit.lines)])


def _exact(work: PolicyContext, numbers: Sequence[int], query: str, skip: int, tokens: int) -> str:
    context, counts, entries, total = work.context, [], list[str](), 0
    for number in numbers:
        body = context.transcript[number].body
        found = find({number: body}, query, _EXACT - len(entries), max(skip - total, 0))
        lines = body.split("\n") if found.hits else []
        for hit in found.hits:
            position = TextPosition(hit.ref, _offset(lines, hit.lines[0], query))
            entries.append(f"{position}: {quote(hit.lines[0].text)}")
        if found.total:
            counts.append(f"{found.total} in m{number}")
        total += found.total
    if not total:
        return NO_MATCH
    # The request often quotes what it asks to count, so the model must see where the lines are.
    listed = counts if len(counts) <= _COUNTED else [*counts[:2], "…", *counts[-3:]]
    return _listing(context, f"matching lines: {total} ({', '.join(listed)})", entries, skip, total, tokens)


def _offset(lines: Sequence[str], shown: Line, query: str) -> int:
    """Where to start reading a long line."""
    match = re.search(re.escape(query), lines[shown.number - 1], re.IGNORECASE)
    return match.start() - LINE_CHARACTERS // 2 if match and match.start() > LINE_CHARACTERS else 0


def _listing(context: Context, title: str, entries: Sequence[str], skip: int, total: int, tokens: int) -> str:
    parts = [marker(f"{title}; {PAST}")]
    tokens -= context.count(parts[0]) + _ENDING_TOKENS
    for entry in entries:
        size = context.count(entry) + 1
        if size > tokens and len(parts) > 1:
            break
        parts.append(entry if size <= tokens else head(entry, max(tokens, 32), context.count) + "…")
        tokens -= size
    listed = skip + len(parts) - 1
    return "\n".join([*parts, marker(f"more with skip={listed}" if listed < total else "end")])


async def _read(work: PolicyContext, arguments: Json) -> str:
    wanted = places(work.context, arguments["ref"])
    return work.results.spend(
        work.context, await compute(True, page, work.context, wanted, work.results.room(work.context, PAGE_TOKENS))
    )


async def _read_several(work: PolicyContext, arguments: Json) -> str:
    if not 0 < len(arguments["refs"]) <= MOST_REFS:
        raise ToolError(f"Give from 1 to {MOST_REFS} refs.")
    wanted = [places(work.context, ref) for ref in arguments["refs"]]
    tokens, pages = work.results.room(work.context, PAGE_TOKENS), []
    for done, each in enumerate(wanted):
        pages.append(await compute(True, page, work.context, each, tokens // (len(wanted) - done)))
        tokens -= work.context.count(pages[-1])
    return work.results.spend(work.context, "\n".join(pages))


async def _build_index(work: PolicyContext, _: Json) -> Json:
    index = await compute(True, lambda: _index(work, _within(work, None)))
    return {"indexed": f"m0-m{len(work.context.transcript) - 1}", "chunks": index.size}


SEARCH = Tool(
    "searchContext",
    "Search this conversation, with its omitted parts, by keywords. exact: list and count the lines that hold the "
    "query. ref: search only there.",
    takes(("exact", "ref", "skip"), query=TEXT, exact={"type": "boolean"}, ref=TEXT, skip=INTEGER),
    _search,
)
READ = Tool(
    "readChunk", "Read this conversation's original text by ref: m12, m12:40-60 or m3-m9.", takes(ref=TEXT), _read
)
READ_SEVERAL = Tool("readMultiChunks", "Read up to 3 refs.", takes(refs=TEXTS), _read_several)
BUILD_INDEX = Tool("buildIndex", "Index the documents for search.", takes(), _build_index)

RETRIEVAL: tuple[Tool, ...] = (SEARCH, READ)
