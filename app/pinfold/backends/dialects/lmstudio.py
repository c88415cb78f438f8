"""LM Studio. It cannot count, and one of its settings cuts the middle out of a prompt that is too long."""

from pinfold.backends.dialects.base import Dialect, Listing, objects_in, positive
from pinfold.backends.server import Backend, Headers

_MODELS = "/api/v0/models"


async def _window(backend: Backend, listing: Listing, headers: Headers) -> int | None:
    """Only a loaded model has one. Its `max_context_length` is what it could be loaded with."""
    entries = objects_in((await backend.probe(_MODELS, headers)).get("data"))
    entry = next((entry for entry in entries if entry.get("id") == listing.entry.get("id")), None)
    return positive(entry, "loaded_context_length")


LMSTUDIO = Dialect("LM Studio", telltale=(_MODELS, "data"), read_window=_window, cuts_silently=True)
