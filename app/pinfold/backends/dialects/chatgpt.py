"""The backend that Codex calls when it is signed in with ChatGPT. It takes only what Codex itself would send."""

import re
from contextlib import suppress

from pinfold.backends.dialects.base import Dialect, Listing, objects_in, positive
from pinfold.backends.server import Backend, Headers
from pinfold.core.errors import UpstreamError
from pinfold.wire.outgoing import HINTS, Habits

_USUAL_WINDOW = 272_000  # the least that it gives any model
_TAKEN = {"store", "include", "reasoning", "parallel_tool_calls", "prompt_cache_key", "service_tier"}
_VERSION = re.compile(r"/(\d+\.\d+\.\d+)")


async def _read_window(backend: Backend, listing: Listing, headers: Headers) -> int:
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
    read_window=_read_window,
    has_counting_route=False,
    habits=Habits(refused=HINTS - _TAKEN | {"max_output_tokens"}, codex_only=True),
)
