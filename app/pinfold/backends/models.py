"""The served models: which backend has each, its window, and how it counts."""

import json
import time
from contextlib import suppress
from typing import Any

from cachetools import TTLCache

from pinfold.backends.base import Upstream
from pinfold.backends.chat import ChatUpstream
from pinfold.backends.server import Backend, Headers
from pinfold.core.errors import ApiError, UpstreamError
from pinfold.core.json import Json, dump

FRESH_SECONDS = 30  # a backend may come back with another window
_DISTRUST_SECONDS = 600
_COUNTED = ("model", "messages", "tools", "chat_template_kwargs", "reasoning_effort", "documents")


def _whole(value: Any, *path: str) -> int | None:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, int) and value > 0 else None


def objects_in(value: Any) -> list[Json]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


class Model:
    """What has been learnt of one model on one backend."""

    def __init__(self, name: str, backend: Backend) -> None:
        self.name, self.backend = name, backend
        self.upstream: Upstream = ChatUpstream(backend)
        self.scale = 1.15
        """Its tokens for one of ours. Small vocabularies need more, so it starts on the safe side."""
        self.truncates = False
        """Ollama drops old messages without a word instead of refusing."""
        self._window: int | None = None
        self._fresh_until = 0.0
        self._without_tools: TTLCache[str, bool] = TTLCache(10_000, _DISTRUST_SECONDS)
        self._counters = [self._count_as_vllm, self._count_as_llamacpp, self._count_rendered]

    @property
    def can_count(self) -> bool:
        return bool(self._counters)

    @property
    def caution(self) -> float:
        """How much of an estimate's doubt to allow for. Most where a prompt that is too long would be cut silently."""
        return 0.5 if self.truncates else 0 if self.can_count else 0.25

    def parses_tools(self, tenant: str) -> bool:
        return tenant not in self._without_tools

    def distrust_tools(self, tenant: str) -> None:
        """For a while, and for one tenant: the backend may be given a parser, and a user can provoke an odd reply."""
        self._without_tools[tenant] = True

    def learn_scale(self, counted: int, reported: int) -> None:
        if counted >= 500:  # below that, the template's own tokens dominate
            self.scale += (min(max(reported / counted, 0.5), 4) - self.scale) * 0.3

    async def check_window(self, headers: Headers) -> None:
        """After a refusal, what the backend reports outranks a larger setting."""
        with suppress(ApiError):
            if window := await self.reported_window(headers):
                self._window, self._fresh_until = window, time.monotonic() + _DISTRUST_SECONDS

    async def window(self, headers: Headers) -> int:
        if time.monotonic() >= self._fresh_until:
            self._window = self.backend.window or await self.reported_window(headers)
            self._fresh_until = time.monotonic() + FRESH_SECONDS * bool(self._window)
        if not self._window:
            fix = "Set it with --window, PINFOLD_WINDOW, or `window` in pinfold.toml."
            raise ApiError(400, "window_unknown", f"The backend does not report this model's context window. {fix}")
        return min(self._window, self.backend.window or self._window)

    async def _try(self, path: str, headers: Headers, body: bytes | None = None, timeout: float = 30) -> Json:
        """Empty if this kind of server has no such route."""
        try:
            return await self.backend.fetch(path, headers, body, timeout)
        except UpstreamError as error:
            if error.status in (404, 405, 501):
                return {}
            raise

    async def listed(self, headers: Headers) -> dict[str, Json]:
        entries = objects_in((await self._try("/v1/models", headers)).get("data"))
        return {str(entry.get("id")): entry for entry in entries}

    async def reported_window(self, headers: Headers) -> int | None:
        listed = await self.listed(headers)
        # llama.cpp serves its one model under any name.
        only = next(iter(listed.values())) if len(listed) == 1 or (listed and not self.name) else {}
        entry = listed.get(self.name) or listed.get(f"{self.name}:latest") or only
        parent = listed.get(str(entry.get("parent")), {})  # an adapter has its base model's window
        window = _whole(entry, "max_model_len") or _whole(parent, "max_model_len") or _whole(entry, "meta", "n_ctx")
        window = window or _whole(await self._try("/props", headers), "default_generation_settings", "n_ctx")
        window = window or await self._ask_ollama(headers)
        if not window and listed and not entry:
            raise ApiError(404, "model_not_found", f"The backend serves only: {', '.join(listed)}.", param="model")
        return window

    async def _ask_ollama(self, headers: Headers) -> int | None:
        """Ollama knows a window only once the model is loaded, which a request with no prompt brings about."""
        for loaded in (False, True):
            running = await self._try("/api/ps", headers)
            if "models" not in running:
                return None
            self.truncates = True
            for entry in objects_in(running["models"]):
                if entry.get("name") in (self.name, f"{self.name}:latest"):
                    return _whole(entry, "context_length")
            if not loaded:
                await self._try("/api/generate", headers, dump({"model": self.name}), self.backend.timeout)
        return None

    async def count(self, body: bytes, headers: Headers) -> int | None:
        """The backend's own count of a chat body, if it can give one. A failure here never fails a request."""
        with suppress(ApiError):
            for counter in list(self._counters):
                if tokens := await counter(body, headers):
                    return tokens
                with suppress(ValueError):
                    self._counters.remove(counter)
        return None

    async def _count_as_vllm(self, body: bytes, headers: Headers) -> int | None:
        return _whole(await self._try("/tokenize", headers, _for_tokenize(body)), "count")

    async def _count_as_llamacpp(self, body: bytes, headers: Headers) -> int | None:
        return _whole(await self._try("/v1/chat/completions/input_tokens", headers, body), "input_tokens")

    async def _count_rendered(self, body: bytes, headers: Headers) -> int | None:
        """For llama.cpp builds that lack the route above."""
        prompt = (await self._try("/apply-template", headers, body)).get("prompt")
        tokens = prompt and (await self._try("/tokenize", headers, dump({"content": prompt, "add_special": True}))).get(
            "tokens"
        )
        return len(tokens) if isinstance(tokens, list) else None


def _for_tokenize(body: bytes) -> bytes:
    request = json.loads(body)
    for message in request["messages"]:
        if message.get("reasoning_content"):  # vLLM's chat route renames it, and its tokenize route does not
            message.setdefault("reasoning", message["reasoning_content"])
    return dump({name: request[name] for name in _COUNTED if request.get(name)})
