"""llama.cpp's server."""

from pinfold.backends.dialects.base import Dialect, Listing, positive
from pinfold.backends.server import Backend, Headers
from pinfold.core.json import dump

_SETTINGS = "default_generation_settings"


async def _window(backend: Backend, listing: Listing, headers: Headers) -> int | None:
    listed = positive(listing.entry, "meta", "n_ctx")
    return listed or positive(await backend.probe("/props", headers), _SETTINGS, "n_ctx")


async def _count(backend: Backend, body: bytes, headers: Headers) -> int | None:
    return positive(await backend.probe("/v1/chat/completions/input_tokens", headers, body), "input_tokens")


async def _count_rendered(backend: Backend, body: bytes, headers: Headers) -> int | None:
    """For older builds, which lack the route above."""
    prompt = (await backend.probe("/apply-template", headers, body)).get("prompt")
    if not prompt:
        return None
    tokens = (await backend.probe("/tokenize", headers, dump({"content": prompt, "add_special": True}))).get("tokens")
    return len(tokens) if isinstance(tokens, list) else None


LLAMACPP = Dialect(
    "llama.cpp",
    listed_with="meta",
    telltale=("/props", _SETTINGS),
    read_window=_window,
    counters=[_count, _count_rendered],
)
