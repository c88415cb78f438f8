"""The kinds of model server, and how to tell which one a backend is. To add one, write a `Dialect` and list it."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

from pinfold.backends.server import Backend, Headers
from pinfold.core.errors import UpstreamError
from pinfold.core.json import Json, dump, load
from pinfold.wire.chat.reply import figure
from pinfold.wire.outgoing import HINTS, Habits

# ----------------------------------------------------------------------------------------------------------------------
# What sets one kind of model server apart from the others.


class Listing(NamedTuple):
    """A backend's answer to `/v1/models`, as it bears on one model."""

    name: str
    entry: Json
    """The model's own, or empty if it is not listed."""
    entries: Mapping[str, Json]
    """By model name."""


ReadWindow = Callable[[Backend, Listing, Headers], Awaitable[int | None]]
CountPrompt = Callable[[Backend, bytes, Headers], Awaitable[int | None]]


@dataclass(frozen=True)
class Dialect:
    name: str
    hosts: Sequence[str] = ()
    """Globs for the host names of a hosted service."""
    path: str = ""
    """How its base URL ends, also on a company's own host for it."""
    listed_with: str = ""
    """A field of a listed model that only this kind of server has."""
    telltale: tuple[str, str] | None = None
    """A route that only this kind has, and a field of its answer. It is asked only if the listing does not tell."""
    read_window: ReadWindow | None = None
    """For a server whose window no table can know, such as one that its user starts with a window of their choosing."""
    lists_all_models: bool = False
    """Whether a model that it does not list is one that it does not serve."""
    counters: Sequence[CountPrompt] = ()
    """Ways to count a chat request, tried in order."""
    has_counting_route: bool = True
    """Whether the one that Messages or Responses defines is worth trying."""
    cuts_silently: bool = False
    """Whether it drops old messages from a prompt that is too long, instead of refusing it."""
    habits: Habits = field(default_factory=Habits)
    keeps_breakpoints: bool = False
    """Whether its chat route reads Anthropic's `cache_control`."""
    key_header: str = ""
    """The one header in which its Messages route takes a key. Others get it in both that are in use."""


def positive(value: Any, *path: str) -> int | None:
    """The number at this path in a JSON value, if there is one above zero."""
    return figure(value, *path) or None


def objects_in(value: Any) -> list[Json]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


# ----------------------------------------------------------------------------------------------------------------------
# Hosted services, known by their addresses. What is not stated here is learnt from a service's first refusal.

_NO_SALT = frozenset({"cache_salt"})
_OPENAI = Habits(refused=_NO_SALT, output_field="max_completion_tokens", late_system=True)

HOSTED = (
    Dialect("Anthropic", hosts=["api.anthropic.com"], habits=Habits(refused=_NO_SALT), key_header="x-api-key"),
    Dialect("OpenAI", hosts=["api.openai.com", "*.api.openai.com"], habits=_OPENAI),
    Dialect("Azure", hosts=["*.openai.azure.com", "*.cognitiveservices.azure.com", "*.ai.azure.com"], habits=_OPENAI),
    Dialect("Gemini", hosts=["generativelanguage.googleapis.com"], habits=Habits(refused=_NO_SALT)),
    Dialect("OpenRouter", hosts=["openrouter.ai"], keeps_breakpoints=True),
    Dialect("DeepSeek", hosts=["api.deepseek.com"]),
)


# ----------------------------------------------------------------------------------------------------------------------
# The backend that Codex calls when it is signed in with ChatGPT. It takes only what Codex itself would send.

_USUAL_WINDOW = 272_000  # the least that it gives any model
_TAKEN = {"store", "include", "reasoning", "parallel_tool_calls", "prompt_cache_key", "service_tier"}
_VERSION = re.compile(r"/(\d+\.\d+\.\d+)")


async def _chatgpt_window(backend: Backend, listing: Listing, headers: Headers) -> int:
    """From Codex's catalogue, which depends on its version. A model's window here can be less than in the API."""
    catalogue = {}
    if version := _VERSION.search(headers.get("user-agent", "")):
        with suppress(UpstreamError):
            catalogue = await backend.fetch(f"/v1/models?client_version={version[1]}", headers)
    entry = next((entry for entry in objects_in(catalogue.get("models")) if entry.get("slug") == listing.name), {})
    return positive(entry, "max_context_window") or positive(entry, "context_window") or _USUAL_WINDOW


CHATGPT = Dialect(
    "ChatGPT",
    hosts=["chatgpt.com"],
    path="/backend-api/codex",
    read_window=_chatgpt_window,
    has_counting_route=False,
    habits=Habits(refused=HINTS - _TAKEN | {"max_output_tokens"}, codex_only=True),
)


# ----------------------------------------------------------------------------------------------------------------------
# llama.cpp's server.

_SETTINGS = "default_generation_settings"


async def _llamacpp_window(backend: Backend, listing: Listing, headers: Headers) -> int | None:
    """In router mode the server has no window of its own, and asking for a model's loads that model."""
    if listed := positive(listing.entry, "meta", "n_ctx"):
        return listed
    if own := positive(await backend.probe("/props", headers), _SETTINGS, "n_ctx"):
        return own
    if not listing.entry:
        return None
    route = f"/props?{urlencode({'model': listing.entry.get('id')})}"
    return positive(await backend.probe(route, headers, timeout=backend.timeout), _SETTINGS, "n_ctx")


