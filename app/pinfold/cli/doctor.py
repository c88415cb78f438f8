"""`pinfold doctor`, and its checks."""

import asyncio
import dataclasses
import logging
import secrets
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Literal, NamedTuple

import typer

from pinfold.backends import refusals
from pinfold.backends.compressor import WordCompressor
from pinfold.backends.embeddings import make_embedder
from pinfold.backends.models import Model
from pinfold.backends.router import Router
from pinfold.backends.server import Backend
from pinfold.backends.tokens import VOCABULARY, counter
from pinfold.cli.options import (
    FAILED_CHECK,
    AsJson,
    Config,
    DatabaseUrl,
    Upstream,
    UpstreamApi,
    Window,
    printable,
    setting_up,
)
from pinfold.cli.reading import print_json
from pinfold.core.errors import ApiError, EmbeddingFailed, Unavailable, UpstreamError
from pinfold.core.json import dump
from pinfold.gateway.services import make_backends
from pinfold.gateway.settings import DEFAULT_TENANT, Settings, load_settings
from pinfold.gateway.turn.prompt import PromptEncoder
from pinfold.store import keys
from pinfold.store.database import Database
from pinfold.wire.body import split
from pinfold.wire.chat.reply import Reply
from pinfold.wire.outgoing import Outgoing
from pinfold.wire.registry import APIS

# ----------------------------------------------------------------------------------------------------------------------
# The checks behind `pinfold doctor`.

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = {
    "type": "function",
    "function": {"name": "get_weather", "description": "The weather now.", "parameters": _PARAMETERS},
}
_MOST_LISTED = 8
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
    if settings.embedder:
        yield await _embedder(settings.embedder, Router(make_backends(settings)))
    for backend in make_backends(settings):
        for finding in await _replicas(backend, model):
            yield finding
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
    if WordCompressor(name).compress(
        "The weather was, on the whole, really rather fine for the time of the year. " * 4, 0.5
    ):
        return Diagnosis("compressor", "ok", name)
    return Diagnosis(
        "compressor", "warning", f"{name} did not load", "Install the llmlingua extra, and check the name."
    )


async def _embedder(name: str, router: Router) -> Diagnosis:
    try:
        vectors = await make_embedder(name, router).embed(["What breed is my dog?"])
    except EmbeddingFailed as error:
        return Diagnosis("embedder", "warning", str(error), "Recall goes by words alone until this is mended.")
    finally:
        await router.close()
    return Diagnosis("embedder", "ok", f"{name}, with {vectors.shape[1]} dimensions")


async def _replicas(backend: Backend, name: str | None) -> list[Diagnosis]:
    """A finding for each of several replicas. One that is down is only a warning, since the others serve."""
    if len(backend.replicas) == 1:
        return []
    findings, offers = [], set()
    for replica in backend.replicas:
        alone, api = dataclasses.replace(backend, urls=[replica.url]), backend.api_for(APIS["chat"])
        try:
            listed = sorted(await Model("", alone, api).listed({}))
            window = await _window(Model(name or next(iter(listed), ""), alone, api))
        except ApiError as error:
            replica.is_up = False
            fix = "Start it, or take it out of `url`. Until then the others serve its conversations."
            findings.append(
                Diagnosis("replica", "warning", f"{replica.url} is down ({error.status} {error.code})", fix)
            )
        else:
            offers.add((*listed, window.detail))
            findings.append(Diagnosis("replica", "ok", f"{replica.url} is up. Window: {window.detail}"))
        finally:
            await alone.close()
    if len(offers) > 1:
        fix = "Start them alike, or make them separate backends."
        findings.append(Diagnosis("replica", "warning", "the replicas differ in their models or windows", fix))
    return findings


async def _backend(backend: Backend, name: str | None) -> AsyncIterator[Diagnosis]:
    """Checks one backend. One that follows its client is checked in the first API that it has."""
    apis = list(APIS.values()) if backend.api == "client" else [APIS[backend.api]]
    listed = list(await Model("", backend, apis[0]).listed({}))
    chosen = name if name and (name in listed or len(listed) < 2) else next(iter(listed), "")
    shown = ", ".join(listed[:_MOST_LISTED])
    if len(listed) > _MOST_LISTED:
        shown += f" and {len(listed) - _MOST_LISTED} more"
    yield Diagnosis("backend", "ok", f"{backend.failover({}).replica.url} serves {shown or 'no listed model'}")
    models = [Model(chosen, backend, api) for api in apis]
    window = await _window(models[0])
    spoken = [model for model in models if await _speaks(model)]
    yield _apis(models, spoken)
    yield window
    for check in (_counting, _tools, _cache) if spoken else ():
        yield await check(spoken[0])


def _question(model: Model, text: str, **fields: object) -> Outgoing:
    request = {"model": model.name, "messages": [{"role": "user", "content": text}], "temperature": 0, **fields}
    return Outgoing(split(dump(request), "messages", 1), is_side_call=True)


async def _ask(model: Model, question: Outgoing) -> Reply:
    sender = PromptEncoder(model, DEFAULT_TENANT)
    return await sender.complete(question, sender.encode(question), partial(model.upstream.complete, headers={}))


