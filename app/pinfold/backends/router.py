"""Chooses the backend that serves a model. A client's own key goes to that backend and to no other."""

import asyncio
from collections.abc import Sequence
from fnmatch import fnmatchcase

from cachetools import LRUCache, TTLCache

from pinfold.backends.dialects import objects_in
from pinfold.backends.models import FRESH_SECONDS, Model, plain_name
from pinfold.backends.server import ACCOUNT_HEADERS, KEY_HEADERS, Backend, Headers, without_client_key
from pinfold.core.errors import ApiError
from pinfold.core.json import Json
from pinfold.wire.api import Api, ApiName
from pinfold.wire.registry import APIS

Listed = list[Json] | ApiError
"""A backend's models, or its refusal to list them."""


class Router:
    def __init__(self, backends: Sequence[Backend]) -> None:
        self.backends = backends
        self._models: LRUCache[tuple[str, int, Api], Model] = LRUCache(256)
        self._listed: TTLCache[int, Listed] = TTLCache(len(backends), FRESH_SECONDS)

    async def find(self, name: str, headers: Headers, client: ApiName = "chat") -> Model:
        """`client` is the API that the client spoke, which a backend may be set to follow."""
        place = await self._route(name, headers) if len(self.backends) > 1 else 0
        key = name, place, self.backends[place].api_for(APIS[client])
        if key not in self._models:
            self._models[key] = Model(name, self.backends[place], key[2])
        return self._models[key]

    async def _route(self, name: str, headers: Headers) -> int:
        """By the `models` setting, else by the backends' own lists, else the last backend that names no models."""
        for place, backend in enumerate(self.backends):
            if any(fnmatchcase(name, pattern) for pattern in backend.models):
                return place
        candidates = [place for place, backend in enumerate(self.backends) if not backend.models]
        if not candidates:
            raise ApiError(404, "model_not_found", "No backend is configured for this model.", param="model")
        *others, last = candidates
        for place in others:
            if await self._lists(place, name):
                return place
        unread = [place for place in others if isinstance(await self._cached_list(place), ApiError)]
        has_key = any(name in headers for name in (*KEY_HEADERS, *ACCOUNT_HEADERS))
        if not unread or not has_key or await self._lists(last, name):
            return last
        return await self._only_one_left([*unread, last])

    async def _only_one_left(self, places: Sequence[int]) -> int:
        """A backend that does not show its list may serve any model, so the key is safe only if there is just one."""
        unread = [place for place in places if isinstance(await self._cached_list(place), ApiError)]
        if len(unread) == 1:
            return unread[0]
        cause = (
            "Several backends do not list their models without a key, so pinfold cannot tell which one should get "
            "yours. Give each of them `models` in pinfold.toml."
        )
        raise ApiError(400, "backend_ambiguous", cause, param="model")

    async def _lists(self, place: int, name: str) -> bool:
        listed = await self._cached_list(place)
        return isinstance(listed, list) and any(
            plain_name(str(entry.get("id"))) == plain_name(name) for entry in listed
        )

    async def _cached_list(self, place: int) -> Listed:
        listed = self._listed.get(place)
        if listed is None:
            listed = self._listed[place] = await _list(self.backends[place], {})
        return listed

    async def listing(self, headers: Headers, query: str = "") -> Json:
        """One backend's own list, which `query` may page through, or the entries of all that answer."""
        if len(self.backends) == 1:
            return await self.backends[0].fetch(f"/v1/models?{query}" if query else "/v1/models", headers)
        keyless = without_client_key(headers)
        lists = await asyncio.gather(*(_list(backend, keyless) for backend in self.backends))
        locked = [place for place, listed in enumerate(lists) if _needs_key(listed)]
        if len(locked) == 1:  # the client's key can be meant for no other
            lists[locked[0]] = await _list(self.backends[locked[0]], headers)
        if isinstance(lists[0], ApiError) and all(isinstance(listed, ApiError) for listed in lists):
            raise lists[0]
        entries = [
            entry
            for backend, listed in zip(self.backends, lists, strict=True)
            if isinstance(listed, list)
            for entry in listed
            if any(fnmatchcase(str(entry.get("id")), pattern) for pattern in backend.models or ["*"])
        ]
        return {"object": "list", "data": entries}

    async def close(self) -> None:
        for backend in self.backends:
            await backend.close()


async def _list(backend: Backend, headers: Headers) -> Listed:
    try:
        return objects_in((await backend.fetch("/v1/models", headers)).get("data"))
    except ApiError as error:  # one backend that is down must not stop the others
        return error


def _needs_key(listed: Listed) -> bool:
    return isinstance(listed, ApiError) and listed.status in (401, 403)
