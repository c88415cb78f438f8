"""The kinds of model server, and how to tell which one a backend is. To add one, write its `Dialect` and list it."""

from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from pinfold.backends.dialects.base import Dialect, Listing
from pinfold.backends.dialects.chatgpt import CHATGPT
from pinfold.backends.dialects.hosted import HOSTED
from pinfold.backends.dialects.llamacpp import LLAMACPP
from pinfold.backends.dialects.lmstudio import LMSTUDIO
from pinfold.backends.dialects.ollama import OLLAMA
from pinfold.backends.dialects.vllm import VLLM
from pinfold.backends.server import Backend, Headers
from pinfold.core.errors import UpstreamError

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
