"""Sits between a gateway and its backend, to record every model call and to play recorded ones again."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import httpx2

from pinfold.backends.tokens import counter
from pinfold.core.json import Json, dump, load
from pinfold.wire.chat.reply import Reply

_REMEMBERED = 4  # prompts that the modelled prefix cache holds, so that a side call does not evict the conversation


@dataclass(frozen=True)
class Exchange:
    sent: bytes
    """The request's body, before the tap adds its own fields."""
    status: int
    received: bytes

    @cached_property
    def request(self) -> Json:
        return dict(load(self.sent))

    @cached_property
    def reply(self) -> Reply:
        return Reply.read(self.received)

    @property
    def side(self) -> bool:
        """Whether it is a side call. The lab's requests all carry a seed, which the gateway leaves out of those."""
        return "seed" not in self.request

    @property
    def prompt(self) -> str:
        return dump([self.request.get("tools"), self.request["messages"]]).decode(errors="replace")

    @cached_property
    def prompt_tokens(self) -> int:
        return self.reply.usage("prompt_tokens") or counter()(self.prompt)

    @property
    def reply_tokens(self) -> int:
        return self.reply.usage("completion_tokens") or counter()(self.reply.text)


class Tap(httpx2.AsyncBaseTransport):
    """Records model calls. It answers those in `past` as before, which lets a run branch off at any round."""

    def __init__(
        self, network: httpx2.AsyncBaseTransport, seed: str, fields: Json, past: Sequence[Exchange] = ()
    ) -> None:
        self._network, self._seed, self._fields, self._past = network, seed, fields, list(past)
        self.exchanges: list[Exchange] = []

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if not request.url.path.endswith("/chat/completions"):
            return await self._network.handle_async_request(request)
        if exchange := next((past for past in self._past if past.sent == request.content), None):
            self._past.remove(exchange)
        else:
            exchange = await self._sample(request)
        self.exchanges.append(exchange)
        return httpx2.Response(exchange.status, content=exchange.received)

    async def _sample(self, request: httpx2.Request) -> Exchange:
        """Sends a call to the backend, with a seed of its own."""
        seed = zlib.crc32(f"{self._seed} {len(self.exchanges)}".encode()) >> 1
        body = dump({**self._fields, **load(request.content), "seed": seed})
        headers = {name: value for name, value in request.headers.items() if name != "content-length"}
        response = await self._network.handle_async_request(
            httpx2.Request("POST", request.url, content=body, headers=headers, extensions=request.extensions)
        )
        try:
            return Exchange(request.content, response.status_code, await response.aread())
        finally:
            await response.aclose()


def answered(exchanges: Sequence[Exchange]) -> list[Exchange]:
    return [exchange for exchange in exchanges if exchange.status == httpx2.codes.OK]


def prefill(exchanges: Sequence[Exchange]) -> int:
    """Prompt tokens that a prefix cache would miss, had it held this run's recent prompts and nothing else.

    The backend's own figure is not used: many give none, and it depends on which profile ran the episode first.
    """
    recent: list[str] = []
    missed = 0.0
    for exchange in exchanges:
        prompt = exchange.prompt
        shared = max((len(os.path.commonprefix([prompt, old])) for old in recent), default=0)  # noqa: RUF071
        missed += exchange.prompt_tokens * (1 - shared / len(prompt))
        recent = [prompt, *recent][:_REMEMBERED]
    return round(missed)
