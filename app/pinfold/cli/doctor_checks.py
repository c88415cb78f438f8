"""The checks behind `pinfold doctor`."""

import secrets
from collections.abc import AsyncIterator
from typing import Literal, NamedTuple

from pinfold.backends import faults
from pinfold.backends.llmlingua.compressor import Compressor
from pinfold.backends.models import Model
from pinfold.backends.server import Backend
from pinfold.backends.tokens import VOCABULARY, counter
from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.json import Json, dump
from pinfold.gateway.services import make_backends
from pinfold.gateway.settings import Settings
from pinfold.store import keys
from pinfold.store.database import Database, Unavailable
from pinfold.wire.chat.reply import Reply

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = {
    "type": "function",
    "function": {"name": "get_weather", "description": "The weather now.", "parameters": _PARAMETERS},
}
_TOOL_FIX = "Start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser, or llama.cpp with --jinja."


class Diagnosis(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None


async def check_up(settings: Settings, model: str | None) -> AsyncIterator[Diagnosis]:
    yield await _database(settings)
    yield _vocabulary()
    if settings.compressor:
        yield _compressor(settings.compressor)
    for backend in make_backends(settings):
        try:
            async for finding in _backend(backend, model):
                yield finding
        except ApiError as error:
            fix = "Set PINFOLD_UPSTREAM_KEY." if error.status in (401, 403) else "Check the backend, and --upstream."
            yield Diagnosis("backend", "failed", error.message, fix)
        finally:
            await backend.close()


async def _database(settings: Settings) -> Diagnosis:
    try:
        database = Database(settings.database)
    except Unavailable as error:
        return Diagnosis("database", "failed", str(error), "Start it, or check --database.")
    keyed = await database.write(keys.required)
    database.close()
    return Diagnosis("database", "ok", f"{database.url}, {'with' if keyed else 'without'} keys")


def _vocabulary() -> Diagnosis:
    counter().settle(30)
    if counter().encoding:
        return Diagnosis("estimates", "ok", f"tiktoken's {VOCABULARY}")
    fix = "Run once with a network, or set TIKTOKEN_CACHE_DIR to a folder that has it."
    return Diagnosis("estimates", "warning", "tiktoken's vocabulary is out of reach, so sizes come from bytes", fix)


def _compressor(name: str) -> Diagnosis:
    if Compressor(name).compress(
        "The weather was, on the whole, really rather fine for the time of the year. " * 4, 0.5
    ):
        return Diagnosis("compressor", "ok", name)
    return Diagnosis(
        "compressor", "warning", f"{name} did not load", "Install the llmlingua extra, and check the name."
    )


async def _backend(backend: Backend, name: str | None) -> AsyncIterator[Diagnosis]:
    listed = list(await Model("", backend).listed({}))
    model = Model(name if name and (name in listed or len(listed) < 2) else next(iter(listed), ""), backend)
    yield Diagnosis("backend", "ok", f"{backend.url} serves {', '.join(listed) or 'no listed model'}")
    yield await _window(model)
    yield await _counting(model)
    yield await _tools(model)
    yield await _cache(model)


def _body(model: Model, text: str, **fields: object) -> bytes:
    body: Json = {"model": model.name, "messages": [{"role": "user", "content": text}], "temperature": 0, **fields}
    return dump(body)


async def _ask(model: Model, body: bytes) -> Reply:
    return await model.upstream.complete(body, {})


async def _window(model: Model) -> Diagnosis:
    try:
        reported = await model.reported_window({})
    except ApiError:
        reported = None
    given = model.backend.window
    if given and reported and given > reported:
        return Diagnosis(
            "window", "warning", f"set to {given}, but the backend has {reported}", "Lower or unset --window."
        )
    if given or reported:
        return Diagnosis("window", "ok", f"{given or reported} tokens, {'by setting' if given else 'as reported'}")
    return Diagnosis("window", "failed", "the backend does not report it", "Set --window or PINFOLD_WINDOW.")


async def _counting(model: Model) -> Diagnosis:
    if await model.count(_body(model, "How many tokens is this?"), {}):
        return Diagnosis("token counting", "ok", "the backend counts prompts near the limit")
    fix = "Nothing breaks. If a proxy in between hides /tokenize, let it through."
    return Diagnosis("token counting", "warning", "the backend cannot count, so prompts keep a wider margin", fix)


async def _tools(model: Model) -> Diagnosis:
    question = "What is the weather in Oslo? Use the get_weather tool."
    try:
        reply = await _ask(model, _body(model, question, tools=[_TOOL], max_tokens=400))
    except UpstreamError as error:
        if not faults.refuses_tools(error):
            raise
        return Diagnosis("tool parsing", "warning", "the backend refuses tools", _TOOL_FIX)
    if reply.calls:
        return Diagnosis("tool parsing", "ok", "a call came back parsed")
    if "get_weather" in reply.text and "{" in reply.text:
        return Diagnosis("tool parsing", "warning", "a call came back as text", _TOOL_FIX)
    fix = "Use a model trained for tools. Folds and automatic recall work without them."
    return Diagnosis("tool parsing", "warning", "the model made no call when told to", fix)


async def _cache(model: Model) -> Diagnosis:
    # Longer than a cache block, which can be 128 tokens.
    body = _body(model, f"{secrets.token_hex(4)} " + "Say yes if you have read all of this. " * 35, max_tokens=1)
    await _ask(model, body)
    cached = (await _ask(model, body)).usage("prompt_tokens_details", "cached_tokens")
    if cached:
        return Diagnosis("cache reporting", "ok", f"a repeated prompt had {cached} tokens cached")
    if cached is None:
        return Diagnosis(
            "cache reporting",
            "warning",
            "usage has no cached_tokens",
            "Start vLLM with --enable-prompt-tokens-details.",
        )
    return Diagnosis(
        "cache reporting", "warning", "a repeated prompt missed the cache", "Start vLLM with --enable-prefix-caching."
    )