async def _llamacpp_count(backend: Backend, body: bytes, headers: Headers) -> int | None:
    return positive(await backend.probe("/v1/chat/completions/input_tokens", headers, body), "input_tokens")


async def _count_rendered(backend: Backend, body: bytes, headers: Headers) -> int | None:
    """For older builds, which lack the route above."""
    prompt = (await backend.probe("/apply-template", headers, body)).get("prompt")
    if not prompt:
        return None
    text = {"model": load(body).get("model"), "content": prompt, "add_special": True}  # a router needs the model
    tokens = (await backend.probe("/tokenize", headers, dump(text))).get("tokens")
    return len(tokens) if isinstance(tokens, list) else None


LLAMACPP = Dialect(
    "llama.cpp",
    listed_with="meta",
    telltale=("/props", _SETTINGS),
    read_window=_llamacpp_window,
    lists_all_models=True,
    counters=[_llamacpp_count, _count_rendered],
)


# ----------------------------------------------------------------------------------------------------------------------
# LM Studio. It cannot count, and one of its settings cuts the middle out of a prompt that is too long.

_LMSTUDIO_MODELS = "/api/v0/models"


async def _lmstudio_window(backend: Backend, listing: Listing, headers: Headers) -> int | None:
    """Only a loaded model has one. Its `max_context_length` is what it could be loaded with."""
    entries = objects_in((await backend.probe(_LMSTUDIO_MODELS, headers)).get("data"))
    entry = next((entry for entry in entries if entry.get("id") == listing.entry.get("id")), None)
    return positive(entry, "loaded_context_length")


LMSTUDIO = Dialect("LM Studio", telltale=(_LMSTUDIO_MODELS, "data"), read_window=_lmstudio_window, cuts_silently=True)


# ----------------------------------------------------------------------------------------------------------------------
# Ollama. It cannot count, and its OpenAI routes drop old messages without a word.


async def _ollama_window(backend: Backend, listing: Listing, headers: Headers) -> int | None:
    """Ollama knows a window only once the model is loaded, which a request with no prompt brings about."""
    running = await _ollama_running(backend, listing.name, headers)
    if running is None:
        await backend.probe("/api/generate", headers, dump({"model": listing.name}), backend.timeout)
        running = await _ollama_running(backend, listing.name, headers)
    return positive(running, "context_length")


async def _ollama_running(backend: Backend, name: str, headers: Headers) -> Json | None:
    entries = objects_in((await backend.probe("/api/ps", headers)).get("models"))
    names = name.lower(), f"{name.lower()}:latest"
    return next((entry for entry in entries if str(entry.get("name")).lower() in names), None)


OLLAMA = Dialect(
    "Ollama", telltale=("/api/ps", "models"), read_window=_ollama_window, lists_all_models=True, cuts_silently=True
)


# ----------------------------------------------------------------------------------------------------------------------
# vLLM.

_COUNTED = ("model", "messages", "tools", "chat_template_kwargs", "reasoning_effort", "documents")


async def _vllm_window(_: Backend, listing: Listing, __: Headers) -> int | None:
    base_model = listing.entries.get(str(listing.entry.get("parent")), {})  # an adapter lists no window of its own
    return positive(listing.entry, "max_model_len") or positive(base_model, "max_model_len")


async def _vllm_count(backend: Backend, body: bytes, headers: Headers) -> int | None:
    request = json.loads(body)
    for message in request["messages"]:
        if message.get("reasoning_content"):  # the chat route renames it, and the tokenize route does not
            message.setdefault("reasoning", message["reasoning_content"])
    counted = dump({name: request[name] for name in _COUNTED if request.get(name)})
    return positive(await backend.probe("/tokenize", headers, counted), "count")


VLLM = Dialect(
    "vLLM", listed_with="max_model_len", read_window=_vllm_window, lists_all_models=True, counters=[_vllm_count]
)


# ----------------------------------------------------------------------------------------------------------------------
# Telling which kind a backend is.

DIALECTS = (VLLM, LLAMACPP, OLLAMA, LMSTUDIO, CHATGPT, *HOSTED)
UNKNOWN = Dialect("an unknown server", counters=[*VLLM.counters, *LLAMACPP.counters])
"""It may be a proxy that hides the kind of the server behind it, and still lets its counter through."""


def by_address(url: str) -> Dialect:
    parts = urlsplit(url)
    for dialect in DIALECTS:
        is_its_host = any(fnmatchcase(parts.hostname or "", glob) for glob in dialect.hosts)
        if is_its_host or (dialect.path and parts.path.rstrip("/").endswith(dialect.path)):
            return dialect
    return UNKNOWN


async def detect(backend: Backend, listing: Listing, headers: Headers) -> Dialect:
    if (known := by_address(backend.url)) is not UNKNOWN:
        return known
    for dialect in DIALECTS:
        if dialect.listed_with and any(dialect.listed_with in entry for entry in listing.entries.values()):
            return dialect
    for dialect in DIALECTS:
        if dialect.telltale and await _answers(backend, *dialect.telltale, headers):
            return dialect
    return UNKNOWN


async def _answers(backend: Backend, route: str, field: str, headers: Headers) -> bool:
    try:
        return field in await backend.fetch(route, headers)
    except UpstreamError:  # hosted APIs refuse an unknown route with all kinds of status
        return False
