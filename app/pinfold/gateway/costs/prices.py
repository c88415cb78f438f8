"""The terms on which a turn is billed: the model's prices, and the state of the backend's cache."""

import asyncio
import re
import time
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from cachetools import TTLCache

from pinfold.backends import catalogue
from pinfold.backends.models import Model
from pinfold.core.pin import MAX_NAME_CHARACTERS
from pinfold.core.prices import Price, Tariff, Terms
from pinfold.core.profile import Profile
from pinfold.core.snapshot import CacheState
from pinfold.gateway.request import TurnRequest

# ----------------------------------------------------------------------------------------------------------------------
# Finds a model's prices: in the settings, else in the offline table.

_FRESH_SECONDS = 60  # some of the table's prices depend on the time of day


class PriceList:
    def __init__(self, configured: Mapping[str, Price]) -> None:
        self._configured = {pattern: Tariff(price) for pattern, price in configured.items()}
        self._tabled: TTLCache[tuple[str, str, bool], Tariff | None] = TTLCache(256, _FRESH_SECONDS)
        self._own_servers: set[str] = set()
        """The addresses that have shown a server which its user runs, such as vLLM."""

    async def of(self, model: Model, *, long_cache: bool = False) -> Tariff | None:
        if model.dialect.read_window:
            self._own_servers.add(model.backend.url)
        return await self.find(model.backend.url, model.name, long_cache=long_cache)

    async def find(self, url: str, name: str, *, long_cache: bool = False) -> Tariff | None:
        """`url` is that of the backend that serves the model."""
        name = name[:MAX_NAME_CHARACTERS]
        if tariff := self._from_settings(name):
            return tariff
        if url in self._own_servers or not catalogue.may_be_hosted(url):
            return None
        key = url, name, long_cache
        try:
            return self._tabled[key]
        except KeyError:
            tariff = self._tabled[key] = await asyncio.to_thread(
                catalogue.find_tariff, url, name, long_cache=long_cache
            )
            return tariff

    def forget(self) -> None:
        """A model's name is a client's text too."""
        self._tabled.clear()

    def _from_settings(self, name: str) -> Tariff | None:
        """By its very name, else by the first glob that matches."""
        matching = (tariff for pattern, tariff in self._configured.items() if fnmatchcase(name, pattern))
        return self._configured.get(name) or next(matching, None)


# ----------------------------------------------------------------------------------------------------------------------
# The terms on which a turn's calls are billed: the model's prices, and the state of the backend's cache.

# Anthropic's `cache_control` and OpenAI's `prompt_cache_options`. Inside a message's text the quotes would be escaped.
_TTL = re.compile(rb'"ttl"\s*:\s*"(\d{1,3})([mh])"')
_UNIT_SECONDS = {b"m": 60, b"h": 3600}
_END_FRAGMENTS = 4
_LONG_CACHE_SECONDS = 3600  # from here on, Anthropic charges more for a write


async def find_terms(
    prices: PriceList, request: TurnRequest, profile: Profile, model: Model, before: CacheState | None
) -> Terms:
    asked = _asked_lifetime(request.received or request.chat.fragments)
    tariff = await prices.of(model, long_cache=asked >= _LONG_CACHE_SECONDS)
    expired = before is not None and time.time() - before.used_at > max(asked, profile.cache_seconds)
    return Terms(tariff, expired)


def _asked_lifetime(body: Sequence[bytes]) -> int:
    """The seconds that a body asks the cache to last, else 0. It is cut at its messages, and clients mark its ends."""
    ends = (*body[:_END_FRAGMENTS], *body[_END_FRAGMENTS:][-_END_FRAGMENTS:])
    found = (match for fragment in ends if b'"ttl"' in fragment for match in _TTL.finditer(fragment))
    return max((int(match[1]) * _UNIT_SECONDS[match[2]] for match in found), default=0)
