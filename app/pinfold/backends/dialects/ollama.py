"""Ollama. It cannot count, and its OpenAI routes drop old messages without a word."""

from pinfold.backends.dialects.base import Dialect, Listing, objects_in, positive
from pinfold.backends.server import Backend, Headers
from pinfold.core.json import Json, dump


async def _window(backend: Backend, listing: Listing, headers: Headers) -> int | None:
    """Ollama knows a window only once the model is loaded, which a request with no prompt brings about."""
    running = await _running(backend, listing.name, headers)
    if running is None:
        await backend.probe("/api/generate", headers, dump({"model": listing.name}), backend.timeout)
        running = await _running(backend, listing.name, headers)
    return positive(running, "context_length")


async def _running(backend: Backend, name: str, headers: Headers) -> Json | None:
    entries = objects_in((await backend.probe("/api/ps", headers)).get("models"))
    names = name.lower(), f"{name.lower()}:latest"
    return next((entry for entry in entries if str(entry.get("name")).lower() in names), None)


OLLAMA = Dialect(
    "Ollama", telltale=("/api/ps", "models"), read_window=_window, lists_all_models=True, cuts_silently=True
)