async def _speaks(model: Model) -> bool:
    """Whether a backend has this API's route. One that exists refuses a request without messages, at no cost."""
    try:
        await model.backend.fetch(model.api.path, {}, dump({"model": model.name}))
    except UpstreamError as error:
        if error.status in (401, 403):
            raise
        return error.status not in (404, 405, 501) or "model" in error.message.lower()
    return True


def _apis(models: list[Model], spoken: list[Model]) -> Diagnosis:
    kind = models[0].dialect.name
    has, lacks = (" and ".join(m.api.title for m in models if (m in spoken) == wanted) for wanted in (True, False))
    if not lacks:
        return Diagnosis("api", "ok", f"{kind}, which speaks {has}")
    fix = "Set --upstream-api to an API that it has, and pinfold translates. Or check the path in --upstream."
    return Diagnosis("api", "warning" if has else "failed", f"{kind}, which has no route for {lacks}", fix)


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
    if tabled := await model.tabled_window():
        return Diagnosis("window", "ok", f"{tabled} tokens, by the offline table")
    return Diagnosis("window", "failed", "the backend does not report it", "Set --window or PINFOLD_WINDOW.")


async def _counting(model: Model) -> Diagnosis:
    if await model.count(PromptEncoder(model, DEFAULT_TENANT).encode(_question(model, "How many tokens is this?")), {}):
        return Diagnosis("token counting", "ok", "the backend counts prompts near the limit")
    fix = f"Nothing breaks. If a proxy in between hides {model.api.counting_path or '/tokenize'}, let it through."
    return Diagnosis("token counting", "warning", "the backend cannot count, so prompts keep a wider margin", fix)


async def _tools(model: Model) -> Diagnosis:
    question = "What is the weather in Oslo? Use the get_weather tool."
    try:
        reply = await _ask(model, _question(model, question, tools=[_TOOL], max_tokens=400))
    except UpstreamError as error:
        if not refusals.refuses_tools(error):
            raise
        return Diagnosis("tool parsing", "warning", "the backend refuses tools", _TOOL_FIX)
    if reply.calls:
        return Diagnosis("tool parsing", "ok", "a call came back parsed")
    if "get_weather" in reply.text and "{" in reply.text:
        return Diagnosis("tool parsing", "warning", "a call came back as text", _TOOL_FIX)
    fix = "Use a model trained for tools. Folds and automatic recall work without them."
    return Diagnosis("tool parsing", "warning", "the model made no call when told to", fix)


async def _cache(model: Model) -> Diagnosis:
    # A local server's cache block can be 128 tokens. Hosted services cache nothing below 1,024, and some below 4,096.
    text = f"{secrets.token_hex(4)} " + "Say yes if you have read all of this. " * (450 if model.dialect.hosts else 35)
    marked = {"cache_control": {"type": "ephemeral"}} if model.api.reads_breakpoints else {}
    try:
        await _ask(model, question := _question(model, text, max_tokens=1, **marked))
        cached = (await _ask(model, question)).usage("prompt_tokens_details", "cached_tokens")
    except UpstreamError as error:
        return Diagnosis("cache reporting", "warning", f"the test prompt was refused: {error.message}")
    if cached:
        return Diagnosis("cache reporting", "ok", f"a repeated prompt had {cached} tokens cached")
    if cached is None:
        detail, flag = "usage has no cached_tokens", "--enable-prompt-tokens-details"
    else:
        detail, flag = "a repeated prompt missed the cache", "--enable-prefix-caching"
    if model.dialect.hosts:
        return Diagnosis("cache reporting", "warning", detail, "Nothing breaks, but each turn pays in full.")
    return Diagnosis("cache reporting", "warning", detail, f"Start vLLM with {flag}.")


# ----------------------------------------------------------------------------------------------------------------------
# `pinfold doctor`

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


def command(
    upstream: Upstream = None,
    upstream_api: UpstreamApi = None,
    database: DatabaseUrl = None,
    window: Window = None,
    config: Config = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that each backend lists.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check what `pinfold serve` would run on, with three short model calls. Exits 1 if it could not serve."""
    logging.getLogger("pinfold").setLevel(logging.ERROR)  # the findings say the same
    with setting_up():
        settings = load_settings(config, upstream=upstream, upstream_api=upstream_api, database=database, window=window)

    async def run() -> list[Diagnosis]:
        findings = []
        async for finding in check_up(settings, model):
            findings.append(finding)
            if not as_json:
                _print(finding)
        return findings

    findings = asyncio.run(run())
    healthy = all(finding.status != "failed" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "checks": [finding._asdict() for finding in findings]})
    raise typer.Exit(0 if healthy else FAILED_CHECK)


def _print(finding: Diagnosis) -> None:
    status = typer.style(f"{finding.status:8}", fg=_COLOURS[finding.status])
    typer.echo(f"{status} {finding.check:16} {printable(finding.detail)}")
    if finding.fix:
        typer.echo(f"{'':25} Fix: {finding.fix}")
