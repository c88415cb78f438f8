"""Chooses the backend that serves a model."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from cachetools import LRUCache, TTLCache

from pinfold.backends.models import FRESH_SECONDS, Model, objects_in
from pinfold.backends.server import Backend, Headers
from pinfold.core.errors import ApiError
from pinfold.core.json import Json


class Router:
    def __init__(self, backends: Sequence[Backend]) -> None:
        self.backends = backends
        self._models: LRUCache[tuple[str, int], Model] = LRUCache(256)
        self._listed: TTLCache[int, list[Json]] = TTLCache(len(backends), FRESH_SECONDS)

    async def find(self, name: str, headers: Headers) -> Model:
        place = await self._route(name, headers) if len(self.backends) > 1 else 0
        if (name, place) not in self._models:
            self._models[name, place] = Model(name, self.backends[place])
        return self._models[name, place]

    async def _route(self, name: str, headers: Headers) -> int:
        for place, backend in enumerate(self.backends):
            if any(fnmatchcase(name, pattern) for pattern in backend.models):
                return place
        unlisted = [place for place, backend in enumerate(self.backends) if not backend.models]
        if not unlisted:
            raise ApiError(404, "model_not_found", "No backend is configured for this model.", param="model")
        for place in unlisted[:-1]:
            if place not in self._listed:
                with suppress(ApiError):  # one backend that is down must not stop the others
                    self._listed[place] = objects_in(
                        (await self.backends[place].fetch("/v1/models", headers)).get("data")
                    )
            if any(entry.get("id") == name for entry in self._listed.get(place, [])):
                return place
        return unlisted[-1]

    async def listing(self, headers: Headers) -> Json:
        """One backend's own list, or the entries of all that answer."""
        if len(self.backends) == 1:
            return await self.backends[0].fetch("/v1/models", headers)
        asked = (backend.fetch("/v1/models", headers) for backend in self.backends)
        answers = await asyncio.gather(*asked, return_exceptions=True)
        if isinstance(answers[0], BaseException) and not any(isinstance(answer, dict) for answer in answers):
            raise answers[0]
        entries = [
            entry
            for backend, answer in zip(self.backends, answers, strict=True)
            if isinstance(answer, dict)
            for entry in objects_in(answer.get("data"))
            if any(fnmatchcase(str(entry.get("id")), pattern) for pattern in backend.models or ["*"])
        ]
        return {"object": "list", "data": entries}

    async def close(self) -> None:
        for backend in self.backends:
            await backend.close()
