"""Finds a model's prices: in the settings, else in the offline table."""

import asyncio
from collections.abc import Mapping
from fnmatch import fnmatchcase

from cachetools import TTLCache

from pinfold.backends import catalogue
from pinfold.backends.models import Model
from pinfold.core.prices import Price, Tariff
from pinfold.core.registry import MAX_NAME_CHARACTERS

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
