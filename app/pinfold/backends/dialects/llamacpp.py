"""llama.cpp's server."""

from urllib.parse import urlencode

from pinfold.backends.dialects.base import Dialect, Listing, positive
from pinfold.backends.server import Backend, Headers
from pinfold.core.json import dump, load

_SETTINGS = "default_generation_settings"


async def _window(backend: Backend, listing: Listing, headers: Headers) -> int | None:
    """In router mode the server has no window of its own, and asking for a model's loads that model."""
    if listed := positive(listing.entry, "meta", "n_ctx"):
        return listed
    if own := positive(await backend.probe("/props", headers), _SETTINGS, "n_ctx"):
        return own
    if not listing.entry:
        return None
    route = f"/props?{urlencode({'model': listing.entry.get('id')})}"
    return positive(await backend.probe(route, headers, timeout=backend.timeout), _SETTINGS, "n_ctx")


async def _count(backend: Backend, body: bytes, headers: Headers) -> int | None:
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
    read_window=_window,
    lists_all_models=True,
    counters=[_count, _count_rendered],
)
