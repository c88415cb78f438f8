"""vLLM."""

import json

from pinfold.backends.dialects.base import Dialect, Listing, positive
from pinfold.backends.server import Backend, Headers
from pinfold.core.json import dump

_COUNTED = ("model", "messages", "tools", "chat_template_kwargs", "reasoning_effort", "documents")


async def _window(_: Backend, listing: Listing, __: Headers) -> int | None:
    base_model = listing.entries.get(str(listing.entry.get("parent")), {})  # an adapter lists no window of its own
    return positive(listing.entry, "max_model_len") or positive(base_model, "max_model_len")


async def _count(backend: Backend, body: bytes, headers: Headers) -> int | None:
    request = json.loads(body)
    for message in request["messages"]:
        if message.get("reasoning_content"):  # the chat route renames it, and the tokenize route does not
            message.setdefault("reasoning", message["reasoning_content"])
    counted = dump({name: request[name] for name in _COUNTED if request.get(name)})
    return positive(await backend.probe("/tokenize", headers, counted), "count")


VLLM = Dialect("vLLM", listed_with="max_model_len", read_window=_window, lists_all_models=True, counters=[_count])
